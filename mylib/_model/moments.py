"""Turning a layer's call into the rows of a least-squares problem, and summing their products."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Window(NamedTuple):
    """Which inputs a convolution reads for each output."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool

    @classmethod
    def of(cls, given: dict[str, Any], transposed: bool) -> "Window":
        kernel = tuple(given["weight"].shape[2:])

        def per_axis(value: Any) -> tuple[int, ...]:
            values = (value,) if isinstance(value, int) else tuple(value)
            return values * (len(kernel) // len(values))

        dilation, padding = per_axis(given.get("dilation", 1)), given.get("padding", 0)
        if isinstance(padding, str):
            reaches = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
            padding = [reach // 2 if padding == "same" else 0 for reach in reaches]
        stride = per_axis(given.get("stride", 1))
        return cls(kernel, stride, per_axis(padding), dilation, transposed)

    def patches(self, x: Tensor, output_space: tuple[int, ...], rows: Tensor) -> Tensor:
        """The inputs behind these outputs, as (rows, channels * kernel), without unfolding all."""
        sample, *places = torch.unravel_index(rows, (len(x), *output_space))
        taps = torch.unravel_index(
            torch.arange(math.prod(self.kernel), device=x.device), self.kernel
        )
        inside, sources = torch.ones((), dtype=torch.bool, device=x.device), []
        for axis, (place, tap) in enumerate(zip(places, taps, strict=True)):
            stride, offset = self.stride[axis], tap * self.dilation[axis] - self.padding[axis]
            if self.transposed:
                spread = place[:, None] - offset
                source, inside = spread // stride, inside & (spread % stride == 0)
            else:
                source = place[:, None] * stride + offset
            sources.append(source.clamp(0, x.size(axis + 2) - 1))
            inside = inside & (sources[-1] == source)
        gathered = x.movedim(1, -1)[(sample[:, None], *sources)]
        return gathered.masked_fill_(~inside[..., None], 0).transpose(1, 2).flatten(1)


class Moments:
    """Sums of x and x'x, for each group of a layer. x is (groups, rows, features).

    They are taken about `origin`, so that large means do not swamp the covariances in float32.
    """

    def __init__(self, origin: Tensor) -> None:
        groups, _, features = origin.shape
        self.origin, self.rows, self.count = origin, 0, 0.0
        self.x, self.xx = torch.zeros_like(origin), origin.new_zeros(groups, features, features)

    def holding(self, xx: Tensor) -> "Moments":
        """A copy with this in the place of its large tensor, which may wait elsewhere."""
        other = copy.copy(self)
        other.xx = xx
        return other

    def add(self, x: Tensor, weights: Tensor) -> None:
        roots = weights.sqrt()[:, None]
        x = (x - self.origin).mul_(roots)
        self.rows, self.count = self.rows + len(weights), self.count + float(weights.sum())
        self.x += roots.T @ x
        # Only the blocks on and below the diagonal.
        step = max(256, -(-x.size(2) // 6))
        for start in range(0, x.size(2), step):
            end = start + step
            self.xx[:, start:end, :end].baddbmm_(x[..., start:end].mT, x[..., :end])

    def products(self) -> Tensor:
        """x'x about the origin."""
        return self.xx.tril().add_(self.xx.tril(-1).mT)

    def about(self, centre: Tensor) -> Tensor:
        """x'x in the dtype of `centre`, after that is taken off each row."""
        x, shift = self.x.to(centre), centre - self.origin.to(centre)
        left, right = torch.cat([x - self.count * shift, shift], 1), torch.cat([shift, x], 1)
        return self.products().to(centre).baddbmm_(left.mT, right, alpha=-1)


def precise(tensor: Tensor) -> Tensor:
    """In float64, which Apple's GPUs lack."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()
