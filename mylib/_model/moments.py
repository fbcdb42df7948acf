"""Turning a layer's call into the rows of a least-squares problem, and summing their products."""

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
    """Sums of x, y, x'x and x'y, for each group of a layer. x is (groups, rows, features).

    They are taken about `origin`, so that large means do not swamp the covariances in float32.
    """

    def __init__(self, origin: Tensor, outputs: int) -> None:
        groups, _, features = origin.shape
        self.origin, self.rows, self.count = origin, 0, 0.0
        self.x, self.y = torch.zeros_like(origin), origin.new_zeros(groups, 1, outputs)
        self.xx = origin.new_zeros(groups, features, features)
        self.xy = origin.new_zeros(groups, features, outputs)

    def add(self, x: Tensor, y: Tensor, weights: Tensor) -> None:
        roots = weights.sqrt()[:, None]
        x, y = (x - self.origin).mul_(roots), y * roots
        self.rows, self.count = self.rows + len(weights), self.count + float(weights.sum())
        self.x += roots.T @ x
        self.y += roots.T @ y
        self.xy.baddbmm_(x.mT, y)
        # Only the blocks on and below the diagonal.
        step = max(256, -(-x.size(2) // 6))
        for start in range(0, x.size(2), step):
            end = start + step
            self.xx[:, start:end, :end].baddbmm_(x[..., start:end].mT, x[..., :end])

    def products(self) -> Tensor:
        """x'x about the origin."""
        return self.xx.tril().add_(self.xx.tril(-1).mT)

    def means(self) -> tuple[Tensor, Tensor]:
        count = self.count or 1
        return precise(self.origin) + precise(self.x) / count, precise(self.y) / count

    def about(self, x_centre: Tensor, y_centre: Tensor) -> tuple[Tensor, Tensor]:
        """Return x'x and x'y in float64, after these centres are taken off each row."""
        x, y, shift = precise(self.x), precise(self.y), x_centre - precise(self.origin)
        xx = precise(self.products())
        moved = x - self.count * shift
        xx.baddbmm_(torch.cat([moved, shift], 1).mT, torch.cat([shift, x], 1), alpha=-1)
        return xx, precise(self.xy) - shift.mT * y - moved.mT * y_centre


def precise(tensor: Tensor) -> Tensor:
    """In float64, which Apple's GPUs lack."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()
