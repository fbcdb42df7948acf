"""The int8 modules. Their buffers are the checkpoint, and the kernels read those very tensors."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat, table
from .._core.functions import refuse_scripting
from .._core.state import fingerprint, has_values
from .._core.tracing import is_exporting
from . import calibration, checkpoint, names, weights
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


def _dtypes(precisions: Any) -> dict[str, torch.dtype]:
    """From a report's precisions, or from the whole report."""
    if not (precisions is None or isinstance(precisions, Mapping)):
        raise TypeError(f"precisions must be a dict from report(), got {type(precisions).__name__}")
    given = (precisions or {}).get("precisions", precisions or {})
    for name, precision in given.items():
        if precision not in ("int8", "float32"):
            raise ValueError(
                f"precisions must be 'int8' or 'float32', got {precision!r} for {name}"
            )
    return {name: getattr(torch, precision) for name, precision in given.items()}


def _float(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if tensor.is_quantized else tensor


def _float_state(state: State | None) -> State | None:
    return state and (_float(state[0]), _float(state[1]))


class _Quantized(compat.Extensible):
    """Holds a weight and a scale for each matrix, and a `bias_sum` for each direction."""

    calibration_power: Tensor
    _verified: object = None

    def _add_buffers(self, input_sizes: Sequence[int], device: Any, precisions: Any) -> None:
        dtypes = _dtypes(precisions)
        sizes: Any = self
        self._suffixes = weights.suffixes(self)
        self.register_buffer("format_version", torch.tensor([checkpoint.VERSION], device=device))
        for suffix, inputs in zip(self._suffixes, input_sizes, strict=True):
            shapes = weights.shapes(inputs, sizes.hidden_size, sizes.proj_size, bias=False)
            for name, shape in shapes.items():
                checks.int8_width(name + suffix, shape[1])
            for name, shape in shapes.items():
                dtype = dtypes.pop(name + suffix, torch.int8)
                self.register_buffer(name + suffix, torch.zeros(shape, dtype=dtype, device=device))
                scale = torch.ones(shape[0], dtype=torch.float32, device=device)
                self.register_buffer(checkpoint.scale_name(name + suffix), scale)
            if sizes.bias:
                bias = torch.zeros(4 * sizes.hidden_size, dtype=torch.float32, device=device)
                self.register_buffer("bias_sum" + suffix, bias)
        self.register_buffer(
            "calibration_power", torch.zeros(2, dtype=torch.float32, device=device)
        )
        if dtypes:
            raise ValueError(f"precisions names {', '.join(dtypes)}, which this module lacks")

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
        for name, tensor in found.items():
            setattr(self, name, tensor)
        self.train(source.training)

    def _arguments(self, suffix: str) -> list[Any]:
        """One direction's tensors, as `run_layer` takes them."""
        buffers = compat.buffers_of(self)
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
        self._verify()
        signal, noise = self.calibration_power.tolist()
        precisions = {
            name: str(buffer.dtype).removeprefix("torch.")
            for name, buffer in self.named_buffers()
            if name.startswith("weight")
        }
        sqnr = calibration.decibels(signal, noise) if signal or noise else None
        return Report(precisions=precisions, sqnr=sqnr)

    def _verify(self) -> None:
        """Raises if a loader has cast a matrix. It looks only when the buffers have changed."""
        buffers = compat.buffers_of(self)
        power = buffers["calibration_power"]
        if has_values(power):
            seen = fingerprint(power)  # A loader writes all the buffers, so one stands for them.
            if seen != self._verified:
                for fault in checkpoint.cast_faults(buffers):
                    raise RuntimeError(f"this {type(self).__name__} cannot run: {fault}.")
                self._verified = None if checkpoint.is_blank(buffers) else seen
        elif torch.compiler.is_dynamo_compiling() and not is_exporting():
            for name, weight in buffers.items():
                if name.startswith("weight") and weight.dtype == torch.int8:
                    lost = (buffers[checkpoint.scale_name(name)] == 1).all() & (power[0] > 0)
                    assert ~lost, "a float32 matrix was cast to int8: report() names the cure"

    def train(self, mode: bool = True) -> Any:
        if not mode:  # Loaders end with `eval()`, and an export could not read the buffers.
            self._verify()
        return super().train(mode)

    def reset_parameters(self) -> None:
        """Zero the weights, as the constructor gives them. Precisions stay."""
        for name, buffer in self.named_buffers():
            first = {"scale": 1, "format": checkpoint.VERSION}.get(name.partition("_")[0], 0)
            buffer.fill_(first)

    def __setattr__(self, name: str, value: Any) -> None:
        if names.PATTERN.fullmatch(name):
            if name not in compat.buffers_of(self):
                raise AttributeError(
                    f"this {type(self).__name__} has no {name}. Its biases are summed in bias_sum"
                )
            if isinstance(value, nn.Parameter):
                raise TypeError(f"{name} is a buffer of an int8 module, and takes no Parameter")
            self._verified = None
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_verified": None})

    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        # `model.half()` would otherwise round the scales.
        return result if result.dtype == tensor.dtype else tensor.to(result.device)

    def _adapt_checkpoint(self, state_dict: Any, prefix: str) -> None:
        given = {
            key.removeprefix(prefix): v for key, v in state_dict.items() if key.startswith(prefix)
        }
        if given:
            own = compat.buffers_of(self)
            checkpoint.validate(given, own, prefix.rstrip(".") or type(self).__name__)
            for name, tensor in given.items():
                if tensor.dtype != own[name].dtype:
                    setattr(self, name, torch.empty_like(own[name], dtype=tensor.dtype))

    def __prepare_scriptable__(self) -> nn.Module:
        from . import scripting  # It extends the classes below.

        self._verify()
        if type(self).forward not in (Stack.forward, Cell.forward, *scripting.INT8_FORWARDS):
            refuse_scripting(f"{type(self).__name__}, an int8 module with a forward of its own")
        return scripting.int8_twin(self, [self._arguments(each) for each in self._suffixes])


class QuantizedLSTM(Stack, _Quantized):
    """An LSTM that multiplies in int8. Float goes in and out, in `nn.LSTM`'s shapes.

    It maps (T, B, input_size) and an optional (h, c) to (T, B, D * P) and the final (h, c); see
    `forward`. Make one with `quantize_lstm` or `from_observed`. The constructor takes `nn.LSTM`'s
    options and gives zero weights, for a loader to fill. `load_state_dict` takes any precisions.
    Other loaders cast to the module's own, so give it the `precisions` of the saved `report()`.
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
        self._add_buffers(self._input_sizes(), device, precisions)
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
        if index == 0:
            self._verify()
        suffixes = self._suffixes[index * self._directions : (index + 1) * self._directions]
        directions = [functools.partial(sequences.fused, self._arguments(s)) for s in suffixes]
        return sequences.each_direction(directions, _float(x), _float_state(state), batch_sizes)


class QuantizedLSTMCell(Cell, _Quantized):
    """One int8 step from float (B, input_dim) and an (h, c) of (B, hidden_dim) to the next (h, c).

    Make one with `quantize_lstm` or `from_observed`. The constructor gives zero weights, in the
    `precisions` of a `report()`, for a loader to fill.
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
        super().__init__(input_dim, hidden_dim, bias)
        self._add_buffers([self.input_size], device, precisions)

    @classmethod
    def from_observed(cls, other: nn.Module) -> "QuantizedLSTMCell":
        """The int8 form of a float cell, as `QuantizedLSTM.from_observed` makes that of an LSTM."""
        weights.require_kind(other, "LSTMCell")
        return converted(
            other, calibration.choose(other, calibration.recordings_of(other)), kind=cls
        )

    def _quick_arguments(self) -> Sequence[Any]:
        self._verify()
        return self._arguments("")

    def _step(self, x: Tensor, state: State | None) -> State:
        x, arguments = _float(x), self._quick_arguments()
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
