"""Where a FakeQuantize's range comes from. The module holds all state, so that it is in tensors."""

from typing import Any

from torch import Tensor

from .. import ranges
from ..ranges import Range
from . import clipping


class Observer:
    holds_range = True
    # Whether it leaves outliers out. It then counts its batches, and has no fused kernel.
    clips = False
    # Whether an `nn.Parameter` gets its present range.
    follows_parameters = False

    def batch_range(self, module: Any, x: Tensor, axis: int | None, extremes: Tensor) -> Tensor:
        """The (2, channels) range that `x` suggests."""
        return extremes

    def momentum(self, module: Any) -> float:
        """As `ranges.moved` takes it. A learnable range stays, unless it is being calibrated."""
        return 0.0 if module.learnable and not module._observes_in_eval else float(module.momentum)

    def updated(self, module: Any, old: Range, new: Range) -> Range:
        return ranges.moved(old, new, self.momentum(module))


class MovingAverage(Observer):
    follows_parameters = True


class MinMax(Observer):
    def momentum(self, module: Any) -> float:
        return 0.0 if module.learnable and not module._observes_in_eval else -1.0


class _Clipping(Observer):
    clips = True

    def updated(self, module: Any, old: Range, new: Range) -> Range:
        if (momentum := self.momentum(module)) == 0:
            return super().updated(module, old, new)
        # A plain mean at first, or the first batch would outweigh the next hundred.
        count = module.batches.add_(~module.frozen)
        return ranges.averaged(old, new, count.clamp(min=1).reciprocal().clamp(min=momentum))


class Percentile(_Clipping):
    def batch_range(self, module: Any, x: Tensor, axis: int | None, extremes: Tensor) -> Tensor:
        if not x.numel():
            return extremes
        return clipping.by_percentile(x, axis, extremes, module.percentile)


class MeanSquaredError(_Clipping):
    def batch_range(self, module: Any, x: Tensor, axis: int | None, extremes: Tensor) -> Tensor:
        if not x.numel():
            return extremes
        return clipping.by_least_error(x, axis, extremes, (module.quant_min, module.quant_max))


class Dynamic(Observer):
    holds_range = False


OBSERVERS: dict[str, Observer] = {
    "average": MovingAverage(),
    "minmax": MinMax(),
    "percentile": Percentile(),
    "mse": MeanSquaredError(),
    "dynamic": Dynamic(),
}
