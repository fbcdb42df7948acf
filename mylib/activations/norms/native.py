"""Runs the norms as native kernels."""

from typing import Any

import torch
from torch import Tensor

from ..._build.loader import Kernels
from ..._core.checks import accumulator
from ..._core.layouts import laid_out_as
from .reference import ACTIVATIONS, statistics_shape

_NUMBERS = {kind: number for number, kind in enumerate(ACTIVATIONS)}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _empty_result(x: Tensor) -> Tensor:
    """Contiguous or channels_last, as torch's own norms choose."""
    if x.is_contiguous():
        return torch.empty_like(x)
    last = x.dim() in _CHANNELS_LAST and x.stride(1) == 1
    layout = _CHANNELS_LAST[x.dim()] if last else torch.contiguous_format
    return torch.empty_like(x, memory_format=layout)


def with_two_vectors(x: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    wide = accumulator(x.dtype)
    return _empty_result(x), x.new_empty(shape, dtype=wide), x.new_empty(shape, dtype=wide)


def _sizes(result: Tensor, groups: int) -> list[int]:
    """The fields of NormShape."""
    batch, channels = result.shape[:2]
    positions = result.numel() // (batch * channels)
    outer, inner = (1, positions) if result.is_contiguous() else (positions, 1)
    if groups:
        return [batch, outer, channels, inner, groups]
    return [1, batch * outer, channels, inner, channels]


def _workspace(kernels: Kernels, x: Tensor, sizes: list[int]) -> Tensor | None:
    if kernels.device == "cpu":
        return None
    return x.new_empty(kernels.norm_workspace(x, sizes), dtype=torch.float64)


def _as(dtype: torch.dtype, *vectors: Tensor | None) -> list[Tensor | None]:
    return [
        v if v is None or (v.dtype is dtype and v.is_contiguous()) else v.to(dtype).contiguous()
        for v in vectors
    ]


def norm_act(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    given_mean: Tensor | None,
    given_variance: Tensor | None,
    groups: int,
    eps: float,
    kind: str,
) -> tuple[Tensor, Tensor, Tensor]:
    result, mean, variance = with_two_vectors(x, statistics_shape(x, groups))
    if given_mean is not None and given_variance is not None:
        mean.copy_(given_mean)
        variance.copy_(given_variance)
    elif not x.numel():
        mean.zero_()
        variance.zero_()
    if x.numel():
        sizes = _sizes(result, groups)
        tensors = laid_out_as(x, result), *_as(mean.dtype, weight, bias), mean, variance, result
        options = sizes, given_mean is not None, eps, _NUMBERS[kind]
        kernels.normalize(*tensors, _workspace(kernels, x, sizes), *options)
    return result, mean, variance


def again(kernels: Kernels, x: Tensor, *rest: Any) -> Tensor:
    """The result alone, from the statistics that `norm_act` returned."""
    weight, bias, mean, variance, groups, eps, kind = rest
    result = _empty_result(x)
    sizes = _sizes(result, groups)
    tensors = laid_out_as(x, result), *_as(mean.dtype, weight, bias, mean, variance), result
    kernels.normalize(*tensors, _workspace(kernels, x, sizes), sizes, True, eps, _NUMBERS[kind])
    return result


def norm_act_backward(
    kernels: Kernels,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    fixed: bool,
    groups: int,
    eps: float,
    kind: str,
) -> tuple[Tensor, Tensor, Tensor]:
    result, grad_weight, grad_bias = with_two_vectors(x, (x.shape[1],))
    if not x.numel():
        return result, grad_weight.zero_(), grad_bias.zero_()
    sizes = _sizes(result, groups)
    vectors = _as(grad_bias.dtype, weight, bias, mean, variance)
    tensors = laid_out_as(grad, result), grad_weight, grad_bias, laid_out_as(x, result), *vectors
    options = sizes, fixed, eps, _NUMBERS[kind]
    kernels.normalize_backward(*tensors, result, _workspace(kernels, x, sizes), *options)
    return result, grad_weight, grad_bias
