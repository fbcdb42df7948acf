"""Entries of the cache: finding, verifying, publishing and removing them.

An entry is a folder that holds a library and its hash. It appears by one rename and never changes.
Notes about it (a failure, a log, a passed check, timings) are files beside it.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from . import cache_location, gpu_targets, workspaces, zig
from .gpu_targets import Targets
from .recipe import Recipe

LOCK = "mylib-build.lock"
_LIBRARY = "library.so"
_HASH = "library.sha256"
_ENTRY_OR_NOTE = re.compile(
    r"(?P<stem>mylib-\w+-(cpu|cuda)-[0-9a-f]{20})(-(_?(sm|ptx)\d+)+)?"
    r"(\.(failed|log|checked\d+|routes-\w+))?"
)


def _digest(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_sound(entry: Path) -> bool:
    try:
        paths = (entry.parent, entry, entry / _LIBRARY)
        if any(map(cache_location.distrust, paths)) or cache_location.forbids_execution(entry):
            return False
        return _digest(entry / _LIBRARY) == (entry / _HASH).read_bytes()
    except OSError:
        return False


def _names(root: Path) -> list[str]:
    try:
        return sorted(os.listdir(root))
    except OSError:
        return []


def find(recipe: Recipe, suffices: Callable[[Targets], bool] | None = None) -> Path | None:
    """The verified library for `recipe`, or else one whose GPU targets satisfy `suffices`."""
    for root in cache_location.candidates():
        names = [recipe.name]
        if suffices:
            siblings = (name for name in _names(root) if name.startswith(f"{recipe.stem}-"))
            names += (n for n in siblings if suffices(gpu_targets.from_label(n.split("-")[-1])))
        for name in names:
            if _is_sound(root / name):
                return root / name / _LIBRARY
    return None


def note(entry: Path, kind: str) -> Path:
    return entry.with_name(f"{entry.name}.{kind}")


def publish(built: Path, entry: Path) -> Path:
    """Move a library from a workspace into the cache.

    Where the lock does not reach every machine, another may have published first. Its entry stays.
    """
    staged = built.with_name("entry")
    staged.mkdir()
    built.rename(staged / _LIBRARY)
    (staged / _HASH).write_bytes(_digest(staged / _LIBRARY))
    # Readable by all whatever the umask: images are often built and run by different users.
    for path, mode in ((staged, 0o755), (staged / _LIBRARY, 0o755), (staged / _HASH, 0o644)):
        path.chmod(mode)
    if not _is_sound(entry):
        for name in _names(entry.parent):
            if name.partition(".")[0] == entry.name:
                with contextlib.suppress(FileNotFoundError):
                    _remove(entry.parent / name)
        try:
            staged.rename(entry)
        except OSError:
            if not _is_sound(entry):
                raise
    return entry / _LIBRARY


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        # First, since Windows refuses this while the library is loaded. The entry then stays whole.
        (path / _LIBRARY).unlink(missing_ok=True)
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def clear(root: Path, keep_stems: frozenset[str] = frozenset()) -> tuple[list[Path], list[Path]]:
    """Remove mylib's entries and notes from `root`, and nothing else. The caller holds the lock.

    Returns what was removed, and the entries that could not be.
    """
    workspaces.sweep(root)
    matches = filter(None, map(_ENTRY_OR_NOTE.fullmatch, _names(root)))
    doomed = [root / match[0] for match in matches if match["stem"] not in keep_stems]
    removed, stuck = [], []
    for path in doomed + [root / zig.CACHE] * (zig.CACHE in _names(root) and not keep_stems):
        try:
            if path.with_suffix("") not in stuck:  # An entry's notes follow it.
                _remove(path)
                removed.append(path)
        except PermissionError:
            stuck.append(path)
    return removed, stuck
