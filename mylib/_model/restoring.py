"""Gives a freshly built model the form that a quantized checkpoint has, and then its values."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._build.process import process_wide
from .._core.table import listed
from .pretrained import make_savable
from .state import restored_on_error, stored_tensors

State = Mapping[str, Tensor]
# The module at a path of the checkpoint, or None for one that this model may do without.
Find = Callable[[str], Any]


class Family(NamedTuple):
    """One that stores quantized modules."""

    # Turns float modules into its own, in place. It reads only the tensors' shapes and dtypes, and
    # the values of its extras.
    restore: Callable[[Find, State], None]
    # What a model's file has besides or in place of its `state_dict`, if it has such modules.
    extras: Callable[[nn.Module], dict[str, Tensor]]
    # Runs when the values are there.
    finish: Callable[[nn.Module], object] = lambda model: None


FAMILIES: dict[str, Family] = process_wide("restorers", dict)
# An entry of this shape holds nothing. It has a float tensor's name, so float models refuse it.
_MARKER_SHAPE = (0,)
_UNSET = 0xA5


def strict_finder(model: nn.Module) -> Find:
    def find(path: str) -> nn.Module:
        try:
            return model.get_submodule(path)
        except AttributeError:
            raise ValueError(
                f"the checkpoint is for another model: this one has no {path!r}"
            ) from None

    return find


def restore(model: nn.Module, state: State, find: Find) -> list[nn.Module]:
    """Returns the modules whose class has changed."""
    before = {module: type(module) for module in model.modules()}
    for family in FAMILIES.values():
        family.restore(find, state)
    return [module for module, kind in before.items() if type(module) is not kind]


def marker() -> Tensor:
    return torch.empty(_MARKER_SHAPE, dtype=torch.uint8, device="cpu")


def extras(model: nn.Module) -> dict[str, Tensor]:
    return {
        name: tensor
        for family in FAMILIES.values()
        for name, tensor in family.extras(model).items()
    }


def finish(model: nn.Module) -> None:
    for family in FAMILIES.values():
        family.finish(model)
    make_savable(model.eval())


def is_extra(name: str, tensor: Tensor) -> bool:
    return tensor.shape == _MARKER_SHAPE or name.endswith("_layout")


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


def _compute_unsaved(model: nn.Module, device: torch.device) -> None:
    """Buffers that no checkpoint holds have no values on the meta device."""
    saved = {id(tensor) for tensor in model.state_dict(keep_vars=True).values()}
    unset = []
    for name, stored in stored_tensors(model).items():
        if id(old := stored.tensor) not in saved and old.is_meta:
            stored.replace(new := torch.empty(old.shape, dtype=old.dtype, device=device))
            _bytes(new).fill_(_UNSET)
            unset += [name] * bool(new.numel())
    if not unset:
        return
    # As timm and transformers do after they have built a model there.
    for module in model.modules():
        getattr(module, "init_non_persistent_buffers", lambda: None)()
    for name in unset if hasattr(model, "_init_weights") and hasattr(model, "config") else ():
        holder = model.get_submodule(name.rpartition(".")[0])
        model._init_weights(holder)  # type: ignore[operator]
    unset = [n for n in unset if (_bytes(model.get_buffer(n).contiguous()) == _UNSET).all()]
    if unset:
        raise ValueError(
            f"no checkpoint holds {listed(unset)}, which the model computes as it is built. "
            "Build it on a real device"
        )


def load(model: nn.Module, state: State) -> None:
    """In place. After an error the model is as it was."""
    real = [
        each.tensor.device for each in stored_tensors(model).values() if not each.tensor.is_meta
    ]
    device = real[0] if real else next(iter(state.values())).device
    with torch.inference_mode(False), torch.no_grad(), restored_on_error(model):
        if not restore(model, state, strict_finder(model)):
            raise ValueError("the checkpoint holds no quantized layer: use load_state_dict")
        own, given = model.state_dict(keep_vars=True), dict(state)
        # safetensors stores a shared tensor under one of its names.
        values = {id(tensor): state[name] for name, tensor in own.items() if name in state}
        given |= {name: values[id(tensor)] for name, tensor in own.items() if id(tensor) in values}
        given = {n: t for n, t in given.items() if n in own or not is_extra(n, t)}
        for stored in stored_tensors(model).values():
            if (value := values.get(id(old := stored.tensor))) is not None:
                new = torch.empty_like(old, device=device if old.is_meta else old.device)
                # Modules read some of their tensors as they load.
                stored.replace(new.copy_(value) if value.shape == new.shape else new.zero_())
        if missing := [name for name in own if name not in given]:
            raise ValueError(f"the checkpoint is for another model: it lacks {listed(missing)}")
        _compute_unsaved(model, device)
        try:
            model.load_state_dict(given)
        except RuntimeError as error:
            raise ValueError(f"the checkpoint does not fit the model. {error}") from None
        finish(model.requires_grad_(False))
