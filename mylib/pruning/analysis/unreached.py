"""Keeps whole what a layer that the example did not run may read or feed.

No graph shows where such a layer sits, so its neighbours are known by their widths alone.
"""

import numpy as np
from torch import nn

from ..._core import layers
from .call import layer_of
from .coupling import Labels, is_fixed
from .structure import Structure
from .walk import Step, Walker


def _widths(layer: nn.Module) -> tuple[int | None, set[int]]:
    """Its input width if that is known, and its others."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, {layer.out_features}
    if isinstance(layer, layers.CONVOLUTIONS):
        return layer.in_channels, {layer.out_channels}
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return layer.input_size, {layer.hidden_size, 2 * layer.hidden_size}
    return None, set()


def neighbours(walker: Walker, steps: list[Step], ran: set[str]) -> dict[str, list[Labels]]:
    """For each layer with an unused parameter, the axes of the activations that may meet it.

    Trial cuts protect the parameters that `ran` in a mode which did not export.
    """
    unused = {
        n: v
        for n, v in walker.stored.items()
        if v.name and v.maskable and not (walker.uses[n] or n in ran)
    }
    axes = [axis for step in steps for value in step.results for axis in value.axes]
    axes = [axis for axis in axes if not is_fixed(axis)]
    widths = {n: _widths(walker.model.get_submodule(n.rpartition(".")[0])) for n in unused}
    made = {axis.size for axis in axes}.union(*(others for _, others in widths.values()))
    found: dict[str, list[Labels]] = {}
    for name, (inputs, others) in widths.items():
        sizes = {inputs, *others} if inputs else {axis.size for axis in unused[name].axes}
        # An input of a width that nothing has may be a concatenation, or a flattened map.
        largest_part = inputs if inputs and inputs not in made else 0
        near = [axis for axis in axes if axis.size in sizes or axis.size < largest_part]
        found.setdefault(layer_of(name), near)
    return found


def pin(structure: Structure, near: dict[str, list[Labels]]) -> None:
    for name, axes in near.items():
        units = np.flatnonzero(structure.flag_units(axes) & ~structure.is_head)
        structure.pin(units, f"'{name}' may use them, and does not run on example_inputs")
    structure.drop_pinned()
