"""The private folders in which builds run, and the removal of those that killed builds left.

On a network file system the cache's lock may reach one machine only, so holding it does not prove
that a workspace is idle. A workspace's name tells which process of which machine owns it.
"""

import contextlib
import hashlib
import os
import platform
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from . import cache_location

_NAME = re.compile(r"mylib-workspace-(?P<machine>[0-9a-f]{16})(_(?P<process>\d+)_[0-9a-f]{8})?")
# Far longer than any build, with room for clocks that differ.
_IDLE_SECONDS = 24 * 3600


def _machine() -> str:
    """Equal for two processes if each can look the other up by its number."""
    parts = [platform.node()]
    with contextlib.suppress(OSError):
        parts += [Path("/proc/sys/kernel/random/boot_id").read_text()]
        parts += [os.readlink("/proc/self/ns/pid")]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _is_running(process: int) -> bool:
    if sys.platform == "win32":  # There, signal 0 is Ctrl-C. The age of a workspace decides.
        return True
    with contextlib.suppress(OSError):  # A killed process keeps its number until it is waited for.
        return Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[0] != b"Z"
    try:
        os.kill(process, 0)
    except OSError:
        return False
    return True


def _is_abandoned(folder: Path) -> bool:
    if not (owner := _NAME.fullmatch(folder.name)):
        return False
    if owner["machine"] == _machine() and not _is_running(int(owner["process"])):
        return True
    return time.time() - folder.stat().st_mtime > _IDLE_SECONDS


def _aliases(workspace: Path) -> list[Path]:
    return [folder / workspace.name for folder in cache_location.temporary_folders()]


def _is_plain(path: Path) -> bool:
    if sys.platform == "win32":  # The ninja files there name nothing in it but by relative paths.
        return True
    return re.fullmatch(r"[\w./+-]+", str(path), re.ASCII) is not None


def _discard(workspace: Path) -> None:
    for alias in _aliases(workspace):
        with contextlib.suppress(OSError):
            alias.unlink()
    shutil.rmtree(workspace, ignore_errors=True)


def sweep(root: Path) -> None:
    """Remove what killed builds left."""
    for folder in root.iterdir():
        with contextlib.suppress(OSError):
            if _is_abandoned(folder):
                _discard(folder)


@contextlib.contextmanager
def private(root: Path) -> Iterator[Path]:
    """A private folder in the cache, under a path that is safe in ninja files and shells."""
    folder = root / f"mylib-workspace-{_machine()}_{os.getpid()}_{os.urandom(4).hex()}"
    folder.mkdir(0o700)
    try:
        reachable = folder
        for alias in () if _is_plain(folder) else filter(_is_plain, _aliases(folder)):
            with contextlib.suppress(OSError):
                alias.symlink_to(folder)
                reachable = alias
                break
        yield reachable
    finally:
        _discard(folder)


