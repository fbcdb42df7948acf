"""Finding out what a model's code does with its modules' integer attributes.

In a graph, `x.view(n, self.num_heads, -1)` holds only a number. So during export each attribute is
an integer that knows its name, and each size that comes from one leaves a note in the graph.
"""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._build.process import process_wide
from ..._model.state import join
from ..attributes import assign, integers_of
from ..cuts import resizes_itself

_TAKES_SIZES = re.compile(
    r"view|reshape|expand|broadcast_to|repeat|unflatten|split(_with_sizes)?|narrow|__getitem__"
    r"|(new_)?(zeros|ones|full|empty)|(layer|rms)_norm|conv\dd"
)

if not hasattr(torch.ops.mylib_analysis, "note"):
    _library = process_wide("notes", lambda: torch.library.Library("mylib_analysis", "FRAGMENT"))
    _library.define("note(Tensor result, int axis, str names) -> Tensor")
    _library.impl("note", lambda result, axis, names: result.new_empty(0), "Meta")


class Tagged(int):
    """An integer in proportion to the attributes `names`. It adds them to `used` once it counts."""

    names: tuple[str, ...]
    used: set[str]

    def __new__(cls, value: int, names: tuple[str, ...], used: set[str]) -> "Tagged":
        self = super().__new__(cls, value)
        self.names, self.used = names, used
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def _meets(self, other: object) -> bool:
        if isinstance(other, int):
            self.used.update(self.names, getattr(other, "names", ()))
        return isinstance(other, int)

    def __mul__(self, other: Any) -> Any:
        if not self._meets(other):
            return NotImplemented
        return Tagged(int(self) * int(other), self.names + getattr(other, "names", ()), self.used)

    def __floordiv__(self, other: Any) -> Any:
        if not self._meets(other):
            return NotImplemented
        return Tagged(int(self) // int(other), self.names, self.used)

    def __rfloordiv__(self, other: Any) -> Any:
        return other // int(self) if self._meets(other) else NotImplemented

    def __eq__(self, other: object) -> bool:
        return int.__eq__(self, other) if self._meets(other) else NotImplemented

    def __ne__(self, other: object) -> bool:
        return int.__ne__(self, other) if self._meets(other) else NotImplemented

    __rmul__ = __mul__
    __hash__ = int.__hash__


def candidates(model: nn.Module) -> dict[str, int]:
    """The attributes that could be widths, apart from those that `cuts` sets by itself."""
    return {
        join(path, name): value
        for path, module in model.named_modules()
        if not resizes_itself(module)
        for name, value in integers_of(module).items()
        if value > 1
    }


def tag(model: nn.Module) -> set[str]:
    """Tag a sandboxed model's attributes. The returned set fills with those that its code uses."""
    used: set[str] = set()
    for name, value in candidates(model).items():
        assign(model, name, Tagged(value, (name,), used))
    return used


def _sizes(args: tuple[Any, ...]) -> Iterator[tuple[Tagged, int, int]]:
    """Each tagged argument, with its position among its neighbours and their number."""
    for row in (args, *(each for each in args if isinstance(each, tuple | list))):
        for position, item in enumerate(row):
            if isinstance(size := item.stop if isinstance(item, slice) else item, Tagged):
                yield size, position, len(row)


class SizeNotes(TorchFunctionMode):
    """Notes in the graph which axes of which results have a tagged size."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if torch.compiler.is_dynamo_compiling() or not _TAKES_SIZES.fullmatch(name):
            return result
        for size, position, count in _sizes((*args, *(kwargs or {}).values())):
            tensor, likely = result, position - count
            if name.startswith("split"):
                listed = len(args) > 1 and not isinstance(args[1], int)
                tensor, likely = result[position if listed else 0], -1
            elif name == "unflatten" and len(args) > 1:
                likely = args[1] % args[0].dim() + position - result.dim()
            if isinstance(tensor, Tensor):
                lengths = [n if isinstance(n, int) else 0 for n in tensor.shape]
                axes = [axis for axis in range(-len(lengths), 0) if lengths[axis] == int(size)]
                for axis in [likely] if likely in axes else axes:
                    size.used.update(size.names)
                    torch.ops.mylib_analysis.note(tensor, axis, "\n".join(size.names))
        return result
