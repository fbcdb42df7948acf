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


def torch_major() -> str:
    if torch.version.cuda is None:
        raise NativeUnavailableError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
        )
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


def _inspect(nvcc: str | Path) -> Toolkit | None:
    try:
        version = re.search(r"release (\d+\.\d+)", _ask(nvcc, "--version"))
        # The nvcc on PATH may be a wrapper script, so its own location says nothing.
        here = re.search(r"_HERE_=(.+)", _ask(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull))
        known = re.findall(r"compute_(\d+)", _ask(nvcc, "--list-gpu-arch"))
    except (OSError, subprocess.TimeoutExpired):
        return None
    if not (version and here and known):
        return None
    return Toolkit(Path(here[1].strip()).resolve().parent, version[1], sorted(map(int, known)))


def find() -> Toolkit:
    major = torch_major()
    others = []
    for toolkit in filter(None, map(_inspect, _candidates(major))):
        if toolkit.version.partition(".")[0] == major:
            return toolkit
        others.append(f"the nvcc in {toolkit.root} is version {toolkit.version}")
    cause = others[0] if others else "no nvcc was found"
    cure = f"Install the CUDA {major} toolkit and set CUDA_HOME."
    if int(major) >= 13:  # Earlier wheels hold ptxas but no nvcc.
        packages = f"cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]=={torch.version.cuda}.*"
        cure = f'Install mylib\'s `cuda` extra, or run `pip install "{packages}"`.'
    raise NativeUnavailableError(f"torch needs a CUDA {major} toolkit, but {cause}. {cure}")
