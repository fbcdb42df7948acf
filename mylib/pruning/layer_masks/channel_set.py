"""A set of pruned channels that is stored as a mask buffer."""

import operator
from collections.abc import Iterable, Iterator, MutableSet
from typing import Any

import torch
from torch import Tensor

from ..._core import compat


class KeptChannels(compat.Extensible):
    """Holds `mask`, true for each kept channel.

    Parametrizations share this module rather than the tensor, because `Module.to` replaces buffers.
    """

    mask: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("mask", torch.ones(width, dtype=torch.bool))

    def reset_parameters(self) -> None:
        """Keep every channel."""
        self.mask.fill_(True)

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str) -> None:
        # torch's former pruner saved no mask: its users prune the same channels again.
        state_dict.setdefault(f"{prefix}mask", self.mask)

    def extra_repr(self) -> str:
        return str(self.mask.numel())


class PrunedSet(MutableSet[int]):
    """A live view of the pruned channels, with the methods of `set`.

    Each change checks all its indices before it writes any.
    """

    def __init__(self, kept: KeptChannels) -> None:
        self.kept = kept

    @classmethod
    def _from_iterable(cls, it: Iterable[Any]) -> set[Any]:
        return set(it)

    def __iter__(self) -> Iterator[int]:
        return iter((~self.kept.mask).nonzero().flatten().tolist())

    def __len__(self) -> int:
        return int((~self.kept.mask).sum())

    def __contains__(self, index: object) -> bool:
        try:
            position = operator.index(index)  # type: ignore[arg-type]
        except TypeError:
            return False
        return 0 <= position < self.kept.mask.numel() and not self.kept.mask[position]

    def __repr__(self) -> str:
        return repr(self.copy())

    def copy(self) -> set[int]:
        return set(self)

    def assign(self, indices: Iterable[int]) -> None:
        """Prune exactly these channels."""
        pruned, mask = _as_indices(indices), self.kept.mask
        if outside := sorted(index for index in pruned if not 0 <= index < mask.numel()):
            raise ChannelIndexError(
                f"pruned_outputs: channel {outside[0]} is out of range for {mask.numel()} outputs"
            )
        # A new buffer leaves alone the mask that a pending backward pass has saved.
        with torch.inference_mode(False):
            mask = torch.ones_like(mask)
            mask[sorted(pruned)] = False
        self.kept.mask = mask

    def add(self, value: int) -> None:
        self.update([value])

    def discard(self, value: int) -> None:
        self.difference_update([value])

    def clear(self) -> None:
        self.assign(())

    def update(self, *others: Iterable[int]) -> None:
        self.assign(self.union(*others))

    def difference_update(self, *others: Iterable[int]) -> None:
        self.assign(self.difference(*others))

    def intersection_update(self, *others: Iterable[int]) -> None:
        self.assign(self.intersection(*others))

    def symmetric_difference_update(self, other: Iterable[int]) -> None:
        self.assign(self.symmetric_difference(other))

    def union(self, *others: Iterable[int]) -> set[int]:
        return self.copy().union(*map(_as_indices, others))

    def difference(self, *others: Iterable[int]) -> set[int]:
        return self.copy().difference(*map(_as_indices, others))

    def intersection(self, *others: Iterable[int]) -> set[int]:
        return self.copy().intersection(*map(_as_indices, others))

    def symmetric_difference(self, other: Iterable[int]) -> set[int]:
        return self.copy() ^ _as_indices(other)

    def issubset(self, other: Iterable[int]) -> bool:
        return self.copy() <= _as_indices(other)

    def issuperset(self, other: Iterable[int]) -> bool:
        return self.copy() >= _as_indices(other)

    # The inherited in-place operators go element by element, so an error would leave half a change.
    def __ior__(self, other: Any) -> "PrunedSet":  # type: ignore[misc, override]
        self.update(other)
        return self

    def __iand__(self, other: Any) -> "PrunedSet":  # type: ignore[misc]
        self.intersection_update(other)
        return self

    def __isub__(self, other: Any) -> "PrunedSet":  # type: ignore[misc]
        self.difference_update(other)
        return self

    def __ixor__(self, other: Any) -> "PrunedSet":  # type: ignore[misc, override]
        self.symmetric_difference_update(other)
        return self


class ChannelIndexError(IndexError, ValueError):
    """A channel index is out of range: an `IndexError`, and a `ValueError` like all bad input."""


def _as_indices(values: Any) -> set[int]:
    if isinstance(values, Tensor):
        values = values.flatten().tolist()
    if not isinstance(values, Iterable):
        raise TypeError(f"pruned_outputs takes a collection of channel indices, got {values!r}")
    return {as_integer(value, "a channel index") for value in values}


def as_integer(value: Any, what: str) -> int:
    """Return a Python, NumPy or one-element tensor integer as an int. Booleans are refused."""
    plain = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(plain, bool | Tensor) or not hasattr(plain, "__index__"):
        raise TypeError(f"{what} must be an integer, got {value!r}")
    return operator.index(plain)
