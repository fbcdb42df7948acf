"""What `torch.jit.script` gets in place of mylib's modules, whose `forward` it cannot compile.

Scripting also puts these into the original model, so each still runs there.
"""

from typing import Any, Optional

import torch
from torch import Tensor, nn

from .base import Cell, Stack
from .quantized import QuantizedLSTM as _Int8LSTM
from .quantized import QuantizedLSTMCell as _Int8Cell

State = tuple[Tensor, Tensor]
# TorchScript reads `Optional` in every supported torch.
Weights = list[Optional[Tensor]]  # noqa: UP045


class LSTM(nn.LSTM):
    """`nn.LSTM` with one signature. Scripted on its own, torch's has two and so no `forward`."""

    def __prepare_scriptable__(self) -> "LSTM":
        self.weights = [weight for layer in self.all_weights for weight in layer]
        return self

    def forward(  # type: ignore[override]
        self, x: Tensor, hidden: State | None = None, hx: State | None = None
    ) -> tuple[Tensor, State]:
        hidden = hx if hidden is None else hidden
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return super().forward(x, hidden)
        batched, axis = x.dim() != 2, 0 if self.batch_first else 1
        x = x if batched else x.unsqueeze(axis)
        if hidden is None:
            c = x.new_zeros(self.get_expected_cell_size(x, None))
            h = x.new_zeros(self.get_expected_hidden_size(x, None))
        else:
            h, c = hidden if batched else (hidden[0].unsqueeze(1), hidden[1].unsqueeze(1))
        self.check_forward_args(x, (h, c), None)
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        y, h, c = torch.lstm(x, [h, c], self.weights, *options, self.batch_first)  # type: ignore[arg-type]
        return (y, (h, c)) if batched else (y.squeeze(axis), (h.squeeze(1), c.squeeze(1)))


def _int8_direction(x: Tensor, h: Tensor, c: Tensor, weights: Weights, reverse: bool) -> State:
    weight_ih, weight_hh, weight_hr, bias, _, scale_ih, scale_hh, scale_hr = weights
    assert weight_ih is not None and weight_hh is not None
    tensors = x.float(), h.float(), c.float(), weight_ih, weight_hh, weight_hr, bias, None
    unpacked: list[int] = []
    y, c, _saved = torch.ops.mylib.lstm_layer_int8(
        *tensors, scale_ih, scale_hh, scale_hr, unpacked, reverse, False
    )
    return y.to(x.dtype), c.to(x.dtype)


class QuantizedLSTM(_Int8LSTM):
    weights: list[Weights]

    def forward(  # type: ignore[override]
        self, x: Tensor, hidden: State | None = None, hx: State | None = None
    ) -> tuple[Tensor, State]:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return Stack.forward(self, x, hidden, hx)
        hidden, batched = hx if hidden is None else hidden, x.dim() != 2
        x = x.unsqueeze(1) if not batched else x.transpose(0, 1) if self.batch_first else x
        count, directions = len(self.weights), 2 if self.bidirectional else 1
        if hidden is None:
            h = x.new_zeros(
                [count, x.shape[1], self.proj_size if self.proj_size else self.hidden_size]
            )
            c = x.new_zeros([count, x.shape[1], self.hidden_size])
        else:
            h, c = hidden if batched else (hidden[0].unsqueeze(1), hidden[1].unsqueeze(1))
        if h.shape[0] != count or c.shape[0] != count:
            raise RuntimeError(f"hidden's h and c must each hold {count} layers and directions")
        last_h, last_c = [], []
        for first in range(0, count, directions):
            if first > 0:
                x = torch.dropout(x, self.dropout, self.training)
            outputs = []
            for n in range(first, first + directions):
                y, final = _int8_direction(x, h[n], c[n], self.weights[n], n > first)
                outputs.append(y)
                last_h.append(y[0 if n > first else -1])
                last_c.append(final)
            x = torch.cat(outputs, 2)
        h, c = torch.stack(last_h), torch.stack(last_c)
        if not batched:
            return x.squeeze(1), (h.squeeze(1), c.squeeze(1))
        return x.transpose(0, 1) if self.batch_first else x, (h, c)


class QuantizedLSTMCell(_Int8Cell):
    weights: list[Weights]

    def forward(  # type: ignore[override]
        self, x: Tensor, hidden: State | None = None, hx: State | None = None
    ) -> State:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return Cell.forward(self, x, hidden, hx)
        hidden = hx if hidden is None else hidden
        if hidden is None:
            h = c = x.new_zeros(
                [x.shape[0], self.hidden_size] if x.dim() != 1 else [self.hidden_size]
            )
        else:
            h, c = hidden
        if x.dim() != 1:
            return _int8_direction(x, h, c, self.weights[0], False)
        h, c = _int8_direction(x[None], h[None], c[None], self.weights[0], False)
        return h[0], c[0]


INT8_FORWARDS = QuantizedLSTM.forward, QuantizedLSTMCell.forward


def int8_twin(module: Any, weights: list[Weights]) -> nn.Module:
    """A module that shares all the state of `module`."""
    kind: Any = QuantizedLSTM if isinstance(module, _Int8LSTM) else QuantizedLSTMCell
    twin = kind.__new__(kind)
    vars(twin).update(vars(module), weights=weights)
    return twin
