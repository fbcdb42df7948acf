"""How much the model's output depends on each row and each direction of a layer's output.

A classifier reads one token, and a norm shrinks some channels, so a layer's errors do not all
count alike. Gradients of random projections of the model's output tell which do, with no labels.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._model.moments import precise
from ..analysis.consumers import Consumer
from .capture import LayerCall
from .session import Session, Version, channels_last, main_output, widened

# The gradients' covariance is kept as its diagonal and a random sketch with this many rows.
_RANK = 192
# The sketch's fraction of the metric, and that of weighing all channels alike.
_SKETCHED, _UNIFORM = 0.7, 0.1
# What a row weighs at least, and all further outputs together, against 1 for the average.
_FLOOR, _FURTHER = 0.1, 0.05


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
        self._session, self._known = session, dict[Consumer, _Gradients]()
        for number in session.progress.over(
            "tracing the output back", range(len(session.batches) if consumers else 0)
        ):
            try:
                self._measure(version, consumers, number)
            except (RuntimeError, ValueError):
                # The model has no backward pass. Any other fault shows again in the next pass.
                self._known.clear()
                break
        self._known = {r: g for r, g in self._known.items() if 0 < g.squares.sum() < math.inf}

    def _measure(self, version: Version, consumers: Sequence[Consumer], number: int) -> None:
        session, calls = self._session, list[LayerCall]()
        with torch.enable_grad():
            outputs = session.run(version, number, consumers, calls.append, traced=True)
        main = outputs[main_output(outputs)]
        # Those with more axes are caches and attention maps.
        further = [each for each in outputs if each is not main and 0 < each.dim() < 4]
        fractions = {main: 1.0} | {each: _FURTHER / len(further) for each in further}
        fractions = {
            output: fraction for output, fraction in fractions.items() if output.requires_grad
        }
        # One projection says little about an output of a few numbers.
        probes = 2 if math.prod(main.shape[1:]) > 16 else 4
        rows = [session.rows(call, number) for call in calls]
        for _ in range(probes if calls and fractions else 0):
            # Unscaled, so that gradients do not underflow in half precision.
            norms = {output: self._size(output, number) for output in fractions}
            unit = next(iter(norms.values()))
            directions = [
                self._noise(output, number) * (math.sqrt(fraction) * unit / norms[output])
                for output, fraction in fractions.items()
            ]
            gradients = torch.autograd.grad(
                list(fractions),
                [call.output for call in calls],
                directions,
                True,
                allow_unused=True,
            )
            scale = 1 / (unit * math.sqrt(probes * len(session.batches)))
            for call, chosen, gradient in zip(calls, rows, gradients, strict=True):
                if gradient is not None:
                    gradient = channels_last(gradient, call)
                    total = len(chosen if call.window is None else gradient)
                    gradient = widened(gradient[chosen]) * scale
                    if call.consumer not in self._known:
                        self._known[call.consumer] = _Gradients(gradient)
                    self._known[call.consumer].add((number, call.turn), gradient, total)

    def _size(self, output: Tensor, number: int) -> float:
        real = self._session.without_padding(output.detach(), number)
        return float(widened(real).nan_to_num(0, 0, 0).norm()) or 1.0

    def _noise(self, output: Tensor, number: int) -> Tensor:
        """Random for real tokens and zero for padding, whatever the length of the padding."""
        noise, real = torch.zeros_like(output), self._session.real_outputs(output, number)
        if real is None:
            return noise.copy_(torch.randn(output.shape, device="cpu"))
        real = real.view(output.shape[:-1])
        noise[real] = torch.randn(int(real.sum()), output.size(-1), device="cpu").to(noise)
        return noise

    def row_weights(self, call: LayerCall, number: int, x: Tensor) -> Tensor:
        """A weight near 1 for each row of `x`, the chosen inputs of this call."""
        known = self._known.get(call.consumer)
        rows = known.rows.get((number, call.turn)) if known else None
        if known is None or rows is None or len(rows) != x.size(1):
            return x.new_ones(x.size(1))
        return rows * (known.count / known.squares.sum()) + _FLOOR

    def weighted(self, consumer: Consumer, weights: Tensor) -> Tensor | None:
        """Mix the outputs of (groups, features, outputs), so that each error counts as it should.

        Summed over the rows, their squares estimate the model's squared relative error.
        """
        if (known := self._known.get(consumer)) is None:
            return None
        scale = known.total / known.count**2
        squares = precise(known.squares).view(consumer.groups, 1, -1) * scale
        diagonal = (1 - _SKETCHED - _UNIFORM) * squares + _UNIFORM * squares.mean()
        sketch = precise(known.sketch).T.unflatten(0, (consumer.groups, -1))
        sketch = sketch * math.sqrt(_SKETCHED * scale / _RANK)
        if weights.size(2) > _RANK:
            return torch.cat([weights * diagonal.sqrt(), weights @ sketch], 2)
        metric = sketch @ sketch.mT + torch.diag_embed(diagonal[:, 0])
        return weights @ torch.linalg.cholesky(metric)
