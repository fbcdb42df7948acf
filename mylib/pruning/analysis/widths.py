"""Matching modules' integer attributes with the channels that they count.

An attribute that the code uses as a size counts that axis. Any other is matched by its value and
its name with a width of the layers in its module. Trial cuts then confirm both kinds.
"""

import collections
import re
from typing import NamedTuple

import numpy as np
from torch import nn

from ..._core import compat
from ..attributes import split
from .coupling import Labels
from .structure import Structure, Width
from .tags import candidates
from .walk import Step, Walker


def _words(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({pattern})(_|\d*$)")


_HEAD_COUNT = re.compile(r"heads$|^(n|num)_?(\w+_)?head$")
_WIDTH = _words(
    "n?dims?|n?feat(ure)?s?|chs?|chans?|channels?|(in|out)?planes|filters|units|width|size"
    "|hidden|nhid|emb|embd|embed|d_model|d_inner|d_ff|nf|nx"
)
_OTHER_SIZE = _words(
    "kernel|window|patch|image|img|grid|pool|block|chunk|batch|vocab|seq|max|min|group|rotary|rope"
    "|(?<!all_)head_(dim|size)|per_head|proj_dim"
)
_INPUT = _words("in|input|inplanes|nx|kdim|vdim")
_ALL_HEADS = _words("all_head|attn|attention|inner|split|q|k|v|kv|qkv")
_INNER = _words("hidden|nhid|inner|mid|intermediate|ff|ffn|mlp")


class Widths(NamedTuple):
    # Those that a cut may depend on.
    needed: dict[str, Width]
    # Those that follow only where that changes nothing.
    optional: dict[str, Width]


def find_widths(walker: Walker, structure: Structure, steps: list[Step]) -> Widths:
    model, values = walker.model, candidates(walker.model)
    for name in structure.attributes:
        values.pop(name, None)
    counted = _from_sizes(walker, structure, values)
    inside = _steps_by_module(steps)
    is_head = structure.flag_units(walker.channels.heads)[structure.unit]
    result, parts = Widths({}, {}), _equal_parts(steps)
    for name, value in values.items():
        path, attribute, _ = split(name)
        labels = counted.get(name)
        if labels is None:
            labels = _from_name(attribute.lower(), value, inside[path], structure, is_head)
        if labels is None and not _OTHER_SIZE.search(attribute.lower()):
            labels = parts.get((path, value))
        if labels is not None and structure.can_follow(width := Width(labels, value)):
            # Without the options for transformers, only a layer's own widths free its channels.
            frees = walker.channels.reach.any or _is_layer(model.get_submodule(path))
            (result.needed if frees and name in walker.used else result.optional)[name] = width
    return result


def _equal_parts(steps: list[Step]) -> dict[tuple[str, int], Labels]:
    """By module and width. YOLO's blocks chunk a tensor, but export with `split(self.c)`."""
    found: dict[tuple[str, int], Labels] = {}
    for call, results in steps:
        if call.operator == "aten.chunk" and results:
            labels = results[0].axes[call["dim"]]
            found.setdefault((call.path, labels.size), labels)
    return found


def _is_layer(module: nn.Module) -> bool:
    parameters = compat.parameters_of(module).values()
    has_matrix = any(each is not None and each.dim() > 1 for each in parameters)
    return has_matrix and not compat.children_of(module)


def _from_sizes(walker: Walker, structure: Structure, values: dict[str, int]) -> dict[str, Labels]:
    found: dict[str, Labels] = {}
    whole = [(names, labels) for names, labels in walker.sizes if not structure.cuttable(labels)]
    fixed = {n[0] for n, labels in whole if len(n) == 1 and values.get(n[0]) == labels.size}
    # Single attributes first: in `heads * head_dim`, the one that is known to be fixed stays.
    for names, labels in sorted(walker.sizes, key=lambda use: len(use[0])):
        names = [name for name in names if name in values]
        # In `x.size(1) * self.repeats` it is the other factor that shrinks.
        names = [name for name in names if name not in fixed or values[name] == labels.size]
        if not structure.cuttable(labels):
            if len(names) == 1:
                found.setdefault(names[0], labels)
        elif not any(name in found and structure.cuttable(found[name]) for name in names):
            fitting = [name for name in names if structure.can_follow(Width(labels, values[name]))]
            if fitting:
                found[min(fitting, key=lambda n: (n in found, not _HEAD_COUNT.search(n)))] = labels
    return found


def _steps_by_module(steps: list[Step]) -> dict[str, list[Step]]:
    """For each module's path, the steps inside it that show a width."""
    inside = collections.defaultdict(list)
    for step in steps:
        call = step.call
        if call.read or call.made or call.heads or any(each.name for each in call.tensors()):
            parts = call.path.split(".") if call.path else []
            for depth in range(len(parts) + 1):
                inside[".".join(parts[:depth])].append(step)
    return inside


def _from_name(
    name: str, value: int, steps: list[Step], structure: Structure, is_head: np.ndarray
) -> Labels | None:
    calls = [step.call for step in steps]
    if _HEAD_COUNT.search(name):
        axes = [axis for call in calls for axis in call.heads]
        axes = [a for a in axes if value in (a.size, np.unique(structure.unit[a]).size)]
        return axes[-1] if axes else None
    if not (_WIDTH.search(name) or _INPUT.fullmatch(name)) or _OTHER_SIZE.search(name):
        return None
    read = [axis for call in calls for axis in call.read if axis.size == value]
    axes = []
    for call in calls:
        vectors = [each.axes[0] for each in call.tensors() if each.name and len(each.axes) == 1]
        axes += [axis for axis in (*call.read, *vectors, *call.made) if axis.size == value]
    if _INPUT.search(name):
        return axes[0] if axes else None
    heads = [axis for axis in axes if is_head[axis].all()]
    if heads and (_ALL_HEADS.search(name) or len(calls) == 1):
        return heads[-1] if len(calls) > 1 else axes[-1]
    axes = [axis for axis in (read if _INNER.search(name) else axes) if not is_head[axis].all()]
    return axes[-1] if axes else None
