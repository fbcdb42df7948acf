"""What backward gets in place of a saved tensor: the tensor itself, or a recipe for it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import compat
from ..._core.compat import changes
from ..._core.state import Watch

Geometry = tuple[torch.Size, tuple[int, ...], int]


def geometry_of(tensor: Tensor) -> Geometry:
    return tensor.shape, tensor.stride(), tensor.storage_offset()  # type: ignore[return-value]


def _modified(shape: Any) -> RuntimeError:
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {list(shape)}, which save_memory kept for backward"
    )


def _laid_out(tensor: Tensor, geometry: Geometry) -> Tensor:
    """`tensor`, which fills its storage, with the strides that views of it count on."""
    shape, strides, _ = geometry
    if tensor.stride() == strides and not tensor.storage_offset():
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


class Kept:
    """A tensor that is kept as autograd would keep it. Hooks switch off torch's version check."""

    __slots__ = ("__weakref__", "counted", "tensor", "version")

    def __init__(self, tensor: Tensor, source: Tensor | None = None) -> None:
        """An alias that was made under a dispatch mode does not count its `source`'s changes."""
        # An output would hold its own node alive. A leaf stays itself, as its data may be swapped.
        self.tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self.counted = self.tensor if source is None else source
        self.version = changes(self.counted)

    def is_stale(self) -> bool:
        return changes(self.counted) != self.version

    def get(self) -> Tensor:
        if changes(self.counted) != self.version:
            raise _modified(self.tensor.shape)
        return self.tensor


class Packed:
    """A tensor that the user's saved-tensor hooks keep, wherever they like."""

    __slots__ = ("box", "geometry", "unpack", "watch")

    def __init__(self, tensor: Tensor, hooks: Any, fills_storage: bool) -> None:
        self.geometry = geometry_of(tensor) if fills_storage else None
        self.watch = Watch(tensor) if fills_storage else None
        self.box, self.unpack = hooks[0](tensor), hooks[1]

    def is_stale(self) -> bool:
        return self.watch is not None and self.watch.changed()

    def get(self) -> Tensor:
        if self.geometry is None:
            return self.unpack(self.box)
        if self.is_stale():
            raise _modified(self.geometry[0])
        return _laid_out(self.unpack(self.box).detach(), self.geometry)


class View(NamedTuple):
    """A recipe's argument: a node's memory, seen with some geometry."""

    node: "Node"
    geometry: Geometry


class Recipe(NamedTuple):
    function: Callable[..., Tensor]
    args: list[Any]
    kwargs: dict[str, Any]
    # The nodes of the Views among the arguments.
    sources: list["Node"]
    geometry: Geometry
    # The same function, overwriting its first argument.
    in_place: Callable[..., Tensor] | None


class Node:
    """What one storage held at one version. It is kept, or has a recipe, or has neither yet."""

    __slots__ = (
        "__weakref__",
        "cache",
        "depth",
        "dtype",
        "exposed",
        "is_borrowed",
        "is_piece",
        "is_weight_copy",
        "kept",
        "narrow",
        "pieces",
        "readers",
        "recipe",
        "version",
        "waiting",
    )

    def __init__(self, dtype: torch.dtype, version: int | None) -> None:
        self.dtype, self.version = dtype, version
        self.kept: Kept | Packed | None = None
        self.recipe: Recipe | None = None
        self.depth = 0
        # A smaller dtype that holds every value exactly.
        self.narrow: torch.dtype | None = None
        # How many recipes read it, and how many saved tensors have yet to.
        self.readers = self.waiting = 0
        self.cache: Kept | None = None
        # Its memory, once the model has a way to write there that no version counts.
        self.exposed: Tensor | None = None
        # For a concatenation, weak references to the tensors that it joins.
        self.pieces: Sequence[Callable[[], Tensor | None]] = ()
        # Whether a saved concatenation holds it, and whether it is kept for those alone.
        self.is_piece = self.is_borrowed = False
        self.is_weight_copy = False  # See `weight_copies.py`.

    def is_available(self, seen: set["Node"]) -> bool:
        """Whether backward can have it without anything more being kept."""
        if self.kept is not None:
            return not self.kept.is_stale()
        if self.waiting or self in seen:
            return True
        seen.add(self)
        return self.recipe is not None and all(n.is_available(seen) for n in self.recipe.sources)

    def value(self, made: dict["Node", Tensor]) -> Tensor:
        if self.kept is not None:
            return self.kept.get()
        # A Function's backward may have overwritten what it was given.
        if (cache := self.cache) and not cache.is_stale():
            return cache.tensor
        if self in made:
            return made[self]
        assert self.recipe
        function, args, kwargs, _, geometry, in_place = self.recipe
        values = _resolved(args, made)
        if in_place and args[0].node.is_scratch():
            function = in_place
        if kwargs:
            kwargs = dict(zip(kwargs, _resolved(kwargs.values(), made), strict=True))
        result = _laid_out(function(*values, **kwargs), geometry)
        if self.waiting:
            self.cache = Kept(result)
        if self.readers > 1:
            made[self] = result
        return result

    def is_scratch(self) -> bool:
        """Whether its value is made for one recipe alone, which may then overwrite it."""
        return self.kept is None and self.cache is None and self.readers == 1


def _seen_as(memory: Tensor, geometry: Geometry) -> Tensor:
    return memory if geometry_of(memory) == geometry else memory.as_strided(*geometry)


def _resolved(arguments: Iterable[Any], made: dict[Node, Tensor]) -> list[Any]:
    values = []
    for value in arguments:
        kind = type(value)
        if kind is View:
            value = _seen_as(value.node.value(made), value.geometry)
        elif kind is Packed or kind is Kept:
            value = value.get()
        elif kind is list:
            value = _resolved(value, made)
        values.append(value)
    return values


class Saved:
    """One tensor that autograd saved, in the form that `get` turns back into it."""

    __slots__ = ("geometry", "is_waiting", "kept", "node", "unsettled")

    def __init__(self, tensor: Tensor) -> None:
        self.unsettled: Tensor | None = tensor
        self.kept: Kept | Packed | None = None
        self.node: Node | None = None
        self.is_waiting = False
        self.geometry: Geometry | None = None

    def wait_for(self, node: Node, tensor: Tensor) -> None:
        """The node's value is cached from when it is first made until all that wait have had it."""
        self.node, self.geometry, self.is_waiting = node, geometry_of(tensor), True
        node.waiting += 1

    def get(self) -> Tensor:
        if self.kept is not None:
            return self.kept.get()
        if self.unsettled is not None:
            return self.unsettled
        node, geometry = self.node, self.geometry
        assert node and geometry
        if not (torch.is_grad_enabled() or compat.any_autocast()):
            return self._make(node, geometry)
        with torch.no_grad(), compat.without_autocast():
            return self._make(node, geometry)

    def _make(self, node: Node, geometry: Geometry) -> Tensor:
        memory = node.value({}) if node.exposed is None else node.exposed
        if not node.is_weight_copy:
            self._stop_waiting()
        return _seen_as(memory, geometry)

    def _stop_waiting(self) -> None:
        if self.is_waiting and self.node:
            self.is_waiting = False
            self.node.waiting -= 1
            if not self.node.waiting:
                self.node.cache = None

    __del__ = _stop_waiting
