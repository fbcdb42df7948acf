"""Records which operation reads which tensor as a model runs, and in which modules.

An exported graph would say the same, but a copy made from one has a fixed mode and lacks its class.
"""

import contextlib
import dataclasses
import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._core import compat
from .inputs import Arguments, tensors_in

Method = tuple[nn.Module, str]

_READS_NO_VALUES = {
    "__get__",
    "__len__",
    "dim",
    "size",
    "stride",
    "numel",
    "ndimension",
    "element_size",
}
_SYNONYMS = {"radd": "add", "iadd": "add", "concat": "cat", "concatenate": "cat"}


@compat.constant_when_compiled
def name_of(func: Any) -> str:
    """The same for a function, its method, its operator and their in-place forms."""
    name = getattr(func, "__name__", "").strip("_")
    return _SYNONYMS.get(name, name)


@dataclasses.dataclass(eq=False)
class Value:
    """What a tensor holds between two changes in place."""

    shape: torch.Size
    is_float: bool
    tensor: Callable[[], Tensor | None]  # A weak reference.
    producer: "Op | None" = None
    users: list["Op"] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Op:
    name: str
    number: int
    inputs: list[Value]
    modules: tuple[nn.Module, ...]  # Those that were running, from the outermost.
    methods: tuple[Method, ...]  # Likewise.
    function: Any
    options: dict[Any, Any]  # The arguments, by keyword or by position, with tensors as values.
    in_function: bool  # Whether it ran in the forward pass of an autograd.Function.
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
        self.invocations = Counter[Method]()
        self._by_tensor: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]
        self._frames: dict[FrameType, Method | None] = {}
        self._running: list[tuple[nn.Module, Call]] = []
        args, kwargs = compat.map_tensors(torch.clone, arguments)
        with contextlib.ExitStack() as undo, torch.no_grad():
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                    undo.enter_context(module.register_forward_hook(self._leave, always_call=True))
            with self:
                self.result = model(*args, **kwargs)
        self._record(None, tensors_in(self.result), {})
        self._frames.clear()

    def once(self, module: nn.Module) -> Call | None:
        """The module's call, if it had exactly one."""
        return self.calls[module][0] if len(self.calls.get(module, ())) == 1 else None

    def value(self, tensor: Any) -> Value | None:
        if not isinstance(tensor, Tensor):
            return None
        if tensor not in self._by_tensor:
            self._define(tensor, None)
        return self._by_tensor[tensor]  # type: ignore[no-any-return]

    def _define(self, tensor: Tensor, producer: "Op | None") -> None:
        shape = torch.Size() if tensor.is_nested else tensor.shape
        is_float = tensor.dtype.is_floating_point
        self._by_tensor[tensor] = Value(shape, is_float, weakref.ref(tensor), producer)

    def _method_in(self, frame: FrameType) -> Method | None:
        code = frame.f_code
        if (
            not code.co_argcount
            or code.co_name.startswith("__")
            or hasattr(nn.Module, code.co_name)
        ):
            return None
        module: Any = frame.f_locals.get(code.co_varnames[0])
        if not any(module is each for each, _ in self._running):
            return None
        function = inspect.unwrap(inspect.getattr_static(type(module), code.co_name, None))  # type: ignore[arg-type]
        if getattr(function, "__code__", None) is not code:
            return None
        self.invocations[module, code.co_name] += 1
        return module, code.co_name

    def _methods(self) -> tuple[Method, ...]:
        """The running modules' own methods that are under way, other than `forward`."""
        # Not this frame, which holds the earlier ones, and so all their tensors.
        frame = getattr(inspect.currentframe(), "f_back", None)
        before, self._frames = self._frames, {}
        while frame and frame.f_code is not Flow.__init__.__code__:
            self._frames[frame] = before[frame] if frame in before else self._method_in(frame)
            frame = frame.f_back
        return tuple(method for method in reversed(self._frames.values()) if method)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self.calls[module].append(Call(self.value(args[0]) if args else None, len(self.ops)))
        self._running.append((module, self.calls[module][-1]))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        call = self._running.pop()[1]
        call.end, call.output = len(self.ops), self.value(output)

    def _record(self, function: Any, tensors: Iterable[Tensor], given: dict[Any, Any]) -> Op:
        inputs: Any = [self.value(tensor) for tensor in tensors]
        options, modules = compat.map_tensors(self.value, given), tuple(m for m, _ in self._running)
        name = name_of(function) if function else "output"
        where = modules, self._methods()
        op = Op(name, len(self.ops), inputs, *where, function, options, compat.in_function())
        self.ops.append(op)
        for value in dict.fromkeys(inputs):
            value.users.append(op)
        return op

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, written = kwargs or {}, getattr(func, "__name__", "")
        first = args[0] if args and isinstance(args[0], Tensor) else None
        version = None if first is None else compat.version(first)
        result = func(*args, **kwargs)
        results = list(tensors_in(result))
        if not results and (written in _READS_NO_VALUES or written.startswith("is_")):
            return result
        in_place = (
            kwargs.get("inplace")
            or (first is not None and compat.version(first) != version)
            or written.startswith("__i")
            or written.rstrip("_") + "_" == written
        )
        if args and result is args[0] and (not in_place or "dropout" in written):
            return result  # Dropout in eval mode, or a cast that does nothing.
        op = self._record(func, tensors_in((args, kwargs)), dict(enumerate(args)) | kwargs)
        for tensor in results:
            self._define(tensor, op)
        op.output = self.value(result)
        return result
