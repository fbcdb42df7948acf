"""What cutting each group does to the model's output, on samples that its fit has not seen.

The ranking's losses come from the fitted rows, and take each row's error to be independent. That
flatters wide layers on small maps tenfold, so they are scaled to what is measured here.
"""

import math
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ..analysis.consumers import Consumer
from ..analysis.coupling import Flags
from .capture import LayerCall
from .covariances import Covariances
from .refit import Change, change_of, refit
from .session import Session, Version, channels_last, weight_of, widened

# Products of an error with a gradient that each estimate should rest on.
_TERMS = 96
# Runs of the whole model, for the groups whose effect does not pass through consumers alone.
_MOST_RUNS = 4


def _change_in_output(session: Session, call: LayerCall, change: Change) -> Tensor:
    """As (rows, channels)."""
    consumer = call.consumer
    if call.window is None:
        found = call.input @ change.weight[0]
    else:
        weight = change.weight.movedim(-1, 2 - consumer.axis).flatten(0, 1)
        found = call.again(weight)
    return widened(channels_last(found, call)) + change.shift


def _through_consumers(
    session: Session, known: Covariances, base: Version, trials: list[Flags]
) -> np.ndarray:
    """To first order, every group in one pass: each consumer's error times the gradient there."""
    structure, found = session.structure, np.zeros((len(trials), len(session.structure.groups)))
    changes: dict[Consumer, list[tuple[int, Change, np.ndarray]]] = defaultdict(list)
    consumers = [each for each in session.consumers_of(base.kept & ~trials[-1]) if each in known]
    for each in session.progress.over("trying cuts", consumers):
        problem = known.problem(session, each, base)
        units, problem = problem.units, problem._replace(folds=problem.folds[:1])
        for trial, kept in enumerate(trials):
            if (lost := units[~kept[units]]).size:
                change = change_of(each, problem, weight_of(each, base), kept)
                parts = np.bincount(structure.group_of[lost], minlength=found.shape[1]) / lost.size
                changes[each].append((trial, change, parts))
    numbers = session.data.checking or session.data.fitting
    for number in session.progress.over("measuring what cuts cost", numbers if changes else []):
        calls, probes = session.traced(base, number, list(changes))
        errors = [[_change_in_output(session, c, t[1]) for t in changes[c.consumer]] for c in calls]
        sums: dict[tuple[int, int, int, int], Tensor] = defaultdict(lambda: torch.zeros(()))
        samples = len(calls[0].output) if calls else 1
        # With few samples, runs of tokens stand in for them. A map's errors add up as a whole.
        runs = math.ceil(_TERMS / (2 * samples * len(numbers)))
        for probe, gradients in enumerate(probes(2)):
            for call, own, gradient in zip(calls, errors, gradients, strict=True):
                for (trial, _, parts), error in zip(changes[call.consumer], own, strict=True):
                    if gradient is not None:
                        terms = (gradient * error).sum(1)
                        count = len(call.output) * (runs if call.output.dim() == 3 else 1)
                        terms = terms.cumsum(0)[
                            torch.arange(1, count + 1) * len(terms) // count - 1
                        ]
                        terms = terms.diff(prepend=terms.new_zeros(1)).cpu()
                        for group in np.flatnonzero(parts).tolist():
                            key = trial, group, probe, count
                            sums[key] = sums[key] + terms * parts[group] ** 0.5
        for (trial, group, *_), terms in sums.items():
            found[trial, group] += float(terms.square().sum()) / len(numbers)
    return found


def measure(session: Session, known: Covariances, base: Version, trials: list[Flags]) -> np.ndarray:
    """The squared error, (trials, groups), of each group's part of each trial cut. 0 is unknown."""
    try:
        found = _through_consumers(session, known, base, trials)
    except RuntimeError:  # The model has no backward pass.
        found = np.zeros((len(trials), len(session.structure.groups)))
    structure = session.structure
    read = {each.weight for each in session.analysis.consumers}
    opaque = structure.flag_units(
        [norm.labels for norm in structure.channels.norms.values()]
        + [s.labels for s in structure.slots if s.tensor not in read and structure.reads(s)]
    )
    groups = [
        n for n, g in enumerate(structure.groups) if opaque[g.units].any() or not found[-1, n]
    ]
    for lot in np.array_split(groups, min(len(groups), _MOST_RUNS)) if groups else ():
        for trial, kept in enumerate(trials):
            kept = kept | (base.kept & ~np.isin(structure.group_of, lot))
            cut = session.version(kept, refit(session, known, base, kept, quick=True))
            error = session.difference(base, cut, session.data.checking or session.data.fitting)
            found[trial, lot] = min(error.error, 1e3) ** 2 / len(lot)
    return found
