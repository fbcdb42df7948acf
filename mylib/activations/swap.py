"""Replaces a model's activation modules with mylib's."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd

from .modules import Activation, HardMishMe, HardSigmoidMe, HardSwishMe, MishMe, SwishMe
from .ops import Save, check_save

Model = TypeVar("Model", bound=nn.Module)

_OURS = (SwishMe, MishMe, HardSigmoidMe, HardSwishMe, HardMishMe)
_TORCH: dict[type, type[Activation]] = {
    nn.SiLU: SwishMe,
    nn.Mish: MishMe,
    nn.Hardsigmoid: HardSigmoidMe,
    nn.Hardswish: HardSwishMe,
}
_TIMM_MODULES = ("timm.layers.activations", "timm.layers.activations_me")


class _Site(NamedTuple):
    parent: nn.Module
    name: str
    old: nn.Module
    new: Activation


def _replacement_types() -> dict[type, type[Activation]]:
    """By exact type, since a subclass may compute something else."""
    types: dict[type, type[Activation]] = {**_TORCH, **{ours: ours for ours in _OURS}}
    for source in filter(None, map(sys.modules.get, _TIMM_MODULES)):
        for ours in _OURS:
            for name in (ours.__name__, ours.__name__.removesuffix("Me")):
                if hasattr(source, name):
                    types[getattr(source, name)] = ours
    return types


def _sites(model: nn.Module, save: Save) -> list[_Site]:
    types, made, sites = _replacement_types(), {}, []
    for parent in model.modules():
        # named_children() would skip a module's second place.
        for name, old in parent._modules.items():
            if old is None or type(old) not in types or "forward" in vars(old):
                continue
            if old not in made:
                made[old] = types[type(old)](save=save)
                # Hooks, mode and any attached state stay as they were.
                vars(made[old]).update(vars(old), save=save)
            sites.append(_Site(parent, name, old, made[old]))
    return sites


def _leaves(module: nn.Module) -> Iterator[nn.Module]:
    """The modules under `module` in order of definition, which is usually the order of running."""
    children = [child for child in module._modules.values() if child is not None]
    if not children and not isinstance(module, nn.Identity):
        yield module
    for child in children:
        yield from _leaves(child)


def _overwriting_followers(model: nn.Module) -> list[nn.Module]:
    """Modules that work in place on an activation's output, or on a view of it."""
    followers, after_activation = [], False
    for module in _leaves(model):
        if isinstance(module, Activation):
            after_activation = True
        elif after_activation and getattr(module, "inplace", False) is True:
            followers.append(module)
            # A dropout that drops nothing hands its input on.
            after_activation = isinstance(module, _DropoutNd)
        elif not isinstance(module, (nn.Flatten, nn.Unflatten, _DropoutNd)):
            after_activation = False
    return followers


@contextlib.contextmanager
def _left_as_found(model: nn.Module) -> Iterator[None]:
    """Undoes what trial runs do to modes, buffers and random generators."""
    modes = {module: module.training for module in model.modules()}
    buffers = {module: dict(module._buffers) for module in model.modules()}
    for module, own in buffers.items():
        module._buffers.update({name: b.clone() for name, b in own.items() if b is not None})
    gpus = {tensor.get_device() for tensor in model.parameters() if tensor.is_cuda}
    try:
        with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training
            module._buffers.update(buffers[module])


def _overwritten(model: nn.Module, example_inputs: Any) -> set[nn.Module]:
    """The activations whose output is changed in place, in training or in evaluation mode."""
    outputs: list[tuple[nn.Module, Tensor, int]] = []

    def record(module: nn.Module, inputs: Any, output: Tensor) -> None:
        outputs.append((module, output, output._version))

    def copies() -> list[Any]:
        values = example_inputs if isinstance(example_inputs, (tuple, list)) else [example_inputs]
        return [value.clone() if isinstance(value, Tensor) else value for value in values]

    with _left_as_found(model), contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Activation):
                hooks.enter_context(module.register_forward_hook(record, prepend=True))
        first_mode = model.training
        for training in (first_mode, not first_mode):
            for module in model.modules():
                # Batch statistics would refuse a batch of one, and overwrite nothing.
                module.training = training and not isinstance(module, _BatchNorm)
            # Some models, such as detectors, take other arguments in their other mode.
            with contextlib.suppress(*([] if training == first_mode else [Exception])):
                model(*copies())
    return {module for module, output, version in outputs if output._version != version}


def swap_activations(model: Model, save: Save = "input", example_inputs: Any = None) -> Model:
    """Replace SiLU, Mish, Hardswish, Hardsigmoid and timm's equivalents in place; return `model`.

    Shapes and `state_dict` keys do not change. `save="output"` needs each activation's output to
    stay as it is until backward, so `inplace` is turned off on a module that follows one directly.
    Code such as `out += skip` shows only when the model runs: give `example_inputs`, a tensor or
    a tuple of the model's arguments, and each activation that is overwritten keeps `save="input"`.
    If anything fails, the model is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if type(model) in _replacement_types():
        raise ValueError(
            f"the model is itself a {type(model).__name__}, which cannot be replaced in place. "
            "Wrap it in nn.Sequential."
        )
    check_save(save)
    with contextlib.ExitStack() as undo:
        for site in _sites(model, save):
            undo.callback(setattr, site.parent, site.name, site.old)
            setattr(site.parent, site.name, site.new)
        if save == "output":
            for follower in _overwriting_followers(model):
                undo.callback(setattr, follower, "inplace", True)
                follower.inplace = False  # type: ignore[assignment]
            for module in () if example_inputs is None else _overwritten(model, example_inputs):
                module.save = "input"  # type: ignore[assignment]
        undo.pop_all()
    return model
