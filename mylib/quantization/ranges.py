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


def zero_if_empty(span: Range) -> Range:
    """With zeros wherever it is not real, so that an average cannot turn it into NaN."""
    return otherwise(span, (torch.zeros_like(span[0]), torch.zeros_like(span[1])))


def moved(old: Range, new: Range, fraction: float) -> Range:
    """`old` after a batch with the range `new`, which is (inf, -inf) where nothing was finite.

    The batch has a `fraction` in an average. With a negative one, the result is the hull of both.
    """
    if fraction < 0:
        return _where_seen(old, new, (torch.minimum(old[0], new[0]), torch.maximum(old[1], new[1])))
    low, high = (
        old[0] * (1 - fraction) + new[0] * fraction,
        old[1] * (1 - fraction) + new[1] * fraction,
    )
    return _where_seen(old, new, (low, high))


def averaged(old: Range, new: Range, fraction: Tensor) -> Range:
    low, high = (
        old[0] * (1 - fraction) + new[0] * fraction,
        old[1] * (1 - fraction) + new[1] * fraction,
    )
    return _where_seen(old, new, (low, high))


def _where_seen(old: Range, new: Range, both: Range) -> Range:
    real, seen = is_real(old[0], old[1]), new[0] <= new[1]
    low, high = torch.where(real, both[0], new[0]), torch.where(real, both[1], new[1])
    return torch.where(seen, low, old[0]), torch.where(seen, high, old[1])


def steps(span: Range, quant_min: int, quant_max: int) -> Range:
    """The scale and the unrounded zero point. A negative `quant_min` means symmetric."""
    # Zero is always exact. Dividing first keeps the widest ranges finite.
    below, above = -widened(span[0]).clamp(max=0), widened(span[1]).clamp(min=0)
    if quant_min < 0:
        scale = torch.maximum(below / -quant_min, above / quant_max)
    else:
        scale = below / quant_max + above / quant_max
    scale = torch.where(scale > 0, scale, 1.0)
    return scale, torch.zeros_like(scale) if quant_min < 0 else below / scale


def bounded(scale: Tensor, zero_point: Tensor, quant_min: int, quant_max: int) -> Range:
    """With a scale that is a normal float32, and a zero point within range."""
    return scale.clamp(2.0**-126, 3.4028234663852886e38), zero_point.clamp(quant_min, quant_max)


def qparams(span: Range, quant_min: int, quant_max: int) -> Range:
    scale, zero_point = steps(span, quant_min, quant_max)
    return bounded(scale, zero_point.round(), quant_min, quant_max)


def debiased(low: Tensor, high: Tensor, observed: Tensor) -> Range:
    """The range without the fraction of initial zeros that an average of modules has mixed in.

    `observed` is (w, -w) for the fraction w that comes from data. Any other pair counts as 1:
    loaders leave zeros or uninitialised memory there when a checkpoint of 0.1 lacks the entry.
    """
    fraction = widened(observed[:1])
    fraction = torch.where(
        (fraction > 0) & (fraction < 1) & (observed[1:] == -observed[:1]), fraction, 1.0
    )
    return low / fraction, high / fraction
