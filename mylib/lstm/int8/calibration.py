"""Chooses which matrices stay in float, by replaying recorded inputs."""

import dataclasses
import functools
import itertools
import math
import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import compat
from ..._model.progress import Progress
from .. import weights
from .._ops import checks, rounding, sequences
from ..recorder import Recording, joined
from ..weights import Weights
from .search import Floats, smallest_mix


@dataclasses.dataclass(frozen=True)
class QConfig:
    """How accurate an int8 LSTM or GRU must be.

    Args:
        target_sqnr: The ratio of signal to quantization noise, in dB, that each layer's output
            must reach on the calibration data. Every 6 dB more halves the error. With 0 and no
            data, `quantize_rnn` makes every matrix int8.

    Raises:
        TypeError: If `target_sqnr` is no number.
        ValueError: If it is NaN.

    Example:
        >>> x = torch.randn(20, 2, 8)
        >>> quantize_rnn(nn.GRU(8, 16), [x], QConfig(60)).report()["sqnr"] >= 60
        True
    """

    target_sqnr: float = 30.0

    def __post_init__(self) -> None:
        value: Any = self.target_sqnr
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"target_sqnr must be a number of dB, got {value!r}")
        if math.isnan(value):
            raise ValueError("target_sqnr must be a number of dB, got nan")


class Choice(NamedTuple):
    floats: Floats  # By names such as "weight_ih_l0".
    # Mean squares of the float output and of the error. Both are zero if nothing was measured.
    signal: float = 0.0
    noise: float = 0.0


def decibels(signal: float, noise: float) -> float:
    if noise == 0 or signal == 0:
        return math.inf if noise == 0 else -math.inf
    return 10 * math.log10(signal / noise)


def float_weights(module: Any, label: str) -> list[Weights]:
    """A module's weights in float32, once they are known to be fit for quantizing."""
    found = []
    for suffix, given in zip(weights.suffixes(module), weights.read(module), strict=True):
        found.append(Weights._make(t if t is None else t.detach().float() for t in given))
        for name, tensor in found[-1]._asdict().items():
            if tensor is not None and tensor.dim() == 2:
                checks.int8_width(f"{name}{suffix} of {label}", tensor.shape[1])
            if not (tensor is None or tensor.is_meta or tensor.isfinite().all()):
                raise ValueError(f"{name}{suffix} of {label} holds NaN or infinity")
    return found


