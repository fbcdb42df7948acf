"""The int8 modules. Their buffers are the checkpoint, and the kernels read those very tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import table
from . import calibration, checkpoint, weights
from ._ops import checks, sequences
from ._ops.operators import run_layer
from ._ops.sequences import Result, State
from .base import Cell, Stack
from .calibration import Choice

_MATRICES = ("_ih", "_hh", "_hr")


class Report(dict[str, Any]):
    """A dict that notebooks show as a table."""

    def _repr_html_(self) -> str:
        sqnr = "not measured" if self["sqnr"] is None else f"{self['sqnr']:.1f} dB"
        return table.as_html(("matrix", "precision"), [*self["precisions"].items(), ("SQNR", sqnr)])


def _float(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


def _float_state(state: State | None) -> State | None:
    return state and (_float(state[0]), _float(state[1]))


class _Quantized(nn.Module):
    """Holds a weight and a scale for each matrix, and a `bias_sum` for each direction."""

    calibration_power: Tensor

    def _add_buffers(self, input_sizes: Sequence[int], device: Any) -> None:
        sizes: Any = self
        self._suffixes = weights.suffixes(self)
        self.register_buffer("format_version", torch.tensor([checkpoint.VERSION], device=device))
        for suffix, inputs in zip(self._suffixes, input_sizes, strict=True):
            shapes = weights.shapes(inputs, sizes.hidden_size, sizes.proj_size, bias=False)
            for name, shape in shapes.items():
                checks.int8_width(name + suffix, shape[1])
            for name, shape in shapes.items():
                self.register_buffer(
                    name + suffix, torch.zeros(shape, dtype=torch.int8, device=device)
                )
                scale = torch.ones(shape[0], dtype=torch.float32, device=device)
                self.register_buffer(checkpoint.scale_name(name + suffix), scale)
            if sizes.bias:
                bias = torch.zeros(4 * sizes.hidden_size, dtype=torch.float32, device=device)
                self.register_buffer("bias_sum" + suffix, bias)
        self.register_buffer(
            "calibration_power", torch.zeros(2, dtype=torch.float32, device=device)
        )

    def _fill(self, source: Any, choice: Choice, label: str) -> None:
        layers = calibration.float_weights(source, label)
        device = layers[0].weight_ih.device
        found = {
            "format_version": torch.tensor([checkpoint.VERSION], device=device),
            "calibration_power": torch.tensor(choice[1:], dtype=torch.float32, device=device),
        }
        for suffix, layer in zip(self._suffixes, layers, strict=True):
            for name, matrix in zip(_MATRICES, layer.matrices, strict=False):
                weight = f"weight{name}{suffix}"
                found[weight], found[f"scale{name}{suffix}"] = (
                    (
                        matrix.clone(memory_format=torch.contiguous_format),
                        matrix.new_ones(len(matrix)),
                    )
                    if weight in choice.raised
                    else calibration.to_int8(matrix)
                )
            if biases := [bias for bias in layer[3:] if bias is not None]:
                found["bias_sum" + suffix] = torch.stack(biases).sum(0)
        self._buffers.update(found)
        self.train(source.training)

    def _arguments(self, suffix: str) -> list[Any]:
        """One direction's tensors, as `run_layer` takes them."""
        buffers = self._buffers
        arguments = [None, None, None, buffers.get("bias_sum" + suffix), None, None, None, None]
        for index, name in enumerate(_MATRICES):
            weight = arguments[index] = buffers.get("weight" + name + suffix)
            if weight is not None and weight.dtype == torch.int8:
                arguments[5 + index] = buffers["scale" + name + suffix]
        return arguments

    def report(self) -> dict[str, Any]:
        """What calibration chose and measured.

        Returns:
            "precisions" maps each matrix's name in torch.nn, such as "weight_ih_l0", to "int8" or
            "float32". "sqnr" is the output's ratio of signal to noise on the calibration data, in
            dB, or None if there was no such data.
        """
        signal, noise = self.calibration_power.tolist()
        precisions = {
            name: str(buffer.dtype).removeprefix("torch.")
            for name, buffer in self.named_buffers()
            if name.startswith("weight")
        }
        sqnr = calibration.decibels(signal, noise) if signal or noise else None
        return Report(precisions=precisions, sqnr=sqnr)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keeping_dtype(tensor: Tensor) -> Tensor:
            # `model.half()` would otherwise round the scales.
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        return super()._apply(keeping_dtype, recurse)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *args: Any
    ) -> None:
        given = {
            key.removeprefix(prefix): v for key, v in state_dict.items() if key.startswith(prefix)
        }
        if given:
            own: Any = self._buffers
            checkpoint.validate(given, own, prefix.rstrip(".") or type(self).__name__)
            for name, tensor in given.items():
                if tensor.dtype != own[name].dtype:
                    own[name] = torch.empty_like(own[name], dtype=tensor.dtype)
        super()._load_from_state_dict(state_dict, prefix, metadata, *args)


