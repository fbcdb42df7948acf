"""mylib's own operators."""

import re
from collections.abc import Iterable

import numpy as np

from ..call import Call, Value, rule
from .elementwise import scaled
from .recurrent import recurrent_cell

_RANGE_OF_ALL = "takes one range over all of them"


@rule("activation activation_with_bits binarize_ste", "mylib")
def activation(call: Call) -> list[Value]:
    return [Value(call.input.axes), *map(call.scratch, range(1, len(call.shapes)))]


@rule("round_ste clamp_ste", "mylib")
def estimator(call: Call) -> Value:
    keeps_zero = call.args.get("min", 0) <= 0 <= call.args.get("max", 0)
    return Value(call.input.axes, call.input.maskable and keeps_zero)


@rule("straight_through", "mylib")
def straight_through(call: Call) -> Value:
    return scaled(call, call["output"])


@rule("fake_quantize", "mylib")
def fake_quantize(call: Call) -> list[Value]:
    axes, axis = list(call.input.axes), call["axis"]
    if axis is not None:
        (scale,), (zero_point,) = call["scale"].axes, call["zero_point"].axes
        axes[axis] = call.channels.tie(axes[axis], scale, zero_point)
        call.channels.nonzero.append(scale)
    return [Value(axes, call.input.maskable), call.scratch(1)]


def _share_a_range(call: Call, axes: Iterable[int], otherwise: str) -> None:
    """FakeQuantize widens every range to include zero, so channels of zeros do not affect it."""
    x = call.input
    for axis in axes:
        if x.maskable:
            call.channels.columns.append(x.axes[axis])
        elif x.zeroed and axis == 1:
            call.channels.summed.append(x.axes[axis])
        else:
            call.channels.pin(x.axes[axis], f"{call.where} {otherwise}")


def _other_axes(call: Call) -> list[int]:
    own = None if call["axis"] is None else call.dim("axis")
    return [axis for axis in range(len(call.input.axes)) if axis != own]


@rule("finite_range", "mylib")
def finite_range(call: Call) -> Value:
    _share_a_range(call, _other_axes(call), "has not observed a range yet")
    ends, channels = call.fixed(call.shape)
    return Value([ends, channels if call["axis"] is None else call.input.axes[call.dim("axis")]])


@rule("dynamic_fake_quantize", "mylib")
def dynamic_fake_quantize(call: Call) -> list[Value]:
    _share_a_range(call, _other_axes(call), _RANGE_OF_ALL)
    return [Value(call.input.axes, call.input.maskable), call.scratch(1)]


@rule("in_groups", "mylib_analysis")
def quantize_in_groups(call: Call) -> Value:
    """Whole groups go, so that the others keep their members and their ranges."""
    x, size = call.input, call["size"]
    if not call["dynamic"]:
        reason = f"'{call.path}' holds a range for each group: prune first, or make it dynamic"
        return Value([call.channels.pin(labels, reason) for labels in x.axes], x.maskable)
    last = x.axes[-1]
    if size < 0 or size >= last.size:
        _share_a_range(call, [len(x.axes) - 1], _RANGE_OF_ALL)
    else:
        call.channels.tie(last, last[np.arange(last.size) // size * size])
    return Value(x.axes, x.maskable)


@rule("spatial_correlation", "mylib")
def correlation(call: Call) -> Value:
    first, second = call["input1"], call["input2"]
    channels = call.channels.tie(first.axes[1], second.axes[1])
    call.pin(axis for value in (first, second) for axis in value.axes[:1] + value.axes[2:])
    if first.zeroed or second.zeroed:
        call.channels.summed.append(channels)
    else:
        call.channels.pin(channels, f"{call.where} sums over them, and they may not be zero")
    result = Value(call.fixed(call.shape))
    call.count([*result.axes, channels], call["kernel_size"][0] * call["kernel_size"][1])
    return result


@rule("stereo_cost_volume pyramid_lookup", "mylib")
def normalised_correlation(call: Call) -> Value:
    reason = f"{call.where} divides by their number"
    for value in call.tensors():
        for labels in value.axes:
            call.channels.pin(labels, reason)
    return Value(call.fixed(call.shape))


@rule("lstm_layer gru_layer", "mylib")
def recurrent_layer(call: Call) -> list[Value]:
    *steps, inputs = call["x"].axes
    steps = call.pin(steps)
    weights, biases = (call["weight_ih"], call["weight_hh"]), [call["bias_ih"], call["bias_hh"]]
    # Each direction of each layer is a call of its own, and all share the module's hidden size.
    call.path = re.sub(r"(^|\.)layers\.\d+\.layer_(fw|bw)$", "", call.path)
    hidden, cell = recurrent_cell(call, steps, inputs, weights, biases, call.args.get("weight_hr"))
    first_cell = next(labels for name, labels in call.channels.outputs if name == call.path)
    call.channels.balance([first_cell, cell])
    for state, labels in ((call["h"], hidden), (call.args.get("c", call["h"]), cell)):
        call.pin(state.axes[:1])
        call.channels.tie(labels, state.axes[1])
    return [
        Value([*steps, hidden]),
        Value([*call.fixed(call.shapes[1][:1]), cell]),
        call.scratch(2),
    ]
