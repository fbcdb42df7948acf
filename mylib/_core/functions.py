"""What public `autograd.Function`s and functions share."""

import itertools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch
from torch.autograd.function import FunctionMeta

F = TypeVar("F", bound=Callable[..., Any])

_PASSES = {"forward", "backward", "vjp", "jvp", "vmap", "setup_context"}


class _Meta(FunctionMeta):
    """torch.compile skips the `apply` of a class with torch's very metaclass, and follows ours."""


class PublicFunction(torch.autograd.Function, metaclass=_Meta):
    """A Function whose `apply` is the operator call `_plain`, until a subclass overrides a pass.

    The operator's gradient also survives export and torch.func, which a Function's does not.
    """

    _plain: Callable[..., Any]
    _is_overridden = False

    def __init_subclass__(cls) -> None:
        below = itertools.takewhile(lambda base: "_plain" not in vars(base), cls.__mro__)
        cls._is_overridden = any(_PASSES & vars(base).keys() for base in below)

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if cls._is_overridden:
            return super().apply(*args, **kwargs)
        return cls._plain(*args, **kwargs)


def refuse_scripting(what: str) -> NoReturn:
    raise TypeError(f"torch.jit.script cannot take {what}; use torch.export or torch.jit.trace.")


def unscriptable(function: F) -> F:
    """Makes `torch.jit.script` refuse `function` by name, not fail somewhere inside it."""
    name = f"mylib.{function.__name__}"
    function.__prepare_scriptable__ = lambda: refuse_scripting(name)  # type: ignore[attr-defined]
    return function
