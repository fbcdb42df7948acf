"""Straight-through estimators: their operators and public functions."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .. import _checks, _elementwise
from .._dispatch import Operator
from .._tracing import is_exporting, is_tracing
from . import masking, native, reference
from .reference import ROUNDINGS

GradFn = Callable[[Tensor], Tensor]


def _check_straight_through(input: Tensor, output: Tensor, has_grad_fn: bool) -> None:
    _checks.require_same_device("input", input, "output", output)
    sizes = zip(reversed(input.shape), reversed(output.shape), strict=False)
    if input.dim() > output.dim() or any(own != 1 and own != other for own, other in sizes):
        raise ValueError(
            f"output's shape {tuple(output.shape)} must be a broadcast of "
            f"input's shape {tuple(input.shape)}"
        )


def _check_round(x: Tensor, rounding: str) -> None:
    _checks.require_float("x", x)
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be one of {', '.join(ROUNDINGS)}, got {rounding!r}")


def _check_clamp(x: Tensor, low: float, high: float) -> None:
    _checks.require_float("x", x)
    if not low <= high:
        raise ValueError(f"min must be at most max, got {low} and {high}")


def _save_shape(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    ctx.input_shape, ctx.has_grad_fn = args[0].shape, args[2]


def _backward_to_both(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.has_grad_fn:
        raise RuntimeError(
            "an exported or traced graph cannot carry a Python grad_fn, so it has no backward. "
            "Train the original module, or leave grad_fn out."
        )
    return grad.sum_to_size(ctx.input_shape) if ctx.needs_input_grad[0] else None, grad


_straight_through = Operator(
    "straight_through(Tensor input, Tensor output, bool has_grad_fn) -> Tensor",
    family="quantization",
    check=_check_straight_through,
    allocate=lambda input, output, has_grad_fn: torch.empty_like(output),
    reference=reference.straight_through,
    # A copy, so that the result may be changed in place. torch's own is the kernel for that.
    native=lambda kernels, input, output, has_grad_fn: output.clone(),
    samples=lambda normal: [(normal(3, 1), normal(2, 3, 5), False)],
    save=_save_shape,
    backward=_backward_to_both,
)

_round = Operator(
    "round_ste(Tensor x, str rounding) -> Tensor",
    family="quantization",
    check=_check_round,
    allocate=lambda x, rounding: torch.empty_like(x),
    reference=reference.round_ste,
    native=native.round_ste,
    samples=lambda normal: [(3 * normal(2, 3, 5, 37), rounding) for rounding in ROUNDINGS],
    backward=lambda ctx, grad: (grad,),
    pointwise=True,
)

_clamp = Operator(
    "clamp_ste(Tensor x, float min, float max) -> Tensor",
    family="quantization",
    check=_check_clamp,
    allocate=lambda x, low, high: torch.empty_like(x),
    reference=reference.clamp_ste,
    native=native.clamp_ste,
    samples=lambda normal: [(normal(2, 3, 5, 37), -0.3, 1.0)],
    backward=lambda ctx, grad: (grad,),
    pointwise=True,
)

_binarize = Operator(
    "binarize_ste(Tensor x) -> (Tensor, Tensor)",
    family="quantization",
    check=lambda x: _checks.require_float("x", x),
    allocate=_elementwise.with_bits,
    reference=reference.binarize_ste,
    native=native.binarize_ste,
    samples=lambda normal: [(normal(2, 3, 5, 37),)],
    save=masking.save_mask,
    backward=masking.masked_backward,
)


class _MapGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, grad_fn: GradFn) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, GradFn], output: Tensor) -> None:
        ctx.map = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # A copy, since grad_fn may work in place on a gradient that others share.
        return ctx.map(grad.clone()), None


def straight_through(input: Tensor, output: Tensor, grad_fn: GradFn | None = None) -> Tensor:
    if grad_fn is not None and not callable(grad_fn):
        raise TypeError(f"grad_fn must be callable or None, got {type(grad_fn).__name__}")
    if isinstance(input, torch.fx.Proxy):
        return handle_torch_function(straight_through, (input,), input, output, grad_fn)
    if isinstance(input, Tensor) and isinstance(output, Tensor):
        if input.is_floating_point() and not (output.is_floating_point() or output.is_complex()):
            output = output.to(input.dtype)
        if grad_fn is not None:
            if is_exporting() or is_tracing():
                return _straight_through(input, output, True)
            input, output = _MapGradient.apply(input, grad_fn), _MapGradient.apply(output, grad_fn)
    return _straight_through(input, output, False)


class STEFunction:
    """`apply(input, output, grad_fn=None)` returns `output`'s values, of `output`'s shape.

    Backward gives each of `input` and `output` the incoming gradient, summed to its shape and then
    mapped by `grad_fn`. So an `output` that is still attached to `input` adds its own gradient;
    detach it to get the plain estimator. `output`'s shape must be a broadcast of `input`'s.
    """

    apply = staticmethod(straight_through)


def round_ste(x: Tensor) -> Tensor:
    """Round to the nearest integer, ties to even, with gradient 1. The result has x's shape."""
    return _round(x, "round")


def floor_ste(x: Tensor) -> Tensor:
    """Round down, with gradient 1. The result has x's shape."""
    return _round(x, "floor")


def ceil_ste(x: Tensor) -> Tensor:
    """Round up, with gradient 1. The result has x's shape."""
    return _round(x, "ceil")


def sign_ste(x: Tensor) -> Tensor:
    """-1, 0 or 1 by x's sign, with gradient 1. The result has x's shape."""
    return _round(x, "sign")


def clamp_ste(
    x: Tensor, min: float | Tensor | None = None, max: float | Tensor | None = None
) -> Tensor:
    """Clamp to [min, max], with gradient 1 everywhere. The result has x's shape.

    Either bound may be None, or a tensor that broadcasts with x. Bounds get no gradient.
    """
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return straight_through(x, x.clamp(min=low).clamp(max=high).detach())  # type: ignore[arg-type]
    return _clamp(x, float(low), float(high))


def binarize_ste(x: Tensor) -> Tensor:
    """+1 where x >= 0 and -1 below, with gradient 1 where |x| <= 1. The result has x's shape."""
    return _binarize(x)[0]
