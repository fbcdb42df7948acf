"""Wraps a method of one module. Unlike a pair of hooks, a wrapper cleans up after Ctrl-C."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from .._core import compat

W = TypeVar("W", bound="WrappedMethod")


def _wrapper_behind(value: Any) -> "WrappedMethod | None":
    """`value` if it is a wrapper, or the wrapper whose bound method it is."""
    wrapper = value.__self__ if inspect.ismethod(value) else value
    return wrapper if isinstance(wrapper, WrappedMethod) else None


def _rebind(attributes: dict[str, Any], module: nn.Module | None) -> None:
    """Replaces the wrappers among a module's attributes by copies that belong to `module`."""
    copies: dict[int, WrappedMethod] = {}
    for name, value in list(attributes.items()):
        if wrapper := _wrapper_behind(value):
            moved = wrapper._copy(module, copies)
            attributes[name] = moved if value is wrapper else getattr(moved, value.__name__)


class WrappedMethod:
    """Lives in the module's `__dict__`, so the module keeps its class, and still pickles.

    It refers to the module weakly, so that `del model` frees the weights. Like a bound method it
    still works after that, on a module that it makes from the first one's attributes.
    """

    # Not in `__dict__`, which `functools.wraps` copies.
    __slots__ = ("__dict__", "_heir", "_module", "_remains")
    name = "forward"

    def __init__(self, model: nn.Module, name: str = "forward") -> None:
        self.name, self.replaced = name, vars(model).get(name)
        self._bind(model)

    def _bind(self, module: nn.Module) -> None:
        attributes = vars(module)
        self._remains = type(module), attributes
        # Without the module, only this wrapper and `attributes` would hold each other.
        self._module = weakref.ref(module, lambda _: _rebind(attributes, None))

    def _copy(self: W, module: nn.Module | None, copies: dict[int, Any]) -> W:
        if id(self) not in copies:
            moved = copies[id(self)] = object.__new__(type(self))
            vars(moved).update(vars(self))
            if module is not None:
                moved._bind(module)
            if isinstance(self.replaced, WrappedMethod):
                moved.replaced = self.replaced._copy(module, copies)
        return copies[id(self)]

    @property
    def model(self) -> nn.Module:
        model = self._module()
        if model is None:
            kind, attributes = self._remains
            model = self._heir = object.__new__(kind)
            vars(model).update(attributes)
            _rebind(vars(model), model)
            self._module = weakref.ref(model)
        return model

    @classmethod
    def _key(cls, name: str) -> str:
        """The attribute that holds the wrapper even after something else has wrapped it."""
        return f"_mylib_{cls.__name__}_{name}"

    @classmethod
    def on(cls: type[W], module: nn.Module, name: str) -> W | None:
        return vars(module).get(cls._key(name))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"model": self.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._bind(model := vars(self).pop("model"))
        vars(model).setdefault(self._key(self.name), self)

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or getattr(type(self.model), self.name).__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __func__(self) -> Callable[..., Any]:
        """accelerate wraps this, and a deep copy then binds the result to the new module."""
        key = self._key(self.name)

        @functools.wraps(getattr(type(self.model), self.name))
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            return vars(module)[key](*args, **kwargs)

        method.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]
        del method.__wrapped__  # Or unwrapping a model would take this wrapper off too.
        return method

    def __getattr__(self, name: str) -> Any:
        """Exporters read these from a method."""
        if name in ("__name__", "__code__", "__globals__", "__closure__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced:
            return self.replaced(*args, **kwargs)
        # In torch 2.10, torch.compile cannot bind a method.
        model = self.model
        return getattr(type(model), self.name)(model, *args, **kwargs)

    def install(self) -> None:
        attributes = vars(self.model)
        attributes[self.name] = attributes[self._key(self.name)] = self
        attributes.setdefault(compat.REPLICATE, self.replicate)

    def remove_from(self, module: nn.Module) -> None:
        """It stays if something else has wrapped it since."""
        attributes = vars(module)
        if attributes.get(self.name) is not self:
            return
        for name in [name for name, value in attributes.items() if _wrapper_behind(value) is self]:
            del attributes[name]
        attributes.update({self.name: self.replaced} if self.replaced else {})
        for other in [each for each in attributes.values() if isinstance(each, WrappedMethod)]:
            attributes.setdefault(compat.REPLICATE, other.replicate)

    def replicate(self) -> nn.Module:
        """For nn.DataParallel, whose copies would otherwise all run the first."""
        replica: nn.Module = getattr(type(self.model), compat.REPLICATE)(self.model)
        _rebind(vars(replica), replica)
        return replica
