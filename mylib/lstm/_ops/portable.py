"""A layer in ONNX: one standard node, which takes any length and batch size.

Those nodes take float weights. So narrow ones are stored as they are and widened in the graph,
which a runtime does once, as it loads the model. The activations are then not rounded.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import widened
from ..._core.tracing import is_exporting_to_onnx, is_tracing
from . import reference
from .rounding import weight_levels

Outputs = tuple[Tensor, Tensor, Tensor]


def _unfolded(matrix: Tensor) -> Tensor:
    """`matrix`, behind a node that the exporter does not evaluate. It would store floats."""
    if is_tracing():
        return matrix.flatten(1)
    node, two = torch.onnx.ops.symbolic, torch.tensor([2])
    zeros = node("ConstantOfShape", [two], dtype=torch.float32, shape=[2])
    # A zero in a shape keeps that size.
    return node("Reshape", [matrix, zeros.long()], dtype=matrix.dtype, shape=matrix.shape)


def _in_float(weight: Tensor | None, scale: Tensor | None) -> Tensor | None:
    if weight is None or (scale is None and weight.dtype == torch.float32):
        return weight
    if scale is None:
        return _unfolded(weight).float()
    return _unfolded(weight_levels(weight, scale).to(torch.int8)).float() * scale[:, None]


def _node(gru: bool, x: Tensor, state: list[Tensor], weights: list[Tensor], reverse: bool) -> Any:
    """The outputs, then the last state. All but `x` and the outputs have an axis of directions."""
    if is_tracing():
        run: Any = torch.gru if gru else torch.lstm
        options = len(weights) == 4, 1, 0.0, False, False, False
        y, *last = run(x.flip(0) if reverse else x, state[0] if gru else state, weights, *options)
        return y.flip(0) if reverse else y, *last
    # torch's own operators would fix the length here.
    order, hidden = (1, 0, 2) if gru else (0, 3, 1, 2), state[0].shape[2]
    ih, hh, *biases = (torch.cat([w.chunk(len(order))[n] for n in order])[None] for w in weights)
    attributes: Any = {"hidden_size": hidden, "direction": "reverse" if reverse else "forward"}
    y, *last = torch.onnx.ops.symbolic_multi_out(
        "GRU" if gru else "LSTM",
        [x, ih, hh, torch.cat(biases, 1) if biases else None, None, *state],
        attributes | ({"linear_before_reset": 1} if gru else {}),
        dtypes=[x.dtype] * (1 + len(state)),
        shapes=[[x.shape[0], 1, x.shape[1], hidden], *(part.shape for part in state)],
    )
    return y.squeeze(1), *last


def layer(*args: Any, gru: bool) -> Outputs:
    given, reverse, keep = args[0], args[9], args[10]
    if not is_exporting_to_onnx() or given.dim() == 2 or keep or given.dtype == torch.float64:
        return reference.layer(*args, gru=gru)
    tensors: list[Any] = [tensor if tensor is None else widened(tensor) for tensor in args[:8]]
    x, h, c, ih, hh, hr, *biases = tensors
    if present := [bias for bias in biases if bias is not None]:
        present = [torch.zeros_like(present[0]) if bias is None else bias for bias in biases]
    if hr is not None:
        # The node has no projection, so that joins the state's matrix. The first h, which is
        # projected already, comes in as more features of the first step.
        first = functional.pad(h[None], (0, 0, 0, 0, 0, x.shape[0] - 1))
        x = torch.cat([x, first.flip(0) if reverse else first], 2)
        h, ih, hh = torch.zeros_like(c), torch.cat([ih, hh], 1), hh @ hr
    y, *last = _node(gru, x, [h[None]] if gru else [h[None], c[None]], [ih, hh, *present], reverse)
    y = y if hr is None else functional.linear(y, hr)
    return y.to(given.dtype), last[-1].squeeze(0).to(given.dtype), x.new_empty(0)


def int8_layer(*args: Any, gru: bool) -> Outputs:
    if not is_exporting_to_onnx():
        return reference.int8_layer(*args, gru=gru)  # type: ignore[misc]
    matrices = map(_in_float, args[3:6], args[8:11])
    return layer(*args[:3], *matrices, *args[6:8], *args[11:], gru=gru)
