"""Replaces a model's activation modules with mylib's."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from .._core import compat, layers
from .._model.inputs import require_model
from . import trials
from .modules import (
    Activation,
    GeluMe,
    GeluTanhMe,
    HardMishMe,
    HardSigmoidMe,
    HardSwishMe,
    MishMe,
    SwishMe,
)
from .ops import Save, check_save

Model = TypeVar("Model", bound=nn.Module)

_TIMMS = (SwishMe, MishMe, HardSigmoidMe, HardSwishMe, HardMishMe)
_OURS = (*_TIMMS, GeluMe, GeluTanhMe)
_TORCH: dict[type, type[Activation]] = {
    nn.SiLU: SwishMe,
    nn.Mish: MishMe,
    nn.Hardsigmoid: HardSigmoidMe,
    nn.Hardswish: HardSwishMe,
    nn.GELU: GeluMe,
}
# Looked up only among the modules that the user has imported.
_OTHERS: dict[str, dict[str, type[Activation]]] = {
    "timm.layers.activations": {
        **{ours.__name__.removesuffix("Me"): ours for ours in _TIMMS},
        "GELU": GeluMe,
        "GELUTanh": GeluTanhMe,
    },
    "timm.layers.activations_me": {ours.__name__: ours for ours in _TIMMS},
    "transformers.activations": {
        "SiLUActivation": SwishMe,
        "MishActivation": MishMe,
        "GELUActivation": GeluMe,
        **dict.fromkeys(("GELUTanh", "NewGELUActivation", "FastGELUActivation"), GeluTanhMe),
    },
}


class _Site(NamedTuple):
    parent: nn.Module
    name: str
    old: nn.Module
    new: Activation


def _replacement_types() -> dict[type, type[Activation]]:
    """By exact type, since a subclass may compute something else."""
    types: dict[type, type[Activation]] = {**_TORCH, **{ours: ours for ours in _OURS}}
    for source, names in _OTHERS.items():
        for name, ours in names.items():
            if kind := getattr(sys.modules.get(source), name, None):
                types[kind] = ours
    return types


def _works_in_place(module: nn.Module) -> bool:
    """Tried rather than read, since some classes ignore their `inplace`."""
    probe = torch.full((1,), -1.0, device="cpu")
    module.forward(probe)
    return probe.item() != -1


def _sites(model: nn.Module, save: Save) -> list[_Site]:
    types, made, sites = _replacement_types(), {}, []
    for parent in model.modules():
        for name, old in compat.children_of(parent).items():
            if type(old) not in types or "forward" in vars(old):
                continue
            if old not in made:
                is_tanh = type(old) is nn.GELU and old.approximate == "tanh"
                made[old] = (GeluTanhMe if is_tanh else types[type(old)])(save=save)
                overwrites = old.overwrites if type(old) in _OURS else _works_in_place(old)
                # Hooks, mode and any attached state stay as they were.
                kept = {key: value for key, value in vars(old).items() if key != "act"}
                vars(made[old]).update(kept, save=save, overwrites=overwrites)
            sites.append(_Site(parent, name, old, made[old]))
    return sites


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    """The modules under `module` in order of definition, which is usually the order of running."""
    children = [child for child in compat.children_of(module).values() if child is not None]
    if not children and not isinstance(module, nn.Identity):
        yield module
    for child in children:
        yield from _leaves(child)


def _followed_in_place(model: nn.Module) -> set[nn.Module]:
    """The activations whose output, or a view of it, goes to a module that works in place."""
    found: set[nn.Module] = set()
    last = None
    for module in _leaves(model):
        is_dropout = isinstance(module, layers.DROPOUTS)
        in_place = getattr(module, "overwrites" if type(module) in _OURS else "inplace", False)
        if last is not None and in_place is True and not (is_dropout and module.p == 0):
            found.add(last)
        if isinstance(module, Activation):
            last = module
        elif not (is_dropout or isinstance(module, nn.Flatten | nn.Unflatten)):
            last = None
    return found


def _among_frozen_layers(model: nn.Module, sites: list[_Site]) -> bool:
    """Whether no weight matrix beside any of the activations is trained."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    for site in sites:
        module: nn.Module | None = site.parent
        while module is not None and not any(p.dim() > 1 for p in module.parameters()):
            module = parents.get(module)
        if module is None or any(p.dim() > 1 and p.requires_grad for p in module.parameters()):
            return False
    return True


