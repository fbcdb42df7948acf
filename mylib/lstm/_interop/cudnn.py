"""Plain float layers on a GPU: one call of torch's own operator, which is cuDNN's."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..._core import backend, compat
from ..._core.tracing import is_exporting, is_tracing
from .._ops import gradients, operators, sequences, stack, vendor
from .._ops.sequences import Joined, Result, State
from ..weights import Weights
from .torch_lstm import may_hand_over


def serves(x: Tensor) -> bool:
    # Not `cudnn.is_acceptable`, which denies the bfloat16 that torch's operator takes.
    return x.is_cuda and bool(torch.backends.cudnn.enabled)


def is_preferred(x: Tensor) -> bool:
    return serves(x) and may_hand_over(x)


def leaves_graph(x: Any) -> bool:
    """Whether a plain float module should run outside torch.compile's graph, as torch.nn's does.

    Inside it, the layer's operator reaches cuDNN only for padded sequences with no backward pass.
    """
    packed = isinstance(x, PackedSequence)
    data = x.data if packed else x
    return (
        isinstance(data, Tensor)
        and serves(data)
        and (packed or torch.is_grad_enabled())
        and not is_exporting()
        and not compat.maybe_transformed()
        and compat.may_break_graph()
    )


def _by_operators(layout: vendor.Layout, *tensors: Tensor) -> list[Tensor]:
    """What `vendor.run` gives, through mylib's operators."""
    x, state, cells = layout.split(tensors)
    count, last = layout.directions, []
    for first in range(0, len(cells), count):
        own = slice(first, first + count) if count == 2 else first
        directions = [
            functools.partial(sequences.fused, layout.gru, each)
            for each in cells[first : first + count]
        ]
        given = state[0][own], state[-1][own]
        x, final = sequences.each_direction(directions, x, given, layout.batch_sizes)
        last.append(final)
    return [x, *_stacked(layout, last)]


def _stacked(layout: vendor.Layout, states: Sequence[Any]) -> list[Tensor]:
    """The layers' states as torch's operator takes them."""
    if len(states) == 1:
        own = states[0][: layout.parts]
        return [(part if layout.directions == 2 else part[None]).contiguous() for part in own]
    join: Any = torch.cat if layout.directions == 2 else torch.stack
    return [join([state[part] for state in states]) for part in range(layout.parts)]


# cuDNN's backward pass has no derivative. So its call lies between these two Functions, and a
# backward pass that builds a graph goes round it.


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: vendor.Layout, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        outputs = [tensor.detach() for tensor in vendor.laid_out(layout, tensors)]
        pairs = zip(outputs, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*[output for output, needed in pairs if not needed])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> gradients.Gradients:
        return None, *((None,) * len(grads) if torch.is_grad_enabled() else grads)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: vendor.Layout, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.layout = layout
        ctx.save_for_backward(*tensors[1 + layout.parts :])
        # cuDNN saves its output, which a caller may change in place as it may the kernel's.
        return tensors[0].clone(), *[state.detach() for state in tensors[1 : 1 + layout.parts]]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> gradients.Gradients:
        needs = ctx.needs_input_grad[1 + len(grads) :]
        if not torch.is_grad_enabled():
            return None, *grads, *[None] * len(needs)
        formula = functools.partial(_by_operators, ctx.layout)
        with backend.overridden("reference"), compat.without_autocast():
            found = gradients.differentiable(formula, ctx.saved_tensors, needs, grads)
        return None, *[None] * len(grads), *found


_enter, _leave = compat.bare_apply(_Enter), compat.bare_apply(_Leave)


def _layers(
    gru: bool,
    cells: Sequence[Sequence[Any]],
    x: Tensor,
    states: Sequence[State | None],
    batch_sizes: Sequence[int],
) -> tuple[Tensor, Joined] | None:
    """The outputs and the last states, from each direction's `Weights`.

    It gives None where mylib's operators are quicker, or must explain the call's fault.
    """
    layout = vendor.Layout.of(gru, cells, len(states), batch_sizes)
    if any((each[2] is None) == layout.projects for each in cells):
        return None
    leading = (len(cells), sequences.batch_of(x, batch_sizes))
    gates, outputs = cells[0][1].shape
    widths = (outputs, gates // 4)[: layout.parts]
    if any(states):
        shapes = [(2,) * (layout.directions - 1) + (leading[1], width) for width in widths]
        state = _stacked(layout, [each or [*map(x.new_zeros, shapes)] for each in states])
    else:
        state = [x.new_zeros((*leading, outputs))] * layout.parts
        if layout.projects:
            state[1] = x.new_zeros((*leading, widths[1]))
    tensors, device = [x, *state, *vendor.flat(cells)], x.device
    if torch.is_autocast_enabled(device.type):
        # Left to itself, torch may choose float16 whatever the region's dtype is.
        narrow = torch.get_autocast_dtype(device.type)
        tensors = [each if each.dtype == torch.float64 else each.to(narrow) for each in tensors]
    dtype = tensors[0].dtype
    if any(each.dtype is not dtype or each.device != device for each in tensors):
        return None
    training = torch.is_grad_enabled() and compat.any_requires_grad(*tensors)
    size = len(batch_sizes) or x.shape[0], leading[1], widths[-1]
    if size[0] > vendor.MOST_STEPS or operators.kernel_wins(gru, tensors[0], size, training):
        return None
    with compat.without_autocast():
        if training and not is_tracing():
            y, *last = _leave(layout, *vendor.run(layout, _enter(layout, *tensors)), *tensors)
        else:
            y, *last = vendor.run(layout, vendor.laid_out(layout, tensors))
    return y, Joined(last)


def layer(
    gru: bool,
    cells: Sequence[Sequence[Any]],
    x: Tensor,
    state: State | None,
    batch_sizes: Sequence[int],
) -> Result | None:
    if not (found := _layers(gru, cells, x, [state], batch_sizes)):
        return None
    parts = [part if len(cells) == 2 else part[0] for part in found[1].parts]
    return found[0], (parts[0], parts[-1])


def whole_stack(
    module: Any, x: Tensor, states: Sequence[State | None], batch_sizes: Sequence[int]
) -> tuple[Tensor, Joined] | None:
    """All of a module as one call, if it is plain float and nothing comes between its layers."""
    if not is_preferred(x) or module._recorder or (module.dropout and module.training):
        return None
    cells = stack.float_directions(module) or module._all_arguments()
    plain = cells and len(cells[0]) == len(Weights._fields)
    return _layers(module._gru, cells, x, states, batch_sizes) if plain else None
