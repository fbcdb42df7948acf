"""Which GPU architectures a CUDA library is built for."""

import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from .errors import NativeUnavailableError
from .settings import variable

# The family names that TORCH_CUDA_ARCH_LIST accepts.
_NAMED = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0;5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0;6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0;8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0;12.0+PTX",
    "blackwell+tegra": "11.0",
}
# Jetson's GPUs. Machine code passes neither to them from their neighbours, nor the other way.
_INTEGRATED = {53, 62, 72, 87, 101, 110}

_ASK_DRIVER = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
if driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0:
    for device in range(count.value):
        major, minor = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
        print(major.value * 10 + minor.value)
"""


class Target(NamedTuple):
    capability: int  # 86 for compute capability 8.6
    ptx: bool = False

    def __str__(self) -> str:
        return f"{'ptx' if self.ptx else 'sm'}{self.capability}"

    def runs_on(self, gpu: int) -> bool:
        if not self.ptx and not _INTEGRATED.isdisjoint((self.capability, gpu)):
            return self.capability == gpu
        return self.capability <= gpu and (self.ptx or self.capability // 10 == gpu // 10)

    def flag(self) -> str:
        code = "compute" if self.ptx else "sm"
        return f"-gencode=arch=compute_{self.capability},code={code}_{self.capability}"


Targets = tuple[Target, ...]


def _ordered(targets: Iterable[Target]) -> Targets:
    return tuple(sorted(set(targets)))


def parse(text: str) -> Targets:
    """Read a list in the form of TORCH_CUDA_ARCH_LIST, such as "8.0;9.0+PTX" or "native"."""
    targets: list[Target] = []
    for word in re.split(r"[;,\s]+", text.strip("; ,")):
        if word.lower() == "native":
            targets += wanted(visible_gpus())
        elif word.lower() in _NAMED:
            targets += parse(_NAMED[word.lower()])
        elif match := re.fullmatch(r"(\d{1,2})\.(\d)[af]?(\+PTX)?", word, re.IGNORECASE):
            capability = int(match[1] + match[2])
            targets += [Target(capability), Target(capability, ptx=bool(match[3]))]
        else:
            raise NativeUnavailableError(
                f"unknown CUDA architecture {word!r} in {text!r}. Write a list like '8.0;9.0+PTX'."
            )
    return _ordered(targets)


def label(targets: Targets) -> str:
    return "_".join(map(str, targets))


def from_label(text: str) -> Targets:
    found = re.findall(r"(sm|ptx)(\d+)", text)
    return _ordered(Target(int(number), kind == "ptx") for kind, number in found)


def covers(targets: Targets, gpus: Iterable[int]) -> bool:
    return all(any(target.runs_on(gpu) for target in targets) for gpu in gpus)


def wanted(gpus: Iterable[int]) -> Targets:
    """What a first use builds. An image's list of six would make its user wait six times."""
    return _ordered(map(Target, gpus))


def ahead(gpus: Sequence[int]) -> Targets:
    """What `build` makes: TORCH_CUDA_ARCH_LIST, plus each of `gpus` that the list leaves out."""
    text = (variable("TORCH_CUDA_ARCH_LIST") or "").strip()
    listed = parse(text) if text else ()
    return _ordered([*listed, *(Target(gpu) for gpu in gpus if not covers(listed, [gpu]))])


def within(targets: Targets, known: Sequence[int], note: Callable[[str], None]) -> Targets:
    """`targets` for an nvcc that knows `known`: PTX serves newer ones, and retired ones go."""
    buildable: list[Target] = []
    retired = []
    for target in targets:
        if below := [capability for capability in known if capability <= target.capability]:
            nearest = max(below)
            exact = nearest == target.capability
            buildable += [target] if exact else [Target(nearest), Target(nearest, ptx=True)]
        elif target.ptx:
            buildable.append(Target(min(known), ptx=True))
        else:
            retired.append(str(target))
    limit = f"nvcc builds for sm{min(known)} and later, not for {', '.join(retired)}"
    if not buildable:
        raise NativeUnavailableError(
            f"{limit}. Install a torch and a toolkit of an older CUDA version."
        )
    if retired:
        note(f"{limit}, so the build leaves that out.")
    return _ordered(buildable)


def capability_of(device: str, gpus: Sequence[int]) -> int:
    """Which of the visible kinds `device` is."""
    if len(gpus) == 1:
        return gpus[0]
    major, minor = torch.cuda.get_device_capability(device)
    return major * 10 + minor


def visible_gpus() -> list[int]:
    """Compute capabilities of the visible GPUs. Never initialises CUDA in this process."""
    if torch.version.cuda is None:
        return []
    if torch.cuda.is_initialized():
        pairs = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
        return sorted({major * 10 + minor for major, minor in pairs})
    try:
        command = [sys.executable, "-I", "-S", "-c", _ASK_DRIVER]
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return sorted({int(word) for word in answer.split() if word.isdigit()})
