"""Scoring channels and ranking them within their groups."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from .analysis.coupling import Flags, Labels
from .analysis.structure import Group, Structure
from .analysis.walk import Slot

Scores = npt.NDArray[np.float64]
Score = Callable[[Tensor], Tensor]


def _channels_first(tensor: Tensor, slot: Slot) -> Tensor:
    """Rearrange a tensor so that axis 0 has an entry for each label of the slot."""
    blocks = [block.movedim(slot.axis, 0) for block in tensor.detach().chunk(len(slot.labels))]
    return torch.cat(blocks)


def _sum_rows(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1)


def _total(
    structure: Structure, tensors: dict[str, Tensor], slots: list[Slot], score: Score
) -> Scores:
    """Add up, for each unit, the scores of its slices in these slots."""
    total = np.zeros(structure.size)
    for slot in slots:
        tensor = tensors[slot.tensor]
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        weight = _channels_first(tensor, slot).to(dtype)
        if tensor.grad is not None:
            weight.grad = _channels_first(tensor.grad.to_dense(), slot).to(dtype)
        scores = score(weight)
        if not isinstance(scores, Tensor) or scores.shape != weight.shape[:1]:
            got = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
            raise ValueError(
                f"importance must return a tensor of shape ({len(weight)},) for '{slot.tensor}', "
                f"got {got}"
            )
        if not scores.isfinite().all():
            raise ValueError(f"importance is not finite for some channels of '{slot.tensor}'")
        np.add.at(
            total, structure.unit[slot.labels.ravel()], scores.detach().cpu().double().numpy()
        )
    return total


def _relative(structure: Structure, scores: Scores) -> Scores:
    """Divide by each group's mean: norms of different layers are on different scales."""
    for group in structure.groups:
        scores[group.units] /= scores[group.units].mean() or 1
    return scores


def _taylor(weight: Tensor) -> Tensor:
    # Summed without the absolute values, this is zero for any filter in front of a BatchNorm.
    return _sum_rows((weight * (0 if weight.grad is None else weight.grad)).abs())


def score_units(
    structure: Structure, tensors: dict[str, Tensor], importance: str | Score
) -> Scores:
    """Score each unit from the filters that make it, on a scale that all groups share."""
    filters = [slot for slot in structure.slots if structure.is_filter(slot)]
    if callable(importance):
        return _total(structure, tensors, filters, importance)
    if importance == "l1":
        return _relative(
            structure, _total(structure, tensors, filters, lambda w: _sum_rows(w.abs()))
        )
    squares = _total(structure, tensors, filters, lambda w: _sum_rows(w.square()))
    scores = _relative(structure, np.sqrt(squares))
    if importance == "l2" or not filters:
        return scores
    if importance == "taylor":
        slots = [slot for slot in filters if tensors[slot.tensor].grad is not None]
        missing = "gradients: call backward() on a loss first"
        better = _total(structure, tensors, slots, _taylor)
    else:
        is_scale = structure.flag(structure.channels.scales)
        slots = [slot for slot in structure.slots if is_scale[slot.labels].any()]
        missing = "a BatchNorm with a weight on channels that can be cut"
        counts = _total(structure, tensors, slots, lambda w: w.new_ones(len(w)))
        better = _total(structure, tensors, slots, lambda w: _sum_rows(w.abs())) / counts.clip(1)
    if not slots:
        raise ValueError(f"importance='{importance}' needs {missing}")
    # Frozen layers, or layers without a norm, fall back to l2 at the others' average level.
    covered = structure.flag_units(slot.labels for slot in slots)
    return np.where(covered, better, scores * better[covered].mean())


def with_losses(losses: Scores, fallback: Scores) -> Scores:
    """Score by calibrated losses, and at their level by `fallback` without one."""
    known = ~np.isnan(losses)
    return np.where(known, losses, fallback * (np.median(losses[known]) if known.any() else 1))


def ranked_tiers(group: Group, scores: Scores, current: Flags) -> Labels:
    """Return the group's units as (tiers, units per tier), the most important tier first."""
    ranked = [units[np.lexsort((-scores[units], ~current[units]))] for units in group.buckets]
    return np.hstack([units.reshape(group.tiers, -1) for units in ranked])
