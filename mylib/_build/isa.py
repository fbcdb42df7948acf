"""Which instruction set the CPU kernels are built for."""

import contextlib
import functools
import importlib

import numpy
import torch

from .settings import variable

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl")

FLAGS: dict[str, tuple[str, ...]] = {
    "portable": (),
    "avx2": ("-DMYLIB_AVX2", *_AVX2),
    "avx_vnni": ("-DMYLIB_AVX2", "-DMYLIB_VNNI", *_AVX2),
    "avx512": ("-DMYLIB_AVX512", *_AVX512),
    "avx512_vnni": ("-DMYLIB_AVX512", "-DMYLIB_VNNI", *_AVX512, "-mavx512vnni"),
    "neon": ("-DMYLIB_NEON",),
    "neon_dot": ("-DMYLIB_NEON", "-DMYLIB_NEON_DOT", "-march=armv8.2-a+dotprod"),
}

_AVX2_FEATURES = ("AVX2", "FMA3", "F16C")
_AVX512_FEATURES = (*_AVX2_FEATURES, "AVX512F", "AVX512BW", "AVX512DQ", "AVX512VL")
_FEATURES: dict[str, tuple[str, ...]] = {
    "portable": (),
    "avx2": _AVX2_FEATURES,
    "avx_vnni": (*_AVX2_FEATURES, "AVXVNNI"),
    "avx512": _AVX512_FEATURES,
    "avx512_vnni": (*_AVX512_FEATURES, "AVX512VNNI"),
    "neon": ("ASIMD",),
    "neon_dot": ("ASIMD", "ASIMDDP"),
}


def _present() -> dict[str, bool]:
    # numpy asks the CPU and the operating system on every platform, and torch has imported it.
    core = "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"
    try:
        return dict(importlib.import_module(f"{core}._multiarray_umath").__cpu_features__)
    except (ImportError, AttributeError):  # It is private. torch's public answer says less.
        name = torch.backends.cpu.get_cpu_capability().lower()
        return dict.fromkeys(_FEATURES.get(name, ()), True)


@functools.cache
def _has_avx_vnni() -> bool:
    """numpy does not know it. Linux lists it among the first processor's flags."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="ascii", errors="ignore") as lines:
        return "avx_vnni" in next((line for line in lines if line.startswith("flags")), "").split()
    return False


def supported() -> list[str]:
    """The instruction sets that this CPU runs, lowest first."""
    present = _present() | {"AVXVNNI": _has_avx_vnni()}
    return [name for name, needs in _FEATURES.items() if all(map(present.get, needs))]


def selected() -> str:
    """The highest supported instruction set, or the one that MYLIB_ISA names."""
    choices = supported()
    name = (variable("MYLIB_ISA") or choices[-1]).strip().lower()
    if name not in choices:
        raise ValueError(f"MYLIB_ISA must be one of {', '.join(choices)} on this CPU, got {name!r}")
    return name
