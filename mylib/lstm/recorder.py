"""Keeps the inputs that an observed module sees, for calibration to replay."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.state import has_values
from ._ops.sequences import State

MOST_BYTES = 128 << 20
# What a small tensor costs beyond its elements.
_TENSOR_BYTES = 512
# Streams that may take turns.
_MOST_OPEN = 64
# A state that another implementation logged differs from this module's by rounding, even in bf16.
_TOLERANCE = 0.03


class Restart(NamedTuple):
    """Before the chunk `place`, some samples of a stream begin anew."""

    place: int
    rows: Tensor  # (B, 1), true for those samples.
    states: list[State | None]


class Recording(NamedTuple):
    chunks: list[Tensor]  # Consecutive (T, B, I) parts of a stream, or one of packed rows.
    states: list[State | None]  # Each layer's first.
    batch_sizes: Sequence[int]
    restarts: Sequence[Restart] = ()

    def bytes(self) -> int:
        states = [*self.states, *(state for each in self.restarts for state in each.states)]
        return _bytes([*self.chunks, *_parts(states)])

    def is_loose_frame(self) -> bool:
        """Whether it is a few steps, which may be from a stream whose past was not seen."""
        return not self.batch_sizes and sum(map(len, self.chunks)) <= 4


def joined(recordings: Sequence[Recording]) -> list[Recording]:
    """The loose frames of each batch size as one stream, in their order, if that is a long one."""
    streams: dict[torch.Size, Recording] = {}
    for each in filter(Recording.is_loose_frame, recordings):
        empty = Recording([], each.states, ())
        streams.setdefault(each.chunks[0].shape[1:], empty).chunks.extend(each.chunks)
    return [stream for stream in streams.values() if not stream.is_loose_frame()]


class _End(NamedTuple):
    """Where a stream has got to. Its recording is None if it is not being kept."""

    h: Tensor  # (B, features) of all layers.
    c: Tensor
    recording: Recording | None


def _parts(states: Sequence[State | None]) -> list[Tensor]:
    return [part for state in states for part in state or ()]


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes + _TENSOR_BYTES for tensor in tensors)


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)


def _copies(states: Sequence[State | None]) -> list[State | None]:
    return [state and (_copy(state[0]), _copy(state[1])) for state in states]


def _joined(states: Sequence[Any]) -> State:
    h, c = (torch.cat([state[n].detach().float() for state in states], 1) for n in (0, 1))
    return h, c


class Recorder:
    """Holds about `MOST_BYTES` of sequences. Past that, it keeps every second, fourth, and so on.

    A call that starts from an earlier call's final state continues its sequence, so that a replay
    shows how errors build up along a stream.
    """

    _ends: Sequence[_End] = ()

    def __init__(self) -> None:
        self.recordings: list[Recording] = []
        self._bytes, self._seen, self._stride = 0, 0, 1

    def _continued(self, states: Sequence[State | None]) -> tuple[_End, Tensor] | None:
        """The stream that `states` come from, and for which of its samples."""
        if not all(states):
            return None
        h, c = _joined(states)
        ends = [e for e in self._ends if e.h.shape == h.shape and e.h.device == h.device]
        if not ends:
            return None

        def gap(given: Tensor, finals: list[Tensor]) -> Tensor:
            final = torch.stack(finals)
            return (final - given).norm(dim=2) / final.norm(dim=2).clamp(min=1e-30)

        gaps = torch.maximum(gap(h, [e.h for e in ends]), gap(c, [e.c for e in ends]))
        best = int(gaps.clamp(max=_TOLERANCE).nan_to_num(_TOLERANCE).sum(1).argmin())
        rows = gaps[best] < _TOLERANCE
        return (ends[best], rows) if rows.any() else None

    def _begin(self, x: Tensor, states: Sequence[State | None], sizes: Sequence[int]) -> Any:
        self._seen += 1
        if (self._seen - 1) % self._stride:
            return None
        self.recordings.append(Recording([_copy(x)], _copies(states), sizes, []))
        self._bytes += self.recordings[-1].bytes()
        return self.recordings[-1]

    def _extend(self, recording: Any, x: Tensor, states: Sequence[Any], rows: Tensor) -> None:
        if not rows.all():
            recording.restarts.append(
                Restart(len(recording.chunks), ~rows[:, None], _copies(states))
            )
            self._bytes += _bytes(_parts(recording.restarts[-1].states))
        recording.chunks.append(_copy(x))
        self._bytes += _bytes(recording.chunks[-1:])

    def add(
        self,
        x: Tensor,
        states: Sequence[State | None],
        batch_sizes: Sequence[int],
        last: Sequence[State],
    ) -> None:
        if not (has_values(x) and has_values(last[0][0])) or x.is_quantized or x.numel() == 0:
            return
        streams = not batch_sizes and last[0][0].dim() == 2
        end, rows = (streams and self._continued(states)) or (None, None)
        recording = self._begin(x, states, batch_sizes) if end is None else end.recording
        if end is not None and rows is not None and recording is not None:
            self._extend(recording, x, states, rows)
        if streams:
            others = [each for each in self._ends if each is not end]
            self._ends = [_End(*_joined(last), recording), *others[: _MOST_OPEN - 1]]
        if recording is not None and self._bytes > MOST_BYTES:
            self._ends = [each._replace(recording=None) for each in self._ends]
            if len(self.recordings) > 1:
                self.recordings, self._stride = self.recordings[::2], 2 * self._stride
                self._bytes = sum(each.bytes() for each in self.recordings)
