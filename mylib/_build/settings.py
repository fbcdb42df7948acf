"""The MYLIB_* environment variables. An empty variable counts as unset."""

import os

BACKENDS = ("auto", "native", "reference")


def variable(name: str) -> str | None:
    return os.environ.get(name) or None


def default_backend() -> str:
    name = (variable("MYLIB_BACKEND") or "auto").strip().lower()
    if name not in BACKENDS:
        raise ValueError(f"MYLIB_BACKEND must be one of {', '.join(BACKENDS)}, got {name!r}")
    return name


def building_forbidden() -> bool:
    return (variable("MYLIB_NO_BUILD") or "0").strip().lower() not in ("0", "false", "no", "off")
