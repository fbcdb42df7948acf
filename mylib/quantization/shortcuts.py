"""Holds the kernel calls that no operator makes to the self-check."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._build.loader import Kernels
from .._core.checks import widened
from .._core.selfcheck import Normal, Shortcut
from . import native, ranges, reference

_QUANT_RANGE = -4, 11


def _by_numbers(x: Tensor, scale: float, zero_point: float) -> Tensor:
    qparams = widened(x).new_tensor([scale]), widened(x).new_tensor([zero_point])
    return reference.fake_quantize(x, *qparams, *_QUANT_RANGE, None)[0]


Shortcut(
    "fake_quantize_by_numbers",
    "quantization",
    samples=lambda normal: [(normal(3, 5, 37), 0.3, 2.0)],
    native=lambda own, x, scale, zero: native.per_tensor(own, x, None, scale, zero, *_QUANT_RANGE),
    reference=_by_numbers,
)


def _observer_samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    """A moving average of the whole tensor's range, and a hull for each channel."""
    for axis, channels, fraction in ((None, 1, 0.25), (1, 5, -1.0)):
        low, high = widened(normal(2, channels)).abs() * 3
        yield normal(3, 5, 37), -low, high, axis, fraction


def _observe_natively(kernels: Kernels, x: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    low, high, axis, fraction = rest
    state = low.clone(), high.clone(), low.new_zeros(2), low.new_zeros((), dtype=torch.bool)
    result, _ = native.fit_and_quantize(kernels, x, None, _QUANT_RANGE, axis, state, True, fraction)
    return result, *state[:3]


def _observe(
    x: Tensor, low: Tensor, high: Tensor, axis: Any, fraction: float
) -> tuple[Tensor, ...]:
    own = reference.finite_range(x, axis)
    span = ranges.moved((low, high), (own[0], own[1]), fraction)
    result = reference.fake_quantize(x, *ranges.qparams(span, *_QUANT_RANGE), *_QUANT_RANGE, axis)[
        0
    ]
    return result, *span, low.new_tensor([1, -1])


Shortcut("observe_and_quantize", "quantization", _observer_samples, _observe_natively, _observe)
