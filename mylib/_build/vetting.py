"""Checks CPU libraries before first use, on platforms whose toolchains mylib's tests never ran.

That happens in another process, since a bad library may crash it.
"""

import contextlib
import os
import platform
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

from . import cache
from .settings import variable

_INSIDE = "_MYLIB_CHECKING"
_SECONDS = 900


def _is_needed() -> bool:
    return (sys.platform, platform.machine()) != ("linux", "x86_64") and not variable(_INSIDE)


def _run_check() -> str:
    """What went wrong, if anything did."""
    environment = os.environ | {
        _INSIDE: "1",
        "MYLIB_NO_BUILD": "1",
        "CUDA_VISIBLE_DEVICES": "-1",
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
    command = [sys.executable, "-m", __package__.partition(".")[0], "check"]
    try:
        done = subprocess.run(
            command, input=b"", capture_output=True, env=environment, timeout=_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    lines = (done.stderr + done.stdout).decode(errors="replace").splitlines()
    said = [line for line in lines if line.strip() and not line.endswith(": ok")]
    return f"status {done.returncode}. {' '.join(said[-1:])[:400]}" if done.returncode else ""


def objection(libraries: Collection[Path], retry: bool = False) -> str | None:
    """Why these libraries must not be loaded. A note beside each remembers the verdict."""
    if not (libraries and _is_needed()):
        return None
    notes = [cache.note(library.parent, "checked0") for library in libraries]
    verdicts = [note.read_text("utf-8") for note in notes if note.exists()]
    fault = max(verdicts, default="")
    if len(verdicts) < len(notes) or (retry and fault):
        fault = _run_check()
        for note in notes:
            with contextlib.suppress(OSError):  # With a read-only cache, every process checks.
                staged = note.with_name(f"{note.name}{os.getpid()}")
                staged.write_text(fault, "utf-8")
                staged.replace(note)
    cure = "`python -m mylib build` checks again"
    return f"they failed their check against the reference ({fault}). {cure}." if fault else None
