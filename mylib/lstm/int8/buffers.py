"""An int8 module's buffers. They are the checkpoint, and the kernels read those very tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat, table
from ..._core.functions import refuse_scripting
from ..._core.state import fingerprint, has_values
from ..._core.tracing import is_exporting
from .. import names, weights
from .._ops import checks, stack
from .._ops.reference import gate_count
from ..base import Cell, Stack
from . import calibration, checkpoint
from .calibration import Choice

# For each int8 class, the subclass that TorchScript can compile.
SCRIPTABLE: dict[type, type] = {}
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
        if precision not in checkpoint.PRECISIONS:
            raise ValueError(
                f"precisions must be 'int8', 'float16' or 'float32', got {precision!r} for {name}"
            )
    return {name: getattr(torch, precision) for name, precision in given.items()}


class Stored(compat.Extensible):
    """Holds a weight and a scale for each matrix, and each direction's biases."""

    calibration_power: Tensor
    _gru: bool
    _verified: object = None

    def _biases(self) -> tuple[str, str]:
        """An LSTM's two biases are summed, and nothing has the second name."""
        return ("bias_ih", "bias_hh") if self._gru else ("bias_sum", "bias_unused")

    def _add_buffers(self, input_sizes: Sequence[int], device: Any, precisions: Any) -> None:
        dtypes = _dtypes(precisions)
        sizes: Any = self
        self._suffixes = weights.suffixes(self)
        self.register_buffer("format_version", torch.tensor([checkpoint.VERSION], device=device))
        for suffix, inputs in zip(self._suffixes, input_sizes, strict=True):
            shapes = weights.shapes(inputs, sizes.hidden_size, sizes.proj_size, False, self._gru)
            for name, shape in shapes.items():
                checks.int8_width(name + suffix, shape[1])
            for name, shape in shapes.items():
                dtype = dtypes.pop(name + suffix, torch.int8)
                self.register_buffer(name + suffix, torch.zeros(shape, dtype=dtype, device=device))
                scale = checkpoint.no_scale(getattr(self, name + suffix))
                self.register_buffer(checkpoint.scale_name(name + suffix), scale)
            rows = gate_count(self._gru) * sizes.hidden_size
            for name in self._biases()[: sizes.bias * (1 + self._gru)]:
                self.register_buffer(
                    name + suffix, torch.zeros(rows, dtype=torch.float32, device=device)
                )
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
                stored, scale = calibration.in_precision(matrix, choice.floats.get(weight))
                found[weight] = stored
                found[f"scale{name}{suffix}"] = (
                    checkpoint.no_scale(stored) if scale is None else scale
                )
            biases = [bias.clone() for bias in layer[3:] if bias is not None]
            if biases and not self._gru:
                biases = [torch.stack(biases).sum(0)]
            found |= {name + suffix: b for name, b in zip(self._biases(), biases, strict=False)}
        for name, tensor in found.items():
            setattr(self, name, tensor)
        self.train(source.training)

    def _names(self, suffix: str) -> list[str]:
        """Of one direction's tensors, in `run_layer`'s order. Not all of them exist."""
        weights, scales = ([kind + name for name in _MATRICES] for kind in ("weight", "scale"))
        return [name + suffix for name in (*weights, *self._biases(), *scales)]

    def _arguments(self, suffix: str) -> list[Any]:
        """One direction's tensors, as `run_layer` takes them."""
        buffers = compat.buffers_of(self)
        found: list[Any] = [buffers.get(name) for name in self._names(suffix)]
        for index, weight in enumerate(found[:3]):
            if weight is not None and weight.dtype != torch.int8:
                found[5 + index] = None
        return found

    def _is_verified(self) -> bool:
        return fingerprint(compat.buffers_of(self)["calibration_power"]) == self._verified

    def _plan(self) -> stack.Plan | None:
        self._verify()
        buffers, both = compat.buffers_of(self), getattr(self, "bidirectional", False)
        places = [[(buffers, name) for name in self._names(each)] for each in self._suffixes]
        return stack.plan(
            places, stack.GRU * self._gru + stack.BIDIRECTIONAL * both, Stored._is_verified
        )

    def report(self) -> dict[str, Any]:
        """What calibration chose and measured.

        Returns:
            "precisions" maps each matrix's name in torch.nn, such as "weight_ih_l0", to "int8",
            "float16" or "float32". "sqnr" is the output's ratio of signal to noise on the
            calibration data, in dB, or None if there was no such data.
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
                if name.startswith("weight") and weight.dtype != torch.float32:
                    scale = buffers[checkpoint.scale_name(name)]
                    lost = (scale == 1).all() & (power[0] > 0)
                    if weight.dtype == torch.int8:
                        lost = lost | (scale == 0).all()
                    assert ~lost, "a matrix was cast to int8 or float16: report() names the cure"

    def train(self, mode: bool = True) -> Any:
        if not mode:  # Loaders end with `eval()`, and an export could not read the buffers.
            self._verify()
        return super().train(mode)

    def reset_parameters(self) -> None:
        """Zero the weights, as the constructor gives them. Precisions stay."""
        for name, buffer in self.named_buffers():
            if name.startswith("scale"):
                buffer.copy_(checkpoint.no_scale(getattr(self, name.replace("scale", "weight"))))
            else:
                buffer.fill_(checkpoint.VERSION if name == "format_version" else 0)

    def __setattr__(self, name: str, value: Any) -> None:
        if names.PATTERN.fullmatch(name):
            if name not in compat.buffers_of(self):
                hint = "" if self._gru else ". Its biases are summed in bias_sum"
                raise AttributeError(f"this {type(self).__name__} has no {name}{hint}")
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
        self._verify()
        kind: Any = next(copy for base, copy in SCRIPTABLE.items() if isinstance(self, base))
        if type(self).forward not in (Stack.forward, Cell.forward, kind.forward):
            refuse_scripting(f"{type(self).__name__}, an int8 module with a forward of its own")
        # It shares all of this module's state.
        scriptable, weights = kind.__new__(kind), [*map(self._arguments, self._suffixes)]
        vars(scriptable).update(vars(self), weights=weights, is_gru=self._gru)
        return scriptable
