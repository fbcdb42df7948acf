"""Solving the couplings: which channels go together, and in what numbers.

A *unit* is a set of tied labels. Units that appear in the same axes, the same number of times, are
interchangeable and form a *bucket*. A *group* is the buckets that must keep the same fraction of
their units, so it shrinks a *tier* at a time: an equal fraction of each bucket.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..cuts import AxisCut, Round
from .coupling import Coupling, Flags, Labels, components
from .walk import OUTPUT, Slot


class Group(NamedTuple):
    buckets: list[Labels]
    # The greatest common divisor of the bucket sizes.
    tiers: int
    min_tiers: int
    # How many output channels each layer has in one tier.
    widths: set[int]

    @property
    def units(self) -> Labels:
        return np.concatenate(self.buckets)


class Width(NamedTuple):
    """An integer attribute that stays in proportion to the number of some channels."""

    labels: Labels
    value: int


class Structure:
    """The groups of a model. A choice of channels is an array of flags, true for kept units."""

    def __init__(self, channels: Coupling, slots: list[Slot]) -> None:
        self.channels = channels
        # Fixed labels are negative, so they index units of their own at the end.
        self._reasons = [*channels.reasons]
        self.size = channels.count + len(self._reasons)
        self.unit = components(self.size, channels.ties)
        # For each unit that stays whole, the index of the reason. Otherwise -1.
        self._why = np.full(self.size, -1)
        self._why[channels.count :] = np.arange(len(self._reasons))[::-1]
        for labels, fixed in reversed(channels.pins):
            self._why[self.unit[labels]] = -1 - fixed
        heads = {self.unit[labels].tobytes() for labels in channels.heads}
        self.is_head = self.flag_units(channels.heads) & channels.reach.heads
        for units in (self.unit[labels] for labels in channels.returned):
            per_head = units.tobytes() in heads or np.unique(units).size == units.size
            if not (per_head and self.is_head[units].all()):
                self.pin(units, OUTPUT)
        self.attributes = {
            name: Width(labels, labels.size // per_count)
            for name, (labels, per_count) in channels.attributes.items()
        }
        self._filters, self.columns = self.flag(channels.filters), self.flag(channels.columns)
        for labels, tied in reversed(channels.tied_axes):
            self._filters[tied] |= self._filters[labels]
            self.columns[tied] |= self.columns[labels]
        self.nonzero = self.flag_units(channels.nonzero)
        summed = self.flag_units(channels.summed)
        self.pin(np.flatnonzero(self.nonzero & summed), "they are summed, and cannot be zeroed")
        stored = self.flag(slot.labels for slot in slots)
        made = self.flag_units([np.flatnonzero(self._filters & stored)])
        self.pin(np.flatnonzero(~made), "no weight of the model makes them")
        read = self.flag_units(channels.columns) | summed
        unread = "no layer of the model reads them"
        self.pin(np.flatnonzero(self.nonzero & ~read), unread)
        self.all_slots = slots
        self.slots = [slot for slot in slots if self.cuttable(slot.labels)]
        self.groups = self._find_groups()
        for group in self.groups:
            if (self._why[group.units] >= 0).any():
                continue
            if not read[group.units].any():
                self.pin(group.units, unread)
            elif group.tiers <= group.min_tiers:
                self.pin(group.units, "no smaller width divides evenly into their parts")
        self.drop_pinned()

    def flag(self, labels: Iterable[Labels]) -> Flags:
        flags = np.zeros(self.size, dtype=bool)
        for each in labels:
            flags[each] = True
        return flags

    def flag_units(self, labels: Iterable[Labels]) -> Flags:
        return self.flag(self.unit[each] for each in labels)

    def cuttable(self, labels: Labels) -> bool:
        return bool((self._why[self.unit[labels]] < 0).any())

    def reason(self, labels: Labels) -> str | None:
        """Say why some or all of these channels stay whole."""
        why = self._why[self.unit[labels]]
        if why.max(initial=-1) < 0:
            return None
        reason = self._reasons[why[why >= 0][0]]
        return reason if why.min() >= 0 else f"{(why >= 0).sum()} of {why.size} channels: {reason}"

    def pin(self, units: Labels, reason: str) -> None:
        self._why[units[self._why[units] < 0]] = len(self._reasons)
        self._reasons.append(reason)

    def drop_pinned(self) -> None:
        """Forget the groups that have a pinned unit, since the rest must keep its fraction: all."""
        for group in self.groups:
            if (why := self._why[group.units].max()) >= 0:
                self.pin(
                    group.units, f"they are split evenly with others, and {self._reasons[why]}"
                )
        self.groups = [group for group in self.groups if self.cuttable(group.units)]
        self.slots = [slot for slot in self.slots if self.cuttable(slot.labels)]
        self.group_of = np.full(self.size, len(self.groups))
        for number, group in enumerate(self.groups):
            self.group_of[group.units] = number

    def _find_buckets(self) -> Labels:
        """Number the units so that interchangeable ones have the same number."""
        bucket = self._why + 1
        axes = [slot.labels for slot in self.slots]
        axes += [labels for _, labels in self.channels.outputs]
        axes += [labels for labels, _ in self.channels.attributes.values()]
        axes += [labels for labels, _ in self.channels.minimums]
        axes += [norm.labels for norm in self.channels.norms.values()]
        axes += [part for parts in self.channels.balances for part in parts]
        unused = len(self._reasons) + 1
        for labels in filter(self.cuttable, axes):
            units, counts = np.unique(self.unit[labels], return_counts=True)
            _, split = np.unique(bucket[units] * (counts.max() + 1) + counts, return_inverse=True)
            bucket[units] = unused + split
            unused += split.max() + 1
        return np.unique(bucket, return_inverse=True)[1]

    def _find_groups(self) -> list[Group]:
        bucket = self._find_buckets()
        links = []
        for parts in self.channels.balances:
            units = self.unit[np.concatenate(parts)]
            members = np.unique(bucket[units])
            links.append((members, np.full_like(members, members[0])))
        group_of = components(bucket.max() + 1, links)[bucket]
        # Pinned buckets stay in the groups, so that `drop_pinned` spreads their reason.
        wanted = np.flatnonzero(np.isin(group_of, group_of[self._why < 0]))
        wanted = wanted[np.argsort(bucket[wanted], kind="stable")]
        members_of: dict[int, list[Labels]] = {}
        for units in np.split(wanted, np.flatnonzero(np.diff(bucket[wanted])) + 1):
            if units.size:
                members_of.setdefault(group_of[units[0]], []).append(units)
        tiers = {number: math.gcd(*map(len, buckets)) for number, buckets in members_of.items()}

        def per_tier(labels: Labels) -> Iterator[tuple[int, int]]:
            """Yield each group among these channels, with how many it has in a tier."""
            found = np.unique(group_of[self.unit[labels]], return_counts=True)
            for number, count in zip(*found, strict=True):
                if number in tiers:
                    yield number, max(1, int(count) // tiers[number])

        widths: dict[int, set[int]] = {number: set() for number in tiers}
        for _, labels in self.channels.outputs:
            for number, count in per_tier(labels):
                widths[number].add(count)
        for number in set(group_of[self.is_head]) & tiers.keys():
            # A position bias has one channel for each head, and need not be rounded.
            widths[number] = widths[number] - {1}
        least = dict.fromkeys(tiers, 1)
        for labels, minimum in self.channels.minimums:
            for number, count in per_tier(labels):
                least[number] = max(least[number], math.ceil(minimum / count))
        return [Group(members_of[n], tiers[n], least[n], widths[n]) for n in tiers]

    def width(self, labels: Labels, kept: Flags) -> int:
        return int(kept[self.unit[labels]].sum())

    def narrow(
        self, tensor: Tensor, axes: list[Labels], kept: Flags, present: Flags | None = None
    ) -> Tensor:
        """Drop what is not `kept` from the last axes of a tensor that has the `present` units."""
        for axis, labels in enumerate(axes, -len(axes)):
            units = self.unit[labels]
            flags = kept[units if present is None else units[present[units]]]
            if not flags.all():
                tensor = tensor.index_select(
                    axis, torch.tensor(flags.nonzero()[0]).to(tensor.device)
                )
        return tensor

    def per_tier(self, labels: Labels) -> np.ndarray:
        """How many of these channels go with one tier of each group."""
        counts = np.bincount(self.group_of[self.unit[labels]], minlength=len(self.groups) + 1)
        return counts[:-1] / [group.tiers for group in self.groups]

    def can_follow(self, width: Width) -> bool:
        """Whether a cut can change the attribute, and always to an integer."""
        steps = self.per_tier(width.labels) * width.value / width.labels.size
        return bool(steps.any() and np.allclose(steps, steps.round(), rtol=0, atol=1e-6))

    def is_filter(self, slot: Slot) -> bool:
        return bool(self._filters[slot.labels].any())

    def reads(self, slot: Slot) -> bool:
        """Whether a weight takes sums along this axis."""
        return bool(self.columns[slot.labels].any())

    def allows(self, kept: Flags) -> bool:
        """Whether a choice cuts only cuttable units, by whole tiers."""
        for group in self.groups:
            fractions = {kept[units].sum() * group.tiers / len(units) for units in group.buckets}
            if len(fractions) > 1 or fractions.pop() not in range(group.min_tiers, group.tiers + 1):
                return False
        return bool(kept[self._why >= 0].all())

    def round(self, kept: Flags) -> Round:
        """Turn a choice of channels into cuts."""
        result = Round({}, {}, {})
        for slot in self.slots:
            flags = kept[self.unit[slot.labels]]
            if not flags.all():
                rows = flags[:1] if (flags == flags[0]).all() else flags
                cut = AxisCut(slot.axis, [np.flatnonzero(row).tolist() for row in rows])
                result.tensors.setdefault(slot.tensor, []).append(cut)
        for name, (labels, value) in self.attributes.items():
            if (width := self.width(labels, kept)) < labels.size:
                result.attributes[name] = (value, value * width // labels.size)
        return result
