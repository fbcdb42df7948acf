"""Where the cache may live, and whether a folder can be trusted and built in."""

import os
import stat
import sys
from pathlib import Path

from .errors import NativeUnavailableError
from .settings import variable


def _user_cache() -> Path | None:
    home = os.path.expanduser("~")
    if not (os.path.isabs(home) and os.path.isdir(home)):
        return None
    if sys.platform == "win32":
        return Path(variable("LOCALAPPDATA") or home)
    return Path(home, "Library/Caches" if sys.platform == "darwin" else ".cache")


def temporary_folders() -> list[Path]:
    # tempfile.gettempdir() would write a probe file, and the warm path writes nothing.
    return [Path(os.path.abspath(folder)) for folder in (variable("TMPDIR"), "/tmp") if folder]


def _private_temporary() -> list[Path]:
    if sys.platform == "win32":
        return []
    return [folder / f"mylib-cache-{os.geteuid()}" for folder in temporary_folders()]


def _absolute(folder: str | Path) -> Path:
    return Path(os.path.abspath(os.path.expanduser(folder)))


def candidates() -> list[Path]:
    """The cache folders, most preferred first. MYLIB_CACHE_DIR has no fallback."""
    if chosen := variable("MYLIB_CACHE_DIR"):
        return [_absolute(chosen)]
    parents = [variable("TORCH_EXTENSIONS_DIR"), variable("XDG_CACHE_HOME"), _user_cache()]
    folders = [_absolute(parent) / "mylib" for parent in parents if parent]
    return list(dict.fromkeys([*folders, *_private_temporary()]))


def _is_private_group(group_id: int) -> bool:
    import grp
    import pwd

    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def distrust(path: Path) -> str | None:
    """Why code at `path` must not be loaded, or None if only this user or root can change it."""
    if sys.platform == "win32":
        return None
    info = path.stat()
    for owner in (info.st_uid, path.lstat().st_uid):
        if owner not in (os.geteuid(), 0):
            return f"{path} belongs to another user (uid {owner})"
    shared = info.st_mode & stat.S_IWGRP and not _is_private_group(info.st_gid)
    if shared or info.st_mode & stat.S_IWOTH:
        return f"{path} is writable by other users (`chmod go-w` cures that)"
    return None


def forbids_execution(folder: Path) -> bool:
    return sys.platform == "linux" and bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


def obstacle(folder: Path) -> str | None:
    """Why libraries cannot be built in `folder`, or None. Creates nothing."""
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not existing.is_dir():
        return f"{existing} is not a folder"
    if existing == folder and (reason := distrust(folder)):
        return reason
    if not os.access(existing, os.W_OK | os.X_OK):
        return f"{existing} is not writable"
    if forbids_execution(existing):
        return f"{existing} is on a file system mounted noexec"
    return None


def writable() -> Path:
    """The first candidate that libraries can be built in, created if it is missing."""
    reasons = []
    for folder in candidates():
        try:
            if not (reason := obstacle(folder)):
                mode = 0o700 if folder in _private_temporary() else 0o755
                folder.mkdir(mode, parents=True, exist_ok=True)
                # Someone else may have made it since the first look.
                if not (reason := distrust(folder)):
                    return folder
        except OSError as error:
            reason = f"{folder} cannot be created ({error.strerror})"
        reasons.append(reason)
    raise NativeUnavailableError(
        f"there is no usable cache folder: {'; '.join(reasons)}. "
        "Set MYLIB_CACHE_DIR to a folder that only you can write to."
    )
