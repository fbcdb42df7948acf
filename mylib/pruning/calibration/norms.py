"""Refitting the norms that take their statistics over fewer channels after a cut."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from ..._model.batches import real_rows
from ..._model.inputs import tensors_in
from ..._model.moments import precise
from ..analysis.coupling import Flags
from ..cuts import uncut_tensor
from .session import Session, Version

_BATCHES = 4


def _calls(session: Session, base: Version, paths: list[str], number: int) -> dict[str, Any]:
    """The input and output of each norm's last call."""
    found: dict[str, Any] = {}
    base.state.restore()
    with contextlib.ExitStack() as hooks:
        for path in paths:

            def note(_: nn.Module, args: Any, kwargs: Any, y: Any, path: str = path) -> None:
                if len(given := list(tensors_in((args, kwargs)))) == 1 and isinstance(y, Tensor):
                    found[path] = given[0].clone(), y.clone()

            norm = session.model.get_submodule(path)
            hooks.enter_context(norm.register_forward_hook(note, with_kwargs=True))
        session.run(None, number)
    return found


def _equations(norm: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """What a step of each parameter adds to the output, and then what that lacks.

    This holds for any way in which a norm uses its scale and shift, such as `1 + weight`.
    """
    before, columns = norm(x), []
    for name, parameter in norm.named_parameters(recurse=False):
        columns.append(torch.func.functional_call(norm, {name: parameter + 1}, x) - before)
    return torch.stack([*columns, y - before], -1)


def refit_norms(session: Session, base: Version, kept: Flags) -> dict[str, Tensor]:
    """Their parameters at full size, such that each channel is nearest to what it was."""
    structure, lost = session.structure, base.kept & ~kept
    norms = {
        p: n for p, n in structure.channels.norms.items() if lost[structure.unit[n.labels]].any()
    }
    if not norms:
        return {}
    cut, sums = session.version(base.kept & kept), dict[str, Tensor]()
    for number in session.data.fitting[:_BATCHES]:
        calls = _calls(session, base, list(norms), number)
        cut.state.restore()
        for path, pair in calls.items():
            labels, axis = norms[path].labels, norms[path].axis
            x, y = (structure.narrow(t.movedim(axis, -1), [labels], kept, base.kept) for t in pair)
            real = real_rows(session.data.batches[number].real, path, tuple(x.shape[:-1]))
            norm = session.model.get_submodule(path)
            rows = _equations(norm, x.movedim(-1, axis), y.movedim(-1, axis)).movedim(axis - 1, 0)
            rows = precise(rows.reshape(len(rows), -1, rows.size(-1)))
            rows = rows if real is None else rows[:, real.to(rows.device)]
            sums[path] = rows.mT @ rows + sums.get(path, 0)
    fitted = {}
    for path, total in sums.items():
        steps = (torch.linalg.pinv(total[:, :-1, :-1], rtol=1e-6) @ total[:, :-1, -1:])[..., 0].T
        named = session.model.get_submodule(path).named_parameters(path, recurse=False)
        for (name, parameter), step in zip(named, steps, strict=True):
            if name in cut.cuts.tensors and parameter.numel() == len(step):
                moved = parameter + step.view(parameter.shape).to(parameter)
                fitted[name] = uncut_tensor(session.whole[name], moved, cut.cuts.tensors[name])
    return fitted