def in_precision(weight: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """A copy of a matrix in a float `dtype`, or else in int8 with its scales."""
    if dtype is not None:
        return weight.to(dtype, copy=True, memory_format=torch.contiguous_format), None
    scale = rounding.weight_scale(weight)
    return rounding.weight_integers(weight, scale).to(torch.int8).contiguous(), scale


def _runs(recording: Recording) -> list[tuple[Any, ...]]:
    """A recording's stretches between restarts: (x, states, batch_sizes, rows that restart)."""
    starts = [(0, None, recording.states), *recording.restarts]
    ends = [*(start[0] for start in starts[1:]), None]
    return [
        (torch.cat(recording.chunks[place:end]), states, recording.batch_sizes, rows)
        for (place, rows, states), end in zip(starts, ends, strict=True)
    ]


class _Replay:
    """Measures one module's error on its recordings, for any precisions."""

    def __init__(
        self, module: Any, recordings: Sequence[Recording], label: str, progress: Progress
    ) -> None:
        self._label, self._progress, self._runs = label, progress, 0
        self._layers = dict(
            zip(weights.suffixes(module), float_weights(module, label), strict=True)
        )
        self._directions = 2 if getattr(module, "bidirectional", False) else 1
        self._gru = weights.is_gru(module)
        matrices = [matrix for layer in self._layers.values() for matrix in layer.matrices]
        named = dict(zip(weights.matrix_names(module), matrices, strict=True))
        self._matrix = functools.cache(lambda name, dtype: in_precision(named[name], dtype))
        self.sizes = {name: matrix.numel() for name, matrix in named.items()}
        device = next(iter(self._layers.values())).weight_ih.device
        self._inputs = compat.map_tensors(lambda t: t.to(device), [_runs(r) for r in recordings])
        everything = dict.fromkeys(self.sizes, torch.float32)
        self._noises = {frozenset(everything.items()): 0.0}
        self._expected = [self._run(everything, number) for number in range(len(self._inputs))]
        self._count = sum(output.numel() for output in self._expected)
        self.signal = sum(y.square().sum().item() for y in self._expected) / self._count
        if not math.isfinite(self.signal):
            raise ValueError(f"the calibration data gives NaN or infinity in {label}")

    def _arguments(self, suffix: str, floats: Floats) -> list[Tensor | None]:
        arguments = [*self._layers[suffix], None, None, None]
        for index, name in enumerate(Weights._fields[:3]):
            if arguments[index] is not None and floats.get(name + suffix) != torch.float32:
                pair = self._matrix(name + suffix, floats.get(name + suffix))
                arguments[index], arguments[5 + index] = pair
        return arguments

    def _run(self, floats: Floats, number: int) -> Tensor:
        # The search may end sooner.
        expected = (4 * len(self.sizes) + 1) * len(self._inputs)
        self._progress(f"calibrating {self._label}", self._runs, max(expected, self._runs + 1))
        self._runs += 1
        runs = [
            functools.partial(sequences.fused, self._gru, self._arguments(s, floats))
            for s in self._layers
        ]
        outputs = []
        carried: list[sequences.State] = []
        for x, states, batch_sizes, rows in self._inputs[number]:
            if rows is not None:
                pairs = zip(states, carried, strict=True)
                states = [tuple(map(torch.where, (rows, rows), new, old)) for new, old in pairs]
            carried = []
            for layer, state in enumerate(states):
                directions = runs[layer * self._directions : (layer + 1) * self._directions]
                x, last = sequences.each_direction(directions, x, state, batch_sizes)
                carried.append(last)
            outputs.append(x)
        return torch.cat(outputs)

    def noise(self, floats: Floats) -> float:
        key = frozenset(floats.items())
        halves = [self._matrix(n, dtype)[0] for n, dtype in key if dtype == torch.float16]
        if not all(matrix.isfinite().all() for matrix in halves):
            return math.inf
        if key not in self._noises:
            errors = (self._run(floats, n) - y for n, y in enumerate(self._expected))
            total = sum(error.square().sum().item() for error in errors)
            if not math.isfinite(total):
                raise ValueError(f"the calibration data holds infinity in {self._label}")
            self._noises[key] = total / self._count
        return self._noises[key]


def _in_float32(names: Iterable[str]) -> Floats:
    return dict.fromkeys(names, torch.float32)


def _in_float16(module: Any, label: str) -> Floats:
    """What is safe with nothing measured. A matrix that would overflow stays in float32."""
    matrices = [matrix for layer in float_weights(module, label) for matrix in layer.matrices]
    return {
        name: torch.float16 if matrix.is_meta or matrix.half().isfinite().all() else torch.float32
        for name, matrix in zip(weights.matrix_names(module), matrices, strict=True)
    }


def _trained_floats(module: Any) -> Floats | None:
    """What a quantization-aware module keeps in float. None for other modules."""
    holders = weights.cells(module) or [module]
    flags: list[Any] = [getattr(each, "_precisions", lambda: None)() for each in holders]
    if None in flags:
        return None
    pairs = zip(weights.matrix_names(module), itertools.chain(*flags), strict=True)
    return _in_float32(name for name, int8 in pairs if not int8)


def recordings_of(module: Any) -> list[Recording]:
    recorder = getattr(module, "_recorder", None)
    return recorder.recordings if recorder else []


def choose(
    module: Any,
    recordings: Sequence[Recording],
    qconfig: Any = None,
    label: str | None = None,
    progress: Progress | None = None,
    halves: bool = False,
) -> Choice:
    """The precisions for `module`, float16 among them if `halves`. Trained ones are kept."""
    floats, label = _trained_floats(module), label or weights.label_of(module)
    given = (qconfig, getattr(module, "qconfig", None), QConfig())
    target = next(each for each in given if isinstance(each, QConfig)).target_sqnr
    loose = sum(recording.is_loose_frame() for recording in recordings)
    if is_loose := loose >= 8 and 2 * loose > len(recordings):
        warnings.warn(
            f"{loose} short calls of {label} start from states that no earlier call ended in, so "
            "errors that build up along a stream cannot be measured. Give a stream's calls in "
            "order and with their states, or whole sequences.",
            stacklevel=3,
        )
    if (is_loose or not recordings) and floats is None and halves and target > 0:
        # Played one after another, frames at least show where even float16 drifts.
        streams = joined(recordings)
        found = choose(module, streams, qconfig, label, progress, halves).floats if streams else {}
        wide = [name for name, dtype in found.items() if dtype == torch.float32]
        return Choice({**_in_float16(module, label), **_in_float32(wide)})
    if not recordings:
        return Choice(floats or {})
    with torch.no_grad():
        replay = _Replay(module, recordings, label, progress or Progress())
        allowed = replay.signal * 10 ** (-max(target, -300) / 10)
        if floats is None:
            floats = smallest_mix(replay.sizes, replay.noise, allowed, halves)
        choice = Choice(floats, replay.signal, replay.noise(floats))
    if choice.noise > allowed:
        reached = decibels(choice.signal, choice.noise)
        message = f"{label} reaches {reached:.1f} dB with the precisions that it was trained for"
        warnings.warn(f"{message}, below target_sqnr={target}", stacklevel=3)
    elif floats == _in_float32(replay.sizes):
        message = f"{label} cannot reach target_sqnr={target} with any matrix in fewer bits"
        warnings.warn(f"{message}, so all stay in float32", stacklevel=3)
    return choice
