"""Finds the host compiler and ninja, and decides how many compilers may run at once."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from . import zig
from .errors import NativeUnavailableError
from .settings import variable

_BYTES_PER_JOB = 1 << 30
# A job is ninja, a shell, the compiler driver, the compiler, the assembler and a waiting thread.
_PROCESSES_PER_JOB = 8
_CGROUP = Path("/sys/fs/cgroup")


def compiler() -> list[str]:
    """The C++ compiler's command, such as ["/usr/bin/ccache", "g++"]."""
    chosen = (variable("CXX") or "").strip()
    # On Windows CXX usually names MSVC, which lacks the vector extensions that the kernels use.
    if chosen and sys.platform != "win32":
        try:
            program, *arguments = [chosen] if os.path.isfile(chosen) else shlex.split(chosen)
        except ValueError as error:
            raise NativeUnavailableError(f"CXX={chosen!r} is not a command: {error}.") from None
        if path := shutil.which(program):
            return [os.path.abspath(path), *arguments]
        raise NativeUnavailableError(
            f"CXX names the compiler {program!r}, which was not found. "
            "Install it, or unset CXX to use g++ or clang++."
        )
    for program in ("c++", "g++", "clang++") if _has_system_tools() else ():
        if path := shutil.which(program):
            return [os.path.abspath(path)]
    if command := zig.command():
        return command
    extra = 'install mylib with its `compiler` extra (`pip install ".[compiler]"`)'
    if sys.platform == "win32":
        raise NativeUnavailableError(f"MSVC is not supported, so {extra}.")
    cure = "xcode-select --install" if sys.platform == "darwin" else "apt-get install g++"
    raise NativeUnavailableError(
        f"no C++ compiler was found. Install g++ or clang++ (`{cure}`), name one in CXX, or {extra}."
    )


def _has_system_tools() -> bool:
    """Without its command line tools, macOS has a `c++` that only offers to install them."""
    if sys.platform == "darwin" and shutil.which("c++") == "/usr/bin/c++":
        return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode == 0
    return sys.platform != "win32"


def ninja() -> str:
    """The ninja that pip installed, found even when its environment is not activated."""
    with contextlib.suppress(ImportError):
        import ninja as package

        if package.BIN_DIR and (path := shutil.which("ninja", path=package.BIN_DIR)):
            return path
    if path := shutil.which("ninja"):
        return os.path.abspath(path)
    raise NativeUnavailableError("ninja was not found. Run `pip install ninja`.")


def fingerprint(words: list[str]) -> str:
    """Changes when a program among `words` is replaced, or the compiler's search paths change."""
    parts = [os.environ.get(name, "") for name in ("CC", "CPATH", "LIBRARY_PATH")]
    for word in words:
        parts.append(word)
        if path := shutil.which(word):
            info = os.stat(path)
            parts.append(f"{os.path.realpath(path)} {info.st_size} {info.st_mtime_ns}")
    return "\n".join(parts)


def _cgroup_number(*names: str) -> int | None:
    for name in names:
        with contextlib.suppress(OSError, ValueError):
            return int((_CGROUP / name).read_text())
    return None


def job_count() -> int:
    """MAX_JOBS, or as many jobs as the cores, the memory and the process limit allow."""
    chosen = (variable("MAX_JOBS") or "").strip()
    if chosen.isdigit() and int(chosen) > 0:
        return int(chosen)
    if sys.platform == "win32":
        return min(os.cpu_count() or 1, 8)
    import resource

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    limits = [cores, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_JOB]
    if memory := _cgroup_number("memory.max", "memory/memory.limit_in_bytes"):
        # One share is left for the importing process and the one that drives the build.
        limits.append(memory // _BYTES_PER_JOB - 1)
    if processes := _cgroup_number("pids.max", "pids/pids.max"):
        running = _cgroup_number("pids.current", "pids/pids.current") or 0
        limits.append((processes - running) // _PROCESSES_PER_JOB)
    processes, _ = resource.getrlimit(resource.RLIMIT_NPROC)
    if processes != resource.RLIM_INFINITY:
        # The limit covers all of this user's processes, so take only half of it.
        limits.append(processes // 2 // _PROCESSES_PER_JOB)
    return max(1, min(limits))
