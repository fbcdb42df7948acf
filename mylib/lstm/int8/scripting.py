"""What `torch.jit.script` gets in place of the int8 modules, whose `forward` it cannot compile.

Scripting also puts these into the original model, so each still runs there.
"""

from typing import Optional

import torch
from torch import Tensor

from ..base import Cell, Stack
from . import buffers, modules

State = tuple[Tensor, Tensor]
# TorchScript reads `Optional` in every supported torch.
Weights = list[Optional[Tensor]]  # noqa: UP045


def _int8_direction(
    gru: bool, x: Tensor, h: Tensor, c: Tensor, weights: Weights, reverse: bool
) -> State:
    ih, hh, hr, bias_ih, bias_hh, scale_ih, scale_hh, scale_hr = weights
    assert ih is not None and hh is not None
    unpacked: list[int] = []
    rest = unpacked, reverse, False
    if gru:
        y, c, _saved = torch.ops.mylib.gru_layer_int8(
            x.float(), h.float(), ih, hh, bias_ih, bias_hh, scale_ih, scale_hh, *rest
        )
    else:
        tensors = x.float(), h.float(), c.float(), ih, hh, hr, bias_ih, bias_hh
        y, c, _saved = torch.ops.mylib.lstm_layer_int8(
            *tensors, scale_ih, scale_hh, scale_hr, *rest
        )
    return y.to(x.dtype), c.to(x.dtype)


class _Int8Layers(Stack):
    weights: list[Weights]
    is_gru: bool

    def _scripted(self, x: Tensor, hidden: State | None) -> tuple[Tensor, State]:
        batched = x.dim() != 2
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
                y, final = _int8_direction(self.is_gru, x, h[n], c[n], self.weights[n], n > first)
                outputs.append(y)
                last_h.append(y[0 if n > first else -1])
                last_c.append(final)
            x = torch.cat(outputs, 2)
        h, c = torch.stack(last_h), torch.stack(last_c)
        if not batched:
            return x.squeeze(1), (h.squeeze(1), c.squeeze(1))
        return x.transpose(0, 1) if self.batch_first else x, (h, c)


class _Int8Step(Cell):
    weights: list[Weights]
    is_gru: bool

    def _scripted(self, x: Tensor, hidden: State | None) -> State:
        if hidden is None:
            h = c = x.new_zeros(
                [x.shape[0], self.hidden_size] if x.dim() != 1 else [self.hidden_size]
            )
        else:
            h, c = hidden
        if x.dim() != 1:
            return _int8_direction(self.is_gru, x, h, c, self.weights[0], False)
        h, c = _int8_direction(self.is_gru, x[None], h[None], c[None], self.weights[0], False)
        return h[0], c[0]


def _twice(h: Tensor | None) -> State | None:
    if h is None:
        return None
    return h, h


# Each repeats the annotation, since TorchScript reads only those of the class itself.
class QuantizedLSTM(modules.QuantizedLSTM, _Int8Layers):
    weights: list[Weights]

    def forward(  # type: ignore[override]
        self, x: Tensor, hidden: State | None = None, hx: State | None = None
    ) -> tuple[Tensor, State]:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return Stack.forward(self, x, hidden, hx)
        return self._scripted(x, hx if hidden is None else hidden)


class QuantizedLSTMCell(modules.QuantizedLSTMCell, _Int8Step):
    weights: list[Weights]

    def forward(  # type: ignore[override]
        self, x: Tensor, hidden: State | None = None, hx: State | None = None
    ) -> State:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return Cell.forward(self, x, hidden, hx)
        return self._scripted(x, hx if hidden is None else hidden)


class QuantizedGRU(modules.QuantizedGRU, _Int8Layers):
    weights: list[Weights]

    def forward(  # type: ignore[override]
        self, x: Tensor, hidden: Tensor | None = None, hx: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return Stack.forward(self, x, hidden, hx)
        y, last = self._scripted(x, _twice(hx if hidden is None else hidden))
        return y, last[0]


class QuantizedGRUCell(modules.QuantizedGRUCell, _Int8Step):
    weights: list[Weights]

    def forward(  # type: ignore[override]
        self, x: Tensor, hidden: Tensor | None = None, hx: Tensor | None = None
    ) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return Cell.forward(self, x, hidden, hx)
        return self._scripted(x, _twice(hx if hidden is None else hidden))[0]


for _kind in (QuantizedLSTM, QuantizedLSTMCell, QuantizedGRU, QuantizedGRUCell):
    buffers.SCRIPTABLE[_kind.__bases__[0]] = _kind
