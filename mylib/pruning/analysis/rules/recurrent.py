"""LSTM, GRU and plain recurrent layers. A hidden unit is cut from all of its gates at once."""

import numpy as np

from ..call import Call, Value, rule
from ..coupling import Labels


def recurrent_cell(
    call: Call,
    steps: list[Labels],
    inputs: Labels,
    weights: tuple[Value, Value],
    biases: list[Value | None],
    projection: Value | None,
) -> tuple[Labels, Labels]:
    """Couple one layer in one direction, and return the labels of its hidden and cell states.

    `steps` are the time and batch axes. `weights` are those of the input and of the hidden state.
    """
    from_input, from_hidden = weights
    size = (projection or from_hidden).axes[1].size
    vectors = [from_input, from_hidden, *(bias for bias in biases if bias is not None)]
    gates = np.concatenate([vector.axes[0] for vector in vectors])
    hidden = cell = call.channels.tie_rows(gates.reshape(-1, size))
    call.channels.filters += [from_input.axes[0], from_hidden.axes[0]]
    call.channels.outputs.append((call.path, cell))
    if projection is not None:
        call.contract(cell, projection, projection.axes[1])
        (hidden,) = call.pin(projection.axes[:1])
        call.channels.minimums.append((cell, hidden.size + 1))  # As nn.LSTM requires.
        call.count(steps + projection.axes)
    for labels, weight in ((inputs, from_input), (hidden, from_hidden)):
        call.contract(labels, weight, weight.axes[1])
        call.count(steps + weight.axes)
    return hidden, cell


def _stacked_state(call: Call, initial: Value, layers: list[Labels]) -> Value:
    """Tie an initial state, (layers, batch, size), to the layers and return the final one."""
    *lead, labels = initial.axes
    # A state of equal values fits whichever units each layer keeps.
    call.channels.tie(labels, *(layers[:1] if initial.uniform else layers))
    return Value([*call.pin(lead), layers[0]], layers=layers)


@rule("recurrent", "mylib_analysis")
def recurrent_layers(call: Call) -> list[Value]:
    *steps, inputs = call["input"].axes
    steps = call.pin(steps)
    directions = 2 if call["bidirectional"] else 1
    params = call["params"]
    each = len(params) // (call["num_layers"] * directions)
    states = []
    for start in range(0, len(params), each):
        from_input, from_hidden, *rest = params[start : start + each]
        projection = rest.pop() if each % 2 else None
        states.append(
            recurrent_cell(call, steps, inputs, (from_input, from_hidden), rest, projection)
        )
        if len(states) % directions == 0:
            inputs = np.concatenate([hidden for hidden, _ in states[-directions:]])
    # The module has one hidden size, though each layer and direction picks its own units.
    call.channels.balance([cell for _, cell in states])
    finals = [
        _stacked_state(call, state, [pair[kind] for pair in states])
        for kind, state in enumerate(call["hx"])
    ]
    return [Value([*steps, inputs]), *finals]


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def single_step(call: Call) -> list[Value]:
    batch, inputs = call["input"].axes
    steps = call.pin([batch])
    weights, biases = (call["w_ih"], call["w_hh"]), [call["b_ih"], call["b_hh"]]
    hidden, _ = recurrent_cell(call, steps, inputs, weights, biases, None)
    for state in call["hx"] if isinstance(call["hx"], list | tuple) else [call["hx"]]:
        call.pin(state.axes[:1])
        call.channels.tie(hidden, state.axes[1])
    return [Value([*steps, hidden]) for _ in call.shapes]
