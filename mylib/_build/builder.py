"""The cold path: take the lock, build what is still missing, publish it, and say so."""

import contextlib
import dataclasses
import errno
import json
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import filelock

from . import cache, cache_location, compiling, cuda_toolkit, gpu_targets, toolchain, workspaces, zig
from .compiling import Outcome, Tools
from .errors import NativeUnavailableError
from .recipe import Recipe

Result = Path | NativeUnavailableError

# Causes that pass without any change of toolchain, so they are never remembered.
_PASSING = {
    r"No space left on device|Disk quota exceeded|File too large": (
        "Free some disk space, or set MYLIB_CACHE_DIR to a folder that has some."
    ),
    r"Killed|Cannot allocate memory|out of memory|memory exhausted|temporarily unavailable": (
        "Free some memory or processes, or set MAX_JOBS=1."
    ),
    r"interrupted by user|Terminated|build process died": "Try again.",
    r"failed to map segment": "Set MYLIB_CACHE_DIR to a folder that is not mounted noexec.",
}
_LASTING_CURE = "Check the compiler (CXX chooses another), then run `python -m mylib build`."


def say(message: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # stderr is None or closed.
        sys.stderr.write(f"mylib: {message}\n")
        sys.stderr.flush()


def _has_locks(path: Path) -> bool:
    """Asked directly, since some versions of filelock take these errors for a lock that is held."""
    if sys.platform == "win32":
        return True
    import fcntl

    with open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOLCK, errno.ESTALE, errno.EOPNOTSUPP, errno.ENOSYS)
    return True


@contextlib.contextmanager
def locked(root: Path) -> Iterator[None]:
    """Hold the cache's lock, which the system releases however its holder dies.

    It only spares double work, so on a file system without locks the body runs all the same.
    """
    if not _has_locks(root / cache.LOCK):
        yield
        return
    lock = filelock.FileLock(root / cache.LOCK, mode=0o600)
    timeout = 0
    while True:
        try:
            lock.acquire(timeout=timeout)
            break
        except filelock.Timeout:
            say(f"waiting for another process that is building the kernels in {root}")
            timeout = 4 * compiling.HEARTBEAT_SECONDS
    try:
        yield
    finally:
        lock.release()


def _first_error(output: str) -> str:
    commands = ("[", "FAILED", "ninja: build stopped")
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    said = [line for line in lines if not (line.startswith(commands) or "mylib-c++" in line)]
    line = next((line for line in said if re.search(r"\berror\b", line)), (said or lines)[-1])
    return re.sub(r"\S*/mylib-workspace-\w+/\w+/", "", line)[:400]


def _record_failure(entry: Path, output: str, fingerprint: str) -> NativeUnavailableError:
    cause, cure, lasting = _first_error(output), _LASTING_CURE, True
    for pattern, passing_cure in _PASSING.items():
        if match := re.search(pattern, output):
            cause, cure, lasting = match[0], passing_cure, False
            break
    message = f"the build failed ({cause}). {cure}"
    with contextlib.suppress(OSError):
        cache.note(entry, "log").write_text(output, encoding="utf-8", errors="replace")
        message += f" The full log is {cache.note(entry, 'log')}"
        if lasting:
            cache.note(entry, "failed").write_text(json.dumps([fingerprint, message]))
    return NativeUnavailableError(message)


def remembered_failure(entry: Path, fingerprint: str) -> NativeUnavailableError | None:
    """How building `entry` failed before, if the toolchain has not changed since."""
    with contextlib.suppress(OSError, TypeError, ValueError):
        failed_with, message = json.loads(cache.note(entry, "failed").read_text())
        if failed_with == fingerprint:
            return NativeUnavailableError(message)
    return None


def _disk_error(root: Path, error: OSError) -> NativeUnavailableError:
    return NativeUnavailableError(
        f"building in {root} failed ({error}). Cure that, or set MYLIB_CACHE_DIR to another folder."
    )


def _compile(recipes: Sequence[Recipe], root: Path, tools: Tools, done: dict[str, Result]) -> None:
    started = time.monotonic()
    say(f"compiling native kernels into {root}. This happens once.")

    def progress(text: str) -> None:
        ended = sum(recipe.name in done for recipe in recipes)
        say(f"[{ended}/{len(recipes)}] {text} ({time.monotonic() - started:.0f} s)")

    def on_outcome(outcome: Outcome) -> None:
        recipe, entry = outcome.recipe, root / outcome.recipe.name
        if outcome.error is None:
            done[recipe.name] = cache.publish(outcome.library, entry)
        else:
            fingerprint = tools.fingerprint(recipe.device)
            done[recipe.name] = _record_failure(entry, outcome.error, fingerprint)
        progress(f"{'failed' if outcome.error else 'built'}: {recipe.family} for {recipe.device}")

    with workspaces.private(root) as workspace:
        compiling.compile_all(recipes, workspace, tools, on_outcome, lambda: progress("compiling"))


def _build_locked(recipes: Sequence[Recipe], tools: Tools, retry: bool) -> list[Result]:
    root = cache_location.writable()
    done: dict[str, Result] = {}
    try:
        with locked(root):
            workspaces.sweep(root)
            for recipe in recipes:
                known: Result | None = cache.find(recipe)
                if not (known or retry):
                    known = remembered_failure(root / recipe.name, tools.fingerprint(recipe.device))
                if known:
                    done[recipe.name] = known
            if missing := [recipe for recipe in recipes if recipe.name not in done]:
                _compile(missing, root, tools, done)
    except OSError as error:
        return [done.get(recipe.name) or _disk_error(root, error) for recipe in recipes]
    return [done[recipe.name] for recipe in recipes]


def _require_host_compiler() -> None:
    if sys.platform == "win32":
        raise NativeUnavailableError("on Windows only the CPU kernels are built. Use WSL for CUDA.")
    if zig.is_zig(toolchain.compiler()) and not cuda_toolkit.named_host_compiler():
        raise NativeUnavailableError(
            "nvcc does not take zig as its host compiler. Install g++, or use a prebuilt cache."
        )


def build(recipes: Sequence[Recipe], *, retry: bool = False) -> list[Result]:
    """Each recipe's library, or why there is none. `retry` ignores remembered failures."""
    cpu = [recipe for recipe in recipes if recipe.device == "cpu"]
    cuda = [recipe for recipe in recipes if recipe.device == "cuda"]
    results: dict[tuple[str, str], Result] = {}
    toolkit = None
    try:
        if cuda:
            toolkit = cuda_toolkit.find()
            _require_host_compiler()
            targets = gpu_targets.within(cuda[0].targets, toolkit.capabilities, say)
            cuda = [dataclasses.replace(recipe, targets=targets) for recipe in cuda]
    except NativeUnavailableError as error:
        results = {(recipe.family, "cuda"): error for recipe in cuda}
        cuda = []
    if possible := cpu + cuda:
        try:
            tools = Tools(toolchain.compiler(), toolchain.ninja(), toolkit)
            built = _build_locked(possible, tools, retry)
        except NativeUnavailableError as error:
            built = [error] * len(possible)
        results |= {(r.family, r.device): b for r, b in zip(possible, built, strict=True)}
    return [results[recipe.family, recipe.device] for recipe in recipes]
