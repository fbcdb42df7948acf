"""Cost volumes for optical flow and stereo."""

from .modules import SpatialCorrelationSampler
from .ops import SpatialCorrelationSamplerFunction, spatial_correlation_sample

__all__ = [
    "SpatialCorrelationSampler",
    "SpatialCorrelationSamplerFunction",
    "spatial_correlation_sample",
]
