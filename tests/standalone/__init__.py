"""Runs the CPU kernels without torch, in a process of their own: for another instruction set,
under an emulator or with sanitizers. `pytest --kernels NAME` sends the kernel tests here.

Every build treats warnings as errors.
"""

import functools
import platform
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from mylib._build import isa, recipe
from mylib._build.loader import Kernels, with_error_types
from tests import compiling

HERE = Path(__file__).parent
DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
DTYPES += [torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool]
NUMBER, LIST, TENSOR, PRESENT, TENSORS = range(5)


class Build(NamedTuple):
    isa: str
    compiler: str = "g++"
    flags: tuple[str, ...] = ()
    simde: bool = False


_SANITIZE = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1", "-g1")

BUILDS = {
    **{name: Build(name) for name in isa.FLAGS},
    "simde": Build("avx512_vnni", simde=True),
    "clang": Build(isa.supported()[-1], "clang++"),
    "clang_portable": Build("portable", "clang++"),
    "sanitizers": Build(isa.supported()[-1], flags=_SANITIZE),
    # Sanitizers do not see inside masked loads and stores, which this instruction set has none of.
    "sanitizers_portable": Build("portable", flags=_SANITIZE),
}


def distinct_builds():
    """The names of the builds that differ on this CPU: without AVX-512, SIMDe serves anyway."""
    emulated = "avx512_vnni" not in isa.supported()
    names = {build: name for name, build in BUILDS.items() if not (build.simde and emulated)}
    return list(names.values())


def _command(build, family):
    files = recipe.for_cpu(family).files | {
        "torch/csrc/stable/c/shim.h": (HERE / "shim.h").read_bytes(),
        "server.cpp": (HERE / "server.cpp").read_bytes(),
    }
    compiler, flags, runner, link = build.compiler, isa.FLAGS[build.isa], [], ["-pthread"]
    if build.isa.startswith("neon") and build.isa not in isa.supported():
        compiler, runner = "aarch64-linux-gnu-g++", ["qemu-aarch64", "-cpu", "max"]
        link.append("-static")
    elif build.simde or build.isa not in isa.supported():
        if not Path("/usr/include/simde").exists():
            compiling.unavailable(f"{build.isa} on this {platform.machine()} needs libsimde-dev")
        files["immintrin.h"] = (HERE / "immintrin.h").read_bytes()
        flags = [*(flag for flag in flags if flag.startswith("-D")), "-Wno-psabi", "-O1"]
    for program in (compiler, *runner[:1]):
        if not shutil.which(program):
            compiling.unavailable(f"{program} is not installed")
    strict = ("-std=c++17", "-Wall", "-Wextra", "-Werror")
    command = [compiler, *recipe.HOST_FLAGS, *strict, *flags, *build.flags]
    return [*runner, compiling.build(files, command, link)]


def _numbers(*values):
    return struct.pack(f"{len(values)}q", *values)


def _counted(values):
    return _numbers(len(values), *values)


def _encode(kind, value):
    if kind.startswith("Optional["):
        return (
            _numbers(NUMBER, 0) if value is None else _numbers(PRESENT) + _encode(kind[9:], value)
        )
    if kind == "List[Tensor]":
        return _numbers(TENSORS, len(value)) + b"".join(_encode("Tensor", each) for each in value)
    if kind.startswith("List"):
        return _numbers(LIST) + _counted(value)
    if not kind.startswith("Tensor"):
        return _numbers(NUMBER) + struct.pack("d" if kind.startswith("float") else "q", value)
    memory = compiling.memory_of(value).numpy().tobytes()
    head = _numbers(TENSOR, DTYPES.index(value.dtype), value.is_contiguous())
    layout = _counted(value.shape) + _counted(value.stride())
    return head + layout + _numbers(value.data_ptr() % 64, len(memory)) + memory


class StandaloneKernels(Kernels):
    def __init__(self, command):
        super().__init__("cpu")
        self._command = command
        self._server = None

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return with_error_types(functools.partial(self._run, name))

    def _read(self):
        head = self._server.stdout.read(8)
        if len(head) < 8:
            status, self._server = self._server.wait(), None
            self._errors.seek(0)
            raise AssertionError(f"the kernel died with status {status}:\n{self._errors.read()}")
        return bytearray(self._server.stdout.read(*struct.unpack("q", head)))

    def _tensors(self):
        while sizes := self._read():
            layout = [
                torch.frombuffer(b, dtype=torch.int64).tolist() for b in (sizes, self._read())
            ]
            yield torch.frombuffer(self._read(), dtype=torch.float32).as_strided(*layout)

    def _run(self, name, *args):
        if self._server is None:
            self._errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
            self._server = subprocess.Popen(self._command, **pipes)
        schema = getattr(self._operators, name).default._schema
        request = _numbers(len(name)) + name.encode() + _numbers(torch.get_num_threads(), len(args))
        kinds = [str(formal.type) for formal in schema.arguments]
        request += b"".join(_encode(*pair) for pair in zip(kinds, args, strict=True))
        self._server.stdin.write(request)
        self._server.stdin.flush()
        error, (returned,) = self._read(), struct.unpack("q", self._read())
        for memory, writable in compiling.regions(schema, args):
            if after := self._read():
                after = torch.frombuffer(after, dtype=torch.uint8)
                assert writable or torch.equal(after, memory), f"{name} wrote to an input"
                memory.copy_(after)
        if error:
            raise RuntimeError(error.decode())
        if [str(result.type) for result in schema.returns] == ["List[Tensor]"]:
            return list(self._tensors())
        return returned if schema.returns else None


@functools.cache
def kernels(build, family):
    return StandaloneKernels(_command(BUILDS[build], family))
