"""The group-wise stereo volume."""

from torch import Tensor

from ..._core import checks
from ..._core.functions import unscriptable
from .ops import stereo_volume


@unscriptable
def stereo_cost_volume(left: Tensor, right: Tensor, max_disparity: int, groups: int = 1) -> Tensor:
    """The mean over each group's channels of `left[..., x] * right[..., x - d]`, and 0 where x < d.

    Args:
        left: (B, C, H, W) features.
        right: (B, C, H, W) features, of the same dtype and device.
        max_disparity: How many disparities there are: d runs from 0 to one below this.
        groups: How many equal groups the channels form.

    Returns:
        (B, groups, max_disparity, H, W)
    """
    disparities = checks.as_integer("max_disparity", max_disparity)
    return stereo_volume(left, right, disparities, checks.as_integer("groups", groups))
