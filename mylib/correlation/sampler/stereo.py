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

    Raises:
        TypeError: If the features are not floating-point tensors of one dtype, or a size is no int.
        ValueError: If they differ in shape or device or are not 4-D, `max_disparity` is out of
            range, or `groups` does not divide C.

    Example:
        >>> left, right = torch.randn(2, 1, 16, 24, 32)
        >>> stereo_cost_volume(left, right, 12, groups=4).shape
        torch.Size([1, 4, 12, 24, 32])
    """
    disparities = checks.as_integer("max_disparity", max_disparity)
    return stereo_volume(left, right, disparities, checks.as_integer("groups", groups))
