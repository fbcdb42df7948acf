"""Puts int8 modules into a freshly built model, where a checkpoint has them."""

from typing import Any

import torch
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
            setattr(module, name, torch.empty_like(buffer, dtype=saved.dtype))
        # In place, since it may be the whole model, or have several parents.
        source.__class__ = type(module)
        attributes: Any = vars(source)
        attributes.clear()
        attributes.update(vars(module))
        for hook in hooks:
            hook.register_on(source)


def _extras(model: nn.Module) -> dict[str, Tensor]:
    for path, module in model.named_modules():
        if isinstance(module, Stored):
            name = "bias_hh" + module._suffixes[0]
            # Without a name that only the float layer has, this only says that there is one.
            return {join(path, "int8" if hasattr(module, name) else name): restoring.marker()}
    return {}


restoring.FAMILIES["lstm"] = restoring.Family(_restore, _extras)
