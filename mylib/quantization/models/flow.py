"""Records which operation reads which tensor as a model runs, and in which modules.

An exported graph would say the same, but a copy made from one has a fixed mode and lacks its class.
"""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core import compat
from ..._core.inputs import Arguments, tensors_in

_READS_NO_VALUES = {"__get__", "__len__", "dim", "size", "stride", "numel", "ndimension"}
_SYNONYMS = {"radd": "add", "iadd": "add", "concat": "cat", "concatenate": "cat"}


def name_of(func: Any) -> str:
    """The same for a function, its method, its operator and their in-place forms."""
    name = getattr(func, "__name__", "").strip("_")
    return _SYNONYMS.get(name, name)


@dataclasses.dataclass(eq=False)
class Value:
    """What a tensor holds between two changes in place."""

    tensor: Tensor
    producer: "Op | None" = None
    users: list["Op"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    number: int
    inputs: list[Value]
    modules: tuple[nn.Module, ...]  # Those that were running, from the outermost.
    options: dict[Any, Any]  # The arguments, by keyword or by position.
    output: Value | None = None  # If it is one tensor.


@dataclasses.dataclass(eq=False)
class Call:
    """One call of a module. It ran the operations from `first` up to `end`."""

    input: Value | None  # Its first argument.
    first: int
    end: int = 0
    output: Value | None = None


class Flow(TorchFunctionMode):
    def __init__(self, model: nn.Module, arguments: Arguments) -> None:
        self.ops: list[Op] = []
        self.calls: dict[nn.Module, list[Call]] = defaultdict(list)
        self._by_tensor: dict[int, Value] = {}
        self._running: list[tuple[nn.Module, Call]] = []
        args, kwargs = compat.map_tensors(torch.clone, arguments)
        with contextlib.ExitStack() as undo, torch.no_grad():
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                    undo.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with self:
                self.result = model(*args, **kwargs)
        self._record("output", tensors_in(self.result), {})

    def once(self, module: nn.Module) -> Call | None:
        """The module's call, if it had exactly one."""
        return self.calls[module][0] if len(self.calls.get(module, ())) == 1 else None

    def _value(self, tensor: Any) -> Value | None:
        if not isinstance(tensor, Tensor):
            return None
        return self._by_tensor.setdefault(id(tensor), Value(tensor))

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.calls[module].append(Call(self._value(args[0]) if args else None, len(self.ops)))
        self._running.append((module, self.calls[module][-1]))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._running.pop()[1]
        call.end, call.output = len(self.ops), self._value(output)

    def _record(self, name: str, tensors: Iterable[Tensor], options: dict[Any, Any]) -> Op:
        inputs: Any = [self._value(tensor) for tensor in tensors]
        op = Op(name, len(self.ops), inputs, tuple(m for m, _ in self._running), options)
        self.ops.append(op)
        for value in dict.fromkeys(inputs):
            value.users.append(op)
        return op

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, written = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        results = list(tensors_in(result))
        if not results and (written in _READS_NO_VALUES or written.startswith("is_")):
            return result
        in_place = (
            kwargs.get("inplace")
            or written.startswith("__i")
            or written.rstrip("_") + "_" == written
        )
        if args and result is args[0] and (not in_place or "dropout" in written):
            return result  # Dropout in eval mode, or a cast that does nothing.
        op = self._record(name_of(func), tensors_in((args, kwargs)), dict(enumerate(args)) | kwargs)
        for tensor in results:
            self._by_tensor[id(tensor)] = Value(tensor, op)
        op.output = self._value(result)
        return result
