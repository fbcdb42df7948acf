"""Finds which channels of a model can be cut, and which must go together."""

from typing import NamedTuple

from torch import nn

from ..._model.state import stored_tensors
from . import unreached
from .call import Value, layer_of
from .consumers import Consumer, find_consumers
from .coupling import Labels, Reach
from .heads import builtin_heads, embedding_links
from .probe import Mode, admit_widths, probe
from .running import Graph, Inputs, Run, describe, export, run, why_not_exported
from .structure import Structure
from .walk import Step, Walker
from .widths import find_widths


class Analysis(NamedTuple):
    structure: Structure
    consumers: list[Consumer]
    # The model's outputs in eval mode.
    results: list[Value]


def analyse(model: nn.Module, inputs: Inputs, ignore: list[nn.Module], reach: Reach) -> Analysis:
    """Analyse an unmasked model in eval mode and, if it does anything else there, in training."""
    walker = Walker(model, reach)
    channels = walker.channels
    first, stop = _eval_mode(model, inputs, walker)
    modes = [first]
    inference_work = list(channels.work)
    modes += _training_mode(model, inputs, walker, modes[0])
    channels.work = inference_work
    for name in walker.unused_weights():
        reason = f"it runs after the part that exports: {stop}"
        is_late = stop and name in first.dense.parameters
        channels.idle[layer_of(name)] = reason if is_late else "it does not run on example_inputs"
    slots, steps = walker.slots(), [step for mode in modes for step in mode.steps]
    _pin_ignored(walker, steps, ignore)
    _pin_adapter_ranks(walker)
    near = unreached.neighbours(walker, steps, {n for m in modes for n in m.dense.parameters})
    calls = [step.call for step in modes[0].steps]
    structure = Structure(channels, slots)

    def linked(heads: list[Labels]) -> Structure:
        """The structure in which these heads keep the same fraction as their embedding."""
        for parts in embedding_links(calls, structure.flag_units(heads)[structure.unit]):
            channels.balance(parts)
        return Structure(channels, slots)

    def probed(structure: Structure) -> Structure:
        unreached.pin(structure, near)
        needed, optional = find_widths(walker, structure, modes[0].steps)
        structure.attributes |= needed
        probe(model, inputs, structure, modes)
        admit_widths(model, inputs, structure, modes, optional)
        return structure

    if reach.heads and (builtin := builtin_heads(calls)):
        structure = linked(builtin)
    hopeful = [labels for labels in channels.heads if structure.cuttable(labels)]
    structure = probed(structure)
    if all(reach) and (stuck := [labels for labels in hopeful if not structure.cuttable(labels)]):
        structure = max(structure, probed(linked(stuck)), key=_units_to_cut)
    if stop and not structure.groups:
        raise ValueError(f"cannot find coupled channels: {stop}")
    return Analysis(structure, find_consumers(modes[0].steps, walker.stored), walker.results)


def _units_to_cut(structure: Structure) -> int:
    return sum(group.units.size for group in structure.groups)


def _eval_mode(model: nn.Module, inputs: Inputs, walker: Walker) -> tuple[Mode, str | None]:
    try:
        dense = run(model, inputs)
    except Exception as error:
        raise ValueError(f"the model fails on example_inputs: {describe(error)}") from error
    if not dense.outputs:
        raise ValueError("the model returns no tensor for example_inputs")
    try:
        graph = export(model, inputs)
    except Exception as error:
        raise ValueError(f"cannot find coupled channels: {why_not_exported(error)}") from error
    return _walked(False, dense, graph, walker), graph.stop


def _walked(training: bool, dense: Run, graph: Graph, walker: Walker) -> Mode:
    steps = walker.walk(graph)
    if graph.stop:  # Later calls depend on values, which a trial cut changes.
        end = max((n for name, n in dense.parameters.items() if walker.uses[name]), default=0)
        dense = dense._replace(calls=dense.calls[:end])
    return Mode(training, dense, steps, not graph.stop)


def _training_mode(model: nn.Module, inputs: Inputs, walker: Walker, other: Mode) -> list[Mode]:
    """Cover what only training runs, such as an auxiliary head."""
    try:
        dense = run(model, inputs, training=True)
    except Exception:
        return []  # What only training runs then counts as unreached.
    if dense.calls == other.dense.calls:
        return []
    try:
        graph = export(model, inputs, training=True)
    except Exception:
        return [Mode(True, dense, [])]  # The trial cuts still see what would break.
    return [_walked(True, dense, graph, walker)]


def _pin_adapter_ranks(walker: Walker) -> None:
    """peft's config fixes the rank of an adapter, and its scale."""
    for name, value in walker.stored.items():
        if {"lora_A", "lora_embedding_A"} & set(name.split(".")):
            walker.channels.pin(value.axes[0], "they are the rank of a LoRA adapter")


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
