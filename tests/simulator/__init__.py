"""Runs the shipped CUDA sources, launch code included, on CPU tensors."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mylib._native import recipe
from mylib._native.loader import Kernels

HERE = Path(__file__).parent
BUILDS = HERE.parents[1] / "build" / "simulator"
TORCH = Path(torch.__file__).parent
ORDERS = ("ascending", "descending", "shuffled")

# -O1 keeps a kernel's loads and stores as written, and the sanitizer flag reports each of them.
_KERNEL_FLAGS = ("-x", "c++", "-O1", "-fno-strict-aliasing", "-fno-tree-sra", "-fsanitize=thread")
_KERNEL_FLAGS += ("--param=tsan-instrument-func-entry-exit=0",)


class RaceError(AssertionError):
    """A kernel's result depends on the order of its threads."""


def _run(command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def _build(files, namespace):
    files = files | {name: (HERE / name).read_bytes() for name in ("cuda_runtime.h", "runtime.cpp")}
    flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", recipe.STABLE_ABI]
    flags += ["-DMYLIB_CUDA", f"-DMYLIB_NAMESPACE={namespace}", "-DMYLIB_DISPATCH_KEY=CPU"]
    inputs = repr((sorted(files.items()), flags, _KERNEL_FLAGS, str(torch.__version__)))
    library = BUILDS / f"{hashlib.sha256(inputs.encode()).hexdigest()[:20]}.so"
    if library.exists():
        return library
    BUILDS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(content)
        flags += [f"-I{folder}", f"-I{TORCH / 'include'}"]
        units = [f"{folder}/{name}" for name in files if name.endswith((".cu", ".cpp"))]

        def compile_unit(unit):
            own = _KERNEL_FLAGS if unit.endswith(".cu") else ["-O0" if "bind" in unit else "-O2"]
            _run(["g++", *flags, *own, "-c", unit, "-o", f"{unit}.o"])

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_unit, units))
        objects = [f"{unit}.o" for unit in units]
        link = [f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-Wl,-z,defs"]
        _run(["g++", "-shared", *objects, *link, "-o", f"{folder}/library.so"])
        os.replace(f"{folder}/library.so", library)
    return library


def _memory(tensor):
    """The bytes from a tensor's first element to its last, as a view."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in sizes) if tensor.numel() else 0
    return tensor.data.as_strided((span,), (1,)).view(torch.uint8)


class SimulatedKernels(Kernels):
    """Runs every call in each order of threads, and demands the same bits from all of them."""

    def __init__(self, files, namespace):
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("the CUDA simulator needs Linux and g++")
        super().__init__("cuda", namespace)
        library = _build(files, namespace)
        torch.ops.load_library(str(library))
        self._runtime = ctypes.CDLL(str(library))
        self._runtime.simulator_allow.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self._run, getattr(self._namespace, name).default)

    def _run(self, kernel, *args):
        regions = [
            (_memory(value), bool(formal.alias_info and formal.alias_info.is_write))
            for formal, value in zip(kernel._schema.arguments, args, strict=False)
            if isinstance(value, torch.Tensor)
        ]
        outputs = [memory for memory, writable in regions if writable]
        before, results = [memory.clone() for memory in outputs], []
        for number, order in enumerate(ORDERS):
            self._runtime.simulator_reset(number)
            for memory, writable in regions:
                self._runtime.simulator_allow(memory.data_ptr(), memory.numel(), writable)
            for memory, original in zip(outputs, before, strict=True):
                memory.copy_(original)
            returned = kernel(*args)
            results = results or [memory.clone() for memory in outputs]
            if not all(map(torch.equal, outputs, results)):
                raise RaceError(f"{kernel} gives other bits in {order} order of threads")
        return returned


def sources(family):
    return recipe._read(family, (".h", ".cuh", ".cu"))


@functools.cache
def kernels(family):
    return SimulatedKernels(sources(family), f"mylib_simulated_{family}")
