"""Entries of the cache: finding, verifying, publishing and removing them.

An entry is a folder that holds a library and its hash. It appears by one rename and never changes.
Notes about it (a failure, a log, a passed check) are files beside it.
"""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from . import cache_location, gpu_targets
from .gpu_targets import Targets
from .recipe import Recipe

LOCK = "mylib-build.lock"
_LIBRARY = "library.so"
_HASH = "library.sha256"
_WORKSPACE = re.compile(r"mylib-workspace-[0-9a-f]{16}")
_ENTRY_OR_NOTE = re.compile(
    r"(?P<stem>mylib-\w+-(cpu|cuda)-[0-9a-f]{20})(-(_?(sm|ptx)\d+)+)?(\.(failed|log|checked\d+))?"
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
    """Move a library from a workspace into the cache. The caller holds the lock."""
    staged = built.with_name("entry")
    staged.mkdir()
    built.rename(staged / _LIBRARY)
    (staged / _HASH).write_bytes(_digest(staged / _LIBRARY))
    # Readable by all whatever the umask: images are often built and run by different users.
    for path, mode in ((staged, 0o755), (staged / _LIBRARY, 0o755), (staged / _HASH, 0o644)):
        path.chmod(mode)
    for name in _names(entry.parent):
        if name.partition(".")[0] == entry.name:
            _remove(entry.parent / name)
    staged.rename(entry)
    return entry / _LIBRARY


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _aliases(workspace: Path) -> list[Path]:
    return [folder / workspace.name for folder in cache_location.temporary_folders()]


def _is_plain(path: Path) -> bool:
    return re.fullmatch(r"[\w./+-]+", str(path), re.ASCII) is not None


def _discard(workspace: Path) -> None:
    for alias in _aliases(workspace):
        with contextlib.suppress(OSError):
            alias.unlink()
    shutil.rmtree(workspace, ignore_errors=True)


def sweep(root: Path) -> None:
    """Remove what killed builds left. The caller holds the lock, so none of it is in use."""
    for name in filter(_WORKSPACE.fullmatch, _names(root)):
        _discard(root / name)


@contextlib.contextmanager
def workspace(root: Path) -> Iterator[Path]:
    """A private folder in the cache, under a path that is safe in ninja files and shells."""
    folder = root / f"mylib-workspace-{os.urandom(8).hex()}"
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


def clear(root: Path, keep_stems: frozenset[str] = frozenset()) -> list[Path]:
    """Remove mylib's entries and notes from `root`, and nothing else. The caller holds the lock."""
    sweep(root)
    matches = filter(None, map(_ENTRY_OR_NOTE.fullmatch, _names(root)))
    doomed = [root / match[0] for match in matches if match["stem"] not in keep_stems]
    for path in doomed:
        _remove(path)
    return doomed
