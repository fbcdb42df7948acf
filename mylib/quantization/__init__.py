"""Straight-through estimators and fake quantization."""

from .estimators import (
    STEFunction,
    binarize_ste,
    ceil_ste,
    clamp_ste,
    floor_ste,
    round_ste,
    sign_ste,
)
from .modules import FakeQuantize, StraightThroughEstimator
from .ops import fake_quantize

__all__ = [
    "FakeQuantize",
    "STEFunction",
    "StraightThroughEstimator",
    "binarize_ste",
    "ceil_ste",
    "clamp_ste",
    "fake_quantize",
    "floor_ste",
    "round_ste",
    "sign_ste",
]
