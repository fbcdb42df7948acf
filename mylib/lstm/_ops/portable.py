"""Layers in ONNX: one standard node each, which takes any length and batch size.

Those nodes take float weights. So narrow ones are stored as they are and widened in the graph,
which a runtime does once, as it loads the model. The activations are then not rounded.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import widened
from ..._core.onnx import unfolded
from ..._core.tracing import is_exporting_to_onnx, is_tracing
from . import reference
from .rounding import weight_integers

Outputs = tuple[Tensor, Tensor, Tensor]


def _in_float(weight: Tensor | None, scale: Tensor | None) -> Tensor | None:
    if weight is None or (scale is None and weight.dtype == torch.float32):
        return weight
    if scale is None:
        return unfolded(weight).float()
    return unfolded(weight_integers(weight, scale).to(torch.int8)).float() * scale[:, None]


def float_weights(arguments: Sequence[Any]) -> list[Any]:
    """Five `Weights` from `run_layer`'s, with both biases or neither."""
    matrices = map(_in_float, arguments[:3], arguments[5:]) if arguments[5:] else arguments[:3]
    biases = arguments[3:5]
    if given := [bias for bias in biases if bias is not None]:
        biases = [torch.zeros_like(given[0]) if bias is None else bias for bias in biases]
    return [*matrices, *biases]


def _node(gru: bool, x: Tensor, state: Sequence[Tensor], directions: Sequence[Any]) -> Any:
    order, count = (1, 0, 2) if gru else (0, 3, 1, 2), len(directions)
    hidden, batch = int(directions[0][1].shape[1]), x.shape[1]
    # One node stacks the directions and orders the gates. The exporter stores much text with each.
    gates = [number * len(order) + gate for number in range(count) for gate in order]
    # Computed, since torch before 2.14 loses a literal tensor that a decomposition makes.
    units = torch.arange(hidden, dtype=torch.int32, device=x.device)
    rows = torch.cat([units + gate * hidden for gate in gates]).view(count, -1)

    def joined(index: int) -> Tensor:
        whole = torch.cat([each[index] for each in directions])
        return functional.embedding(rows, whole) if whole.dim() == 2 else whole[rows]

    biases = None if directions[0][3] is None else torch.cat([joined(3), joined(4)], 1)
    attributes: Any = {
        "hidden_size": hidden,
        "direction": "bidirectional" if count == 2 else "forward",
    }
    y, *last = torch.onnx.ops.symbolic_multi_out(
        "GRU" if gru else "LSTM",
        [x, joined(0), joined(1), biases, None, *state],
        attributes | ({"linear_before_reset": 1} if gru else {}),
        dtypes=[x.dtype] * (3 - gru),
        shapes=[[x.shape[0], count, batch, hidden], *[[count, batch, hidden]] * (2 - gru)],
    )
    y, *last = (each.to(x.device) for each in (y, *last))  # torch gives them on the CPU.
    return y.squeeze(1) if count == 1 else y.transpose(1, 2).flatten(2), *last


def layers(
    gru: bool, x: Tensor, state: Sequence[Tensor], weights: Sequence[Any], directions: int
) -> Sequence[Tensor]:
    """The outputs and the last state's parts, from `float_weights` that have no projection.

    `x` is (T, B, I). `state` has torch.nn's parts, or none.
    """
    count = len(weights) // directions
    if is_tracing():
        if not state:
            state = [x.new_zeros(len(weights), x.shape[1], weights[0][1].shape[1])] * (2 - gru)
        flat = [tensor for each in weights for tensor in each if tensor is not None]
        options = weights[0][3] is not None, count, 0.0, False, directions == 2, False
        if gru:
            return torch.gru(x, state[0], flat, *options)
        return torch.lstm(x, list(state), flat, *options)
    # The newer exporter would fix the length at those two operators.
    finals = []
    for first in range(0, len(weights), directions):
        own = slice(first, first + directions)
        x, *last = _node(gru, x, [part[own] for part in state], weights[own])
        finals.append(last)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def packed_layers(
    gru: bool,
    x: Tensor,
    states: Sequence[Any],
    weights: Sequence[Any],
    batch_sizes: Tensor,
    dropout: float,
) -> tuple[Tensor, list[Any]]:
    """torch's own operator takes the sizes as a tensor, so that a trace serves any lengths."""
    count, directions = len(states), len(weights) // len(states)
    gates, outputs = weights[0][1].shape
    widths = (outputs, gates // 4)[: 2 - gru]

    def first(state: Any, part: int) -> Tensor:
        if state is None:
            return x.new_zeros(directions, batch_sizes[0], widths[part])  # type: ignore[call-overload]
        return state[part] if directions == 2 else state[part][None]

    hidden = [torch.cat([first(state, part) for state in states]) for part in range(len(widths))]
    flat = [t for each in weights for t in (*each[:2], *each[3:], each[2]) if t is not None]
    options = weights[0][3] is not None, count, dropout, dropout > 0, directions == 2
    operator: Any = torch.gru if gru else torch.lstm
    y, *last = operator(x, batch_sizes, hidden[0] if gru else hidden, flat, *options)
    parts = [part.chunk(count) if directions == 2 else part.unbind() for part in last]
    return y, list(zip(parts[0], parts[-1], strict=True))


def layer(*args: Any, gru: bool) -> Outputs:
    given, hr, reverse, keep = args[0], args[5], args[9], args[10]
    lacks_kernel = given.dtype == torch.float64 and hr is not None
    if not is_exporting_to_onnx() or given.dim() == 2 or keep or lacks_kernel:
        return reference.layer(*args, gru=gru)
    tensors: list[Any] = [tensor if tensor is None else widened(tensor) for tensor in args[:8]]
    x, h, c, ih, hh, hr, *biases = *tensors[:3], *float_weights(tensors[3:])
    x = x.flip(0) if reverse else x
    if hr is not None:
        # The node has no projection, so that joins the state's matrix. The first h, which is
        # projected already, comes in as more features of the first step.
        x = torch.cat([x, functional.pad(h[None], (0, 0, 0, 0, 0, x.shape[0] - 1))], 2)
        h, ih, hh = torch.zeros_like(c), torch.cat([ih, hh], 1), hh @ hr
    y, *last = layers(gru, x, [h[None], c[None]][: 2 - gru], [(ih, hh, None, *biases)], 1)
    y = y.flip(0) if reverse else y
    y = y if hr is None else functional.linear(y, hr)
    return y.to(given.dtype), last[-1].squeeze(0).to(given.dtype), x.new_empty(0)


def int8_layer(*args: Any, gru: bool) -> Outputs:
    if not is_exporting_to_onnx():
        return reference.int8_layer(*args, gru=gru)  # type: ignore[misc]
    return layer(*args[:3], *float_weights(args[3:11]), *args[11:], gru=gru)
