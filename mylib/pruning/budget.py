"""Deciding how many channels each group keeps."""

import bisect
import math
from typing import NamedTuple

import numpy as np
from torch import nn

from .analysis.coupling import Flags, Labels
from .analysis.structure import Structure
from .selection import Scores, ranked_tiers

# How far below `macs` the result may be.
_SLACK = 0.05
# The finest step of a search for `max_error`, as a fraction of the multiply-adds.
_STEP, _MOST_STEPS = 0.008, 2048
# How often an order by cost notes that its cuts have made other layers cheaper.
_ROUNDS = 32


class Target(NamedTuple):
    """What the user asked for: `amount`, as one fraction or one for each module, or another."""

    amount: float | dict[nn.Module, float] | None
    macs: float | None
    max_error: float | None
    scope: str


class Goal:
    """A target in terms of one structure. A count is the number of tiers that a group keeps."""

    def __init__(
        self, model: nn.Module, structure: Structure, target: Target, round_to: int, by_cost: bool
    ) -> None:
        """With `by_cost`, scores will be squared errors of the model's output."""
        self.structure, self.groups, self.target = structure, structure.groups, target
        self.weighs_groups = by_cost and (target.amount is None or target.scope == "global")
        # What to warn the user of.
        self.notes: list[str] = []
        self._tiers = np.array([group.tiers for group in self.groups], dtype=np.int64)
        self._multiples = [
            math.lcm(*(round_to // math.gcd(round_to, width) for width in group.widths))
            for group in self.groups
        ]
        norms = structure.channels.norms.values()
        self._normalised = [structure.per_tier(norm.labels) for norm in norms]
        if isinstance(target.amount, dict):
            self._shares = _shares_of_groups(model, structure, target.amount, self.notes)
        else:
            self._shares = [1.0 if target.amount is None else target.amount] * len(self.groups)
        if target.macs is not None or (self.groups and (self.weighs_groups or target.max_error)):
            self._macs = _Macs(structure)
        if target.macs is not None:
            least = self._macs.fraction(self._rounded([0] * len(self.groups)))
            if least > target.macs + 1e-9:
                raise ValueError(
                    f"macs={target.macs} is out of reach: with every layer that can be cut at its "
                    f"narrowest, {least:.3g} of the multiply-adds remain"
                )

    def at_stake(self) -> Flags:
        """The units of the groups that may lose some."""
        pairs = zip(self.groups, self._shares, strict=True)
        return self.structure.flag(group.units for group, fraction in pairs if fraction > 0)

    def choose(self, scores: Scores, current: Flags) -> Flags:
        """Choose the units to keep. Those that `current` has already pruned are the first to go."""
        tiers = [ranked_tiers(group, scores, current) for group in self.groups]
        if self.target.macs is not None:
            counts = self._meet_macs(self.target.macs, self._order(tiers, scores, current))
        elif self.target.scope == "global":
            counts = self._rounded(self._global_counts(self._order(tiers, scores, current)))
        else:
            pairs = zip(self._tiers, self._shares, strict=True)
            counts = self._rounded([n - math.floor(n * fraction + 1e-9) for n, fraction in pairs])
        return self._kept(tiers, counts)

    def path(self, scores: Scores, current: Flags) -> list[Flags]:
        """Ever deeper cuts, from none to the deepest, in about equal steps of multiply-adds."""
        tiers = [ranked_tiers(group, scores, current) for group in self.groups]
        order, path = self._order(tiers, scores, current), [current]
        start = sum(not current[tier].all() for ranked in tiers for tier in ranked)
        ends = np.unique(np.linspace(start, len(order), _MOST_STEPS).astype(int))
        last = self._macs.fraction(self._after(order[:start])) if self.groups else 1
        for end in ends[1:]:
            fraction = self._macs.fraction(counts := self._rounded(self._after(order[:end])))
            if fraction < last - _STEP * (end < len(order)):
                path.append(self._kept(tiers, counts))
                last = fraction
        return path

    def _kept(self, tiers: list[Labels], counts: Labels) -> Flags:
        kept = np.ones(self.structure.size, dtype=bool)
        for ranked, count in zip(tiers, counts, strict=True):
            kept[ranked[count:]] = False
        return kept

    def _rounded(self, counts: list[int] | Labels) -> Labels:
        least = np.maximum(counts, [group.min_tiers for group in self.groups]).astype(np.int64)
        multiples = np.array(self._multiples, dtype=np.int64)
        rounded = np.minimum(-(-least // multiples) * multiples, self._tiers)
        # A masked normalisation cannot hide a single channel: see `masks.Refill`.
        while lone := [n for n in self._normalised if round(n @ (self._tiers - rounded)) == 1]:
            rounded = np.where(lone[0] > 0, self._tiers, rounded)
        return rounded

    def _order(self, tiers: list[Labels], scores: Scores, current: Flags) -> Labels:
        """The group of each tier that can go, the weakest first."""
        if self.weighs_groups and self.groups:
            return self._order_by_cost(tiers, scores, current)
        by_score = self.target.scope == "global"
        candidates = sorted(
            (current[tier].all(), scores[tier].mean() * by_score, -rank / group.tiers, number)
            for number, (group, ranked) in enumerate(zip(self.groups, tiers, strict=True))
            for rank, tier in enumerate(ranked)
            if rank >= group.min_tiers
        )
        return np.array([number for *_, number in candidates], dtype=np.int64)

    def _order_by_cost(self, tiers: list[Labels], scores: Scores, current: Flags) -> Labels:
        """By the error for each multiply-add saved."""
        spare = [ranked[g.min_tiers :][::-1] for g, ranked in zip(self.groups, tiers, strict=True)]
        costs = np.array(
            [scores[tier].sum() if current[tier].all() else -1 for s in spare for tier in s]
        )
        left = np.repeat(np.arange(len(spare)), list(map(len, spare)))
        order, step = left[:0], max(len(left) // _ROUNDS, 1)
        while len(left):
            savings = self._macs.savings(self._after(order))[left]
            turn = np.argsort(costs / np.maximum(savings, 1e-9), kind="stable")
            order = np.concatenate([order, left[turn[:step]]])
            left, costs = left[turn[step:]], costs[turn[step:]]
        return order

    def _after(self, removed: Labels) -> Labels:
        return self._tiers - np.bincount(removed, minlength=len(self.groups))

    def _global_counts(self, order: Labels) -> Labels:
        sizes = np.array([max(group.widths, default=1) for group in self.groups], dtype=np.int64)
        budget = max(self._shares, default=0) * np.dot(self._tiers, sizes) + 1e-9
        return self._after(order[sizes[order].cumsum() <= budget])

    def _meet_macs(self, macs: float, order: Labels) -> Labels:
        def fraction(removed: Labels) -> float:
            return self._macs.fraction(self._rounded(self._after(removed)))

        def shortest(order: Labels) -> Labels:
            ends = range(len(order) + 1)
            return order[
                : bisect.bisect(ends, False, key=lambda n: fraction(order[:n]) <= macs + 1e-9)
            ]

        best = chosen = shortest(order)
        # A coarse last step, such as a head, can overshoot. Then finer groups take its place.
        while fraction(best) < macs - _SLACK and len(chosen):
            late = np.arange(len(order)) >= len(chosen) - 1
            order = order[~(late & (order == chosen[-1]))]
            if fraction(order) > macs + 1e-9:
                break
            best = max(best, chosen := shortest(order), key=fraction)
        # Or earlier steps are given back.
        for position in reversed(range(len(best)) if fraction(best) < macs - _SLACK else []):
            if (
                fraction(best) < macs - _SLACK
                and fraction(np.delete(best, position)) <= macs + 1e-9
            ):
                best = np.delete(best, position)
        if fraction(best) < macs - _SLACK - 1e-9:
            message = f"macs={macs} leaves {fraction(best):.3g}: the widths allow nothing closer"
            self.notes.append(f"{message}. A smaller round_to may help")
        return self._rounded(self._after(best))


class _Macs:
    """The multiply-adds as a function of the counts."""

    def __init__(self, structure: Structure) -> None:
        self._tiers = np.array([group.tiers for group in structure.groups])
        work = [(axes, factor) for axes, factor in structure.channels.work if axes]
        axes = [axis for each, _ in work for axis in each]
        self._sizes = np.array([axis.size for axis in axes])
        self._per_tier = np.array([structure.per_tier(axis) for axis in axes])
        self._starts = np.cumsum([0, *(len(each) for each, _ in work)])[:-1]
        self._factors = np.array([factor for _, factor in work])
        if not work or not self._count(self._tiers):
            raise ValueError("macs cannot be met: the model has no layer with multiply-adds")

    def _count(self, counts: Labels) -> float:
        widths = self._sizes - self._per_tier @ (self._tiers - counts)
        return float(np.multiply.reduceat(widths, self._starts) @ self._factors)

    def savings(self, counts: Labels) -> np.ndarray:
        """What one more tier of each group would save."""
        widths = self._sizes - self._per_tier @ (self._tiers - counts)
        work = np.multiply.reduceat(widths, self._starts) * self._factors
        shares = np.repeat(work, np.diff([*self._starts, len(widths)])) / np.maximum(widths, 1)
        return np.asarray(shares @ self._per_tier)

    def fraction(self, counts: Labels) -> float:
        return self._count(counts) / self._count(self._tiers)


def _shares_of_groups(
    model: nn.Module, structure: Structure, amounts: dict[nn.Module, float], notes: list[str]
) -> list[float]:
    """A group takes the smallest share among the innermost listed modules that make it."""
    paths = {module: path for path, module in model.named_modules()}
    outputs = [(name, structure.per_tier(labels)) for name, labels in structure.channels.outputs]
    listed: list[list[nn.Module]] = [[] for _ in structure.groups]
    for module, fraction in amounts.items():
        inside = {paths[part] for part in module.modules() if part in paths}
        own = [counts for name, counts in outputs if {name, name.rpartition(".")[0]} & inside]
        for number in (numbers := np.flatnonzero(sum(own))):
            listed[number].append(module)
        if fraction and not numbers.size:
            message = f"amount: '{paths[module]}' makes no channels that can be cut"
            notes.append(f"{message}. The summary says why")
    fractions = []
    for modules in listed:
        innermost = [m for m in modules if len(set(m.modules()).intersection(modules)) == 1]
        fractions.append(min((amounts[module] for module in innermost), default=0.0))
    return fractions
