"""Keeps the inputs that an observed module sees, for calibration to replay."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.tracing import is_recording
from ._ops.sequences import State

MOST_BYTES = 128 << 20
# What a small tensor costs beyond its elements.
_TENSOR_BYTES = 512


class Recording(NamedTuple):
    chunks: list[Tensor]  # Consecutive (T, B, I) parts of a stream, or one of packed rows.
    states: list[State | None]  # Each layer's first.
    batch_sizes: Sequence[int]

    def bytes(self) -> int:
        tensors = [*self.chunks, *(part for state in self.states for part in state or ())]
        return sum(tensor.nbytes + _TENSOR_BYTES for tensor in tensors)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _copies(states: Sequence[State | None]) -> list[State | None]:
    return [state and (_copy(state[0]), _copy(state[1])) for state in states]


def _has_values(x: Tensor) -> bool:
    if is_recording():
        return False
    plain = type(x) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(x)
    return plain and not (
        x.is_meta or x.is_quantized or torch._C._are_functorch_transforms_active()
    )


class Recorder:
    """Holds about `MOST_BYTES` of sequences. Past that, it keeps every second, fourth, and so on.

    A call that starts from the last call's final state continues its sequence, so that a replay
    shows how errors build up along a stream.
    """

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self._bytes, self._seen, self._stride = 0, 0, 1
        self._last: list[State | None] = []
        self._growing = False

    def _continues(self, states: Sequence[Any]) -> bool:
        return bool(self._last) and all(
            state
            and last
            and all(
                a.device == b.device and torch.equal(a.float(), b)
                for a, b in zip(state, last, strict=True)
            )
            for state, last in zip(states, self._last, strict=True)
        )

    def add(
        self,
        x: Tensor,
        states: Sequence[State | None],
        batch_sizes: Sequence[int],
        last: Sequence[State],
    ) -> None:
        if not _has_values(x) or x.numel() == 0:
            return
        streams = not batch_sizes and last[0][0].dim() == 2
        if streams and self._continues(states):
            if self._growing:
                self.recordings[-1].chunks.append(_copy(x))
                self._bytes += 4 * x.numel() + _TENSOR_BYTES
        else:
            self._growing = self._seen % self._stride == 0
            self._seen += 1
            if self._growing:
                self.recordings.append(Recording([_copy(x)], _copies(states), batch_sizes))
                self._bytes += self.recordings[-1].bytes()
        self._last = _copies(last) if streams else []
        if self._growing and self._bytes > MOST_BYTES:
            self._growing = False
            if len(self.recordings) > 1:
                self.recordings, self._stride = self.recordings[::2], 2 * self._stride
                self._bytes = sum(recording.bytes() for recording in self.recordings)
