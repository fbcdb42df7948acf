"""mylib's own operators."""

import re

from ..call import Call, rule
from ..coupling import Value
from .elementwise import scaled
from .recurrent import recurrent_cell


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


@rule("finite_range", "mylib")
def finite_range(call: Call) -> Value:
    """FakeQuantize widens every range to include zero, so channels of zeros do not affect it."""
    x = call.input
    kept = None if call["axis"] is None else call.dim("axis")
    for axis, labels in enumerate(x.axes):
        if axis == kept:
            continue
        if x.maskable:
            call.channels.columns.append(labels)
        elif x.zeroed and axis == 1:
            call.channels.summed.append(labels)
        else:
            call.channels.pin(labels, f"{call.where} has not observed a range yet")
    ends, channels = call.fixed(call.shape)
    return Value([ends, channels if kept is None else x.axes[kept]])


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
