"""The activations' operators. Each takes the activation's name as `kind`."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._build.loader import Kernels
from .._core import checks, compat, layouts
from .._core.operator import Operator, eager_kernels, needs_reference, recorder
from .._core.selfcheck import Normal
from .._core.state import Watch
from .._core.tracing import is_exporting
from . import native, reference
from .reference import KINDS

Save = Literal["input", "output"]


def check_save(save: str) -> None:
    if save not in ("input", "output"):
        raise ValueError(f"save must be 'input' or 'output', got {save!r}")


def _check(x: Tensor, kind: str, name: str = "x") -> None:
    checks.require_float(name, x)
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {kind!r}")


def _check_backward(grad: Tensor, x: Tensor, kind: str) -> None:
    _check(x, kind)
    checks.require_alike("grad", grad, "x", x)


def _check_bits_backward(
    grad: Tensor, output: Tensor | None, bits: Tensor, order: Sequence[int], kind: str
) -> None:
    _check(grad, kind, "grad")
    layouts.check_bits(bits, order, grad)
    if (output is None) != (KINDS[kind].lowest is None):
        raise ValueError(f"output must be None for hard_sigmoid alone, and the kind is {kind}")
    if output is not None:
        checks.require_alike("grad", grad, "output", output)


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for kind in KINDS:
        x = 3 * normal(2, 3, 5, 37)
        # Near a minimum or a kink, a rounded output says too little about the slope to compare.
        yield torch.where((x > -3.25) & (x < -0.25), x + 6.5, x), kind


def _backward_samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for kind in KINDS:
        yield normal(2, 3, 5, 37), 3 * normal(2, 3, 5, 37), kind


def _bits_backward_samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for x, kind in _samples(normal):
        output, bits = reference.activation_with_bits(x, kind)
        yield normal(*x.shape), None if KINDS[kind].lowest is None else output, bits, [], kind


def cpu_kernels(first: Tensor, *others: Tensor) -> Kernels | None:
    """For the calls that only the CPU's kernels take."""
    kernels = eager_kernels("activations", first, *others) if first.is_cpu else None
    return kernels if kernels and kernels.device == "cpu" and not compat.any_autocast() else None


def save_input(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.kind = args
    ctx.save_for_backward(x)


def backward_from_input(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    args = grad, ctx.saved_tensors[0], ctx.kind
    # autograd has matched grad to x, and on small tensors checking again is a tenth of a step.
    kernels = None if torch.is_grad_enabled() else eager_kernels("activations", *args[:2])
    return (native.activation_backward(kernels, *args) if kernels else activation_backward(*args),)


def save_output(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    output, bits = outputs
    ctx.kind, ctx.order = args[1], layouts.memory_order(output)
    ctx.set_materialize_grads(False)
    kept, ctx.watch = None if KINDS[ctx.kind].lowest is None else output, None
    # torch does not check what goes through saved-tensor hooks for changes in place.
    if kept is not None and compat.maybe_under_saved_tensor_hooks() and type(kept) is Tensor:
        if Watch.works_on(kept):
            ctx.watch = Watch(kept)
        else:
            kept = kept.clone()
    ctx.save_for_backward(kept, bits)


def backward_from_output(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,)
    if ctx.watch is not None and ctx.watch.changed():
        raise RuntimeError(
            f"the output of {ctx.kind} has been modified by an inplace operation, and "
            'save="output" needs it for backward. Use save="input" there, or give '
            "swap_activations example_inputs."
        )
    return (_with_bits_backward(grad, *ctx.saved_tensors, ctx.order, ctx.kind),)


def _refuse_double_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    raise RuntimeError('an activation with save="output" has no double backward; use save="input"')


activation = Operator(
    "activation(Tensor x, str kind) -> Tensor",
    family="activations",
    check=_check,
    allocate=lambda x, kind: torch.empty_like(x),
    reference=reference.activation,
    native=native.activation,
    samples=_samples,
    save=save_input,
    backward=backward_from_input,
    pointwise=True,
)

activation_backward: Operator = Operator(
    "activation_backward(Tensor grad, Tensor x, str kind) -> Tensor",
    family="activations",
    check=_check_backward,
    allocate=lambda grad, x, kind: torch.empty_like(x),
    reference=reference.activation_backward,
    native=native.activation_backward,
    samples=_backward_samples,
)

with_bits = Operator(
    "activation_with_bits(Tensor x, str kind) -> (Tensor, Tensor)",
    family="activations",
    check=_check,
    allocate=layouts.with_bits,
    reference=reference.activation_with_bits,
    native=native.activation_with_bits,
    samples=_samples,
    save=save_output,
    backward=backward_from_output,
)

_with_bits_backward = Operator(
    "activation_with_bits_backward(Tensor grad, Tensor? output, Tensor bits, int[] order, str kind)"
    " -> Tensor",
    family="activations",
    check=_check_bits_backward,
    allocate=lambda grad, output, bits, order, kind: layouts.empty_in_order(grad, order),
    reference=reference.activation_with_bits_backward,
    native=native.activation_with_bits_backward,
    samples=_bits_backward_samples,
    backward=_refuse_double_backward,
)


class _Fusible(torch.autograd.Function):
    """Plain formulas, which Inductor fuses into their neighbours as it does torch's built-ins.

    With the derivative written out, the compiler has no masks or other intermediates to save.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str) -> Tensor:
        save_input(ctx, (x, kind), x)
        return reference.activation(x, kind)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return reference.activation_backward(grad, ctx.saved_tensors[0], ctx.kind), None


_record = recorder(
    activation, lambda x, kind, kernels: native.activation(kernels, x, kind), extra=1
)


def activate(x: Tensor, kind: str, save: Save = "input") -> Tensor:
    if save != "input":
        check_save(save)
    # On small tensors, the operator's general route would double the time.
    elif (kernels := eager_kernels("activations", x)) and x.dtype in checks.FLOAT_DTYPES:
        if x.requires_grad and torch.is_grad_enabled():
            return _record(x, kind, kernels)
        return native.activation(kernels, x, kind)
    if is_dynamo_compiling() and not is_exporting():
        _check(x, kind)
        transformed = compat.maybe_transformed()
        return reference.activation(x, kind) if transformed else _Fusible.apply(x, kind)
    if save == "input" or needs_reference(x):
        return activation(x, kind)
    return with_bits(x, kind)[0]
