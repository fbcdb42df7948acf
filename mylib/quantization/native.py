"""Runs estimators and fake quantization as native kernels."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._build.loader import Kernels
from .._core.checks import accumulator
from .._core.layouts import empty_bits, empty_in_order, gradient_for, laid_out_as, with_bits
from .reference import ROUNDINGS

_NUMBERS = {rounding: number for number, rounding in enumerate(ROUNDINGS)}


def round_ste(kernels: Kernels, x: Tensor, rounding: str) -> Tensor:
    result = torch.empty_like(x)
    kernels.round_elements(laid_out_as(x, result), result, _NUMBERS[rounding])
    return result


def clamp_ste(kernels: Kernels, x: Tensor, low: float, high: float) -> Tensor:
    result = torch.empty_like(x)
    kernels.clamp_elements(laid_out_as(x, result), result, float(low), float(high))
    return result


def binarize_ste(kernels: Kernels, x: Tensor) -> tuple[Tensor, Tensor]:
    result, bits = with_bits(x)
    kernels.binarize(laid_out_as(x, result), result, bits)
    return result, bits


def mask_backward(kernels: Kernels, grad: Tensor, bits: Tensor, order: Sequence[int]) -> Tensor:
    result = empty_in_order(grad, order)
    kernels.mask_gradient(gradient_for(grad, result), bits.contiguous(), result)
    return result


def _run_length(dense: Tensor, axis: int | None) -> int:
    """How many neighbours in memory share a channel."""
    return 1 if axis is None or dense.shape[axis] == 1 else dense.stride(axis)


def empty_totals(x: Tensor, axis: int | None) -> Tensor:
    return x.new_empty(2, 1 if axis is None else x.shape[axis], dtype=accumulator(x.dtype))


def fake_quantize(
    kernels: Kernels,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    low: int,
    high: int,
    axis: int | None,
) -> tuple[Tensor, Tensor]:
    result, bits = with_bits(x)
    if x.numel():
        tensors = laid_out_as(x, result), scale.contiguous(), zero_point.contiguous()
        kernels.fake_quantize(*tensors, result, bits, _run_length(result, axis), low, high)
    return result, bits


def per_tensor(
    kernels: Kernels, x: Tensor, bits: Tensor | None, scale: Any, zero: Any, low: int, high: int
) -> Tensor:
    """`fake_quantize` with no axis, for two floats or for two tensors of one value each."""
    result = torch.empty_like(x)
    if not x.is_contiguous():
        x = laid_out_as(x, result)
    if type(scale) is float:
        kernels.fake_quantize_by_numbers(x, scale, zero, result, bits, low, high)
    else:
        kernels.fake_quantize(x, scale, zero, result, bits, 1, low, high)
    return result


def fake_quantize_backward(
    kernels: Kernels,
    grad: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    low: int,
    high: int,
    axis: int | None,
) -> tuple[Tensor, Tensor]:
    result, totals = torch.empty_like(x), empty_totals(x, axis)
    if not x.numel():
        return result, totals.zero_()
    inner = _run_length(result, axis)
    partials = totals.new_empty(kernels.partials_needed(x, totals.shape[1], inner))
    tensors = laid_out_as(grad, result), laid_out_as(x, result)
    qparams = scale.contiguous(), zero_point.contiguous()
    kernels.learned_backward(*tensors, *qparams, result, partials, totals, inner, low, high)
    return result, totals


def finite_range(kernels: Kernels, x: Tensor, axis: int | None) -> Tensor:
    totals = empty_totals(x, axis)
    if not x.numel():
        totals[0], totals[1] = math.inf, -math.inf
        return totals
    if not x.is_contiguous() and torch.empty_like(x, device="meta").stride() != x.stride():
        x = x.contiguous()
    inner = _run_length(x, axis)
    partials = totals.new_empty(kernels.partials_needed(x, totals.shape[1], inner))
    kernels.finite_range(x, partials, totals, inner)
    return totals


def fit_and_quantize(
    kernels: Kernels,
    x: Tensor,
    bits: Tensor | None,
    quant_range: tuple[int, int],
    axis: int | None,
    state: Sequence[Tensor] = (),
    observes: bool = False,
    fraction: float = 0.0,
) -> tuple[Tensor, int]:
    """The result, and whether `state` is whole. The arguments are as kernels.h describes them."""
    result, room = torch.empty_like(x), None
    channels, inner = (1, 1) if axis is None else (x.shape[axis], _run_length(result, axis))
    if kernels.device == "cuda":
        size = 4 * channels + kernels.partials_needed(x, channels, inner)
        room = x.new_empty(size, dtype=accumulator(x.dtype))
    tensors = x if x.is_contiguous() else laid_out_as(x, result), result, bits, room, state
    return result, kernels.fit_and_quantize(
        *tensors, channels, inner, *quant_range, observes, fraction
    )


def dynamic_fake_quantize(
    kernels: Kernels, x: Tensor, low: int, high: int, axis: int | None
) -> tuple[Tensor, Tensor]:
    if not x.numel():
        return with_bits(x)
    bits = empty_bits(x)
    return fit_and_quantize(kernels, x, bits, (low, high), axis)[0], bits
