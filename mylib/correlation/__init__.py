"""Cost volumes for optical flow and stereo."""

from .pyramid.modules import CorrBlock, CorrelationPyramid, CorrelationPyramid1d
from .sampler.modules import SpatialCorrelationSampler
from .sampler.ops import SpatialCorrelationSamplerFunction, spatial_correlation_sample
from .sampler.stereo import stereo_cost_volume

__all__ = [
    "CorrBlock",
    "CorrelationPyramid",
    "CorrelationPyramid1d",
    "SpatialCorrelationSampler",
    "SpatialCorrelationSamplerFunction",
    "spatial_correlation_sample",
    "stereo_cost_volume",
]
