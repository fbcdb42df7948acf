"""Scoring each unit by what its consumers lose without it, once they are refitted."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..._model.moments import Moments, precise
from ..._model.solving import damped_inverse
from ..analysis.consumers import Consumer
from ..analysis.coupling import Flags, Labels
from .capture import LayerCall
from .ranking import Share, removal_losses
from .sensitivity import Sensitivity
from .session import Session, Version, weight_of

# Elements of the covariances that one pass gathers, and of those that wait for other consumers.
_BUDGET = 2**25


def _passes(consumers: list[Consumer], version: Version) -> Iterator[list[Consumer]]:
    chosen: list[Consumer] = []
    used = 0
    for consumer in consumers:
        size = consumer.groups * weight_of(consumer, version)[0, ..., 0].numel() ** 2
        if chosen and used + size > _BUDGET:
            yield chosen
            chosen, used = [], 0
        chosen.append(consumer)
        used += size
    if chosen:
        yield chosen


def _gather(
    session: Session, sensitivity: Sensitivity, version: Version, consumers: list[Consumer]
) -> dict[Consumer, Moments]:
    moments: dict[Consumer, Moments] = {}
    for number in session.progress.over(
        f"measuring '{consumers[0].weight}'", range(len(session.batches))
    ):

        def see(call: LayerCall, number: int = number) -> None:
            x = session.inputs(call, session.rows(call, number), number)
            if x.numel():
                if call.consumer not in moments:
                    moments[call.consumer] = Moments(x.mean(1, keepdim=True), 0)
                moments[call.consumer].add(x, x[..., :0], sensitivity.row_weights(call, number, x))

        session.run(version, number, consumers, see)
    return moments


def _shares(
    consumer: Consumer,
    moments: Moments,
    weight: Tensor,
    sensitivity: Sensitivity,
    units: Labels,
    bucket: Labels,
) -> Iterator[tuple[tuple[int, bytes], Share]]:
    """Split a consumer by bucket, and yield each bucket with the units that it sees of it."""
    means = [mean * (consumer.offset is not None) for mean in moments.means()]
    xx, _ = moments.about(*means)
    if not xx.isfinite().all():
        raise ValueError(f"the calibration inputs of '{consumer.weight}' are too large to square")
    weights = precise(weight).flatten(1, -2)
    variance = float((weights * (xx @ weights)).sum())
    if not np.isfinite(variance):
        raise ValueError(f"'{consumer.weight}' holds NaN or infinity")
    # So that layers can be compared, a loss is relative to the model's output, or else the layer's.
    weighted = sensitivity.weighted(consumer, weights)
    weights = weights * (variance**-0.5 if variance > 0 else 1) if weighted is None else weighted
    inverses = damped_inverse(xx, moments.rows)
    features = np.repeat(units, weights.size(1) * consumer.groups // len(units))
    for own, inverse, block in zip(
        np.split(features, consumer.groups), inverses, weights, strict=True
    ):
        for number in np.unique(bucket[own][bucket[own] >= 0]):
            columns = np.flatnonzero(bucket[own] == number)
            columns = columns[np.argsort(own[columns], kind="stable")]
            members, counts = np.unique(own[columns], return_counts=True)
            if (counts == counts[0]).all():
                index = torch.from_numpy(columns).to(inverse.device)
                fraction = Share(inverse[index[:, None], index], block[index])
                yield (number, members.tobytes()), fraction


def score_units(
    session: Session, sensitivity: Sensitivity, current: Flags, wanted: Flags
) -> np.ndarray:
    """Score the `wanted` units of the model as `current` cuts it. Unread ones get NaN."""
    structure, version = session.structure, session.version(current)
    bucket = np.full(structure.size, -1)
    for number, each in enumerate(b for group in structure.groups for b in group.buckets):
        bucket[each[wanted[each]]] = number
    units = {replace(r, joins=None): structure.unit[r.inputs] for r in session.analysis.consumers}
    units = {r: own[current[own]] for r, own in units.items() if (bucket[own] >= 0).any()}
    last = {
        number: consumer for consumer, own in units.items() for number in np.unique(bucket[own])
    }
    scores = np.full(structure.size, np.nan)
    waiting: dict[tuple[int, bytes], list[Share]] = {}
    for consumers in _passes(list(units), version):
        moments = _gather(session, sensitivity, version, consumers)
        for consumer in session.progress.over("ranking the layers' inputs", consumers):
            if consumer in moments:
                weight = weight_of(consumer, version)
                found = _shares(
                    consumer, moments.pop(consumer), weight, sensitivity, units[consumer], bucket
                )
                for key, fraction in found:
                    waiting.setdefault(key, []).append(fraction)
            # Past the budget, the consumers of a long residual stream are ranked in several lots.
            held = [
                tensor.numel() for fractions in waiting.values() for s in fractions for tensor in s
            ]
            for key in [k for k in waiting if last[k[0]] is consumer or sum(held) > 2 * _BUDGET]:
                members = np.frombuffer(key[1], dtype=np.int64)
                losses = removal_losses(waiting.pop(key), len(members))
                scores[members] = np.nan_to_num(scores[members]) + losses
    return scores
