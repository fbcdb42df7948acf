"""Builds the shipped sources in other ways than the loader does, for the tests that need that."""

import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import pytest
import torch

BUILDS = Path(__file__).parents[1] / "build" / "tests"


def unavailable(reason):
    """Skips for users. CI installs every tool, so there a missing one is a failure."""
    if os.environ.get("MYLIB_TEST_REQUIRE_TOOLS"):
        pytest.fail(reason)
    pytest.skip(reason)


def _run(command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def build(files, compiler, link_flags, flags_by_ending=None):
    """Compiles and links `files`, a dict of names and contents, unless that was done before."""
    inputs = repr((sorted(files.items()), compiler, link_flags, flags_by_ending))
    product = BUILDS / hashlib.sha256(inputs.encode()).hexdigest()[:20]
    BUILDS.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{product}.lock"):  # Or each of pytest's workers would build it.
        if not product.exists():
            _make(product, files, compiler, link_flags, flags_by_ending)
    return product


def _make(product, files, compiler, link_flags, flags_by_ending):
    with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
        for name, content in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(content)
        units = [f"{folder}/{name}" for name in files if name.endswith((".cu", ".cpp"))]

        def compile_unit(unit):
            endings = (flags_by_ending or {}).items()
            own = [flag for ending, flags in endings if unit.endswith(ending) for flag in flags]
            _run([*compiler, f"-I{folder}", *own, "-c", unit, "-o", f"{unit}.o"])

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(compile_unit, units))
        _run([*compiler, *(f"{unit}.o" for unit in units), *link_flags, "-o", f"{folder}/product"])
        os.replace(f"{folder}/product", product)


def memory_of(tensor):
    """The bytes from a tensor's first element to its last, as a view."""
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    span = 1 + sum((size - 1) * stride for size, stride in sizes) if tensor.numel() else 0
    return tensor.data.as_strided((span,), (1,)).view(torch.uint8)


def regions(schema, args):
    """For each tensor in a kernel's call: its memory, and whether the kernel may write it."""
    for formal, value in zip(schema.arguments, args, strict=False):
        for each in value if isinstance(value, list | tuple) else [value]:
            if isinstance(each, torch.Tensor):
                yield memory_of(each), bool(formal.alias_info and formal.alias_info.is_write)
