"""Runs the integer linear layer as a kernel, or as torch's products of a few widened rows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._build.loader import Kernels
from ..._core.checks import accumulator
from ..._core.operator import eager_kernels
from ..._core.tracing import is_recording
from . import reference, storage


def dequantized(
    weight: Tensor, scale: Tensor, inputs: int, group_size: int, dtype: torch.dtype
) -> Tensor:
    """The (outputs, inputs) float weights, without a gradient."""
    suits = dtype.itemsize <= 4 and scale.dtype is torch.float32 and not weight.is_floating_point()
    kernels = eager_kernels("quantization", weight, scale) if suits else None
    if not (kernels and weight.numel()):
        scale = scale.to(torch.promote_types(scale.dtype, accumulator(dtype)))
        return storage.dequantized(weight, scale, inputs, group_size).to(dtype)
    result = scale.new_empty(len(weight), inputs, dtype=dtype)
    kernels.dequantize(weight.contiguous(), scale.contiguous(), result, inputs, group_size)
    return result


def _tiles(weight: Tensor, inputs: int) -> Iterator[slice]:
    """Rows of the weight, so few that no float matrix is ever whole. A GPU needs more at once."""
    step = max(storage.PART * (1 if weight.is_cpu else 16) // inputs, 1)
    return (slice(start, start + step) for start in range(0, max(len(weight), 1), step))


def _product_dtype(x: Tensor) -> torch.dtype:
    """Half types are quick only on tensor cores."""
    return x.dtype if x.is_cuda else accumulator(x.dtype)


def linear_in_tiles(x: Tensor, weight: Tensor, scale: Tensor, bias: Any, *sizes: int) -> Tensor:
    if is_recording():
        return reference.linear(x, weight, scale, bias, *sizes)
    dtype, y = _product_dtype(x), x.new_empty(*x.shape[:-1], len(weight))
    x = (reference.rounded(x, sizes[1]) if sizes[1] else x).to(dtype)
    for rows in _tiles(weight, x.shape[-1]):
        matrix = dequantized(weight[rows], scale[rows], x.shape[-1], sizes[0], dtype)
        y[..., rows] = functional.linear(x, matrix, None if bias is None else bias[rows].to(dtype))
    return y


def backward_in_tiles(grad: Tensor, weight: Tensor, scale: Tensor, *sizes: int) -> Tensor:
    if is_recording():
        return reference.linear_backward(grad, weight, scale, *sizes)
    dtype, (inputs, group_size) = _product_dtype(grad), sizes
    total = grad.new_zeros(*grad.shape[:-1], inputs, dtype=accumulator(grad.dtype))
    for rows in _tiles(weight, inputs):
        matrix = dequantized(weight[rows], scale[rows], inputs, group_size, dtype)
        total += grad[..., rows].to(dtype) @ matrix
    return total.to(grad.dtype)


def linear(
    kernels: Kernels, x: Tensor, weight: Tensor, scale: Tensor, bias: Any, *sizes: int
) -> Tensor:
    if x.dtype is torch.float64 or not (x.numel() and weight.numel()):
        return linear_in_tiles(x, weight, scale, bias, *sizes)
    (group_size, input_group_size), dtype = sizes, x.dtype
    if kernels.device == "cuda" and input_group_size:
        x, input_group_size = reference.rounded(x, input_group_size), 0
    y = x.new_empty(*x.shape[:-1], len(weight))
    bias = None if bias is None else (bias.float() if bias.itemsize > 4 else bias).contiguous()
    tensors = x.contiguous(), weight.contiguous(), scale.float().contiguous(), bias
    kernels.linear(*tensors, y, x.shape[-1], group_size, input_group_size)
    return y.to(dtype)
