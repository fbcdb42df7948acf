"""Runs the pyramid lookup as native kernels, which work in fp32 or fp64."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..._build.loader import Kernels
from ..._core.autotune.autotuner import allows_tf32
from ..._core.checks import widened
from . import layout
from .ordering import PixelOrder, is_scattered

_EXACT, _TF32, _HALF = range(3)  # As Operands in pyramid.h.
_STORED_MARGIN = 128  # As kStoredMargin there.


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


def _order(kernels: Kernels, coords: Tensor, planar: bool) -> PixelOrder | None:
    serves = kernels.device == "cpu" and planar and is_scattered(coords)
    return PixelOrder(coords) if serves else None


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
    dtype, operands = first.dtype, _operands(kernels, widened_from or first.dtype)
    first, pyramid, coords = _prepared(first, pyramid, coords)
    if order := _order(kernels, coords, sizes[2]):
        first, coords = order.sorted(first), order.sorted(coords)
    volume, widens = first.new_empty(shape), widened_from is not None
    kernels.lookup(first, pyramid, coords, volume, _shape(first, sizes), operands, widens)
    return (order.restored(volume) if order else volume).to(dtype)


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
        if order := _order(kernels, coords, sizes[2]):
            grad, first, coords = map(order.sorted, (grad, first, coords))
        grad_first = first.new_empty(first.shape)
        kernels.lookup_backward(grad, first, pyramid, coords, grad_first, grad_pyramid, shape)
        grad_first = order.restored(grad_first) if order else grad_first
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


def stored_volume(first: Tensor, pyramid: Tensor, num_levels: int) -> Tensor:
    """For the 1-D form: each pixel's products with its own row, as pyramid.h lays them out."""
    batch, _, height, width = first.shape
    widths = [level.width for level in layout.levels(first, num_levels, False)]
    sizes = [batch * height * width * each for each in widths]
    stored = first.new_empty(sum(sizes) + 2 * _STORED_MARGIN)
    parts = stored[_STORED_MARGIN:-_STORED_MARGIN].split(sizes)
    levels = [part.view(batch, height, width, n) for part, n in zip(parts, widths, strict=True)]
    finest = layout.unblocked(pyramid[:, :, : height * width], first)
    for left, right, products in zip(first, finest, levels[0], strict=True):
        torch.bmm(left.permute(1, 2, 0), right.transpose(0, 1), out=products)
    # Pooling the finest level's products halves the multiplications.
    for finer, level in itertools.pairwise(levels):
        pairs = finer[..., : 2 * level.shape[3]]
        torch.add(pairs[..., 0::2], pairs[..., 1::2], out=level).mul_(0.5)
    return stored


def stored_lookup(
    kernels: Kernels, first: Tensor, stored: Tensor, coords: Tensor, *sizes: Any
) -> Tensor:
    volume = first.new_empty(layout.volume_shape(first, *sizes))
    kernels.stored_lookup(stored, coords.contiguous(), volume, _shape(first, sizes))
    return volume
