"""The int8 modules."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from .. import weights
from .._ops import sequences
from .._ops.operators import run_layer
from .._ops.sequences import Result, State
from ..base import Cell, Stack
from . import calibration
from .buffers import Report as Report
from .buffers import Stored
from .calibration import Choice


def _float(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


def _float_state(state: State | None) -> State | None:
    return state and (_float(state[0]), _float(state[1]))


def _from_observed(cls: Any, other: nn.Module, kind: str) -> Any:
    weights.require_kind(other, kind)
    return converted(other, calibration.choose(other, calibration.recordings_of(other)), kind=cls)


class _Layers(Stored, Stack):
    def _all_arguments(self) -> list[Sequence[Any]]:
        return [self._arguments(suffix) for suffix in self._suffixes]

    def _layer(
        self, index: int, x: Tensor, state: State | None, batch_sizes: Sequence[int]
    ) -> Result:
        if index == 0:
            self._verify()
        suffixes = self._suffixes[index * self._directions : (index + 1) * self._directions]
        runs = [functools.partial(sequences.fused, self._gru, self._arguments(s)) for s in suffixes]
        return sequences.each_direction(runs, _float(x), _float_state(state), batch_sizes)


class _Step(Stored, Cell):
    def _step(self, x: Tensor, state: State | None) -> State:
        self._verify()
        x, arguments = _float(x), self._arguments("")
        h, c = _float_state(state) or sequences.zero_state(self._gru, x, x.shape[0], arguments)
        return run_layer(self._gru, x, h, c, arguments)


class QuantizedLSTM(_Layers):
    """An LSTM that multiplies in int8. Float goes in and out, in `nn.LSTM`'s shapes.

    It maps (T, B, input_size) and an optional (h, c) to (T, B, D * P) and the final (h, c); see
    `forward`. Make one with `quantize_rnn` or `from_observed`. The constructor takes `nn.LSTM`'s
    options and gives zero weights, for a loader to fill. `load_state_dict` takes any precisions.
    Other loaders cast to the module's own, so give it the `precisions` of the saved `report()`.

    Raises:
        ValueError: For an unknown precision, or an input or state of the wrong shape.
        RuntimeError: If a checkpoint does not fit, or a loader has cast the matrices.

    Example:
        >>> int8 = QuantizedLSTM(8, 16)
        >>> int8.load_state_dict(quantize_rnn(nn.LSTM(8, 16)).state_dict())
        <All keys matched successfully>
        >>> int8(torch.randn(5, 3, 8))[0].shape
        torch.Size([5, 3, 16])
    """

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
        *,
        proj_size: int = 0,
        precisions: Mapping[str, str] | None = None,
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
        self._add_buffers(self._input_sizes(), device, precisions)
        self.eval()

    @classmethod
    def from_observed(cls, other: nn.Module) -> "QuantizedLSTM":
        """The int8 form of a float LSTM of mylib, torch.ao or torch, which is left as it is.

        An observed module's inputs choose the precisions, and a quantization-aware one keeps its
        own. For any other, every matrix is int8.
        """
        return _from_observed(cls, other, "LSTM")


class QuantizedLSTMCell(_Step):
    """One int8 step from float (B, input_dim) and an (h, c) of (B, hidden_dim) to the next (h, c).

    Make one with `quantize_rnn` or `from_observed`. The constructor gives zero weights, in the
    `precisions` of a `report()`, for a loader to fill.

    Raises:
        ValueError: For an unknown precision, or an input or state of the wrong shape.
        RuntimeError: If a checkpoint does not fit, or a loader has cast the matrices.

    Example:
        >>> int8 = QuantizedLSTMCell(8, 16)
        >>> int8.load_state_dict(quantize_rnn(nn.LSTMCell(8, 16)).state_dict())
        <All keys matched successfully>
        >>> int8(torch.randn(3, 8))[0].shape
        torch.Size([3, 16])
    """

    def __init__(
        self,
        input_dim: int,
        hidden_dim: int,
        bias: bool = True,
        device: Any = None,
        *,
        precisions: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._set_options(input_dim, hidden_dim, bias)
        self._add_buffers([self.input_size], device, precisions)

    @classmethod
    def from_observed(cls, other: nn.Module) -> "QuantizedLSTMCell":
        """The int8 form of a float cell, as `QuantizedLSTM.from_observed` makes that of an LSTM."""
        return _from_observed(cls, other, "LSTMCell")


class QuantizedGRU(_Layers):
    """A GRU with `QuantizedLSTM`'s arithmetic. Float goes in and out, in `nn.GRU`'s shapes.

    It maps (T, B, input_size) and an optional h to (T, B, D * hidden_size) and the final h. Make
    one with `quantize_rnn` or `from_observed`. The constructor takes `nn.GRU`'s options and gives
    zero weights, in the `precisions` of a `report()`, for a loader to fill.

    Raises:
        ValueError: For an unknown precision, or an input or state of the wrong shape.
        RuntimeError: If a checkpoint does not fit, or a loader has cast the matrices.

    Example:
        >>> int8 = QuantizedGRU(8, 16)
        >>> int8.load_state_dict(quantize_rnn(nn.GRU(8, 16)).state_dict())
        <All keys matched successfully>
        >>> int8(torch.randn(5, 3, 8))[0].shape
        torch.Size([5, 3, 16])
    """

    _gru = True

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
        *,
        precisions: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._set_options(
            input_size, hidden_size, num_layers, bias, batch_first, dropout, bidirectional, 0
        )
        self._add_buffers(self._input_sizes(), device, precisions)
        self.eval()

    @classmethod
    def from_observed(cls, other: nn.Module) -> "QuantizedGRU":
        """The int8 form of a float GRU, as `QuantizedLSTM.from_observed` makes that of an LSTM."""
        return _from_observed(cls, other, "GRU")


class QuantizedGRUCell(_Step):
    """One int8 step from float (B, input_size) and an h of (B, hidden_size) to the next h.

    Make one with `quantize_rnn` or `from_observed`. The constructor gives zero weights, in the
    `precisions` of a `report()`, for a loader to fill.

    Raises:
        ValueError: For an unknown precision, or an input or state of the wrong shape.
        RuntimeError: If a checkpoint does not fit, or a loader has cast the matrices.

    Example:
        >>> int8 = QuantizedGRUCell(8, 16)
        >>> int8.load_state_dict(quantize_rnn(nn.GRUCell(8, 16)).state_dict())
        <All keys matched successfully>
        >>> int8(torch.randn(3, 8)).shape
        torch.Size([3, 16])
    """

    _gru = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        *,
        precisions: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__()
        self._set_options(input_size, hidden_size, bias)
        self._add_buffers([self.input_size], device, precisions)

    @classmethod
    def from_observed(cls, other: nn.Module) -> "QuantizedGRUCell":
        """The int8 form of a float cell, as `QuantizedLSTM.from_observed` makes that of an LSTM."""
        return _from_observed(cls, other, "GRUCell")


_CLASSES = QuantizedLSTM, QuantizedLSTMCell, QuantizedGRU, QuantizedGRUCell


def blank(source: Any, label: str, kind: Any = None) -> Any:
    """An int8 module on the meta device, to take the place of `source`."""
    weights.require_standard_forward(source, label)
    kind = kind or _CLASSES[weights.KINDS.index(weights.kind_of(source))]
    module = weights.made_like(kind, source, device="meta")
    module.proj_size = getattr(source, "proj_size", 0)
    return module


def converted(source: Any, choice: Choice, label: str | None = None, kind: Any = None) -> Any:
    label = label or weights.label_of(source)
    module = blank(source, label, kind)
    module._fill(source, choice, label)
    return module
