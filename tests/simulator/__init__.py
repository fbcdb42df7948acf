"""Runs the shipped CUDA sources, launch code included, on CPU tensors."""

import contextlib
import ctypes
import functools
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from mylib._build import recipe
from mylib._build.loader import Kernels, with_error_types
from tests import compiling

HERE = Path(__file__).parent
TORCH = Path(torch.__file__).parent
ORDERS = ("ascending", "descending", "shuffled")
_NEVER = 3  # As Order in runtime.cpp.

# -O1 keeps a kernel's loads and stores as written, and the sanitizer flag reports each of them.
_KERNEL_FLAGS = ("-x", "c++", "-O1", "-fno-strict-aliasing", "-fno-tree-sra", "-fsanitize=thread")
_KERNEL_FLAGS += ("--param=tsan-instrument-func-entry-exit=0",)


class RaceError(AssertionError):
    """A kernel's result depends on the order of its threads."""


def _build(files, namespace):
    stand_ins = "cuda_runtime.h", "mma.h", "runtime.cpp"
    files = files | {name: (HERE / name).read_bytes() for name in stand_ins}
    flags = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", recipe.STABLE_ABI]
    flags += ["-DMYLIB_CUDA", f"-DMYLIB_NAMESPACE={namespace}", "-DMYLIB_DISPATCH_KEY=CPU"]
    flags += [f"-I{TORCH / 'include'}", f"-DBUILT_FOR={torch.__version__}"]
    own = {".cu": _KERNEL_FLAGS, "runtime.cpp": ["-O2"]}
    link = ["-shared", f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-Wl,-z,defs"]
    return compiling.build(files, ["g++", *flags], link, own)


def _kernel_names(library):
    """Each instance of each kernel, by its address. Their names end in `kernel`."""
    listing = subprocess.run(["nm", "-C", library], capture_output=True, text=True, check=True)
    found = re.findall(r"^(\w+) [tTW] ((?:void )?mylib::.*)$", listing.stdout, re.MULTILINE)
    is_kernel = re.compile(r"(void )?(\w+::|\(anonymous namespace\)::)+\w*kernel[<(].*\)").fullmatch
    return {int(at, 16): name for at, name in found if is_kernel(name) and "lambda" not in name}


class SimulatedKernels(Kernels):
    """Runs every call in each order of threads, and demands the same bits from all of them."""

    def __init__(self, files, namespace):
        if sys.platform != "linux" or not shutil.which("g++"):
            compiling.unavailable("the CUDA simulator needs Linux and g++")
        super().__init__("cuda", namespace)
        library = _build(files, namespace)
        torch.ops.load_library(str(library))
        self._runtime = ctypes.CDLL(str(library))
        self._runtime.simulator_allow.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool)
        self._runtime.simulator_launch.argtypes = (ctypes.c_size_t, ctypes.c_void_p)
        self._runtime.simulator_launch.restype = ctypes.c_bool
        self.variants = _kernel_names(library)
        self.launched = set()

    @contextlib.contextmanager
    def built_for(self, architecture):
        """Launch code then chooses as it would in a library for, say, sm_75."""
        self._runtime.simulator_set_architecture(architecture)
        try:
            yield
        finally:
            self._runtime.simulator_set_architecture(90)

    def _launches(self):
        """The name and the number of blocks of each launch in the last call."""
        record, number = (ctypes.c_int64 * 2)(), 0
        while self._runtime.simulator_launch(number, record):
            yield self.variants.get(record[0]), record[1]
            number += 1

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return with_error_types(
            functools.partial(self._run, getattr(self._operators, name).default)
        )

    def _run(self, kernel, *args):
        regions = list(compiling.regions(kernel._schema, args))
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
        self.launched.update(name for name, _ in self._launches())
        return returned


class CountingKernels(Kernels):
    """Runs nothing, and lists in `launches` the name and the blocks of what would run."""

    def __init__(self, family):
        self.device, self.launches, self._simulated = "cuda", [], kernels(family)

    def __getattr__(self, name):
        def count(*args):
            self._simulated._runtime.simulator_reset(_NEVER)
            getattr(self._simulated._operators, name)(*args)
            self.launches += self._simulated._launches()

        return count


def sources(family):
    return recipe._read(family, (".h", ".cuh", ".cu"))


@functools.cache
def kernels(family):
    return SimulatedKernels(sources(family), f"mylib_simulated_{family}")
