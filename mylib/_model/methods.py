"""Wraps a method of one module. Unlike a pair of hooks, a wrapper cleans up after Ctrl-C."""

import copy
import inspect
from typing import Any

from torch import nn

from .._core import compat


class WrappedMethod:
    """Lives in the module's `__dict__`, so the module keeps its class, and still pickles."""

    name = "forward"

    def __init__(self, model: nn.Module, name: str = "forward") -> None:
        self.model, self.name, self.replaced = model, name, vars(model).get(name)

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or getattr(type(self.model), self.name).__get__(self.model)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        """Exporters read these from a method."""
        if name in ("__name__", "__code__", "__globals__", "__closure__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced:
            return self.replaced(*args, **kwargs)
        # In torch 2.10, torch.compile cannot bind a method.
        return getattr(type(self.model), self.name)(self.model, *args, **kwargs)

    def install(self) -> None:
        vars(self.model)[self.name] = self
        vars(self.model).setdefault(compat.REPLICATE, self.replicate)

    def _on(self, module: nn.Module) -> "WrappedMethod":
        moved = copy.copy(self)
        moved.model = module
        if isinstance(self.replaced, WrappedMethod):
            moved.replaced = self.replaced._on(module)
        return moved

    def replicate(self) -> nn.Module:
        """For nn.DataParallel, whose copies would otherwise all run the first."""
        replica: nn.Module = getattr(type(self.model), compat.REPLICATE)(self.model)
        own = vars(replica)
        del own[compat.REPLICATE]
        own.update({n: v._on(replica) for n, v in own.items() if isinstance(v, WrappedMethod)})
        return replica
