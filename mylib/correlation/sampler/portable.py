"""The sampler and the stereo volume as one batch of matrix products: the route to ONNX.

A block of pixels meets every column that any of its shifts reaches, and the wanted pairs are then
picked out. So the number of operators does not depend on the number of shifts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import widened
from ..._core.tracing import is_recording
from .. import grids
from . import reference
from .geometry import axes

_BLOCK = 16


def _inside(image: Tensor, dim: int, shifts: range) -> Tensor:
    """(shifts, size): whether each shifted position is in the image."""
    places = torch.arange(image.shape[dim], device=image.device)
    moved = (
        places + torch.arange(shifts.start, shifts.stop, shifts.step, device=image.device)[:, None]
    )
    return (moved >= 0) & (moved < image.shape[dim])


def _products(first: Tensor, second: Tensor, down: range, across: range) -> Tensor:
    """(B, shifts down, shifts across, H, W). Both ranges ascend, and reach zero or around it."""
    batch, channels, height, width = first.shape
    blocks, span = (width + _BLOCK - 1) // _BLOCK, _BLOCK + across[-1] - across[0]
    spare = blocks * _BLOCK - width

    def counting(count: int, step: int = 1) -> Tensor:
        return torch.arange(count, device=first.device) * step

    own = (
        pad(first, (0, spare)).permute(0, 2, 3, 1).reshape(batch, height, blocks, _BLOCK, channels)
    )
    padded = pad(second, (-across[0], spare + across[-1], -down[0], down[-1]))
    points = padded.permute(0, 2, 3, 1).reshape(batch, -1, channels)
    rows = (counting(height)[:, None] + counting(len(down), down.step)) * padded.shape[3]
    columns = counting(blocks, _BLOCK)[:, None] + counting(span)
    pixels = counting(_BLOCK, len(down) * span + 1)[:, None, None]
    wanted = pixels + counting(len(down), span)[:, None] + counting(len(across), across.step)
    parts = []
    for part in grids.tiles(height, 16 * batch * blocks * len(down) * span * (channels + _BLOCK)):
        index = rows[part, None, :, None] + columns[:, None]
        others = points.index_select(1, index.flatten()).reshape(
            batch, -1, blocks, len(down) * span, channels
        )
        pairs = (own[:, part] @ others.transpose(3, 4)).flatten(3).index_select(3, wanted.flatten())
        pairs = pairs.reshape(batch, -1, blocks * _BLOCK, len(down), len(across))
        parts.append(pairs[:, :, :width].permute(0, 3, 4, 1, 2))
    # Masked as well as padded, because infinity times zero is NaN.
    inside = _inside(first, 2, down)[:, None, :, None] & _inside(first, 3, across)[:, None]
    return torch.where(inside, grids.joined(parts, 3), 0.0)


def _is_empty(image: Tensor) -> bool:
    return not is_recording() and image.numel() == 0


def sample(input1: Tensor, input2: Tensor, *parameters: Sequence[int]) -> Tensor:
    y, x = axes(parameters)
    # Far apart, the shifts would share no columns, and padding for them could be huge.
    if _is_empty(input1) or max(y.patch_dilation, x.patch_dilation) > _BLOCK:
        return reference.sample(input1, input2, *parameters)
    if not is_recording() and y.stride * x.stride > y.kernel * x.kernel:  # Most pixels are unread.
        return reference.sample(input1, input2, *parameters)
    down, across = (
        range(a.first_shift, a.first_shift + a.patch * a.patch_dilation, a.patch_dilation)
        for a in (y, x)
    )
    products = _products(widened(input1), widened(input2), down, across)
    return reference.box_sum(products, y, x).to(input1.dtype)


def stereo(left: Tensor, right: Tensor, disparities: int, groups: int) -> Tensor:
    # With few channels in a group, a pass for each disparity is quicker than matrix products.
    if not is_recording():
        return reference.stereo(left, right, disparities, groups)
    first, second = (
        reference.grouped(widened(each), groups).flatten(0, 1) for each in (left, right)
    )
    products = _products(first, second, range(1), range(1 - disparities, 1))[:, 0].flip(1)
    shape = (left.shape[0], groups, disparities, *left.shape[2:])
    return (products / first.shape[1]).reshape(shape).to(left.dtype)
