"""What `torch.jit.script` gets in place of a float LSTM."""

import torch
from torch import Tensor, nn


class LSTM(nn.LSTM):
    """`nn.LSTM` with one signature. Scripted on its own, torch's has two and so no `forward`."""

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        hidden: tuple[Tensor, Tensor] | None = None,
        hx: tuple[Tensor, Tensor] | None = None,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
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
        weights: list[Tensor] = self._flat_weights  # type: ignore[assignment]
        options = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        y, h, c = torch.lstm(x, [h, c], weights, *options, self.batch_first)
        return (y, (h, c)) if batched else (y.squeeze(axis), (h.squeeze(1), c.squeeze(1)))