def _nothing_to_swap(model: nn.Module) -> str:
    homes = ("activation", "activations")
    found = {type(m).__name__ for m in model.modules() if type(m).__module__.endswith(homes)}
    others = f", only {', '.join(sorted(found))}" if found else ""
    return (
        "swapped nothing: the model holds no SiLU, GELU, Mish, Hardswish or Hardsigmoid "
        f"module{others}. Subclasses and calls of functions are not replaced"
    )


def _why_nothing_is_saved(model: nn.Module, sites: list[_Site]) -> str | None:
    if all(site.new.save == "input" for site in sites):
        shared = len({site.new for site in sites}) < len(sites)
        cure = " Give each place a module of its own, so that only those places do." * shared
        return f'every activation has an output that is overwritten, and keeps save="input".{cure}'
    if _among_frozen_layers(model, sites):
        return "the layers beside the activations are frozen, and so do not keep their inputs."
    return None


def _saved_bytes(model: nn.Module, example_inputs: Any) -> int | None:
    # The figure only serves a warning. A true fault of the inputs shows in the other trial.
    with contextlib.suppress(Exception):
        return None if example_inputs is None else trials.saved_bytes(model, example_inputs)
    return None


def _saving_fault(
    model: nn.Module, sites: list[_Site], before: int | None, after: int | None
) -> str | None:
    reason = _why_nothing_is_saved(model, sites)
    if before is None or after is None:
        return reason and f"saves no memory: {reason}"
    if after < before or all(type(site.old) in _OURS for site in sites):
        return None
    reason = reason or "no later layer keeps the outputs of the activations."
    return f"saves no memory ({after:,} bytes are kept for backward, from {before:,}): {reason}"


def swap_activations(model: Model, save: Save = "input", example_inputs: Any = None) -> Model:
    """Replace SiLU, GELU, Mish, Hardswish and Hardsigmoid in place, and return `model`.

    The equivalents of timm and transformers are replaced too. The model computes the same function,
    under the same `state_dict` keys: what overwrote its input still does. It warns, with the
    reason, if it replaces nothing or if `save="output"` saves no memory. If anything fails, the
    model is left as it was.

    Args:
        model: Any module that holds the activations.
        save: What backward keeps. "output" needs each activation's output to stay as it is until
            backward, so one that an in-place module follows keeps "input".
        example_inputs: A tensor, a tuple of the model's arguments or a dict of keyword arguments.
            Code such as `out += skip` shows only when the model runs, and so do the bytes saved.

    Raises:
        TypeError: If `model` is no module.
        ValueError: For any other `save`, or if `model` is itself an activation.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 2))
        >>> swap_activations(model, save="output")[1]
        SwishMe(save='output')
    """
    require_model(model)
    if type(model) in _replacement_types():
        raise ValueError(
            f"the model is itself a {type(model).__name__}, which cannot be replaced in place. "
            "Wrap it in nn.Sequential."
        )
    check_save(save)
    sites = _sites(model, save)
    fault = None if sites else _nothing_to_swap(model)
    saves_outputs = save == "output" and bool(sites)
    before = _saved_bytes(model, example_inputs) if saves_outputs else None
    with contextlib.ExitStack() as undo:
        for site in sites:
            undo.callback(setattr, site.parent, site.name, site.old)
            setattr(site.parent, site.name, site.new)
        if saves_outputs:
            overwritten = _followed_in_place(model)
            if example_inputs is not None:
                overwritten |= trials.overwritten(model, example_inputs)
            for module in overwritten & {site.new for site in sites}:
                module.save = "input"  # type: ignore[assignment]
            fault = _saving_fault(model, sites, before, _saved_bytes(model, example_inputs))
        if fault:
            warnings.warn(f"swap_activations {fault}", stacklevel=2)
        undo.pop_all()
    return model
