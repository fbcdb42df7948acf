"""The operators of the estimators and of fake quantization."""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .._core import checks, compat, layouts
from .._core.functions import unscriptable
from .._core.operator import PLAIN_TYPES, Operator, eager_kernels, recorder
from .._core.selfcheck import Normal
from . import native, reference
from .reference import ROUNDINGS

_GRID = "Tensor scale, Tensor zero_point, int quant_min, int quant_max, int? axis"
_LARGEST_INTEGER = 1 << 32
_TINY, _HUGE = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def _check_mask(grad: Tensor, bits: Tensor, order: Sequence[int]) -> None:
    checks.require_float("grad", grad)
    layouts.check_bits(bits, order, grad)


def _mask_samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    grad = normal(3, 5, 37)
    for order in ([], [2, 0, 1]):
        yield grad, layouts.pack_bits(normal(3, 5, 37) > 0, grad), order


def _save_mask(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    ctx.order = layouts.memory_order(outputs[0])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(outputs[1])


def _masked_backward(ctx: Any, grad: Tensor | None, _: None = None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,)
    args = grad, ctx.saved_tensors[0], ctx.order
    # autograd has matched grad to the bits, and checking again is a tenth of a small step.
    kernels = None if torch.is_grad_enabled() else eager_kernels("quantization", *args[:2])
    return (native.mask_backward(kernels, *args) if kernels else _mask_backward(*args),)


# The backward pass of every estimator whose gradient passes only where a saved bit is set.
_mask_backward = Operator(
    "mask_backward(Tensor grad, Tensor bits, int[] order) -> Tensor",
    family="quantization",
    check=_check_mask,
    allocate=lambda grad, bits, order: layouts.empty_in_order(grad, order),
    reference=reference.mask_backward,
    native=native.mask_backward,
    samples=_mask_samples,
)


def broadcasts(input: Tensor, output: Tensor) -> bool:
    sizes = zip(reversed(input.shape), reversed(output.shape), strict=False)
    return input.dim() <= output.dim() and all(own == 1 or own == other for own, other in sizes)


def _check_straight_through(input: Tensor, output: Tensor, has_grad_fn: bool) -> None:
    checks.require_same_device("input", input, "output", output)
    if not broadcasts(input, output):
        raise ValueError(
            f"output's shape {tuple(output.shape)} must be a broadcast of "
            f"input's shape {tuple(input.shape)}"
        )


def _check_round(x: Tensor, rounding: str) -> None:
    checks.require_float("x", x)
    if rounding not in ROUNDINGS:
        raise ValueError(f"rounding must be one of {', '.join(ROUNDINGS)}, got {rounding!r}")


def _check_clamp(x: Tensor, low: float, high: float) -> None:
    checks.require_float("x", x)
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


straight_through = Operator(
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

round_ste = Operator(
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

clamp_ste = Operator(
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

binarize_ste = Operator(
    "binarize_ste(Tensor x) -> (Tensor, Tensor)",
    family="quantization",
    check=lambda x: checks.require_float("x", x),
    allocate=layouts.with_bits,
    reference=reference.binarize_ste,
    native=native.binarize_ste,
    samples=lambda normal: [(normal(2, 3, 5, 37),)],
    save=_save_mask,
    backward=_masked_backward,
)


def check_axis(x: Tensor, axis: int | None) -> None:
    checks.require_float("x", x)
    if axis is not None and not -x.dim() <= axis < x.dim():
        raise ValueError(f"axis {axis} is out of range for x of shape {tuple(x.shape)}")


def _check(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, axis: int | None
) -> None:
    check_axis(x, axis)
    if low > high:
        raise ValueError(f"quant_min must be at most quant_max, got {low} and {high}")
    if low < -_LARGEST_INTEGER or high > _LARGEST_INTEGER:
        raise ValueError(f"quant_min and quant_max must be within ±2**32, got {low} and {high}")
    channels = 1 if axis is None else x.shape[axis]
    for name, tensor in (("scale", scale), ("zero_point", zero_point)):
        if tensor.shape != (channels,):
            where = "with no axis" if axis is None else f"for axis {axis} of {tuple(x.shape)}"
            raise ValueError(
                f"{name} must hold {channels} value(s) {where}, got shape {tuple(tensor.shape)}"
            )
        if tensor.dtype != checks.accumulator(x.dtype):
            raise TypeError(f"{name} must be {checks.accumulator(x.dtype)}, got {tensor.dtype}")
        checks.require_same_device("x", x, name, tensor)


def _check_backward(grad: Tensor, x: Tensor, *qparams: Any) -> None:
    _check(x, *qparams)
    checks.require_alike("grad", grad, "x", x)


def _check_scale(smallest: float, largest: float, dtype: torch.dtype) -> None:
    limits = torch.finfo(dtype)
    # Below the smallest normal number, the inverse overflows.
    if not limits.tiny <= smallest <= largest <= limits.max:
        culprit = largest if smallest >= limits.tiny else smallest
        raise ValueError(f"scale must be positive and finite in {dtype}, got {culprit}")


def _check_values(x: Tensor, scale: Tensor, *rest: Any) -> None:
    if scale.is_cpu and scale.numel():  # Reading a GPU's would wait for it.
        values = scale.detach().aminmax() if scale.numel() > 1 else (scale, scale)
        _check_scale(values[0].item(), values[1].item(), scale.dtype)


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for shape, axis in (((2, 3, 5, 37), 1), ((3, 5, 37), None), ((70, 37), -1), ((4, 5, 3), 1)):
        channels = 1 if axis is None else shape[axis]
        scale = checks.widened(normal(channels)).abs() / 8 + 0.2
        zero_point = checks.widened(normal(channels)).round()
        yield normal(*shape), scale, zero_point, -4, 3, axis


def _save(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    ctx.learned = ctx.needs_input_grad[1] or ctx.needs_input_grad[2]
    if ctx.learned:
        ctx.range_and_axis = args[3:]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*args[:3])
    else:
        _save_mask(ctx, args, outputs)


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None or not ctx.learned:
        return _masked_backward(ctx, grad)
    grad_x, totals = _learned_backward(grad, *ctx.saved_tensors, *ctx.range_and_axis)
    return grad_x, totals[0], totals[1]


_fake_quantize = Operator(
    f"fake_quantize(Tensor x, {_GRID}) -> (Tensor, Tensor)",
    family="quantization",
    check=_check,
    check_values=_check_values,
    allocate=layouts.with_bits,
    reference=reference.fake_quantize,
    native=native.fake_quantize,
    samples=_samples,
    save=_save,
    backward=_backward,
)

_learned_backward = Operator(
    f"fake_quantize_backward(Tensor grad, Tensor x, {_GRID}) -> (Tensor, Tensor)",
    family="quantization",
    check=_check_backward,
    allocate=lambda grad, x, *qparams: (torch.empty_like(x), native.empty_totals(x, qparams[-1])),
    reference=reference.fake_quantize_backward,
    native=native.fake_quantize_backward,
    samples=lambda normal: [(normal(*args[0].shape), *args) for args in _samples(normal)],
)

finite_range = Operator(
    "finite_range(Tensor x, int? axis) -> Tensor",
    family="quantization",
    check=check_axis,
    allocate=native.empty_totals,
    reference=reference.finite_range,
    native=native.finite_range,
    samples=lambda normal: [(args[0], args[-1]) for args in _samples(normal)],
)


def _check_dynamic(x: Tensor, low: int, high: int, axis: int | None) -> None:
    check_axis(x, axis)
    if not -(1 << 16) <= low <= 0 < high <= 1 << 16:
        raise ValueError(
            f"quant_min must be from -2**16 to 0, and quant_max up to 2**16, got {low} and {high}"
        )


# Takes each channel's finite range. The qparams are symmetric if quant_min is negative.
dynamic_fake_quantize = Operator(
    "dynamic_fake_quantize(Tensor x, int quant_min, int quant_max, int? axis) -> (Tensor, Tensor)",
    family="quantization",
    check=_check_dynamic,
    allocate=layouts.with_bits,
    reference=reference.dynamic_fake_quantize,
    native=native.dynamic_fake_quantize,
    samples=lambda normal: [
        (normal(37, 32), -8, 7, 0),
        (normal(3, 5, 37), 0, 15, None),
        (normal(33, 37), 0, 7, 0),
        (normal(4, 5, 3), -4, 3, -1),
    ],
    save=_save_mask,
    backward=_masked_backward,
)


class _Observed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: list[Any]) -> Tensor:
        """`call` holds the other arguments, and gains the second result."""
        bits = layouts.empty_bits(x)
        result, call[0] = native.fit_and_quantize(call[0], x, bits, *call[1])
        ctx.order = layouts.memory_order(result)
        ctx.save_for_backward(bits)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _masked_backward(ctx, grad)[0], None


_record_observed = compat.bare_apply(_Observed)


def observe_and_quantize(kernels: Any, x: Tensor, *rest: Any) -> tuple[Tensor, int]:
    """`native.fit_and_quantize` with its gradient. It changes buffers, so no graph can hold it."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        return native.fit_and_quantize(kernels, x, None, *rest)
    call: list[Any] = [kernels, rest]
    return _record_observed(x, call), call[0]


def _with_mask(x: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    bits = layouts.empty_bits(x)
    return native.per_tensor(rest[-1], x, bits, *rest[:-1]), bits


_record_per_tensor = recorder(_fake_quantize, _with_mask, extra=1)


def _is_one_constant(value: Any, x: Tensor) -> bool:
    return (
        type(value) in PLAIN_TYPES
        and not value.requires_grad
        and value.dtype is checks.accumulator(x.dtype)
        and value.device == x.device
        and compat.has_storage(value)
        and value.shape in ((), (1,))
    )


def _directly(x: Tensor, scale: Any, zero_point: Any, low: Any, high: Any) -> Tensor | None:
    """The commonest eager call, in a fifth of the time. The long way explains any fault."""
    kernels = eager_kernels("quantization", x)
    if not (
        kernels
        and type(low) is type(high) is int
        and -_LARGEST_INTEGER <= low <= high <= _LARGEST_INTEGER
        and x.dtype in checks.FLOAT_DTYPES
        and x.numel()
    ):
        return None
    if type(scale) is float and type(zero_point) in (int, float):
        if not (_TINY <= scale <= _HUGE and -_HUGE <= zero_point <= _HUGE):
            return None
        zero_point = float(zero_point)
    elif not (
        _is_one_constant(scale, x)
        and _is_one_constant(zero_point, x)
        and (not scale.is_cpu or _TINY <= scale.item() <= _HUGE)
    ):
        return None
    if x.requires_grad and torch.is_grad_enabled():
        return _record_per_tensor(x, scale, zero_point, low, high, kernels)[0]
    return native.per_tensor(kernels, x, None, scale, zero_point, low, high)


def _per_channel(name: str, value: float | Tensor, x: Tensor, channels: int) -> Tensor:
    """`value` as a flat tensor beside x, with a single value repeated for every channel."""
    dtype = checks.accumulator(x.dtype)
    if isinstance(value, Tensor):
        if value.is_complex():
            raise TypeError(f"{name} must be real, got {value.dtype}")
        value = value.to(x.device, dtype)
        if value.dim() == 0:
            return value.expand(channels)
        return value.reshape(-1) if value.dim() > 1 and channels in value.shape else value
    if not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number or a tensor, got {type(value).__name__}")
    if name == "scale":
        _check_scale(value, value, dtype)
    elif not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return torch.full((channels,), value, dtype=dtype, device=x.device)


@unscriptable
def fake_quantize(
    x: Tensor,
    scale: float | Tensor,
    zero_point: float | Tensor,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
) -> Tensor:
    """Round x to integers and back, with a straight-through gradient.

    This is `(clamp(round(x * (1 / scale)) + zero_point, quant_min, quant_max) - zero_point) *
    scale`, with x's shape and dtype, computed in fp32 (fp64 for doubles). x's gradient passes
    where the rounded value is in range. A `scale` or `zero_point` that requires a gradient gets
    the learned-step-size one.

    Args:
        x: A floating-point tensor of any shape.
        scale: The positive size of a step: a number, or a tensor of shape (), (1,) or, with `axis`,
            (x.shape[axis],).
        zero_point: The integer that stands for zero, shaped likewise. It is used unrounded.
        quant_min: The lowest integer.
        quant_max: The highest integer.
        axis: The axis along which `scale` and `zero_point` vary, or None for one of each.

    Raises:
        TypeError: If x is no floating-point tensor.
        ValueError: For a scale that is not positive, a wrong shape or axis, or an empty range.

    Example:
        >>> fake_quantize(torch.tensor([-0.3, 0.7, 9.0]), 0.5, 0, -4, 3)
        tensor([-0.5000,  0.5000,  1.5000])
    """
    if axis is None and (y := _directly(x, scale, zero_point, quant_min, quant_max)) is not None:
        return y
    if isinstance(x, torch.fx.Proxy):
        arguments = (x, scale, zero_point, quant_min, quant_max, axis)
        return handle_torch_function(fake_quantize, (x,), *arguments)
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    low, high = (
        checks.as_integer("quant_min", quant_min),
        checks.as_integer("quant_max", quant_max),
    )
    axis = None if axis is None else checks.as_integer("axis", axis)
    check_axis(x, axis)
    channels = 1 if axis is None else x.shape[axis]
    scale = _per_channel("scale", scale, x, channels)
    zero_point = _per_channel("zero_point", zero_point, x, channels)
    return _fake_quantize(x, scale, zero_point, low, high, axis)[0]
