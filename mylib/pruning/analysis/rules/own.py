"""mylib's own operators."""

import re

from ..call import Call, rule
from ..coupling import Value
from .recurrent import recurrent_cell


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


@rule("lstm_layer", "mylib")
def lstm_layer(call: Call) -> list[Value]:
    *steps, inputs = call["x"].axes
    steps = call.pin(steps)
    weights, biases = (call["weight_ih"], call["weight_hh"]), [call["bias_ih"], call["bias_hh"]]
    # Each direction of each layer is a call of its own, and all share the LSTM's hidden size.
    call.path = re.sub(r"(^|\.)layers\.\d+\.layer_(fw|bw)$", "", call.path)
    hidden, cell = recurrent_cell(call, steps, inputs, weights, biases, call["weight_hr"])
    first_cell = next(labels for name, labels in call.channels.outputs if name == call.path)
    call.channels.balance([first_cell, cell])
    for state, labels in ((call["h"], hidden), (call["c"], cell)):
        call.pin(state.axes[:1])
        call.channels.tie(labels, state.axes[1])
    return [
        Value([*steps, hidden]),
        Value([*call.fixed(call.shapes[1][:1]), cell]),
        call.scratch(2),
    ]
