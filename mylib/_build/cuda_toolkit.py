"""Finds a CUDA toolkit whose major version is torch's."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from . import toolchain
from .errors import NativeUnavailableError
from .settings import variable


class Toolkit(NamedTuple):
    root: Path
    version: str
    capabilities: list[int]

    @property
    def nvcc(self) -> Path:
        return self.root / "bin" / "nvcc"

    def runtime_library(self) -> Path | None:
        """libcudart, which pip's toolkit ships only under its versioned name."""
        name = f"libcudart.so.{self.version.partition('.')[0]}"
        found = (self.root / folder / name for folder in ("lib64", "lib"))
        return next((path for path in found if path.exists()), None)


def why_no_cuda() -> str:
    """For a torch whose `version.cuda` is None."""
    if torch.version.hip:
        return "mylib has no kernels for AMD GPUs (ROCm)"
    return "this torch was built without CUDA"


def torch_major() -> str:
    if torch.version.cuda is None:
        cure = "There is nothing to install" if torch.version.hip else "Install a CUDA build of it"
        raise NativeUnavailableError(f"{why_no_cuda()}. {cure}.")
    return torch.version.cuda.partition(".")[0]


def _candidates(major: str) -> Iterator[str | Path]:
    for name in ("CUDA_HOME", "CUDA_PATH"):
        if home := variable(name):
            yield Path(home, "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield on_path
    for folder in filter(None, sys.path):
        yield Path(folder, "nvidia", f"cu{major}", "bin", "nvcc")
    yield from sorted(Path("/usr/local").glob("cuda*/bin/nvcc"))


def _ask(nvcc: str | Path, *arguments: str) -> str:
    done = subprocess.run([nvcc, *arguments], capture_output=True, text=True, timeout=60)
    return done.stdout + done.stderr


def named_host_compiler() -> str | None:
    """The compiler that the user has chosen for nvcc, if any."""
    flags = " ".join(variable(f"NVCC_{side}_FLAGS") or "" for side in ("PREPEND", "APPEND"))
    given = re.findall(r"(?:-ccbin|--compiler-bindir)[= ]+(\S+)", flags)
    return given[-1] if given else variable("NVCC_CCBIN") or variable("CC")


def _root(nvcc: str | Path) -> Path:
    """Asked of nvcc, since the one on PATH may be a wrapper script."""
    named, said = named_host_compiler(), ""
    # Even a dry run starts a host compiler, by default a plain `gcc`. Of "ccache g++", one word is.
    for word in [named] if named else toolchain.compiler()[::-1]:
        said = _ask(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull, "-ccbin", word)
        if here := re.search(r"_HERE_=(.+)", said):
            return Path(here[1].strip()).resolve().parent
    raise NativeUnavailableError(
        f"{nvcc} cannot use its host compiler ({' '.join(said.split())[:300]}). "
        "Name one that it supports in NVCC_CCBIN."
    )


def _inspect(nvcc: str | Path, major: str) -> Toolkit | str | None:
    """The toolkit, or why it will not do, or None if there is no such nvcc."""
    try:
        version = re.search(r"release (\d+\.\d+)", _ask(nvcc, "--version"))
        if version and version[1].partition(".")[0] != major:
            return f"{nvcc} is version {version[1]}"
        known = re.findall(r"compute_(\d+)", _ask(nvcc, "--list-gpu-arch"))
        if version and known:
            return Toolkit(_root(nvcc), version[1], sorted(map(int, known)))
    except (OSError, subprocess.TimeoutExpired):
        pass
    return None


def find() -> Toolkit:
    major = torch_major()
    others = []
    for found in filter(None, (_inspect(nvcc, major) for nvcc in _candidates(major))):
        if isinstance(found, Toolkit):
            return found
        others.append(found)
    cause = others[0] if others else "no nvcc was found"
    cure = f"Install the CUDA {major} toolkit and set CUDA_HOME."
    if int(major) >= 13:  # Earlier wheels hold ptxas but no nvcc.
        packages = f"cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]=={torch.version.cuda}.*"
        cure = f'Install mylib\'s `cuda` extra, or run `pip install "{packages}"`.'
    raise NativeUnavailableError(f"torch needs a CUDA {major} toolkit, but {cause}. {cure}")
