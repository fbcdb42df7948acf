"""What is learnt about a model from data, once, and the cuts and fits that follow from it."""

import bisect
import weakref
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..._model.outputs import Difference
from ..analysis.coupling import Flags
from ..selection import Scores, ranked_tiers, with_losses
from . import effects
from .covariances import Covariances
from .data import Data
from .distilling import distil
from .refit import refit
from .scoring import score_units
from .sensitivity import Sensitivity
from .session import Session, weight_of

# Copies of the data are added until a layer has so many rows for each input.
_ROWS_PER_FEATURE, _MOST_COPIES = 8, 3
# The fractions of each group that trial cuts remove.
_TRIALS = (0.2, 0.5)
# Fewer steps of distillation would change nothing.
_LEAST_STEPS = 8


class Outcome(NamedTuple):
    kept: Flags
    tensors: dict[str, Tensor]  # Those that change, at full size.
    difference: Difference


class Calibrator:
    """For the model as `current` cuts it. It outlives each step's session."""

    def __init__(self, data: Data, current: Flags, wanted: Flags) -> None:
        self.data, self.current, self.wanted, self._known = data, current, wanted, Covariances()
        self.close = weakref.finalize(self, _close, data, self._known)
        self._sensitivity: Sensitivity | None = None
        self._losses: Scores | None = None
        self._measured: Scores | None = None

    def extend(self, wanted: Flags) -> None:
        if (wanted & ~self.wanted).any():
            self.wanted = self.wanted | wanted
            self._sensitivity = self._losses = self._measured = None

    def _gather(self, session: Session) -> Sensitivity:
        if self._sensitivity is None:
            base, consumers = session.version(self.current), session.consumers_of(self.wanted)
            sensitivity = Sensitivity(session, base, consumers)
            needed = [
                _ROWS_PER_FEATURE * weight_of(each, base)[0, ..., 0].numel() / rows
                for each, rows in sensitivity.rows.items()
            ]
            base.state.restore()
            self.data.vary(session.model, min(max(needed, default=0) - 1, _MOST_COPIES))
            self._known.gather(session, sensitivity, base, consumers)
            self._sensitivity = sensitivity
        return self._sensitivity

    def scores(self, session: Session, fallback: Scores, compared: bool) -> Scores:
        """With `compared`, they are on one scale for all groups."""
        sensitivity, base = self._gather(session), session.version(self.current)
        if self._losses is None:
            losses = score_units(session, sensitivity, self._known, base, self.wanted)
            self._losses = with_losses(losses, fallback)
        if compared and self._measured is None and session.structure.groups:
            self._measured = self._as_measured(session, self._losses)
        return self._losses if self._measured is None or not compared else self._measured

    def _as_measured(self, session: Session, losses: Scores) -> Scores:
        groups, scores = session.structure.groups, losses.copy()
        # For each group, the tiers that can still go, from the first to do so.
        orders = [ranked_tiers(g, losses, self.current)[g.min_tiers :][::-1] for g in groups]
        orders = [order[self.current[order].all(1)] for order in orders]
        counts = [[min(max(round(f * len(o)), 2), len(o)) for f in _TRIALS] for o in orders]
        trials = [self.current.copy() for _ in _TRIALS]
        for order, own in zip(orders, counts, strict=True):
            for kept, count in zip(trials, own, strict=True):
                kept[order[:count]] = False
        found = effects.measure(session, self._known, session.version(self.current), trials)
        expected = [
            np.append(0, losses[order].sum(1).cumsum())[own]
            for order, own in zip(orders, counts, strict=True)
        ]
        # A few samples often miss the rare inputs that a channel is for, and seldom overstate them.
        logs = np.log((found.T + 1e-12) / (np.array(expected) + 1e-12))
        logs = np.maximum(logs, np.median(logs, 0))
        for order, own, ends in zip(orders, counts, logs, strict=True):
            turns = np.arange(1, len(order) + 1)[:, None]
            costs = losses[order] * np.exp(np.interp(turns, own, ends))
            # Later tiers must go later, so a cost always rises.
            scores[order] = np.maximum.accumulate(costs) * (1 + 1e-9 * turns)
        for group, order in zip(groups, orders, strict=True):
            last = np.setdiff1d(group.units[self.current[group.units]], order)
            scores[last] = 2 * scores[order].max(initial=0) + 1e-300
        return scores

    def _tried(self, session: Session, kept: Flags, tensors: dict[str, Tensor]) -> Outcome:
        base, cut = session.version(self.current), session.version(kept, tensors)
        return Outcome(kept, tensors, session.difference(base, cut, self.data.held_out))

    def _refitted(self, session: Session, kept: Flags) -> Outcome:
        self._gather(session)
        tensors = refit(session, self._known, session.version(self.current), kept)
        return self._tried(session, kept, tensors)

    def _distilled(self, session: Session, start: Outcome) -> Outcome:
        """Or `start`, if that is better."""
        if not (self.current & ~start.kept).any() or len(self.data.fitted) < _LEAST_STEPS:
            return start
        if start.difference.tokens:  # A language model's error falls, but its perplexity rises.
            return start
        try:
            tensors = distil(session, self.current, start.kept, start.tensors)
        except (RuntimeError, ValueError):  # No backward pass, or nothing to train.
            return start
        return min(start, self._tried(session, start.kept, tensors), key=_error)

    def fit(self, session: Session, kept: Flags) -> Outcome:
        return self._distilled(session, self._refitted(session, kept))

    def within(self, session: Session, path: list[Flags], bound: float) -> Outcome:
        """The deepest of these ever deeper cuts whose error is at most `bound`."""
        errors: dict[int, float] = {}

        def deepest(start: int, limit: float) -> int:
            def exceeds(index: int) -> bool:
                if index not in errors:
                    errors[index] = _error(self._refitted(session, path[index]))
                return errors[index] > limit

            return bisect.bisect(range(len(path)), False, start + 1, key=exceeds) - 1

        best = self.fit(session, path[index := deepest(0, bound)])
        # What distilling has gained is spent on a deeper cut, if that then holds too.
        if 0 < _error(best) < 0.95 * errors.get(index, 0):
            further = deepest(index, 0.97 * bound * errors[index] / _error(best))
            if further > index and _error(other := self.fit(session, path[further])) <= bound:
                return other
        return best


def _error(outcome: Outcome) -> float:
    return outcome.difference.error


def _close(data: Data, known: Covariances) -> None:
    data.batches.close()
    known.close()
