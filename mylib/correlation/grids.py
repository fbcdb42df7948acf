"""What the routes through torch's own operators share."""

from typing import Any

import torch
from torch import Tensor

from .._core.tracing import is_recording

# What one tile's largest temporary may take.
TILE_BYTES = 32 << 20


def tiles(count: int, bytes_each: int) -> list[slice]:
    """Runs of `count` items that bound memory. A graph gets one, which serves any size."""
    if is_recording():
        return [slice(None)]
    size = max(1, TILE_BYTES // max(1, bytes_each))
    return [slice(start, start + size) for start in range(0, max(1, count), size)]


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def extent(maps: Tensor, axes: int) -> Tensor:
    """The last sizes of `maps` as (x, y, z), in a form that stays variable in a graph."""
    return torch.stack([maps.new_ones(()) * maps.shape[-1 - axis] for axis in range(axes)])


def clamped(positions: Tensor, low: float, high: Any) -> tuple[Tensor, Tensor]:
    """Positions within bounds, with `low` for NaN, and zeros that are NaN where those were."""
    # NaN goes first: runtimes differ on its clamp, and OpenVINO miscompiles a test after one.
    lost = positions.isnan()
    inside = torch.where(lost, low, positions).clamp(min=low).minimum(positions.new_ones(()) * high)
    return inside, torch.where(lost, positions, 0.0).detach()


def tamed(positions: Tensor) -> tuple[Tensor, Tensor]:
    """Positions that `grid_sample` can take, and zeros that are NaN where those were."""
    return clamped(positions, -(2.0**26), 2.0**26)
