"""Lays tensors out as (outer, channels, inner) and calls the widening kernels."""

import math

import torch
from torch import Tensor

from ..._build.loader import Kernels
from ..._core.checks import accumulator

# How the bias gradient is split for summing: the length of a plane's piece, the fewest rows in a
# part, and the most parts that rows make on each kind of device.
_PIECE = 4096
_MIN_ROWS = 32
_MAX_PARTS = {"cpu": 64, "cuda": 2048}


def _strides(shape: list[int], dim: int) -> list[int]:
    """The strides of a tensor whose axis `dim` is innermost."""
    strides, step = [1] * len(shape), shape[dim]
    for axis in range(len(shape) - 1, -1, -1):
        if axis != dim:
            strides[axis], step = step, step * shape[axis]
    return strides


def allocate(like: Tensor, dim: int, channels: int) -> Tensor:
    """An empty tensor with other channels than `like`, which are innermost if they are there."""
    shape = list(like.shape)
    shape[dim] = channels
    if like.stride(dim) == 1 and math.prod(shape[dim + 1 :]) > 1:
        return like.new_empty_strided(shape, _strides(shape, dim))
    return like.new_empty(shape)


def _laid_out(tensor: Tensor, dim: int) -> tuple[Tensor, int, int]:
    """The tensor in the order of `allocate`, with its outer and inner sizes."""
    shape = list(tensor.shape)
    outer, inner = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    if inner <= 1 or tensor.stride(dim) != 1:
        return tensor.contiguous(), outer, inner
    if dim != 1 or not tensor.is_contiguous(memory_format=torch.channels_last):
        tensor = tensor.movedim(dim, -1).contiguous()
    return tensor, outer * inner, 1


def _workspace(kernels: Kernels, mask: Tensor) -> Tensor | None:
    # On the CPU, a small tensor beside each output can stop glibc from reusing the output's block.
    return None if kernels.device == "cpu" else mask.new_empty(mask.shape, dtype=torch.int32)


def widen_channels(
    kernels: Kernels, input: Tensor, mask: Tensor, bias: Tensor | None, dim: int, prune_bias: bool
) -> Tensor:
    channels, kept = mask.size(0), input.size(dim)
    output = allocate(input, dim, channels)
    if output.numel() > 0:
        input, outer, inner = _laid_out(input, dim)
        bias = None if bias is None else bias.contiguous()
        source = _workspace(kernels, mask)
        kernels.widen_channels(
            input, mask.contiguous(), bias, output, source, outer, kept, inner, prune_bias
        )
    return output


def narrow_channels(
    kernels: Kernels, grad: Tensor, mask: Tensor, dim: int, kept: int, prune_bias: bool
) -> tuple[Tensor, Tensor]:
    channels = mask.size(0)
    grad_input = allocate(grad, dim, kept)
    if grad.numel() == 0:
        return grad_input, grad.new_zeros(channels)
    grad, outer, inner = _laid_out(grad, dim)
    if inner == 1:
        span = max(_MIN_ROWS, math.ceil(outer / _MAX_PARTS[kernels.device]))
        parts = math.ceil(outer / span)
    else:
        span, parts = _PIECE, outer * math.ceil(inner / _PIECE)
    results = grad_input, grad.new_empty(channels)
    source = _workspace(kernels, mask)
    sums = grad.new_empty(parts, channels, dtype=accumulator(grad.dtype))
    kernels.narrow_channels(
        grad, mask.contiguous(), *results, source, sums, outer, kept, inner, span, prune_bias
    )
    return results
