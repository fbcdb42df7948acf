"""What goes into one native library, and the content key that names it."""

import dataclasses
import functools
import hashlib
import os
import platform
import sys
from collections.abc import Iterator
from importlib import resources
from typing import Any

import torch

from . import cuda_toolkit, gpu_targets, isa
from .gpu_targets import Targets

# Not a plain path if mylib was imported from a zip file.
SOURCE_ROOT = resources.files(__package__.partition(".")[0]) / "_native"

STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
# Kernels ask for fused multiply-adds by name. Left to the compiler, they would differ between a
# loop's body and its tail, and results would depend on position and thread count.
# -O2, because kernels vectorise and unroll by hand: -O3 only takes half as long again to compile.
HOST_FLAGS = ("-O2", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", STABLE_ABI)
NVCC_FLAGS = ("-O3", "-std=c++17", "--fmad=false", "-Xcompiler=-fvisibility=hidden")


@dataclasses.dataclass(frozen=True)
class Recipe:
    family: str
    device: str
    # A snapshot, so that an edit during the build cannot land under the old key.
    files: dict[str, bytes] = dataclasses.field(repr=False)
    host_flags: tuple[str, ...]
    targets: Targets = ()

    @functools.cached_property
    def key(self) -> str:
        nvcc = (NVCC_FLAGS, cuda_toolkit.torch_major()) if self.device == "cuda" else ()
        versions = (str(torch.__version__), torch.version.git_version)
        system = (sys.platform, platform.machine(), _libc())
        digest = hashlib.sha256(repr((self.host_flags, nvcc, versions, system)).encode())
        for name, content in sorted(self.files.items()):
            digest.update(f"\0{name}\0{len(content)}\0".encode() + content)
        return digest.hexdigest()[:20]

    @property
    def stem(self) -> str:
        """The entry's name up to its GPU targets, which stay readable for matching."""
        return f"mylib-{self.family}-{self.device}-{self.key}"

    @property
    def name(self) -> str:
        return f"{self.stem}-{gpu_targets.label(self.targets)}" if self.targets else self.stem

    @property
    def units(self) -> list[str]:
        """The files to compile."""
        return sorted(name for name in self.files if name.endswith((".cpp", ".cu")))


def _libc() -> str:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or ""
    except (AttributeError, OSError, ValueError):
        return ""


def families() -> list[str]:
    folders = SOURCE_ROOT.iterdir() if SOURCE_ROOT.is_dir() else ()
    return sorted(each.name for each in folders if each.is_dir() and (each / "bind.cpp").is_file())


def _files_in(folder: Any, path: str) -> Iterator[tuple[str, Any]]:
    for entry in (each for each in folder.iterdir() if each.name[0] != "."):
        name = f"{path}/{entry.name}"
        yield from _files_in(entry, name) if entry.is_dir() else [(name, entry)]


def _read(family: str, suffixes: tuple[str, ...]) -> dict[str, bytes]:
    return {
        name: file.read_bytes()
        for folder in ("common", family)
        for name, file in _files_in(SOURCE_ROOT / folder, folder)
        if name.endswith((*suffixes, "/bind.cpp"))
    }


def for_cpu(family: str) -> Recipe:
    flags = (*HOST_FLAGS, *isa.FLAGS[isa.selected()])
    return Recipe(family, "cpu", _read(family, (".h", ".cpp")), flags)


def for_cuda(family: str, targets: Targets) -> Recipe:
    flags = (*HOST_FLAGS, "-DMYLIB_CUDA", "-DUSE_CUDA")
    return Recipe(family, "cuda", _read(family, (".h", ".cuh", ".cu")), flags, targets)
