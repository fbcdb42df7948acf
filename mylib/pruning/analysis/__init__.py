"""Finds which channels of a model can be cut, and which must go together."""

import warnings

from torch import nn

from ..sandbox import stored_tensors
from .probe import Mode, probe
from .running import Inputs, describe, export, run
from .structure import Structure
from .walk import Step, Walker


def analyse(model: nn.Module, inputs: Inputs, ignore: list[nn.Module]) -> Structure:
    """Analyse an unmasked model in eval mode and, if it does anything else there, in training."""
    walker = Walker(model)
    modes = [_eval_mode(model, inputs, walker)]
    inference_work = list(walker.channels.work)
    modes += _training_mode(model, inputs, walker, modes[0])
    walker.channels.work = inference_work
    walker.channels.idle = [name.removesuffix(".weight") for name in walker.unused_weights()]
    slots = walker.slots()
    _pin_ignored(walker, [step for mode in modes for step in mode.steps], ignore)
    structure = Structure(walker.channels, slots)
    probe(model, inputs, structure, modes)
    return structure


def _eval_mode(model: nn.Module, inputs: Inputs, walker: Walker) -> Mode:
    try:
        dense = run(model, inputs)
    except Exception as error:
        raise ValueError(f"the model fails on example_inputs: {describe(error)}") from error
    if not dense.outputs:
        raise ValueError("the model returns no tensor for example_inputs")
    try:
        graph = export(model, inputs)
    except Exception as error:
        cause = "torch.export fails on the model"
        if "DataDependent" in type(error).__name__:
            cause = "the model has data-dependent control flow, which torch.export cannot follow"
        raise ValueError(f"cannot find coupled channels: {cause}. {describe(error)}") from error
    return Mode(False, dense, walker.walk(graph))


def _training_mode(model: nn.Module, inputs: Inputs, walker: Walker, other: Mode) -> list[Mode]:
    """Cover what only training runs, such as an auxiliary head."""
    try:
        dense = run(model, inputs, training=True)
    except Exception as error:
        if unseen := walker.unused_weights():
            warnings.warn(
                f"'{unseen[0]}' is not used in eval mode and will not be cut, so training may fail "
                f"afterwards. In training mode example_inputs raise {describe(error)}",
                stacklevel=5,
            )
        return []
    if dense.calls == other.dense.calls:
        return []
    try:
        graph = export(model, inputs, training=True)
    except Exception:
        return [Mode(True, dense, [])]  # The trial cuts still see what would break.
    return [Mode(True, dense, walker.walk(graph))]


def _pin_ignored(walker: Walker, steps: list[Step], ignore: list[nn.Module]) -> None:
    """Keep the output channels of the ignored modules and of every layer inside them."""
    channels, reason = walker.channels, "listed in ignore"
    inside = {part for module in ignore for part in module.modules()}
    paths = {path for path, module in walker.model.named_modules() if module in inside}
    for name, labels in channels.outputs:
        if name in paths:
            channels.pin(labels, reason)
    filters = {int(labels[0]) for labels in channels.filters if labels.size}
    for name, (_, owners) in stored_tensors(walker.model).items():
        if any(module in inside for module, _ in owners):
            axes = walker.stored[name].axes
            for labels in axes:
                if len(axes) == 1 or (labels.size and labels[0] in filters):
                    channels.pin(labels, reason)
    for module in ignore:
        parts = set(module.modules())
        last = next((step for step in reversed(steps) if step.call.module in parts), None)
        for value in last.results if last else []:
            for labels in value.axes:
                channels.pin(labels, reason)
