"""The lookup as matrix products and `grid_sample`: the fallback, and the route to ONNX."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import widened
from ..._core.tracing import is_recording
from .. import grids
from . import layout, reference


def levels(first: Tensor, pyramid: Tensor, num_levels: int, planar: bool) -> Iterator[Tensor]:
    """Each level as (B, C, H, W)."""
    points = pyramid.transpose(2, 3).flatten(1, 2)[:, : first.shape[1]]
    for height, width, offset in layout.levels(first, num_levels, planar):
        level = points[:, :, offset : offset + height * width]
        yield level.reshape(first.shape[0], first.shape[1], height, width)


def all_pairs(first: Tensor, level: Tensor, planar: bool) -> Tensor:
    """(B, H * W, points) of one level, or without `planar` (B, H, W, the row's points)."""
    first = first * reference.scale_of(first)
    if planar:
        return first.flatten(2).transpose(1, 2) @ level.flatten(2)
    return first.permute(0, 2, 3, 1) @ level.transpose(1, 2)


class Volumes:
    """The stored correlations of some rows of `first` with every level, and lookups in them."""

    def __init__(
        self,
        first: Tensor,
        pyramid: Tensor,
        num_levels: int,
        radius: int,
        planar: bool,
        rows: Any = slice(None),
    ) -> None:
        steps = torch.arange(-radius, radius + 1, device=first.device).to(first.dtype)
        axes = torch.meshgrid(steps, steps if planar else steps[:1] * 0, indexing="ij")
        window = torch.stack(axes, 2).flatten(0, 1)
        self._planar, self._taps = planar, (2 * radius + 1) ** (1 + planar)
        self._levels: list[tuple[Tensor, Tensor, Tensor]] = []
        for number, level in enumerate(levels(first, pyramid, num_levels, planar)):
            pairs = all_pairs(first[:, :, rows], level if planar else level[:, :, rows], planar)
            if not is_recording() and level.numel() == 0:
                volume = pairs.new_zeros(pairs.shape[:-1].numel(), 1, 1, 1)
            else:
                volume = pairs.reshape(-1, 1, level.shape[2] if planar else 1, level.shape[3])
            extent = grids.extent(volume, 2)
            # Spelled out for every tap, since broadcasting along (x, y) is many times slower.
            gain = (2 / 2**number / extent).repeat(self._taps)
            shift = (2 * window + 1) / extent - 1
            self._levels.append((volume, gain, shift.flatten()))

    def __call__(self, coords: Tensor) -> Tensor:
        if not self._planar:
            coords = torch.cat([coords[:, :1], torch.zeros_like(coords[:, :1])], 1)
        coords, poison = grids.tamed(coords.permute(0, 2, 3, 1))
        centres = coords.reshape(-1, 2).repeat(1, self._taps)
        windows = [
            functional.grid_sample(
                volume, (centres * gain + shift).reshape(-1, 1, self._taps, 2), align_corners=False
            )
            for volume, gain, shift in self._levels
        ]
        found = torch.cat(windows, 1).reshape(*coords.shape[:3], -1) + poison.sum(3, keepdim=True)
        return found.permute(0, 3, 1, 2).contiguous()


def _row_tiles(first: Tensor, pyramid: Tensor, planar: bool) -> list[slice]:
    each_pixel = pyramid.shape[2] // (1 if planar else first.shape[2])
    return grids.tiles(first.shape[2], 4 * first.shape[0] * first.shape[3] * each_pixel)


def lookup(first: Tensor, pyramid: Tensor, coords: Tensor, *sizes: Any) -> Tensor:
    """For volumes too large to store: a few rows of pixels at a time."""
    if not is_recording() and first.numel() == 0:
        return reference.lookup(first, pyramid, coords, *sizes)
    wide, pyramid, coords = widened(first), widened(pyramid), widened(coords)
    parts = [
        Volumes(wide, pyramid, *sizes, rows)(coords[:, :, rows])  # type: ignore[call-arg]
        for rows in _row_tiles(first, pyramid, sizes[2])
    ]
    return grids.joined(parts, 2).to(first.dtype)
