"""The sampler as a module."""

import torch
from torch import Tensor, nn

from . import geometry
from .geometry import Pair
from .ops import spatial_correlation_sample


class SpatialCorrelationSampler(nn.Module):
    """`spatial_correlation_sample` as a module: two (B, C, H, W) in, (B, Ph, Pw, Oh, Ow) out."""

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
