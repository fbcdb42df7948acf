"""How a float module takes part in calibration and training, in mylib's flow and torch.ao's."""

from typing import Any

from torch import nn

from . import calibration, weights
from .calibration import QConfig
from .recorder import Recorder


def is_torch_ao(qconfig: Any) -> bool:
    return hasattr(qconfig, "activation") and hasattr(qconfig, "weight")


class Observable(nn.Module):
    """A float LSTM or cell. With a recorder, it keeps the inputs that it sees in eval mode."""

    _recorder: Recorder | None = None

    def _adopt(self, layers: list[weights.Weights], int8: list[Any]) -> None:
        """Rebuild the blocks from copies of `layers`, each with int8 flags or None."""
        raise NotImplementedError

    def _prepare(self, other: Any, qconfig: Any) -> None:
        """Become an observed or quantization-aware copy of `other`."""
        qconfig = getattr(other, "qconfig", None) if qconfig is None else qconfig
        if not (qconfig is None or isinstance(qconfig, QConfig) or is_torch_ao(qconfig)):
            raise TypeError(f"qconfig must be mylib's or torch.ao's QConfig, got {qconfig!r}")
        layers = weights.read(other)
        int8: list[Any] = [None] * len(layers)
        if other.training and not is_torch_ao(qconfig):
            raised = calibration.choose(other, calibration.recordings_of(other), qconfig).raised
            int8 = [
                [name + suffix not in raised for name in layer._fields[: len(layer.matrices)]]
                for suffix, layer in zip(weights.suffixes(other), layers, strict=True)
            ]
        self._adopt(layers, int8)
        self.train(other.training)
        if is_torch_ao(qconfig):
            from ._interop import torch_ao

            torch_ao.observe(self, qconfig)
        elif qconfig is not None:
            self.qconfig = qconfig
        self._recorder = None if other.training else Recorder()

    def add_module(self, name: str, module: nn.Module | None) -> None:
        # torch.ao's `prepare` observes the output of any class but its own, and fails on a tuple.
        super().add_module(name, nn.Identity() if name == "activation_post_process" else module)

    def __delattr__(self, name: str) -> None:
        # torch.ao's `convert` ends this way, and its result has no use for the recorded inputs.
        if name == "qconfig" and is_torch_ao(getattr(self, name, None)):
            self._recorder = None
        super().__delattr__(name)

    def _require_scriptable(self) -> None:
        if not all(cell._fuses() and cell._int8 is None for cell in weights.cells(self)):
            raise TypeError(
                "torch.jit.script takes a plain float LSTM. This one is quantization-aware, or has "
                "hooks, observers or replaced blocks. Use torch.export or torch.jit.trace."
            )
