"""Lets models with packed sequences export, for analysis only."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


class FullLengthSequences(TorchFunctionMode):
    """Treats every packed sequence as having full length, which makes all sizes known.

    The lengths decide which rows exist, and have no bearing on how channels are coupled.
    """

    def __init__(self) -> None:
        super().__init__()
        # Each stand-in for `batch_sizes`, with its steps and batch size.
        self._packs: list[tuple[Tensor, int, int]] = []

    def _sizes(self, batch_sizes: Any) -> tuple[int, int] | None:
        return next(((t, b) for known, t, b in self._packs if known is batch_sizes), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pack_padded_sequence:
            padded, _, batch_first = args
            padded = padded.transpose(0, 1) if batch_first else padded
            steps, batch = padded.shape[:2]
            self._packs.append((torch.full((steps,), batch), steps, batch))
            return padded.flatten(0, 1), self._packs[-1][0]
        if args and (sizes := self._sizes(args[0])):
            if func is Tensor.tolist:
                return [sizes[1]] * sizes[0]
            if func is Tensor.__getitem__ and isinstance(args[1], int):
                return sizes[1]
        if len(args) > 1 and (sizes := self._sizes(args[1])):
            padded = args[0].unflatten(0, sizes)
            if func is torch._pad_packed_sequence:
                lengths = torch.full(sizes[1:], sizes[0])
                return padded.transpose(0, 1) if args[2] else padded, lengths
            if func in _RECURRENT:
                output, *states = func(padded, *args[2:], False)
                return output.flatten(0, 1), *states
        return func(*args, **(kwargs or {}))