class QuantizedLSTM(Stack, _Quantized):
    """An LSTM that multiplies in int8. Float goes in and out, in `nn.LSTM`'s shapes.

    It maps (T, B, input_size) and an optional (h, c) to (T, B, D * P) and the final (h, c); see
    `forward`. Make one with `quantize_lstm` or `from_observed`. The constructor takes `nn.LSTM`'s
    options and gives zero weights, for `load_state_dict` to fill.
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
    ) -> None:
        super().__init__(
            input_size,
            hidden_size,
            num_layers,
            bias,
            batch_first,
            dropout,
            bidirectional,
            proj_size,
        )
        self._add_buffers(self._input_sizes(), device)
        self.eval()

    @classmethod
    def from_observed(cls, other: nn.Module) -> "QuantizedLSTM":
        """The int8 form of a float LSTM of mylib, torch.ao or torch, which is left as it is.

        An observed module's inputs choose the precisions, and a quantization-aware one keeps its
        own. For any other, every matrix is int8.
        """
        weights.require_kind(other, "LSTM")
        return converted(
            other, calibration.choose(other, calibration.recordings_of(other)), kind=cls
        )

    def _layer(
        self, index: int, x: Tensor, state: State | None, batch_sizes: Sequence[int]
    ) -> Result:
        suffixes = self._suffixes[index * self._directions : (index + 1) * self._directions]
        directions = [functools.partial(sequences.fused, self._arguments(s)) for s in suffixes]
        return sequences.each_direction(directions, _float(x), _float_state(state), batch_sizes)


class QuantizedLSTMCell(Cell, _Quantized):
    """One int8 step from float (B, input_dim) and an (h, c) of (B, hidden_dim) to the next (h, c).

    Make one with `quantize_lstm` or `from_observed`. The constructor gives zero weights, for
    `load_state_dict` to fill.
    """

    def __init__(
        self, input_dim: int, hidden_dim: int, bias: bool = True, device: Any = None
    ) -> None:
        super().__init__(input_dim, hidden_dim, bias)
        self._add_buffers([self.input_size], device)

    @classmethod
    def from_observed(cls, other: nn.Module) -> "QuantizedLSTMCell":
        """The int8 form of a float cell, as `QuantizedLSTM.from_observed` makes that of an LSTM."""
        weights.require_kind(other, "LSTMCell")
        return converted(
            other, calibration.choose(other, calibration.recordings_of(other)), kind=cls
        )

    def _quick_arguments(self) -> Sequence[Any]:
        return self._arguments("")

    def _step(self, x: Tensor, state: State | None) -> State:
        x, arguments = _float(x), self._arguments("")
        h, c = _float_state(state) or sequences.zero_state(x, x.shape[0], arguments)
        return run_layer(x, h, c, arguments)


def converted(source: Any, choice: Choice, label: str = "the LSTM", kind: Any = None) -> Any:
    weights.require_standard_forward(source, label)
    if weights.kind_of(source) == "LSTM":
        module = weights.made_like(kind or QuantizedLSTM, source, device="meta")
    else:
        module = (kind or QuantizedLSTMCell)(
            source.input_size, source.hidden_size, source.bias, "meta"
        )
        module.proj_size = getattr(source, "proj_size", 0)
    module._fill(source, choice, label)
    return module
