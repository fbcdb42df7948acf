"""How precisely each part of a model computes. A buffer holds that, so checkpoints carry it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import compat, state
from ..fake_quant.modules import FakeQuantize

FLOAT = 32
# What shares a range, besides groups of a given size. mylib 0.2 took one for a whole input.
ROW, UNQUANTIZED, WHOLE = -1, 0, -2
GROUP = 32


class Choice(NamedTuple):
    """Of a layer."""

    weight_bits: int
    group_size: int = ROW
    input_group_size: int = UNQUANTIZED  # A linear layer's. A row is a token.
    is_compensated: int = False  # Whether the weights are rounded as calibration found best.


class Options(NamedTuple):
    """What the user asked for."""

    weight_bits: int
    activation_bits: int | None
    group_size: int | None
    reduce_range: bool

    def product_bits(self) -> int:
        """Of weights that multiply integer activations."""
        reduces = self.reduce_range and self.weight_bits == self.activation_bits == 8
        return 7 if reduces else self.weight_bits

    def linear_group_size(self, bits: int) -> int:
        return self.group_size or (GROUP if bits < 8 else ROW)


class Chosen(compat.Extensible):
    """Follows its buffer `choice`, whatever wrote to it. Graphs follow the last value read."""

    # Tells other families that its ranges would not follow a change of shape.
    mylib_is_quantized = True
    choice: Tensor
    _chosen: tuple[int, ...] = ()
    _read_at: object = None

    def start_with(self, values: Sequence[int], device: torch.device) -> None:
        # Floats, since an average of equal integers can be truncated to the one below.
        self.register_buffer("choice", torch.tensor(values, dtype=torch.float32, device=device))
        self._note(values)

    def choose(self, values: Sequence[int]) -> None:
        self.choice.copy_(self.choice.new_tensor(values))
        self._note(values)

    def chosen(self) -> tuple[int, ...]:
        if state.has_values(choice := compat.buffers_of(self)["choice"]):
            # On a GPU it is read only once it has changed, since reading waits.
            mark = choice.tolist() if choice.is_cpu else state.fingerprint(choice)
            if mark != self._read_at:
                self._note(choice.tolist())
                vars(self)["_read_at"] = mark
        return self._chosen

    def _note(self, values: Sequence[float]) -> None:
        if (chosen := tuple(map(round, values))) != self._chosen:
            self._chosen, self._read_at = chosen, None
            self._follow_choice()

    def _follow_choice(self) -> None:
        """Brings whatever depends on the choice up to date."""

    def train(self, mode: bool = True) -> Any:
        self.chosen()
        return super().train(mode)

    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        return tensor.to(result.device) if tensor is self.choice else super()._cast(tensor, result)

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._adapt_checkpoint(state_dict, prefix)
        choice = state_dict.get(prefix + "choice")
        if choice is not None and state.has_values(choice) and choice.shape == self.choice.shape:
            self._note(choice.tolist())


class Switched(Chosen):
    """A quantizer of activations, which calibration may switch off."""

    def is_on(self) -> bool:
        return bool(self.chosen()[0])

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str) -> None:
        if prefix + "scale" in state_dict or prefix + "min_value" in state_dict:
            state_dict.setdefault(prefix + "choice", torch.ones(1))  # mylib 0.2 had no switch.
        super()._adapt_checkpoint(state_dict, prefix)


def dynamic_quantizer(bits: int, group_size: int, symmetric: bool, old: Any) -> FakeQuantize:
    """One that takes the place of `old`, if there is one, with its switch and mode."""
    options: Any = {} if group_size == WHOLE else {"group_size": group_size}
    quantizer = FakeQuantize(bits, symmetric=symmetric, observer="dynamic", **options)
    return quantizer.enable_fake_quant(old.quantizing).train(old.training) if old else quantizer


def input_quantizer(options: Options, group_size: int, old: Any) -> FakeQuantize | None:
    bits = options.activation_bits
    if not bits or group_size == UNQUANTIZED:
        return None
    # An integer product takes one zero point for all tokens.
    return dynamic_quantizer(bits, group_size, bits == 8 and group_size != WHOLE, old)
