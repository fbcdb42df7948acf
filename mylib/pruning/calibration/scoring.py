"""Scoring each unit by what its consumers lose without it, once they are refitted."""

from collections.abc import Iterator

import numpy as np
import torch

from ..._model.solving import damped_inverse
from ..analysis.consumers import Consumer
from ..analysis.coupling import Flags, Labels
from .covariances import Covariances, Problem, feature_units
from .ranking import Share, removal_losses
from .sensitivity import Sensitivity
from .session import Session, Version

# Elements of the matrices that wait for other consumers.
_BUDGET = 2**26


def _shares(
    consumer: Consumer, problem: Problem, sensitivity: Sensitivity, bucket: Labels
) -> Iterator[tuple[tuple[int, bytes], Share]]:
    """Split a consumer by bucket, and yield each bucket with the units that it sees of it."""
    xx, weights = problem.folds[0], problem.weights
    xx = xx.add_(problem.folds.pop()) if len(problem.folds) > 1 else xx
    # So that layers can be compared, a loss is relative to the model's output, or else the layer's.
    weighted = sensitivity.weighted(consumer, weights.reshape(consumer.groups, -1, weights.size(2)))
    if weighted is None:
        weights = weights * (float((weights * (xx @ weights)).sum()) or 1) ** -0.5
    else:
        weights = weighted.reshape(*problem.units.shape, -1) * problem.total**-0.5
    inverses = damped_inverse(xx, problem.damping)
    for own, inverse, block in zip(problem.units, inverses, weights, strict=True):
        for number in np.unique(bucket[own][bucket[own] >= 0]):
            columns = np.flatnonzero(bucket[own] == number)
            columns = columns[np.argsort(own[columns], kind="stable")]
            members, counts = np.unique(own[columns], return_counts=True)
            if (counts == counts[0]).all():
                index = torch.from_numpy(columns).to(inverse.device)
                yield (number, members.tobytes()), Share(inverse[index][:, index], block[index])


def score_units(
    session: Session, sensitivity: Sensitivity, known: Covariances, version: Version, wanted: Flags
) -> np.ndarray:
    """The squared error that each `wanted` unit adds as it goes. Unread ones get NaN."""
    structure = session.structure
    bucket = np.full(structure.size, -1)
    for number, own in enumerate(b for group in structure.groups for b in group.buckets):
        bucket[own[wanted[own]]] = number
    consumers = [each for each in session.consumers_of(wanted) if each in known]
    units = {each: feature_units(session, each, version) for each in consumers}
    last = {number: each for each, own in units.items() for number in np.unique(bucket[own])}
    scores = np.full(structure.size, np.nan)
    waiting: dict[tuple[int, bytes], list[Share]] = {}
    for each in session.progress.over("ranking the layers' inputs", consumers):
        for key, share in _shares(each, known.problem(session, each, version), sensitivity, bucket):
            waiting.setdefault(key, []).append(share)
        # Past the budget, the consumers of a long residual stream are ranked in several lots.
        held = sum(t.numel() for shares in waiting.values() for share in shares for t in share)
        for key in [key for key in waiting if last[key[0]] is each or held > _BUDGET]:
            members = np.frombuffer(key[1], dtype=np.int64)
            losses = removal_losses(waiting.pop(key), len(members))
            scores[members] = np.nan_to_num(scores[members]) + losses
    return scores
