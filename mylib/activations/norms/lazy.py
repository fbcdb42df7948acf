"""Fuses a norm with the activation after it, without touching the code of either.

A hook hands the norm's `forward` a `NormInput`. When that reaches torch's norm function, the fused
kernel runs, with the activation that the example showed, and a `NormOutput` comes back. When that
reaches the activation, it gives the fused result. Any other call gets the norm's own output, which
is computed then. So a path that the example did not take costs time, and is still right. Where a
hook could see either of the two, the norm runs without its activation.

Between two convolutions Python runs from a cold cache, so the usual path makes few calls.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from ..._build.loader import Kernels
from ..._core import backend, compat, layers
from ..._core.operator import eager_kernels, is_eager
from ..._core.tracing import is_tracing
from ..ops import cpu_kernels, with_bits
from . import native, ops
from .calls import METADATA_OPS, NORMS, Args, activation_of, returns_its_input
from .functions import Normed

# The attribute of a fused norm that names its activation.
ATTRIBUTE = "mylib_activation"
# The attribute that holds the hook tables of the modules between the norm and its activation.
HOOKS_BETWEEN = "_mylib_hooks_between"
_ASK_FOR_GRADIENT = (Tensor.retain_grad, Tensor.register_hook, torch.autograd.grad)
_ADVICE = "Give fuse_norm_activations example_inputs that take this path."
FUSIBLE = (*layers.BATCH_NORMS, torch.nn.GroupNorm)


class LazyAwareMode(TorchFunctionMode):
    """A mode that can follow lazy tensors. Under any other, norms run as torch's."""


class _LazyTensor(Tensor):
    alike: Tensor  # A real tensor of the same shape, dtype and layout.
    kind: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        result = dispatch(func, args, kwargs or {})
        if result is NotImplemented:
            return func(*unwrapped(args), **unwrapped(kwargs or {}))
        return result


class NormInput(_LazyTensor):
    kernels: Kernels | None  # If they may be called directly.


class NormOutput(_LazyTensor):
    normed: Normed
    versions: list[int | None]
    # What the activation must share with the norm: a checkpoint may not begin between them.
    surroundings: tuple[bool, Any] | None
    is_bypassed = False  # Whether the activation has taken the fused result in its place.
    plain: Tensor | None = None  # What it stands for, once that exists.

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what skips `__torch_function__`, such as TorchScript. Autograd has had its turn."""

        def values(tensor: Tensor) -> Tensor:
            return _values(tensor) if isinstance(tensor, NormOutput) else tensor

        args, kwargs = compat.map_tensors(values, (args, kwargs or {}))
        return func(*args, **kwargs)


def _versions(normed: Normed) -> list[int | None]:
    return [None if tensor is None else compat.version(tensor) for tensor in normed.tensors[:3]]


def _has_changed(output: NormOutput) -> bool:
    normed = output.normed
    if not normed.tensors[0].is_inference():
        return _versions(normed) != output.versions
    # Inference tensors count no changes, but the fused result shows them.
    again = ops.norm_act(*normed.tensors, normed.groups, normed.eps, output.kind)[0]
    return not torch.allclose(again, normed.result, equal_nan=True)


def _values(output: NormOutput) -> Tensor:
    """For a call whose gradient goes to the lazy tensor, and so to the norm's output as it was."""
    normed, plain = output.normed, output.plain
    if plain is None and _has_changed(output):
        raise RuntimeError(
            "the input of a fused norm has been modified by an inplace operation, and "
            f"something other than its activation needs the norm's output. {_ADVICE}"
        )
    if plain is None:
        return ops.norm_act(*normed.tensors, normed.groups, normed.eps, "none")[0]
    if plain.requires_grad and (plain is normed.result or compat.version(plain)):
        raise RuntimeError(
            "the output of a fused norm has been modified by an inplace operation, and then given "
            f"to an autograd.Function or to TorchScript. {_ADVICE}"
        )
    return plain


