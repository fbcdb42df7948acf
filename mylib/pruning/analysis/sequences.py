"""Placeholders for recurrent layers and packed sequences, in graphs that are only analysed.

To find the shapes of a recurrent layer, export unrolls it step by step, which is slow and in
torch 2.10 gives an LSTM's state an extra axis. Packed sequences do not export at all.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._build.process import process_wide
from ..._core import compat

_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)


def _result_shapes(
    input: Tensor, hx: list[Tensor], params: list[Tensor], num_layers: int, bidirectional: bool
) -> list[Tensor]:
    output = input.new_empty(*input.shape[:2], hx[0].size(2) * (1 + bidirectional))
    return [output, *map(torch.empty_like, hx)]


if not hasattr(torch.ops.mylib_analysis, "recurrent"):
    _library = process_wide("analysis", lambda: torch.library.Library("mylib_analysis", "DEF"))
    _library.define(
        "recurrent(Tensor input, Tensor[] hx, Tensor[] params, int num_layers, bool bidirectional)"
        " -> Tensor[]"
    )
    _library.impl("recurrent", _result_shapes, "Meta")


def _recurrent(padded: Tensor, hx: Any, params: Any, *options: Any) -> tuple[Tensor, ...]:
    _, num_layers, _, _, bidirectional = options[:5]
    states = [hx] if isinstance(hx, Tensor) else list(hx)
    operator = torch.ops.mylib_analysis.recurrent
    return tuple(operator(padded, states, list(params), num_layers, bidirectional))


class SequencePlaceholders(TorchFunctionMode):
    """Replaces recurrent layers, and treats every packed sequence as having full length.

    The lengths decide which rows exist, and have no bearing on how channels are coupled.
    """

    def __init__(self) -> None:
        super().__init__()
        # Each placeholder for `batch_sizes`, with its steps and batch size.
        self._packs: list[tuple[Tensor, int, int]] = []

    def _sizes(self, batch_sizes: Any) -> tuple[int, int] | None:
        return next(((t, b) for known, t, b in self._packs if known is batch_sizes), None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is compat.PACK:
            padded, _, batch_first = args
            padded = padded.transpose(0, 1) if batch_first else padded
            steps, batch = padded.shape[:2]
            batch_sizes: Any = torch.full((steps,), batch)
            batch_sizes.tolist = lambda: [batch] * steps  # A fake tensor's bypasses this mode.
            self._packs.append((batch_sizes, steps, batch))
            return padded.flatten(0, 1), batch_sizes
        if func is Tensor.__getitem__ and (sizes := self._sizes(args[0])) and type(args[1]) is int:
            return sizes[1]
        if len(args) > 1 and (sizes := self._sizes(args[1])):
            padded = args[0].unflatten(0, sizes)
            if func is compat.UNPACK:
                lengths = torch.full(sizes[1:], sizes[0])
                return padded.transpose(0, 1) if args[2] else padded, lengths
            if func in _RECURRENT:
                output, *states = _recurrent(padded, *args[2:])
                return output.flatten(0, 1), *states
        if func in _RECURRENT and len(args) == 9 and args[0].dim() == 3:
            return _recurrent(*args)
        return func(*args, **(kwargs or {}))
