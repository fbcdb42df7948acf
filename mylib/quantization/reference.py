"""Estimators and fake quantization in plain PyTorch, surrogate gradients included."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.checks import widened
from .._core.layouts import pack_bits, unpack_bits
from . import ranges


class _WithGradientOf(torch.autograd.Function):
    """`value`, differentiated as `surrogate`. Unlike `s + (v - s).detach()`, it is exact."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, surrogate: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad

    @staticmethod
    def jvp(ctx: Any, value: Tensor, surrogate: Tensor) -> Tensor:
        return surrogate.clone()


def _with_gradient_of(value: Tensor, surrogate: Callable[[], Tensor]) -> Tensor:
    if torch.onnx.is_in_onnx_export():
        return value
    return _WithGradientOf.apply(value.detach(), surrogate())


# In the order of Rounding in _native/quantization/kernels.h.
ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round": torch.round,
    "floor": torch.floor,
    "ceil": torch.ceil,
    "sign": lambda x: torch.where(x > 0, 1.0, torch.where(x < 0, -1.0, x)),
}


def straight_through(input: Tensor, output: Tensor, has_grad_fn: bool) -> Tensor:
    return _with_gradient_of(output, lambda: output + input.to(output.dtype))


def round_ste(x: Tensor, rounding: str) -> Tensor:
    return _with_gradient_of(ROUNDINGS[rounding](x), lambda: x)


def clamp_ste(x: Tensor, low: float, high: float) -> Tensor:
    wide = widened(x)
    # torch refuses a finite bound that the dtype cannot hold.
    largest = torch.finfo(wide.dtype).max
    low, high = (b if abs(b) <= largest else math.copysign(math.inf, b) for b in (low, high))
    return _with_gradient_of(wide.clamp(low, high).to(x.dtype), lambda: x)


def binarize_ste(x: Tensor) -> tuple[Tensor, Tensor]:
    passes = x.abs() <= 1
    value = torch.where(x >= 0, 1.0, torch.where(x < 0, -1.0, x))
    return _with_gradient_of(value, lambda: torch.where(passes, x, 0.0)), pack_bits(passes, x)


def mask_backward(grad: Tensor, bits: Tensor, order: Sequence[int]) -> Tensor:
    return torch.where(unpack_bits(bits, order, grad), grad, 0.0)


class _Quantized:
    def __init__(
        self, x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, axis: int | None
    ) -> None:
        shape = [] if axis is None else [-1] + [1] * (x.dim() - 1 - axis % x.dim())
        self.scale, self.zero_point = scale.reshape(shape), zero_point.reshape(shape)
        # A scale that is not positive gives NaN, as it does in the kernels.
        scaled = widened(x) * torch.where(self.scale > 0, 1 / self.scale, math.nan)
        value = scaled.round() + self.zero_point
        self.in_range = (value >= low) & (value <= high)
        self.steps = value.clamp(low, high) - self.zero_point
        # The learned-step-size derivative with respect to the scale.
        self.by_scale = torch.where(self.in_range, scaled.round() - scaled, self.steps)


def _sum_by_channel(values: Tensor, scale: Tensor) -> Tensor:
    return values.sum_to_size(scale.shape).reshape(-1)


def fake_quantize(
    x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int, axis: int | None
) -> tuple[Tensor, Tensor]:
    q = _Quantized(x, scale, zero_point, low, high, axis)

    def surrogate() -> Tensor:
        # Linear in each argument, with the slopes that the estimator defines.
        by_zero_point = -q.scale.detach() * q.zero_point
        return torch.where(q.in_range, widened(x), by_zero_point) + q.by_scale.detach() * q.scale

    return _with_gradient_of(q.steps * q.scale, surrogate).to(x.dtype), pack_bits(q.in_range, x)


def fake_quantize_backward(
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    low: int,
    high: int,
    axis: int | None,
) -> tuple[Tensor, Tensor]:
    q = _Quantized(x.detach(), scale.detach(), zero_point.detach(), low, high, axis)
    by_scale = widened(grad) * q.by_scale
    by_zero_point = torch.where(q.in_range, 0.0, -widened(grad) * q.scale)
    totals = [_sum_by_channel(each, q.scale) for each in (by_scale, by_zero_point)]
    return torch.where(q.in_range, grad, 0.0), torch.stack(totals)


def finite_range(x: Tensor, axis: int | None) -> Tensor:
    x = widened(x.detach())
    rows = x.reshape(1, -1) if axis is None else x.movedim(axis, 0).unsqueeze(-1).flatten(1)
    rows = torch.nn.functional.pad(rows, (0, 1), value=math.nan)  # No row may be empty.
    finite = rows.isfinite()
    return torch.stack(
        [torch.where(finite, rows, math.inf).amin(1), torch.where(finite, rows, -math.inf).amax(1)]
    )


def dynamic_fake_quantize(
    x: Tensor, low: int, high: int, axis: int | None
) -> tuple[Tensor, Tensor]:
    own = finite_range(x, axis)
    return fake_quantize(x, *ranges.qparams((own[0], own[1]), low, high), low, high, axis)
