"""The volume lookup in plain PyTorch: one gather and a blend, which also serves as the fallback."""

import torch
from torch import Tensor

from ..._core.checks import widened
from ..grids import clamped


class _Rows:
    """The 2 * radius + 2 rows of the volume that each pixel's window lies between."""

    def __init__(self, position: Tensor, radius: int, groups: int, depth: int) -> None:
        # Beyond these bounds every row is outside. NaN lands outside too, with a NaN fraction.
        at, lost = clamped(position[:, :, None], -radius - 2.0, depth + radius + 1)
        whole = at.detach().floor()
        rows = whole.long() + torch.arange(-radius, radius + 2, device=at.device).reshape(-1, 1, 1)
        self.fraction, self.inside = at - whole + lost, (rows >= 0) & (rows < depth)
        self.index = torch.where(self.inside, rows, 0).expand(-1, groups, -1, -1, -1)

    def of(self, volume: Tensor) -> Tensor:
        return torch.where(self.inside, widened(volume.gather(2, self.index)), 0.0)


def volume_lookup(volume: Tensor, position: Tensor, radius: int) -> Tensor:
    rows = _Rows(position, radius, volume.shape[1], volume.shape[2])
    values = rows.of(volume)
    blended = values[:, :, :-1] * (1 - rows.fraction) + values[:, :, 1:] * rows.fraction
    return blended.to(volume.dtype)


def volume_lookup_backward(grad: Tensor, position: Tensor, depth: int) -> Tensor:
    batch, groups, side, *sizes = grad.shape
    rows, wide = _Rows(position, side // 2, groups, depth), widened(grad)
    found = wide.new_zeros(batch, groups, depth, *sizes)
    for taps, weight in ((slice(None, -1), 1 - rows.fraction), (slice(1, None), rows.fraction)):
        shares = torch.where(rows.inside[:, :, taps], wide * weight, 0.0)
        found = found.scatter_add(2, rows.index[:, :, taps], shares)
    return found.to(grad.dtype)


def volume_lookup_position_backward(grad: Tensor, volume: Tensor, position: Tensor) -> Tensor:
    values = _Rows(position, grad.shape[2] // 2, volume.shape[1], volume.shape[2]).of(volume)
    return (widened(grad) * values.diff(dim=2)).sum((1, 2))[:, None]
