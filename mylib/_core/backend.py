"""The choice between native kernels and the PyTorch reference."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from .._build import settings
from .._build.process import process_wide

_override: ContextVar[str] = process_wide("backend", lambda: ContextVar("mylib.backend"))
_default = settings.default_backend()


current: Callable[[], str] = functools.partial(_override.get, _default)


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
    return _overridden(name)


@contextlib.contextmanager
def _overridden(name: str) -> Iterator[None]:
    token = _override.set(name)
    try:
        yield
    finally:
        _override.reset(token)
