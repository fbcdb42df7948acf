"""Handing the work of a layer's lost inputs to those that stay, by least squares."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._model.solving import best_damping, solve
from ..analysis.consumers import Consumer
from ..analysis.coupling import Flags
from ..cuts import uncut_tensor
from .covariances import Covariances, Problem
from .norms import refit_norms
from .session import Session, Version, weight_of

_FEW = 1024


class Change(NamedTuple):
    """What to add to a consumer's weight, as `weight_of` shows it, and to its outputs."""

    weight: Tensor
    shift: Tensor


def change_of(consumer: Consumer, problem: Problem, weight: Tensor, kept: Flags) -> Change:
    """The lost inputs' weights become zero."""
    flags = kept[problem.units]
    change = -problem.weights * torch.from_numpy(~flags).to(problem.weights)[..., None]
    for block in np.flatnonzero(flags.any(1) & ~flags.all(1)).tolist():
        parts = problem.parts(block, flags[block], problem.folds)
        damping, offsets = problem.damping, problem.offsets(block, flags[block])
        # Where it is cheap, this very cut chooses. Its lost inputs may repeat others exactly.
        if len(parts) > 1 and len(offsets) <= _FEW:
            damping = best_damping(parts, damping, offsets)
        xx, xy = map(sum, zip(*parts, strict=True))
        change[block, torch.from_numpy(flags[block])] = solve(xx, xy, damping, offsets)  # type: ignore[arg-type]
    shift = -(problem.mean @ change).view(consumer.groups, -1, change.size(-1)).sum(1).flatten()
    return Change(change.reshape(weight.shape).to(weight), shift.to(weight))


def refit(
    session: Session, known: Covariances, base: Version, kept: Flags, quick: bool = False
) -> dict[str, Tensor]:
    """The tensors that change, at full size, when the model as `base` cuts it loses more.

    A quick fit leaves out the checking samples.
    """
    consumers = [each for each in session.consumers_of(base.kept & ~kept) if each in known]
    names = {name for each in consumers for name in (each.weight, each.offset) if name is not None}
    after = base._replace(tensors={name: base.tensors[name].detach().clone() for name in names})
    for each in session.progress.over("refitting", consumers):
        problem, weight = known.problem(session, each, base), weight_of(each, after)
        problem = problem._replace(folds=problem.folds[: 1 if quick else 2])
        change = change_of(each, problem, weight, kept)
        weight += change.weight
        if each.offset is not None:
            offset = after.tensors[each.offset].chunk(each.parts)[each.part]
            offset += each.sign * change.shift.to(offset)
    cuts = base.cuts.tensors
    found = {
        n: uncut_tensor(session.whole[n], t, cuts.get(n, [])) for n, t in after.tensors.items()
    }
    return refit_norms(session, base, kept) | found
