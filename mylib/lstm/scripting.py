"""What `torch.jit.script` gets in place of mylib's modules, whose `forward` it cannot compile.

Scripting also puts these into the original model, so each still runs there.
"""

from typing import Optional

import torch
from torch import Tensor, nn

from .weights import float_layer

State = tuple[Tensor, Tensor]
# TorchScript reads `Optional` in every supported torch.
Weights = list[Optional[Tensor]]  # noqa: UP045


@float_layer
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


@float_layer
class GRU(nn.GRU):
    """Likewise for `nn.GRU`."""

    def __prepare_scriptable__(self) -> "GRU":
        self.weights = [weight for layer in self.all_weights for weight in layer]
        return self

    def forward(  # type: ignore[override]
        self, x: Tensor, hidden: Tensor | None = None, hx: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        hidden = hx if hidden is None else hidden
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return super().forward(x, hidden)
        batched, axis = x.dim() != 2, 0 if self.batch_first else 1
        x = x if batched else x.unsqueeze(axis)
        if hidden is None:
            h = x.new_zeros(self.get_expected_hidden_size(x, None))
        else:
            h = hidden if batched else hidden.unsqueeze(1)
        self.check_forward_args(x, h, None)
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        y, h = torch.gru(x, h, self.weights, *options, self.batch_first)  # type: ignore[arg-type]
        return (y, h) if batched else (y.squeeze(axis), h.squeeze(1))
