"""Ranges that leave out a batch's outliers. Each takes and gives (2, channels) finite ranges."""

import math

import torch
from torch import Tensor

from .. import ranges
from ..ops import fake_quantize

_BINS = 2048
# Factors on the range that are tried for the least error, and then again on the best of them.
_COARSE = tuple(0.85**n for n in range(16))
_FINE = (0.89, 0.93, 0.965, 1.0, 1.035, 1.07, 1.12)


def _rows(x: Tensor, axis: int | None) -> Tensor:
    """(channels, elements). What is not finite becomes zero, which is never rounded."""
    x = ranges.widened(x.detach()).nan_to_num(0, 0, 0)
    return x.reshape(1, -1) if axis is None else x.movedim(axis, 0).unsqueeze(-1).flatten(1)


def by_percentile(x: Tensor, axis: int | None, extremes: Tensor, percentile: float) -> Tensor:
    """Leaves `100 - percentile` percent of the values out at each end."""
    if not 50 < percentile <= 100:
        raise ValueError(f"percentile must be above 50 and at most 100, got {percentile}")
    rows = _rows(x, axis)
    count = math.floor(rows.shape[1] * (100 - percentile) / 100 + 1e-9) + 1
    low = rows.topk(count, largest=False, sorted=False).values.amax(1)
    high = rows.topk(count, sorted=False).values.amin(1)
    # Sparse data may be all zeros within the percentiles.
    return torch.stack(ranges.otherwise((low, high), (extremes[0], extremes[1])))


def _histogram(row: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """(1, bins) centres and counts, without the zeros, which have no error."""
    width = (high / _BINS - low / _BINS).clamp(min=2.0**-126)
    bins = (row[0] / width - low / width).clamp(0, _BINS - 1).long()
    counts = row.new_zeros(_BINS).scatter_add_(0, bins, (row[0] != 0).to(row.dtype))
    # Off centre by turns, or the bins would beat with steps of nearly their width.
    places = torch.arange(_BINS, dtype=row.dtype, device=row.device)
    return (low + (places + (places * 0.618034 + 0.5) % 1) * width)[None], counts[None]


def by_least_error(
    x: Tensor, axis: int | None, extremes: Tensor, quant_range: tuple[int, int]
) -> Tensor:
    """The part of the range in which rounding `x` has the least squared error."""
    values, counts = _rows(x, axis), None
    span = torch.stack(ranges.zero_if_empty((extremes[0], extremes[1])))
    if axis is None and values.shape[1] > 4 * _BINS:
        values, counts = _histogram(values, span[0], span[1])
    channels = values.shape[0]

    def errors(factors: Tensor) -> Tensor:
        """For (trials, channels) factors."""
        low, high = (span[:, None] * factors).flatten(1)
        scale, zero_point = ranges.qparams((low, high), *quant_range)
        tried = values.repeat(len(factors), 1)
        squares = fake_quantize(tried, scale, zero_point, *quant_range, 0).sub_(tried).square_()
        return (squares if counts is None else squares * counts).sum(1).view(-1, channels)

    best = torch.ones_like(span[0])
    for choices in (_COARSE, _FINE):
        # Multiplied on the device, which would have to wait for a copy from the host.
        factors = torch.stack([best * choice for choice in choices]).clamp(max=1)
        together = len(choices) if values.numel() <= 1 << 14 else 1
        found = torch.cat([errors(each) for each in factors.split(together)])
        best = factors.gather(0, found.argmin(0)[None])[0]
    return torch.where(extremes[0] <= extremes[1], span * best, extremes)
