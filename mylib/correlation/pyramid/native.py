"""Runs the pyramid lookup as native kernels, which work in fp32 or fp64."""

from typing import Any

import torch
from torch import Tensor

from ..._build.loader import Kernels
from ..._core.autotune.autotuner import allows_tf32
from ..._core.checks import widened
from . import layout

_EXACT, _TF32, _HALF = range(3)  # As Operands in pyramid.h.


def _prepared(*tensors: Tensor) -> list[Tensor]:
    dense = [widened(tensor).contiguous() for tensor in tensors]
    # CUDA reads 16 bytes at a time.
    return [tensor.clone() if tensor.data_ptr() % 16 else tensor for tensor in dense]


def _shape(first: Tensor, sizes: tuple[Any, ...]) -> list[int]:
    return [*first.shape, *map(int, sizes)]


def _operands(kernels: Kernels, dtype: torch.dtype) -> int:
    if kernels.device != "cuda":
        return _EXACT
    if dtype is torch.float16:
        return _HALF
    return _TF32 if dtype is torch.bfloat16 or allows_tf32() else _EXACT


def lookup(
    kernels: Kernels,
    first: Tensor,
    pyramid: Tensor,
    coords: Tensor,
    *sizes: Any,
    widened_from: torch.dtype | None = None,
) -> Tensor:
    shape = layout.volume_shape(first, *sizes)
    if not first.numel():
        return first.new_zeros(shape)
    inputs = _prepared(first, pyramid, coords)
    volume = inputs[0].new_empty(shape)
    operands = _operands(kernels, widened_from or first.dtype)
    kernels.lookup(*inputs, volume, _shape(first, sizes), operands, widened_from is not None)
    return volume.to(first.dtype)


def lookup_coords_backward(
    kernels: Kernels, grad: Tensor, first: Tensor, pyramid: Tensor, coords: Tensor, *sizes: Any
) -> Tensor:
    if not first.numel():
        return coords.new_zeros(coords.shape)
    inputs = _prepared(grad, first, pyramid, coords)
    result = inputs[0].new_empty(coords.shape)
    kernels.lookup_coords_backward(*inputs, result, _shape(first, sizes))
    return result.to(coords.dtype)


def lookup_backward(
    kernels: Kernels, grad: Tensor, first: Tensor, pyramid: Tensor, coords: Tensor, *sizes: Any
) -> tuple[Tensor, Tensor]:
    if not first.numel():
        return first.new_zeros(first.shape), pyramid.new_zeros(pyramid.shape)
    dtype, shape = first.dtype, _shape(first, sizes)
    grad, first, pyramid, coords = _prepared(grad, first, pyramid, coords)
    grad_pyramid = pyramid.new_empty(pyramid.shape)
    if kernels.device == "cpu":
        grad_first = first.new_empty(first.shape)
        kernels.lookup_backward(grad, first, pyramid, coords, grad_first, grad_pyramid, shape)
        return grad_first.to(dtype), grad_pyramid.to(dtype)

    num_levels, radius, planar = sizes
    by_pixel = layout.blocked(first).transpose(1, 2).contiguous()
    windows = (first.shape[0], num_levels, by_pixel.shape[1])
    weights = first.new_empty(*windows, (2 * radius + 2) ** (1 + planar))
    cells, sums = first.new_empty(windows, dtype=torch.int64), torch.empty_like(by_pixel)
    kernels.lookup_first_backward(grad, pyramid, coords, weights, cells, sums, shape)
    cells, pixels = cells.sort(stable=True)
    kernels.lookup_pyramid_backward(
        weights, cells, pixels, *_prepared(by_pixel), grad_pyramid, shape
    )
    grad_first = layout.unblocked(sums.transpose(1, 2), first)
    return first.new_empty(first.shape, dtype=dtype).copy_(grad_first), grad_pyramid.to(dtype)


def stored_volume(first: Tensor, pyramid: Tensor, num_levels: int, planar: bool) -> Tensor:
    """Each pixel's products with all the points that it can reach, level after level."""
    if planar:
        return first.flatten(2).mT @ pyramid.transpose(2, 3).flatten(1, 2)[:, : first.shape[1]]
    # Pooling the finest level's products halves the multiplications.
    finest = layout.unblocked(pyramid[:, :, : first.shape[2:].numel()], first)
    parts = [first.permute(0, 2, 3, 1) @ finest.transpose(1, 2)]
    for level in layout.levels(first, num_levels, planar)[1:]:
        pairs = parts[-1][..., : 2 * level.width]
        parts.append(pairs[..., 0::2].add(pairs[..., 1::2]).mul_(0.5))
    return torch.cat(parts, 3)


def stored_lookup(
    kernels: Kernels, first: Tensor, stored: Tensor, coords: Tensor, *sizes: Any
) -> Tensor:
    volume = first.new_empty(layout.volume_shape(first, *sizes))
    kernels.stored_lookup(stored, coords.contiguous(), volume, _shape(first, sizes))
    return volume
