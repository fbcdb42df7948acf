"""How a float module takes part in calibration and training, in mylib's flow and torch.ao's."""

from typing import Any

from torch import nn

from .._core import compat
from .._core.functions import refuse_scripting
from . import weights
from ._interop import torch_ao
from .int8 import calibration
from .int8.calibration import QConfig
from .recorder import Recorder


class Observable(compat.Extensible):
    """A float layer or cell. With a recorder, it keeps the inputs that it sees in eval mode."""

    _recorder: Recorder | None = None

    @property
    def is_observed(self) -> bool:
        """Whether the module keeps its inputs for calibration."""
        return self._recorder is not None

    def _adopt(self, layers: list[weights.Weights], int8: list[Any]) -> None:
        """Take copies of `layers`, each with int8 flags or None."""
        raise NotImplementedError

    def _prepare(self, other: Any, qconfig: Any) -> None:
        """Become an observed or quantization-aware copy of `other`."""
        qconfig = getattr(other, "qconfig", None) if qconfig is None else qconfig
        if not (qconfig is None or isinstance(qconfig, QConfig) or torch_ao.is_qconfig(qconfig)):
            raise TypeError(f"qconfig must be mylib's or torch.ao's QConfig, got {qconfig!r}")
        if weights.is_gru(other) and torch_ao.is_qconfig(qconfig):
            raise TypeError("a GRU has no blocks for torch.ao's qconfig. Give mylib's QConfig.")
        layers = weights.read(other)
        int8: list[Any] = [None] * len(layers)
        if other.training and not torch_ao.is_qconfig(qconfig):
            raised = calibration.choose(other, calibration.recordings_of(other), qconfig).floats
            int8 = [
                [name + suffix not in raised for name in layer._fields[: len(layer.matrices)]]
                for suffix, layer in zip(weights.suffixes(other), layers, strict=True)
            ]
        self._adopt(layers, int8)
        self.train(other.training)
        if torch_ao.is_qconfig(qconfig):
            torch_ao.observe(self, qconfig)
        elif qconfig is not None:
            self.qconfig = qconfig
        self._recorder = None if other.training else Recorder()

    def add_module(self, name: str, module: nn.Module | None) -> None:
        # torch.ao's `prepare` observes the output of any class but its own, and fails on a tuple.
        super().add_module(name, nn.Identity() if name == "activation_post_process" else module)

    def __delattr__(self, name: str) -> None:
        # torch.ao's `convert` ends this way, and its result has no use for the recorded inputs.
        if name == "qconfig" and torch_ao.is_qconfig(getattr(self, name, None)):
            self._recorder = None
        super().__delattr__(name)

    def _require_scriptable(self) -> None:
        weights.require_standard_forward(self, "the module to script")
        plain = all(cell._fuses() and cell._int8 is None for cell in weights.cells(self))
        if not plain or getattr(self, "_int8", None):
            refuse_scripting(
                "more than a plain float layer or an int8 one, and this one is quantization-aware "
                "or has hooks, observers or replaced blocks"
            )
