"""The choice between native kernels and the PyTorch reference."""

import collections
import contextlib
import dataclasses
import math
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from .._build import settings
from .._build.process import process_wide
from . import compat

_override: ContextVar[str] = process_wide("backend", lambda: ContextVar("mylib.backend"))
_default = settings.default_backend()


@dataclasses.dataclass(eq=False)
class _Block:
    """A `with backend(name)`, and the numbers of the autograd nodes that were made in it."""

    name: str
    thread: threading.Thread
    first: int
    end: float = math.inf


_blocks = collections.deque[_Block](maxlen=16)  # The latest first.
_this_thread = threading.local()


def current() -> str:
    return _override.get(None) or (_of_forward_pass() if _blocks else _default)


def _of_forward_pass() -> str:
    """A checkpoint runs again after the block has ended, or in autograd's thread for a device."""
    node = compat.present_node_number()
    if node is None:
        _this_thread.runs_forward = True
        return _default
    # Each thread numbers its own nodes, and autograd's run no forward pass of their own.
    is_autograds = not hasattr(_this_thread, "runs_forward")
    for block in tuple(_blocks):
        if block.first <= node < block.end and (
            is_autograds or block.thread is threading.current_thread()
        ):
            return block.name
    return _default


def backend(name: str) -> contextlib.AbstractContextManager[None]:
    """Choose what runs inside a `with` block, in this thread, in place of `MYLIB_BACKEND`.

    A backward pass follows the choice that its forward pass ran under.

    Args:
        name: "reference" runs plain PyTorch. "native" runs the compiled kernels, and a call raises
            `NativeUnavailableError` where there are none. "auto" runs them if it can, unless a GPU
            has timed torch's own operators as quicker.

    Raises:
        ValueError: For any other name.

    Example:
        >>> with mylib.backend("reference"):
        ...     swish_me(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """
    if name not in settings.BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(settings.BACKENDS)}, got {name!r}")
    return _for_both_passes(name)


@contextlib.contextmanager
def _for_both_passes(name: str) -> Iterator[None]:
    block = _Block(name, threading.current_thread(), compat.next_node_number())
    _blocks.appendleft(block)
    try:
        with overridden(name):
            yield
    finally:
        block.end = compat.next_node_number()
        if block.end == block.first:  # So that inference pushes no block of a training step out.
            with contextlib.suppress(ValueError):
                _blocks.remove(block)


@contextlib.contextmanager
def overridden(name: str) -> Iterator[None]:
    """As `backend`, for mylib's own calls, which no checkpoint repeats."""
    token = _override.set(name)
    try:
        yield
    finally:
        _override.reset(token)
