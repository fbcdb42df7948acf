"""The float LSTM, with torch.ao's module tree."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from .._core.compat import maybe_hooked
from .._core.functions import refuse_scripting
from . import names, observable, scripting, weights
from ._interop import cudnn, torch_ao, torch_lstm
from ._ops import sequences, stack
from ._ops.sequences import Result, Results, State
from .base import Stack
from .cell import LSTMCell, random_weights
from .weights import Weights


class _LSTMSingleLayer(nn.Module):
    """One direction of one layer, over (T, B, I) steps or packed rows."""

    def __init__(self, cell: LSTMCell) -> None:
        super().__init__()
        self.cell = cell

    def _fuses(self) -> bool:
        cell = self.cell
        return type(cell) is LSTMCell and not maybe_hooked(cell) and cell._fuses()

    def forward(
        self,
        x: Tensor,
        hidden: State | None = None,
        reverse: bool = False,
        batch_sizes: Sequence[int] = (),
    ) -> Result:
        cell = self.cell
        if hidden is None and isinstance(cell, LSTMCell):
            hidden = cell._first_state(x, sequences.batch_of(x, batch_sizes))
        if self._fuses():
            return sequences.fused(False, cell._arguments(), x, hidden, reverse, batch_sizes)
        if hidden is None and batch_sizes:
            hidden = LSTMCell._zeros(cell, x, batch_sizes[0], x.is_quantized)
        return sequences.step_by_step(cell, x, hidden, reverse, batch_sizes)


class _LSTMLayer(nn.Module):
    """One layer in one or both directions."""

    mylib_stacks_states = True

    def __init__(self, cells: Sequence[LSTMCell]) -> None:
        super().__init__()
        self.bidirectional = len(cells) == 2
        self.layer_fw = _LSTMSingleLayer(cells[0])
        if self.bidirectional:
            self.layer_bw = _LSTMSingleLayer(cells[1])

    def _directions(self) -> list[_LSTMSingleLayer]:
        return [self.layer_fw, self.layer_bw] if self.bidirectional else [self.layer_fw]

    def _is_plain_float(self) -> bool:
        return all(
            type(each) is _LSTMSingleLayer
            and each._fuses()
            and each.cell._int8 is None
            and not maybe_hooked(each)
            and "initialize_hidden" not in vars(each.cell)
            for each in self._directions()
        )

    def forward(
        self, x: Tensor, hidden: State | None = None, batch_sizes: Sequence[int] = ()
    ) -> Result:
        directions = self._directions()
        projects = bool(getattr(directions[0].cell, "proj_size", 0))
        if cudnn.is_preferred(x) and self._is_plain_float():
            cells = [weights.of_blocks(each.cell) for each in directions]
            if found := cudnn.layer(False, cells, x, hidden, batch_sizes):
                return found
        elif (
            not projects
            and torch_lstm.has_faster_bfloat16(x, directions[0].cell)
            and self._is_plain_float()
        ):
            return torch_lstm.layer([weights.of_blocks(d.cell) for d in directions], x, hidden)
        return sequences.each_direction(directions, x, hidden, batch_sizes)

    def __prepare_scriptable__(self) -> nn.Module:
        # Reached where torch.ao has converted the LSTM, and so holds these layers in its own class.
        cells = [each.cell for each in self._directions()]
        if not all(map(torch_ao.is_converted, cells)):
            refuse_scripting("this layer of an LSTM by itself")
        return torch_ao.torchs_layer(cells)


@weights.float_layer
class LSTM(Stack, names.TorchNames, observable.Observable, torch_ao.KnownToTorchAo):
    """`nn.LSTM`, made of `LSTMCell`s at `layers[k].layer_fw.cell` and `layers[k].layer_bw.cell`.

    It maps (T, B, input_size) and an optional (h, c) to (T, B, D * P) and the final (h, c), with D
    directions and P = `proj_size or hidden_size`; see `forward`. A cell whose blocks nothing
    watches runs as one operator for the whole sequence. As torch.ao's, the module starts in eval
    mode, unless it has dropout.

    The arguments are `nn.LSTM`'s, and `split_gates` is `LSTMCell`'s.

    Raises:
        ValueError: For a size that is not positive, or an input or state of the wrong shape.

    Example:
        >>> lstm = LSTM(8, 16)
        >>> lstm.load_state_dict(nn.LSTM(8, 16).state_dict())
        <All keys matched successfully>
        >>> lstm(torch.randn(5, 3, 8))[0].shape
        torch.Size([5, 3, 16])
    """

    _FLOAT_MODULE = nn.LSTM
    _printed_name = "QuantizableLSTM"

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        split_gates: bool = False,
        proj_size: int = 0,
    ) -> None:
        super().__init__()
        self._set_options(
            input_size,
            hidden_size,
            num_layers,
            bias,
            batch_first,
            dropout,
            bidirectional,
            proj_size,
        )
        self.split_gates = bool(split_gates)
        layers = [
            random_weights(inputs, self.hidden_size, self.proj_size, self.bias, device, dtype)
            for inputs in self._input_sizes()
        ]
        self._adopt(layers, [None] * len(layers))
        self.train(self.dropout > 0)

    def _adopt(self, layers: list[Weights], int8: list[Any]) -> None:
        cells = []
        for inputs, own, flags in zip(self._input_sizes(), layers, int8, strict=True):
            cell = LSTMCell(
                inputs, self.hidden_size, self.bias, "meta", split_gates=self.split_gates
            )
            cell._adopt([own], [flags])
            cells.append(cell)
        count = self._directions
        self.layers = nn.ModuleList(
            _LSTMLayer(cells[n : n + count]) for n in range(0, len(cells), count)
        )

    @classmethod
    def from_float(cls, other: nn.Module, qconfig: Any = None, split_gates: bool = False) -> "LSTM":
        """An independent copy of a float LSTM, ready for `QuantizedLSTM.from_observed`.

        A source in eval mode gives an observed module, which computes in float and keeps its inputs
        for calibration. A source in training mode gives a quantization-aware one, which computes as
        the int8 module will; if that source was itself observed, its inputs choose the precisions.

        Args:
            other: An LSTM of torch, torch.ao or mylib.
            qconfig: mylib's `QConfig`, or torch.ao's, which puts torch.ao's observers or fake
                quantization on the blocks. The default is `other.qconfig`, if there is one.
            split_gates: As for `LSTMCell`.
        """
        weights.require_kind(other, "LSTM")
        module = weights.made_like(cls, other, device="meta", split_gates=split_gates)
        module._prepare(other, qconfig)
        return module

    @classmethod
    def from_observed(cls, other: nn.Module) -> NoReturn:
        """Raises: this class is the observed one."""
        raise NotImplementedError("LSTM is float. Use QuantizedLSTM.from_observed to convert it.")

    def to_float(self) -> nn.LSTM:
        """An `nn.LSTM` with copies of the weights."""
        target = weights.in_torch_module(
            weights.made_like(nn.LSTM, self, device="meta"), self, share=False
        )
        target.flatten_parameters()
        return target

    def reset_parameters(self) -> None:
        """Draw all weights anew, as `nn.LSTM` does."""
        for cell in weights.cells(self):
            cell.reset_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        """As `nn.LSTM`'s: the parameters of each direction of each layer."""
        order = weights.shapes(1, 1, self.proj_size, self.bias)
        return [[getattr(self, n + suffix) for n in order] for suffix in weights.suffixes(self)]

    def _cell_for(self, suffix: str) -> Any:
        return dict(zip(weights.suffixes(self), weights.cells(self), strict=True)).get(suffix)

    def _is_plain_float(self) -> bool:
        layers: Any = self.layers
        return len(layers) == self.num_layers and all(
            type(layer) is _LSTMLayer and not maybe_hooked(layer) and layer._is_plain_float()
            for layer in layers
        )

    def _all_arguments(self) -> list[Sequence[Any]] | None:
        return [c._arguments() for c in weights.cells(self)] if self._is_plain_float() else None

    def _plan(self) -> stack.Plan | None:
        if self._recorder or not self._is_plain_float():
            return None
        places = [cell._places() for cell in weights.cells(self)]
        if None in places:
            return None
        form = stack.BIDIRECTIONAL if self.bidirectional else 0
        return stack.plan(places, form, stack.while_unchanged(self))

    def _layer(
        self, index: int, x: Tensor, state: State | None, batch_sizes: Sequence[int]
    ) -> Result:
        # torch.ao's helpers put in layers of their own, which know no packing.
        return self.layers[index](x, state, *([batch_sizes] if batch_sizes else []))

    def _leaves_graph(self, x: Any) -> bool:
        return cudnn.leaves_graph(x) and self._is_plain_float()

    def _layers(
        self, x: Tensor, states: Sequence[State | None], batch_sizes: Sequence[int]
    ) -> Results:
        found = cudnn.whole_stack(self, x, states, batch_sizes)
        return found or super()._layers(x, states, batch_sizes)

    def _adapt_checkpoint(self, state_dict: Any, prefix: str) -> None:
        """Also takes `nn.LSTM`'s keys, which it hands to each cell as `nn.LSTMCell`'s."""
        for number, suffix in enumerate(weights.suffixes(self)):
            layer, reverse = divmod(number, self._directions)
            cell = f"{prefix}layers.{layer}.layer_{'bw' if reverse else 'fw'}.cell."
            for name in Weights._fields:
                if prefix + name + suffix in state_dict:
                    state_dict[cell + name] = state_dict.pop(prefix + name + suffix)

    def __prepare_scriptable__(self) -> nn.Module:
        if all(map(torch_ao.is_converted, weights.cells(self))):
            return torch_ao.torchs_stack(self)
        self._require_scriptable()
        target = weights.made_like(scripting.LSTM, self, device="meta")
        return weights.in_torch_module(target, self, share=True).__prepare_scriptable__()

    def extra_repr(self) -> str:
        return super().extra_repr() + (", split_gates=True" if self.split_gates else "")