class _Fused(torch.autograd.Function):
    """It returns the fused result and the lazy tensor for the norm's own, each with a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, call: Args) -> Any:
        norm, kernels, kind, rest, keywords, made = call
        made.append(normed := norm(kernels, kind, x, *rest, weight=weight, bias=bias, **keywords))
        ctx.save_for_backward(*normed.tensors)
        ctx.set_materialize_grads(False)
        ctx.facts = kernels, kind, normed[2:], backend.current()
        if kind == "none":
            return normed.result
        return normed.result, compat.hollow(NormOutput, normed.result)

    @staticmethod
    def backward(ctx: Any, grad: Any, own: Any = None) -> tuple[Tensor | None, ...]:
        (kernels, kind, options, chosen), saved = ctx.facts, ctx.saved_tensors
        is_usual = own is None and type(grad) is Tensor and compat.has_storage(grad)
        if (
            kernels
            and is_usual
            and not (torch.is_grad_enabled() or compat.maybe_in_dispatch_mode())
        ):
            x, weight, bias = native.norm_act_backward(kernels, grad, *saved, *options, kind)  # type: ignore[call-arg]
            return x, None if saved[1] is None else weight, None if saved[2] is None else bias, None
        with backend.overridden(chosen):
            given = [(g, k) for g, k in ((grad, kind), (own, "none")) if g is not None]
            found = [ops.gradients(g, saved, (*options, k)) for g, k in given] or [(None,) * 3]
        return *(None if each[0] is None else sum(each) for each in zip(*found, strict=True)), None  # type: ignore[arg-type]


class _Filled(torch.autograd.Function):
    """The lazy tensor's values. It saves nothing, so a checkpoint cannot tell whether it ran."""

    @staticmethod
    def forward(ctx: Any, output: NormOutput) -> Tensor:
        return _values(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


_fused, _filled = compat.bare_apply(_Fused), compat.bare_apply(_Filled)


def _plain(output: NormOutput) -> Tensor:
    with compat.without_torch_functions():
        if compat.version(output):
            raise RuntimeError(f"the output of a fused norm was overwritten unseen. {_ADVICE}")
        if output.plain is None:
            with torch.set_grad_enabled(output.requires_grad):
                output.plain, output.surroundings = _filled(output), None
        elif compat.in_function() and not torch.is_grad_enabled():
            return _values(output)
    return output.plain


def unwrapped(value: Any) -> Any:
    """`value` with real tensors for any lazy tensors."""
    kind = type(value)
    if kind is NormInput:
        return value.alike
    if kind is NormOutput:
        return _plain(value)
    if isinstance(value, tuple | list):
        items = [unwrapped(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return items if isinstance(value, list) else tuple(items)
    return {key: unwrapped(item) for key, item in value.items()} if kind is dict else value


def _require_gradient(tensor: Tensor) -> None:
    if type(tensor) is NormOutput and tensor.is_bypassed:
        raise RuntimeError(f"a fused activation takes no gradient to its norm's output. {_ADVICE}")


def _normalise(x: Tensor, first: NormInput, func: Any, rest: Args, keywords: Any) -> Any:
    """The norm's figures, and what its `forward` gets."""
    weight, bias, kernels = keywords.pop("weight"), keywords.pop("bias"), first.kernels
    if type(weight) not in _PLAIN_VECTORS or type(bias) not in _PLAIN_VECTORS:
        kernels = None
    made: list[Normed] = []
    outputs = _fused(x, weight, bias, (NORMS[func], kernels, first.kind, rest, keywords, made))
    return made[0], outputs


_PLAIN_VECTORS = (torch.nn.Parameter, type(None), Tensor)


def dispatch(
    func: Any, args: Args, kwargs: dict[str, Any], run: Callable[..., Any] | None = None
) -> Any:
    """The result of a call on a lazy tensor, or NotImplemented if it needs the real tensors.

    If given, `run(function, arguments)` makes the call that runs a fused norm.
    """
    first: Any = args[0] if args else None
    kind = type(first)
    if func in _ASK_FOR_GRADIENT:
        compat.map_tensors(_require_gradient, args[1] if func is torch.autograd.grad else first)
    if kind is not NormInput and kind is not NormOutput:
        return NotImplemented
    if func in METADATA_OPS:
        return func(first.alike, *args[1:], **kwargs)
    if kind is NormOutput:
        activation = activation_of(func, args, kwargs)
        is_awaited = activation is not None and activation[0] == first.kind
        if is_awaited and first.surroundings == (torch.is_grad_enabled(), compat.unpack_hook()):
            first.surroundings = None  # A second reader must not get the same tensor.
            if activation and activation[1]:
                first.plain = first.alike
            else:
                first.is_bypassed = True
            return (
                (first.alike, None) if func is with_bits.op else first.alike
            )  # No one needs bits.
    elif func in NORMS:
        call = first.alike, first, func, args[1:], dict(kwargs)
        normed, outputs = run(_normalise, call) if run else _normalise(*call)
        if first.kind == "none":
            return outputs
        output = outputs[1]
        output.alike, output.kind, output.normed = outputs[0], first.kind, normed
        output.versions = _versions(normed)
        output.surroundings = torch.is_grad_enabled(), compat.unpack_hook()
        return output
    return first if returns_its_input(func, first.alike, args, kwargs) else NotImplemented


def _is_worth_fusing(x: Tensor, kind: str) -> bool:
    if x.is_nested or compat.maybe_transformed() or compat.in_forward_mode((x,)):
        return False
    # Without an activation there is nothing to gain over cuDNN.
    if not compat.has_storage(x) or (kind == "none" and not x.is_cpu):
        return False
    return not is_eager(x) or eager_kernels("activations", x) is not None


def _can_follow(mode: Any) -> bool:
    # `torch.set_default_device` works through a mode, which reads no tensor.
    return isinstance(mode, LazyAwareMode) or type(mode).__name__ == "DeviceContext"


def _lazy_arguments(module: torch.nn.Module, args: Args) -> Args:
    # A compiler fuses for itself, and an exported graph should hold torch's own operators.
    if is_compiling() or not (compat.HAS_LAZY_TENSORS and args):
        return args
    x, kind = args[0], module.__dict__.get(ATTRIBUTE)
    if kind is None or type(x) is not Tensor or compat.output_is_hooked(module):
        return args
    if compat.maybe_hooked_globally() or not compat.is_last_pre_hook(module, pre_hook):
        return args
    if any(module.__dict__.get(HOOKS_BETWEEN, ())):
        kind = "none"
    # Folding a norm into a convolution changes its class, and keeps its hooks.
    if not (isinstance(module, FUSIBLE) and all(map(_can_follow, compat.function_modes()))):
        return args
    with compat.without_torch_functions():
        kernels = cpu_kernels(x)
        if not kernels and (is_tracing() or not _is_worth_fusing(x, kind)):
            return args
        lazy = x.as_subclass(NormInput)
    lazy.alike, lazy.kind, lazy.kernels = x, kind, kernels
    return lazy, *args[1:]


def pre_hook(module: torch.nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    """The forward pre-hook. Pickles name it, and TorchScript dictates its signature."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return _lazy_arguments(module, args)  # type: ignore[return-value]
    else:
        return args
