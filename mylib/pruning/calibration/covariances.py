"""The covariance of each consumer's inputs, gathered once and kept in a file."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._model.moments import Moments, precise
from ..._model.solving import best_damping
from ..._model.spool import Spool
from ..analysis.consumers import Consumer
from ..analysis.coupling import Flags, Labels
from .capture import LayerCall
from .sensitivity import Sensitivity
from .session import Session, Version, weight_of

# Elements of the covariances that one pass gathers, or the model's size if that is more. The number
# of passes then does not grow with depth.
_BUDGET = 2**27
# A layer with more inputs, times its kernel's size, is treated as independent blocks.
_WIDEST = 8192
_NARROW = 1024
# Below 1, so that a fit does not rest on a few rows.
_TEMPERING = 0.5


def feature_units(session: Session, consumer: Consumer, version: Version) -> Labels:
    """The unit behind each row of the consumer's weight, as (blocks, features)."""
    units = session.structure.unit[consumer.inputs]
    units, size = units[version.kept[units]], weight_of(consumer, version)[0, ..., 0].numel()
    channels = len(units) // consumer.groups
    # Blocks end where a head does, if they can.
    runs = math.gcd(channels, len(np.unique(units[:channels])))
    runs = runs if size // runs <= _WIDEST else size
    blocks = next(n for n in range(-(-size // _WIDEST), runs + 1) if runs % n == 0)
    return np.repeat(units, size // channels).reshape(consumer.groups * blocks, -1)


class Problem(NamedTuple):
    """A consumer's least-squares problem. Each tensor has its blocks first."""

    units: Labels
    weights: Tensor  # (blocks, features, outputs)
    mean: Tensor  # Zeros, if there is no bias to take it.
    # x'x about that mean, for the fitting samples and, if there are any, the checking ones.
    folds: list[Tensor]
    total: float  # Of the rows' weights.
    damping: float

    def parts(self, block: int, kept: Flags, folds: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """x'x and x'y of each fold, where x is the kept features and y what the others add."""
        stay, go = (torch.from_numpy(np.flatnonzero(each)) for each in (kept, ~kept))
        rows = [xx[block].index_select(0, stay.to(xx.device)) for xx in folds]
        return [(xx[:, stay], xx[:, go] @ self.weights[block, go]) for xx in rows]

    def offsets(self, block: int, kept: Flags) -> Tensor:
        return self.total * self.mean[block, 0, torch.from_numpy(kept)].square()


class Covariances:
    """For each consumer, the moments of the fitting samples and of the checking ones."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._stored: dict[Consumer, list[tuple[Moments, Any]]] = {}
        self._dampings: dict[Consumer, float] = {}

    def close(self) -> None:
        self._spool.close()

    def __contains__(self, consumer: Consumer) -> bool:
        return consumer in self._stored

    def problem(self, session: Session, consumer: Consumer, version: Version) -> Problem:
        moments = [each.holding(self._spool.get(place)) for each, place in self._stored[consumer]]
        units, count = feature_units(session, consumer, version), sum(m.count for m in moments)
        mean = sum(precise(each.origin) * each.count + precise(each.x) for each in moments)
        assert isinstance(mean, Tensor)
        mean *= (consumer.offset is not None) / count
        # Wide layers take much damping, beside which float32 is exact enough.
        mean = mean.to(moments[0].x.dtype) if units.shape[1] > _NARROW else mean
        weights = weight_of(consumer, version).to(mean).reshape(*units.shape, -1)
        if not weights.isfinite().all():
            raise ValueError(f"'{consumer.weight}' holds NaN or infinity")
        folds, rows = [each.about(mean) for each in moments], sum(each.rows for each in moments)
        found = Problem(units, weights, mean, folds, count, min(units.shape[1] / rows, 1))
        # Rows of one sample are alike, so their number says little. A trial cut tells.
        kept = np.unique(units[0], return_inverse=True)[1] % 3 != 1
        if consumer not in self._dampings and len(folds) > 1 and not kept.all():
            parts, offsets = found.parts(0, kept, folds), found.offsets(0, kept)
            self._dampings[consumer] = best_damping(parts, 4 * found.damping, offsets)
        return found._replace(damping=self._dampings.get(consumer, found.damping))

    def gather(
        self,
        session: Session,
        sensitivity: Sensitivity,
        version: Version,
        consumers: list[Consumer],
    ) -> None:
        shapes = {
            each: feature_units(session, each, version).shape
            for each in consumers
            if each not in self
        }
        budget = max(_BUDGET, sum(tensor.numel() for tensor in version.tensors.values()))
        data = session.data
        for lot in _lots({each: b * size**2 for each, (b, size) in shapes.items()}, budget):
            blocks = {each: shapes[each][0] for each in lot}
            for numbers in (data.fitting, data.checking):
                found = _moments(session, sensitivity, version, blocks, data.with_copies(numbers))
                while found:
                    consumer, moments = found.popitem()
                    if not moments.xx.isfinite().all():
                        raise ValueError(
                            f"the calibration inputs of '{consumer.weight}' are too large to square"
                        )
                    entry = moments.holding(torch.empty(0)), self._spool.put(moments.xx)
                    self._stored.setdefault(consumer, []).append(entry)


def _lots(sizes: dict[Consumer, int], budget: int) -> Iterator[list[Consumer]]:
    chosen: list[Consumer] = []
    used = 0
    for consumer, size in sizes.items():
        if chosen and used + size > budget:
            yield chosen
            chosen, used = [], 0
        chosen.append(consumer)
        used += size
    if chosen:
        yield chosen


def _moments(
    session: Session,
    sensitivity: Sensitivity,
    version: Version,
    blocks: dict[Consumer, int],
    numbers: list[int],
) -> dict[Consumer, Moments]:
    moments: dict[Consumer, Moments] = {}
    # Products of a few rows would wait for memory.
    waiting: dict[Consumer, list[tuple[Tensor, Tensor]]] = {each: [] for each in blocks}

    def flush(consumer: Consumer) -> None:
        if parts := waiting[consumer]:
            x, weights = torch.cat([x for x, _ in parts]), torch.cat([w for _, w in parts])
            x = x.unflatten(1, (blocks[consumer], -1)).transpose(0, 1)
            if consumer not in moments:
                moments[consumer] = Moments(x.mean(1, keepdim=True))
            moments[consumer].add(x, weights)
            parts.clear()

    for number in session.progress.over("measuring the layers' inputs", numbers):

        def see(call: LayerCall, number: int = number) -> None:
            x = session.inputs(call, session.rows(call, number))
            if x.numel():
                weights = sensitivity.row_weights(call, number, x) ** _TEMPERING
                waiting[call.consumer].append((x, weights))
                if sum(len(x) for x, _ in waiting[call.consumer]) >= 512:
                    flush(call.consumer)

        session.run(version, number, list(blocks), see)
    for consumer in blocks:
        flush(consumer)
    return moments
