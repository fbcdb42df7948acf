"""How much the model's output depends on each row and each direction of a layer's output.

A classifier reads one token, and a norm shrinks some channels, so a layer's errors do not all
count alike. Gradients of random projections of the model's output tell which do, with no labels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..analysis.consumers import Consumer
from .capture import LayerCall
from .session import Session, Version

# The gradients' covariance is kept as its diagonal and a random sketch with this many rows.
_RANK = 192
# The sketch's fraction of the metric, and that of weighing all channels alike.
_SKETCHED, _UNIFORM = 0.7, 0.1
# What a row weighs at least, against 1 for the average.
_FLOOR = 0.1


class _Gradients:
    """What is known of the gradients at one consumer's output."""

    def __init__(self, like: Tensor) -> None:
        self.squares = like.new_zeros(like.size(1))
        self.sketch = like.new_zeros(_RANK, like.size(1))
        # The rows that were sampled, and those that they stand for.
        self.count, self.total = 0, 0
        self.rows: dict[tuple[int, int], Tensor] = {}

    def add(self, key: tuple[int, int], gradient: Tensor, total: int) -> None:
        if key not in self.rows:
            self.rows[key] = gradient.new_zeros(len(gradient))
            self.count, self.total = self.count + len(gradient), self.total + total
        squares = gradient.square()
        self.rows[key] += squares.sum(1)
        self.squares += squares.sum(0)
        self.sketch.addmm_(torch.randn(_RANK, len(gradient), device="cpu").to(gradient), gradient)


class Sensitivity:
    """Measured in one pass. A layer that no gradient reaches weighs all its errors alike."""

    def __init__(self, session: Session, version: Version, consumers: Sequence[Consumer]) -> None:
        self._known = dict[Consumer, _Gradients]()
        numbers = session.data.fitting + session.data.checking if consumers else []
        for number in session.progress.over("tracing the output back", numbers):
            try:
                self._measure(session, version, consumers, number, len(numbers))
            except (RuntimeError, ValueError):
                # The model has no backward pass. Any other fault shows again in the next pass.
                self._known.clear()
                break
        # How many rows each consumer has in all.
        self.rows = {each: known.total for each, known in self._known.items() if known.total}
        self._known = {r: g for r, g in self._known.items() if 0 < g.squares.sum() < math.inf}

    def _measure(
        self,
        session: Session,
        version: Version,
        consumers: Sequence[Consumer],
        number: int,
        batches: int,
    ) -> None:
        calls, probes = session.traced(version, number, consumers)
        rows = [session.rows(call, number) for call in calls]
        for gradients in probes(2):
            for call, chosen, gradient in zip(calls, rows, gradients, strict=True):
                if gradient is not None:
                    if call.consumer not in self._known:
                        self._known[call.consumer] = _Gradients(gradient)
                    total = len(chosen if call.window is None else gradient)
                    gradient = gradient[chosen] / math.sqrt(batches)
                    self._known[call.consumer].add((number, call.turn), gradient, total)

    def row_weights(self, call: LayerCall, number: int, x: Tensor) -> Tensor:
        """A weight near 1 for each row of `x`, the chosen inputs of this call."""
        known = self._known.get(call.consumer)
        rows = known.rows.get((number, call.turn)) if known else None
        if known is None or rows is None or len(rows) != len(x):
            return x.new_ones(len(x))
        return rows * (known.count / known.squares.sum()) + _FLOOR

    def weighted(self, consumer: Consumer, weights: Tensor) -> Tensor | None:
        """Mix the outputs of (groups, features, outputs), so that each error counts as it should.

        Averaged over the rows, their squares estimate the model's squared relative error.
        """
        if (known := self._known.get(consumer)) is None:
            return None
        scale = known.total / known.count
        squares = known.squares.to(weights).view(consumer.groups, 1, -1) * scale
        diagonal = (1 - _SKETCHED - _UNIFORM) * squares + _UNIFORM * squares.mean()
        sketch = known.sketch.to(weights).T.unflatten(0, (consumer.groups, -1))
        sketch = sketch * math.sqrt(_SKETCHED * scale / _RANK)
        if weights.size(2) > _RANK:
            return torch.cat([weights * diagonal.sqrt(), weights @ sketch], 2)
        metric = sketch @ sketch.mT + torch.diag_embed(diagonal[:, 0])
        return weights @ torch.linalg.cholesky(metric)
