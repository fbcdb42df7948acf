"""Ranges as (low, high) tensors with a value for each channel. TorchScript compiles all of this."""

import torch
from torch import Tensor

Range = tuple[Tensor, Tensor]


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def is_real(low: Tensor, high: Tensor) -> Tensor:
    """Where the range holds more than zero. Any other says nothing about a scale."""
    return low.clamp(max=0) < high.clamp(min=0)


def otherwise(first: Range, second: Range) -> Range:
    """`first` where it is real, and `second` elsewhere."""
    real = is_real(first[0], first[1])
    return torch.where(real, first[0], second[0]), torch.where(real, first[1], second[1])


def settled(span: Range) -> Range:
    """With zeros wherever it is not real, so that an average cannot turn it into NaN."""
    return otherwise(span, (torch.zeros_like(span[0]), torch.zeros_like(span[1])))


def moved(old: Range, new: Range, share: float) -> Range:
    """`old` after a batch with the range `new`, which is (inf, -inf) where nothing was finite."""
    real, seen = is_real(old[0], old[1]), new[0] <= new[1]
    low = torch.where(real, old[0] * (1 - share) + new[0] * share, new[0])
    high = torch.where(real, old[1] * (1 - share) + new[1] * share, new[1])
    return torch.where(seen, low, old[0]), torch.where(seen, high, old[1])


def undiluted(low: Tensor, high: Tensor, observed: Tensor) -> Range:
    """The range without the share of initial zeros that an average of modules has mixed in.

    `observed` is (w, -w) for the share w that comes from data. Any other pair counts as 1: loaders
    leave zeros or uninitialised memory there when a checkpoint of mylib 0.1 lacks the entry.
    """
    share = widened(observed[:1])
    share = torch.where((share > 0) & (share < 1) & (observed[1:] == -observed[:1]), share, 1.0)
    return low / share, high / share
