"""State that belongs to the process, and so outlives a reload or re-import of mylib."""

from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def process_wide(name: str, create: Callable[[], T]) -> T:
    """Return the object kept under `name`, creating it on the first call."""
    # Kept on torch because what it describes, operators and loaded libraries, lives there too.
    state = vars(torch).setdefault("_mylib_state", {})
    if name not in state:
        state[name] = create()
    return state[name]
