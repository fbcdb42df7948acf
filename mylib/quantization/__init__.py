"""Straight-through estimators and fake quantization."""

from . import shortcuts as shortcuts
from .calibration import calibrate
from .estimators import (
    STEFunction,
    StraightThroughEstimator,
    binarize_ste,
    ceil_ste,
    clamp_ste,
    floor_ste,
    round_ste,
    sign_ste,
)
from .fake_quant.modules import FakeQuantize
from .loading import load_quantized
from .models.convert import convert_qat
from .models.prepare import prepare_qat
from .one_call import quantize
from .ops import fake_quantize

__all__ = [
    "FakeQuantize",
    "STEFunction",
    "StraightThroughEstimator",
    "binarize_ste",
    "calibrate",
    "ceil_ste",
    "clamp_ste",
    "convert_qat",
    "fake_quantize",
    "floor_ste",
    "load_quantized",
    "prepare_qat",
    "quantize",
    "round_ste",
    "sign_ste",
]
