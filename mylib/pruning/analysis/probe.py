"""Trial cuts, which find the widths that the model's own code fixes.

In a graph, `x.view(-1, 400)` looks the same whether the 400 was typed or read from a tensor. So
each group is cut a little in a sandbox, and stays whole unless the model then does the same as
before, on tensors of the expected shapes.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from ..cuts import Round
from .call import Value
from .coupling import Flags, Labels
from .running import Inputs, Run, describe, export, run
from .structure import Group, Structure, Width
from .walk import Step, operator_nodes, result_shapes


class Mode(NamedTuple):
    """What the dense model does in training or in eval mode."""

    training: bool
    dense: Run
    # Empty if the model runs in this mode but does not export.
    steps: list[Step]
    # False if only its start exports. `dense` then has only those calls.
    is_whole: bool = True


def _drops(structure: Structure) -> dict[int, int]:
    """Unequal cuts expose code that relies on two unrelated widths being equal."""
    return {id(group): 1 + position % 2 for position, group in enumerate(structure.groups)}


def _small_cut(structure: Structure, groups: list[Group], drops: dict[int, int]) -> Flags:
    kept = np.ones(structure.size, dtype=bool)
    for group in groups:
        dropped = min(drops[id(group)], group.tiers - group.min_tiers)
        for units in group.buckets:
            kept[units[: len(units) // group.tiers * dropped]] = False
    return kept


def probe(model: nn.Module, inputs: Inputs, structure: Structure, modes: list[Mode]) -> None:
    """Pin the groups of `structure` whose width the model's code does not follow."""
    drops = _drops(structure)

    def choose(groups: list[Group]) -> Flags:
        return _small_cut(structure, groups, drops)

    def fault(groups: list[Group]) -> str | None:
        return _run_fault(model, inputs, structure.round(choose(groups)), modes)

    def admit(accepted: list[Group], candidates: list[Group]) -> list[Group]:
        """Bisect, and return `accepted` plus the candidates that can be cut along with them."""
        if not candidates or (found := fault(accepted + candidates)) is None:
            return accepted + candidates
        if len(candidates) == 1:
            structure.pin(candidates[0].units, f"the model's code fixes their number: {found}")
            return accepted
        half = len(candidates) // 2
        return admit(admit(accepted, candidates[:half]), candidates[half:])

    if structure.groups and fault(structure.groups) is not None:
        # The first pass may have filled a cache, such as `functools.cache`, that later ones read.
        for number, mode in enumerate(modes):
            again = run(model, inputs, mode.training)
            calls = again.calls if mode.is_whole else again.calls[: len(mode.dense.calls)]
            modes[number] = mode._replace(dense=again._replace(calls=calls))
        # Trials of one group are cheap, and most faults are in those that meet a size argument.
        suspect = structure.flag_units(_counted(modes))
        for group in structure.groups:
            if suspect[group.units].any():
                admit([], [group])
        structure.drop_pinned()
        admit([], structure.groups)
        structure.drop_pinned()
    while structure.groups:
        remaining, kept = len(structure.groups), choose(structure.groups)
        for mode in modes:
            _check_shapes(model, inputs, structure, mode, kept)
        structure.drop_pinned()
        if len(structure.groups) == remaining:
            return
        admit([], structure.groups)
        structure.drop_pinned()


def admit_widths(
    model: nn.Module,
    inputs: Inputs,
    structure: Structure,
    modes: list[Mode],
    widths: dict[str, Width],
) -> None:
    """Let these attributes follow their channels, where that changes nothing in a cut model."""
    names = [name for name, width in widths.items() if structure.cuttable(width.labels)]
    if not names:
        return
    kept = _small_cut(structure, structure.groups, _drops(structure))
    expected = [run(model, inputs, mode.training, structure.round(kept)) for mode in modes]

    def harmless() -> bool:
        try:
            found = [run(model, inputs, mode.training, structure.round(kept)) for mode in modes]
            # Training may draw random numbers from generators of its own.
            torch.testing.assert_close(found[0].outputs, expected[0].outputs, equal_nan=True)
        except Exception:
            return False
        return [each.calls for each in found] == [each.calls for each in expected]

    def admit(candidates: list[str]) -> None:
        accepted = structure.attributes
        structure.attributes = accepted | {name: widths[name] for name in candidates}
        if not harmless():
            structure.attributes = accepted
            if half := len(candidates) // 2:
                admit(candidates[:half])
                admit(candidates[half:])

    admit(names)


def _counted(modes: list[Mode]) -> list[Labels]:
    return [labels for mode in modes for step in mode.steps for labels in step.call.counted]


def _run_fault(model: nn.Module, inputs: Inputs, cuts: Round, modes: list[Mode]) -> str | None:
    for training, dense, *_ in modes:
        try:
            trial = run(model, inputs, training, cuts)
        except Exception as error:
            return f"a trial cut raised {describe(error)}"
        for before, after in zip(dense.calls, trial.calls, strict=False):
            if before != after:
                return f"a trial cut changed what it computes, at {before[0]}"
        # Only ranks are compared: values change in a trial, and with them any data-dependent size.
        if [each.dim() for each in dense.outputs] != [each.dim() for each in trial.outputs]:
            return "a trial cut changed the shape of the output"
    return None


def _check_shapes(
    model: nn.Module, inputs: Inputs, structure: Structure, mode: Mode, kept: Flags
) -> None:
    """Catch sizes that are wrong without raising, such as the 16 in `x[:, :16]`."""
    counted = _counted([mode])
    if not any(map(structure.cuttable, counted)):
        return
    everything = np.flatnonzero(structure.flag_units(counted))
    try:
        nodes = operator_nodes(export(model, inputs, mode.training, structure.round(kept)).module)
    except Exception as error:
        structure.pin(everything, f"a trial cut did not export: {describe(error)}")
        return
    steps = mode.steps
    if structure.channels.reach.any:
        # With one head left, a tensor may be contiguous already.
        steps = [step for step in steps if step.call.operator != "aten.contiguous"]
        nodes = [node for node in nodes if node.target is not torch.ops.aten.contiguous.default]
    if len(nodes) != len(steps):
        structure.pin(everything, "a trial cut changed the model's graph")
        return
    wrong: set[Value] = set()
    for (call, results), node in zip(steps, nodes, strict=True):
        results = [each for each in results if not each.scratch]
        expected = [tuple(structure.width(axis, kept) for axis in each.axes) for each in results]
        found = result_shapes(node)[: len(results)]
        if not all(isinstance(size, int) for shape in found for size in shape) or found == expected:
            continue
        if wrong.isdisjoint(call.tensors()):  # Otherwise this only follows from an earlier fault.
            axes = [axis for value in (*call.tensors(), *results) for axis in value.axes]
            suspects = [
                axis for axis in call.counted + axes if not kept[structure.unit[axis]].all()
            ]
            units = structure.flag_units(suspects) if suspects else ~kept
            structure.pin(np.flatnonzero(units), f"the model's code fixes a size of {call.where}")
        wrong.update(results)
