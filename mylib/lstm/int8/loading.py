"""Puts int8 modules into a freshly built model, where a checkpoint has them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..._model import restoring
from ..._model.state import join
from .. import weights
from .buffers import Stored
from .modules import blank


def _restore(find: restoring.Find, state: restoring.State) -> None:
    for path, _, name in (key.rpartition(".") for key in state):
        if name != "calibration_power" or not weights.kind_of(source := find(path)):
            continue
        hooks, module = weights.own_hooks(source), blank(source, repr(path))
        for name, buffer in list(module.named_buffers()):
            saved = state.get(join(path, name), buffer)
            shape = saved.shape if saved.shape == (1, *buffer.shape) else buffer.shape
            setattr(module, name, buffer.new_empty(shape, dtype=saved.dtype))
        # In place, since it may be the whole model, or have several parents.
        source.__class__ = type(module)
        attributes: Any = vars(source)
        attributes.clear()
        attributes.update(vars(module))
        for hook in hooks:
            hook.register_on(source)


def _first_matrices(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for path, module in model.named_modules():
        if isinstance(module, Stored):
            yield path, module, "weight_hh" + module._suffixes[0]


def _extras(model: nn.Module) -> dict[str, Tensor]:
    """The matrices have a float layer's names, so one gets an axis that such a layer refuses."""
    return {join(path, name): getattr(m, name)[None] for path, m, name in _first_matrices(model)}


def _finish(model: nn.Module) -> None:
    for _, module, name in _first_matrices(model):
        setattr(module, name, getattr(module, name).flatten(0, -2))


restoring.FAMILIES["lstm"] = restoring.Family(_restore, _extras, _finish)
