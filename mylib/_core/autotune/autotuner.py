"""Chooses between a CUDA kernel and a route through torch's own operators, by timing both.

The first call in each dtype times them on a few sizes. Every call then follows the nearest size.
"""

import contextlib
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._build.loader import Kernels
from .. import backend, selfcheck
from . import benchmark, timings
from .timings import Row

AUTOTUNERS: dict[str, "Autotuner"] = {}

_MOST_VERDICTS = 4096
_one_at_a_time = threading.Lock()


class Candidate(NamedTuple):
    """A route through torch's own operators that keeps all of the kernel's guarantees."""

    # Yields arguments of real models' sizes. With gradients enabled, they are for training.
    trials: selfcheck.Samples
    # What the time depends on, in the order of `axes`; or None for a call that the route refuses.
    size: Callable[..., tuple[int, ...] | None]
    axes: tuple[str, ...]
    # An `Operator` puts its portable route here. Any other must lay its outputs out as that does.
    run: Callable[..., Any] | None = None
    trains: bool = False
    # Whether it runs where no timing may decide: in deterministic mode, or in a first capture.
    by_rule: bool = False
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.float16, torch.bfloat16)
    # The setting that may allow it TF32.
    precision: Callable[[], str] = lambda: torch.backends.cuda.matmul.fp32_precision


class Autotuner:
    def __init__(
        self, name: str, family: str, kernel: Callable[..., Any], candidate: Candidate
    ) -> None:
        assert candidate.run
        self.name, self.family, self.candidate = name, family, candidate
        self.kernel, self.in_torch = kernel, candidate.run
        self._rows: dict[tuple[Path, str], list[Row]] = {}
        self._verdicts: dict[tuple[Any, ...], bool] = {}
        AUTOTUNERS[name] = self

    def torch_wins(
        self, kernels: Kernels, like: Tensor, size: tuple[int, ...] | None, training: bool = False
    ) -> bool:
        """For a call of `size`, with the dtype and device of `like`."""
        if kernels.entry is None or size is None or 0 in size or backend.current() != "auto":
            return False
        if torch.are_deterministic_algorithms_enabled():
            return self.candidate.by_rule
        dtype = like.dtype
        key = kernels, dtype, training, self._uses_tf32(dtype), size
        if (verdict := self._verdicts.get(key)) is None:
            rows = self._known(timings.note(kernels.entry, like.device), like, training)
            if not rows:
                return self.candidate.by_rule
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            nearest = min(rows, key=lambda row: _distance(size, row))
            doubted = not all(row.timing.agree for row in rows)
            verdict = self._verdicts[key] = nearest.torch_wins or doubted
        return verdict

    def _uses_tf32(self, dtype: torch.dtype) -> bool:
        return dtype is torch.float32 and self.candidate.precision() == "tf32"

    def _cache_key(self, dtype: torch.dtype, training: bool) -> str:
        kind = "tf32" if self._uses_tf32(dtype) else str(dtype).removeprefix("torch.")
        return f"{self.name}, {kind}" + ", training" * training

    def _known(self, note: Path, like: Tensor, training: bool) -> list[Row] | None:
        key = self._cache_key(like.dtype, training)
        with _one_at_a_time:
            if (note, key) not in self._rows:
                rows = timings.read(note).get(key)
                if not rows or any(tuple(row.size) != self.candidate.axes for row in rows):
                    if is_capturing(like):
                        return None
                    rows, lasting = self._time(like.device, like.dtype, training)
                    if lasting:
                        with contextlib.suppress(OSError):  # Then every process times them.
                            timings.write(note, timings.read(note) | {key: rows})
                if not all(row.timing.agree for row in rows):
                    message = (
                        f"mylib's kernel ({key}) and torch's operators give different results, so "
                        "torch's run. Report this with the output of `python -m mylib doctor`."
                    )
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                self._rows[note, key] = rows
            return self._rows[note, key]

    def _time(
        self, device: torch.device, dtype: torch.dtype, training: bool
    ) -> tuple[list[Row], bool]:
        """The rows, and whether they say more than that memory is short just now."""
        rows: list[Row] = []

        def run() -> None:
            with torch.set_grad_enabled(training):
                for args in self.candidate.trials(selfcheck.Normal(dtype, device)):
                    for each in args:
                        if training and isinstance(each, Tensor) and each.is_floating_point():
                            each.requires_grad_()
                    size = self.candidate.size(*args) or ()
                    timing = benchmark.compare(self.kernel, self.in_torch, args, device)
                    rows.append(Row(dict(zip(self.candidate.axes, size, strict=True)), timing))

        try:
            benchmark.apart(run)
        except torch.OutOfMemoryError:
            return rows, False
        finally:
            if device.type == "cuda":
                torch.cuda.empty_cache()
        return rows, all(math.isfinite(row.timing.torch) for row in rows)

    def time_all(self, device: torch.device) -> Iterator[tuple[str, list[Row], bool]]:
        """For each dtype, with and without training: a name, and what `_time` gives."""
        for dtype in self.candidate.dtypes:
            for training in (False, True)[: 1 + self.candidate.trains]:
                yield self._cache_key(dtype, training), *self._time(device, dtype, training)


def _distance(size: Sequence[int], row: Row) -> float:
    pairs = zip(size, row.size.values(), strict=True)
    return sum(math.log(own / max(1, timed)) ** 2 for own, timed in pairs)


def allows_tf32() -> bool:
    """Whether the user lets a GPU's matrix products round float32 operands."""
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def is_capturing(like: Tensor) -> bool:
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def has_room(like: Tensor, size: int) -> bool:
    """Whether the device could give `size` more bytes. During a capture only trying can tell."""
    if not like.is_cuda or is_capturing(like):
        return True
    free = torch.cuda.mem_get_info(like.device)[0]
    if size <= free:
        return True
    cached = torch.cuda.memory_reserved(like.device) - torch.cuda.memory_allocated(like.device)
    return size <= free + cached
