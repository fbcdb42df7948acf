"""What runs on each device, and why."""

import dataclasses
from pathlib import Path

import torch

from .._build import cuda_toolkit, gpu_targets, isa
from .._build.loader import state
from . import backend, table


@dataclasses.dataclass(frozen=True)
class DeviceStatus:
    """`backend` is "native", "reference", "mixed" (some families only) or "not loaded"."""

    backend: str
    target: str | None = None  # The instruction set, or the GPU architectures.
    cache: Path | None = None
    reason: str | None = None  # Why the backend is not "native".


@dataclasses.dataclass(frozen=True, repr=False)
class Status:
    cpu: DeviceStatus
    cuda: DeviceStatus

    _HEADER = ("device", "backend", "target", "cache", "reason")

    def _rows(self) -> table.Rows:
        return [
            [name, *(value or "-" for value in dataclasses.astuple(device))]
            for name, device in (("cpu", self.cpu), ("cuda", self.cuda))
        ]

    def __repr__(self) -> str:
        return table.as_text(self._HEADER, self._rows())

    def _repr_html_(self) -> str:
        return table.as_html(self._HEADER, self._rows())


def _device_status(device: str) -> DeviceStatus:
    if backend.current() == "reference":
        return DeviceStatus("reference", reason="chosen by MYLIB_BACKEND or mylib.backend()")
    if device == "cuda" and torch.version.cuda is None:
        return DeviceStatus("reference", reason=cuda_toolkit.why_no_cuda())
    keys = sorted(key for key in (*state.trusted, *state.failed) if key[1].startswith(device))
    libraries = [state.loaded[key[0], device] for key in keys if key in state.trusted]
    failures = {state.failed[key]: key[0] for key in reversed(keys) if key in state.failed}
    reason = "; ".join(f"{family}: {why}" for why, family in failures.items()) or None
    if not libraries:
        if reason:
            return DeviceStatus("reference", reason=reason)
        return DeviceStatus("not loaded", reason=f"loads with the first {device} tensor")
    entry = libraries[0].parent
    targets = gpu_targets.from_label(entry.name.split("-")[-1])
    target = isa.selected() if device == "cpu" else " ".join(map(str, targets))
    return DeviceStatus("mixed" if reason else "native", target, entry.parent, reason)


def status() -> Status:
    """Report, as `.cpu` and `.cuda`, each device's `backend`, `target`, `cache` and `reason`.

    It builds and loads nothing, and never raises.

    Returns:
        An object that prints as a table. Each `backend` is "native", "reference", "mixed" (some
        families only) or "not loaded", and `reason` says why it is not "native".

    Example:
        >>> with mylib.backend("reference"):
        ...     mylib.status().cpu.reason
        'chosen by MYLIB_BACKEND or mylib.backend()'
    """
    return Status(_device_status("cpu"), _device_status("cuda"))
