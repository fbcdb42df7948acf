"""The facts that operators establish about channels.

Every position along every axis of every tensor carries an integer label. Positions whose labels
are tied are kept or cut together. A negative label marks a position that can never be cut, and
encodes the reason. The rules maintain one invariant: each tensor of the cut model equals that of
the masked model, indexed at the kept positions.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Labels = npt.NDArray[np.int64]
Flags = npt.NDArray[np.bool_]


class Work(NamedTuple):
    """A count of multiply-accumulates: `factor` times the product of the axes' lengths."""

    axes: list[Labels]
    factor: float


class Reach(NamedTuple):
    """Which of a transformer's widths may be cut besides its MLP's."""

    heads: bool = False
    embedding: bool = False

    @property
    def any(self) -> bool:
        return self.heads or self.embedding


class Norm(NamedTuple):
    """A module that takes the mean or variance of its input over an axis, counted from the end."""

    labels: Labels
    axis: int
    # As in `torch.var`.
    correction: float


def components(count: int, pairs: list[tuple[Labels, Labels]]) -> Labels:
    """Return, for each of `count` items, the lowest item that the pairs connect it to."""
    root = np.arange(count, dtype=np.int64)
    if not pairs:
        return root
    left, right = (np.concatenate(side) for side in zip(*pairs, strict=True))
    while (apart := left != right).any():
        left, right = left[apart], right[apart]
        np.minimum.at(root, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(root, jumped := root[root]):
            root = jumped
        left, right = root[left], root[right]
    return root


def is_fixed(labels: Labels) -> bool:
    return labels.size == 0 or bool(labels.max() < 0)


class Coupling:
    """Collects ties, pins and roles of labels while the rules walk the graph."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.count = 0
        self.reasons: dict[str, int] = {}
        self.ties: list[tuple[Labels, Labels]] = []
        # Labels that must stay, in order of discovery, each with the fixed label that says why.
        self.pins: list[tuple[Labels, Labels]] = []
        # Sets of parts that must each keep the same fraction of their channels.
        self.balances: list[list[Labels]] = []
        # The output channels of layers, by layer name: the widths that are rounded and reported.
        self.outputs: list[tuple[str, Labels]] = []
        # Labels of stored tensors, by role: a filter's row, a column that is summed over, and
        # a normalisation's scale.
        self.filters: list[Labels] = []
        self.columns: list[Labels] = []
        self.scales: list[Labels] = []
        # Pairs of tied labels, where the second takes on the roles of the first.
        self.tied_axes: list[tuple[Labels, Labels]] = []
        # Channels that are summed with no weight to mask, and so must be zero themselves.
        self.summed: list[Labels] = []
        # Channels that would give inf or NaN if zeroed, and are masked only where they are read.
        self.nonzero: list[Labels] = []
        # Axes that must keep at least so many channels.
        self.minimums: list[tuple[Labels, int]] = []
        # Integer attributes of modules that count channels: name to (labels, channels per count).
        self.attributes: dict[str, tuple[Labels, int]] = {}
        # For grouped weights, by tensor name: labels of axis 1, (groups, size), and their uses.
        self.grouped: dict[str, list[Labels]] = {}
        # Layers that no graph uses.
        self.idle: dict[str, str] = {}
        self.work: list[Work] = []
        # The batch axes of products of two activations: attention's heads.
        self.heads: list[Labels] = []
        # Axes of the model's outputs that may shrink if they are heads, as in a generation cache.
        self.returned: list[Labels] = []
        # The first label of each axis that only repeats a value.
        self.copies: set[int] = set()
        # For reshapes that split channels, the new axis that holds heads. To find it, an earlier
        # walk lists each such place with its old labels, and fresh ones for each new axis.
        self.head_axes: dict[Hashable, int] = {}
        self.splits: list[tuple[Hashable, Labels, dict[int, Labels]]] | None = None
        # Normalisations over channels that may be cut, by module.
        self.norms: dict[str, Norm] = {}

    def fresh(self, size: int) -> Labels:
        """Return labels tied to nothing yet. An axis of size 1 broadcasts, so it is fixed."""
        if size < 2:
            return self.fixed(size, "there is only one channel")
        self.count += size
        return np.arange(self.count - size, self.count, dtype=np.int64)

    def fixed(self, size: int, reason: str) -> Labels:
        label = self.reasons.setdefault(reason, -1 - len(self.reasons))
        return np.broadcast_to(np.int64(label), (size,))

    def pin(self, labels: Labels, reason: str) -> Labels:
        """Keep these channels whole, and return fixed labels of the same length."""
        fixed = self.fixed(labels.size, reason)
        if not is_fixed(labels):
            self.tie(labels.ravel(), fixed)
        return fixed

    def tie(self, first: Labels, *others: Labels) -> Labels:
        """Tie equally long axes position by position. Returns `first`, fixed where any other is."""
        for other in others:
            if other is first or (is_fixed(first) and is_fixed(other)):
                continue
            low, high = np.minimum(first, other), np.maximum(first, other)
            if (both := (low >= 0) & (low != high)).any():
                self.ties.append((low[both], high[both]))
            if (one := (low < 0) & (high >= 0)).any():
                self.pins.append((high[one], low[one]))
                first = np.where(one, low, first)
        return first

    def tie_rows(self, rows: Labels) -> Labels:
        """Tie all rows of a 2-D array of labels together, and return one row."""
        self.tie(rows.ravel(), np.tile(rows[0], len(rows)))
        return np.where(rows.min(0) < 0, rows.min(0), rows[0])

    def balance(self, parts: list[Labels]) -> None:
        parts = [part for part in parts if part.size]
        if len(parts) > 1 and not all(map(is_fixed, parts)):
            self.balances.append(parts)

    def track(self, attribute: str, labels: Labels, per_count: int = 1) -> None:
        """Keep an integer attribute equal to the number of these channels over `per_count`."""
        earlier, _ = self.attributes.setdefault(attribute, (labels, per_count))
        self.tie(earlier, labels)
