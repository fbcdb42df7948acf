"""Scoring each unit by what its readers lose without it, once they are refitted."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..._model.moments import Moments, precise
from ..._model.solving import damped_inverse
from ..analysis.coupling import Flags, Labels
from ..analysis.readers import Reader
from .ranking import Share, removal_losses
from .sensitivity import Sensitivity
from .session import Session, Version, weight_of
from .taps import Seen

# Elements of the covariances that one pass gathers, and of those that wait for other readers.
_BUDGET = 2**25


def _passes(readers: list[Reader], version: Version) -> Iterator[list[Reader]]:
    chosen: list[Reader] = []
    used = 0
    for reader in readers:
        size = reader.groups * weight_of(reader, version)[0, ..., 0].numel() ** 2
        if chosen and used + size > _BUDGET:
            yield chosen
            chosen, used = [], 0
        chosen.append(reader)
        used += size
    if chosen:
        yield chosen


def _gather(
    session: Session, sensitivity: Sensitivity, version: Version, readers: list[Reader]
) -> dict[Reader, Moments]:
    moments: dict[Reader, Moments] = {}
    for number in session.progress.over(
        f"measuring '{readers[0].weight}'", range(len(session.batches))
    ):

        def see(seen: Seen, number: int = number) -> None:
            x = session.inputs(seen, session.rows(seen, number), number)
            if x.numel():
                if seen.reader not in moments:
                    moments[seen.reader] = Moments(x.mean(1, keepdim=True), 0)
                moments[seen.reader].add(x, x[..., :0], sensitivity.row_weights(seen, number, x))

        session.run(version, number, readers, see)
    return moments


def _shares(
    reader: Reader,
    moments: Moments,
    weight: Tensor,
    sensitivity: Sensitivity,
    units: Labels,
    bucket: Labels,
) -> Iterator[tuple[tuple[int, bytes], Share]]:
    """Split a reader by bucket, and yield each bucket with the units that it sees of it."""
    means = [mean * (reader.offset is not None) for mean in moments.means()]
    xx, _ = moments.about(*means)
    if not xx.isfinite().all():
        raise ValueError(f"the calibration inputs of '{reader.weight}' are too large to square")
    weights = precise(weight).flatten(1, -2)
    variance = float((weights * (xx @ weights)).sum())
    if not np.isfinite(variance):
        raise ValueError(f"'{reader.weight}' holds NaN or infinity")
    # So that layers can be compared, a loss is a share of the model's output, or else the layer's.
    weighted = sensitivity.weighted(reader, weights)
    weights = weights * (variance**-0.5 if variance > 0 else 1) if weighted is None else weighted
    inverses = damped_inverse(xx, moments.rows)
    features = np.repeat(units, weights.size(1) * reader.groups // len(units))
    for own, inverse, block in zip(
        np.split(features, reader.groups), inverses, weights, strict=True
    ):
        for number in np.unique(bucket[own][bucket[own] >= 0]):
            columns = np.flatnonzero(bucket[own] == number)
            columns = columns[np.argsort(own[columns], kind="stable")]
            members, counts = np.unique(own[columns], return_counts=True)
            if (counts == counts[0]).all():
                index = torch.from_numpy(columns).to(inverse.device)
                share = Share(inverse[index[:, None], index], block[index])
                yield (number, members.tobytes()), share


def score_units(
    session: Session, sensitivity: Sensitivity, current: Flags, wanted: Flags
) -> np.ndarray:
    """Score the `wanted` units of the model as `current` cuts it. Unread ones get NaN."""
    structure, version = session.structure, session.version(current)
    bucket = np.full(structure.size, -1)
    for number, each in enumerate(b for group in structure.groups for b in group.buckets):
        bucket[each[wanted[each]]] = number
    units = {replace(r, joins=None): structure.unit[r.inputs] for r in session.analysis.readers}
    units = {r: own[current[own]] for r, own in units.items() if (bucket[own] >= 0).any()}
    last = {number: reader for reader, own in units.items() for number in np.unique(bucket[own])}
    scores = np.full(structure.size, np.nan)
    waiting: dict[tuple[int, bytes], list[Share]] = {}
    for readers in _passes(list(units), version):
        moments = _gather(session, sensitivity, version, readers)
        for reader in session.progress.over("ranking the layers' inputs", readers):
            if reader in moments:
                weight = weight_of(reader, version)
                found = _shares(
                    reader, moments.pop(reader), weight, sensitivity, units[reader], bucket
                )
                for key, share in found:
                    waiting.setdefault(key, []).append(share)
            # Past the budget, the readers of a long residual stream are ranked in several lots.
            held = [tensor.numel() for shares in waiting.values() for s in shares for tensor in s]
            for key in [k for k in waiting if last[k[0]] is reader or sum(held) > 2 * _BUDGET]:
                members = np.frombuffer(key[1], dtype=np.int64)
                losses = removal_losses(waiting.pop(key), len(members))
                scores[members] = np.nan_to_num(scores[members]) + losses
    return scores
