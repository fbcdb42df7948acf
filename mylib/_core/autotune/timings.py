"""The timings of routes, as notes beside a CUDA library: one for each model of GPU."""

import contextlib
import json
import math
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from ..._build import cache
from .. import table
from .benchmark import Timing


class Row(NamedTuple):
    size: dict[str, int]
    timing: Timing

    @property
    def torch_wins(self) -> bool:
        """Where the two disagree, the one to doubt is the kernel."""
        return self.timing.torch < self.timing.kernel or not self.timing.agree


# By a name such as "some_operator, float16, training".
Timings = dict[str, list[Row]]


def model_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device)


def note(entry: Path, device: torch.device) -> Path:
    return cache.note(entry, "routes-" + re.sub(r"\W+", "_", model_of(device), flags=re.ASCII))


def notes(entry: Path) -> Iterator[tuple[str, Path]]:
    """Each model that has been timed, and its note."""
    for path in sorted(entry.parent.glob(f"{entry.name}.routes-*")):
        yield path.name.rpartition(".routes-")[2].replace("_", " "), path


def _row(size: dict[str, int], timing: tuple[float, float, bool]) -> Row:
    kernel, candidate, agree = timing
    sizes = {name: int(number) for name, number in size.items()}
    return Row(sizes, Timing(float(kernel), float(candidate), bool(agree)))


def read(path: Path) -> Timings:
    """A damaged note counts as none."""
    with contextlib.suppress(OSError, ValueError, TypeError, AttributeError):
        stored = json.loads(path.read_text())
        return {name: [_row(*row) for row in rows] for name, rows in stored.items()}
    return {}


def write(path: Path, timings: Timings) -> None:
    """By a rename, since other processes may be reading."""
    staged = path.with_name(f"mylib-{uuid.uuid4().hex}")
    try:
        staged.write_text(json.dumps(timings))
        staged.chmod(0o644)
        os.replace(staged, path)
    finally:
        staged.unlink(missing_ok=True)


def as_text(timings: Timings) -> str:
    def cells(row: Row) -> list[str]:
        kernel, candidate, agree = row.timing
        return [
            ", ".join(f"{name} {number}" for name, number in row.size.items()),
            f"{kernel * 1e3:.3f}",
            f"{candidate * 1e3:.3f}" if math.isfinite(candidate) else "cannot run",
            ("torch" if row.torch_wins else "kernel") + ("" if agree else ": RESULTS DIFFER"),
        ]

    rows = [[name, *cells(row)] for name in sorted(timings) for row in timings[name]]
    return table.as_text(("operator", "size", "kernel, ms", "torch, ms", "runs"), rows)
