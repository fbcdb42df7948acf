"""Which matrices of a quantization-aware module compute in 8 bits."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core import compat
from .._core.state import fingerprint, has_values
from .._core.tracing import is_exporting
from ._ops import rounding
from .weights import Weights


def with_scales(own: Weights, int8: Sequence[bool]) -> list[Any]:
    """One direction's float weights as `run_layer` takes them, to round those that `int8` marks."""
    floats: list[Any] = [tensor if tensor is None else tensor.float() for tensor in own]
    flags = (*int8, False)[:3]
    return floats + [rounding.weight_scale(floats[n]) if flags[n] else None for n in range(3)]


def _bits(flags: Sequence[bool], device: Any) -> Tensor:
    return torch.tensor([8 if flag else 32 for flag in flags], dtype=torch.uint8, device=device)


class MaybeAware(compat.Extensible):
    """A float module. If it is quantization-aware, `weight_bits` is 8 or 32 for each matrix."""

    weight_bits: Tensor
    # For each matrix, whether `weight_bits` was last seen to be 8.
    _int8: tuple[bool, ...] | None = None
    _bits_read: object = None

    def _become_aware(self, flags: Sequence[bool], device: torch.device) -> None:
        self.register_buffer("weight_bits", _bits(flags, device))
        self._set_int8(flags)

    def _set_int8(self, flags: Sequence[bool]) -> None:
        self._int8, self._bits_read = tuple(flags), None

    def _reset_bits(self) -> None:
        if self._int8 is not None:
            self.weight_bits.copy_(_bits(self._int8, "cpu"))

    def _flags_in(self, bits: Tensor, name: str) -> list[bool]:
        values = bits.tolist()
        if bits.shape != self.weight_bits.shape or not set(values) <= {8, 32}:
            raise RuntimeError(f"{name} must be 8 or 32 for each matrix, got {values}")
        return [each == 8 for each in values]

    def _precisions(self) -> tuple[bool, ...] | None:
        """`_int8`, brought up to date with a buffer that a loader may have filled."""
        if self._int8 is None:
            return None
        bits = compat.buffers_of(self)["weight_bits"]
        if torch.compiler.is_dynamo_compiling() and not is_exporting():
            for index, flag in enumerate(self._int8):
                assert bits[index] == (8 if flag else 32), "weight_bits has changed: call eval()"
        elif has_values(bits):
            # Reading a GPU's would wait for it, so there only a change is followed.
            seen = bits.tolist() if bits.is_cpu else fingerprint(bits)
            if seen != self._bits_read:
                self._set_int8(self._flags_in(bits, "weight_bits"))
                self._bits_read = seen
        return self._int8

    def train(self, mode: bool = True) -> Any:
        # Loaders end with `eval()`, and what compiles or exports next cannot read the buffer.
        with contextlib.suppress(RuntimeError):  # After `to_empty` it holds nothing yet.
            self._precisions()
        return super().train(mode)

    def _adapt_checkpoint(self, state_dict: Any, prefix: str) -> None:
        # Float and quantization-aware modules take each other's checkpoints.
        key = prefix + "weight_bits"
        if self._int8 is None:
            state_dict.pop(key, None)
        elif key in state_dict:
            self._set_int8(self._flags_in(state_dict[key], key))
        else:
            state_dict[key] = self.weight_bits
