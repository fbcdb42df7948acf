"""Reorders pixels whose windows are scattered, so that the CPU's kernels see smooth flow.

The kernels share work within each 4 x 4 tile of pixels. Coordinates are absolute, so a pixel's
result is the same wherever that pixel lies.
"""

import torch
from torch import Tensor

_TILE = 4  # As PixelTile in pixel_tile.h.


def is_scattered(coords: Tensor) -> bool:
    """Whether neighbours' windows are mostly too far apart for the kernels to share their work."""
    sample = coords[:, :, ::_TILE]
    return bool((sample[..., 1:] - sample[..., :-1]).abs().gt(_TILE).float().mean() > 0.25)


def _along_bands(x: Tensor, y: Tensor, width: int) -> Tensor:
    """The order of points along bands one tile high, which run right and left by turns."""
    band = y.div(_TILE).floor()
    return (band * (width + 1) + torch.where(band % 2 == 0, x, width - x)).argsort(stable=True)


class PixelOrder:
    """Moves the pixels of (B, C, H, W) maps there and back."""

    def __init__(self, coords: Tensor) -> None:
        batch, _, height, width = coords.shape
        x, y = coords.flatten(2).nan_to_num().unbind(1)
        by_window = _along_bands(x.clamp(0, width), y.clamp(0, height), width)
        pixels = torch.arange(height * width, device=coords.device)
        by_tile = _along_bands(pixels % width, pixels // width, width).expand(batch, -1)
        self._source = torch.empty_like(by_window).scatter_(1, by_tile, by_window)
        self._target = torch.empty_like(by_window).scatter_(1, by_window, by_tile)

    def sorted(self, maps: Tensor) -> Tensor:
        return _gathered(maps, self._source)

    def restored(self, maps: Tensor) -> Tensor:
        return _gathered(maps, self._target)


def _gathered(maps: Tensor, pixels: Tensor) -> Tensor:
    result = maps.new_empty(maps.shape)
    planes = maps.flatten(2)
    torch.gather(planes, 2, pixels[:, None].expand_as(planes), out=result.flatten(2))
    return result
