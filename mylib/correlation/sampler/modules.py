"""The sampler as a module."""

import torch
from torch import Tensor, nn

from . import geometry
from .geometry import Pair
from .ops import spatial_correlation_sample


class SpatialCorrelationSampler(nn.Module):
    """`spatial_correlation_sample` as a module: two (B, C, H, W) in, (B, Ph, Pw, Oh, Ow) out.

    Each argument is an int or an (h, w) pair.

    Args:
        kernel_size: The window that is summed over.
        patch_size: How many shifts are tried: Ph and Pw.
        stride: The distance between windows of the first input.
        padding: How far windows may start outside the image.
        dilation: The distance between a window's pixels.
        dilation_patch: The length of one step of shift.

    Raises:
        TypeError: If an argument holds anything but ints.
        ValueError: If one is out of range. A call raises as `spatial_correlation_sample` does.

    Example:
        >>> flownet = SpatialCorrelationSampler(patch_size=21, dilation_patch=2)
        >>> flownet(*torch.randn(2, 1, 16, 24, 32)).shape
        torch.Size([1, 21, 21, 24, 32])
    """

    def __init__(
        self,
        kernel_size: Pair = 1,
        patch_size: Pair = 1,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        dilation_patch: Pair = 1,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.patch_size = patch_size
        self.stride = stride
        self.padding = padding
        self.dilation = dilation
        self.dilation_patch = dilation_patch
        geometry.check(geometry.as_pairs(*self._parameter_values()))

    def _parameter_values(self) -> list[Pair]:
        return [getattr(self, name) for name in geometry.NAMES]

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return spatial_correlation_sample(input1, input2, *self._parameter_values())
        else:
            kernel, patch, stride, padding, dilation, step = self._scripted_pairs
            arguments = input1, input2, kernel, patch, stride, padding, dilation, step
            return torch.ops.mylib.spatial_correlation(*arguments)

    def __prepare_scriptable__(self) -> "SpatialCorrelationSampler":
        self._scripted_pairs = list(map(list, geometry.as_pairs(*self._parameter_values())))
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in geometry.NAMES)
