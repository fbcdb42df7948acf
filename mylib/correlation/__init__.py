"""Cost volumes for optical flow, stereo, tracking and registration."""

from .local.ops import local_correlation
from .pyramid.modules import CorrBlock, CorrelationPyramid, CorrelationPyramid1d
from .sampler.modules import SpatialCorrelationSampler
from .sampler.ops import SpatialCorrelationSamplerFunction, spatial_correlation_sample
from .sampler.stereo import stereo_cost_volume
from .volume.ops import volume_lookup

__all__ = [
    "CorrBlock",
    "CorrelationPyramid",
    "CorrelationPyramid1d",
    "SpatialCorrelationSampler",
    "SpatialCorrelationSamplerFunction",
    "local_correlation",
    "spatial_correlation_sample",
    "stereo_cost_volume",
    "volume_lookup",
]
