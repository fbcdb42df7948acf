"""One forward pass's knowledge of which storages are kept, and which can be made again."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from ..._core.checks import FLOAT_DTYPES
from ..._core.compat import changes
from .nodes import Kept, Node, Packed, Recipe, Saved, View, geometry_of

# A recipe for fewer elements would cost more time than its bytes are worth.
SMALLEST = 2048
# So would one for a tensor this many times smaller than the largest so far, up to a size.
_NEGLIGIBLE, _ALWAYS_MATTERS = 64, 1 << 16
# The longest chain of recipes. It bounds the work, and the memory, of making one tensor again.
DEEPEST = 14
# An argument this many times smaller than the result is copied into the recipe.
_SMALLER = 8

_PLAIN_TYPES = (Tensor, nn.Parameter)
_DTYPES = {
    *FLOAT_DTYPES,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
}


def stores_plainly(kind: Any) -> bool:
    """Whether it is Tensor, or a subclass that holds its values as Tensor does and is no weight."""
    if not issubclass(kind, Tensor) or issubclass(kind, nn.Parameter):
        return False
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _is_activation(value: Any) -> TypeGuard[Tensor]:
    """A subclass counts below its own `__torch_function__`, where it acts as a Tensor."""
    kind = type(value)
    return kind is Tensor or (stores_plainly(kind) and not has_torch_function_unary(value))


def is_plain(value: Any) -> bool:
    if not (type(value) in _PLAIN_TYPES or _is_activation(value)):
        return False
    if value.layout is not torch.strided or value.is_nested:
        return False
    return value.dtype in _DTYPES and not (value.is_inference() or value.is_neg())


def is_large(value: Any) -> TypeGuard[Tensor]:
    return _is_activation(value) and value.numel() >= SMALLEST and is_plain(value)


def fills_storage(tensor: Tensor) -> bool:
    if tensor.storage_offset() or tensor.nbytes != tensor.untyped_storage().nbytes():
        return False
    if tensor.is_contiguous():
        return True
    step = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


class _Unusable(Exception):
    """An argument cannot be had again in backward."""


class StorageTracker:
    def __init__(self) -> None:
        # By the storage's id. A kept node holds its storage, so the table holds that node weakly.
        self._nodes: dict[int, tuple[weakref.ref[Any], Any]] = {}
        self._exposed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # The user's saved-tensor hooks, which get whatever is kept.
        self.outer: Any = None
        self._smallest = SMALLEST
        # What the running call has saved. It is settled once that call's own recipe is known.
        self.pending: list[tuple[Tensor, int, Saved]] = []
        self.calls = self.recipes_used = 0

    def matters(self, args: Sequence[Any]) -> bool:
        """Whether a call may take a tensor large enough to be worth following."""
        size = 0
        for value in args:
            if type(value) is Tensor or _is_activation(value):
                size = max(size, value.numel())
            elif type(value) in (list, tuple) and value and _is_activation(value[0]):
                return True
        self._smallest = max(self._smallest, min(size // _NEGLIGIBLE, _ALWAYS_MATTERS))
        return size >= self._smallest

    def close(self) -> None:
        self._nodes.clear()
        self.pending.clear()

    def _entry(self, storage: torch.UntypedStorage) -> Node | None:
        entry = self._nodes.get(id(storage))
        if entry is None:
            return None
        return entry[1] if type(entry[1]) is Node else entry[1]()

    def _enter(self, storage: torch.UntypedStorage, node: Node) -> None:
        key, nodes = id(storage), self._nodes
        gone = weakref.ref(storage, lambda _: nodes.pop(key, None))
        nodes[key] = gone, node if node.kept is None else weakref.ref(node)

    def node_of(self, tensor: Tensor) -> Node | None:
        """The node for what `tensor` holds now. None if that could change unseen."""
        storage, version = tensor.untyped_storage(), changes(tensor)
        node = self._entry(storage)
        if node is not None and node.version == version:
            return node if node.dtype is tensor.dtype else None
        if storage in self._exposed:
            return None
        node = Node(tensor.dtype, version)
        self._enter(storage, node)
        return node

    def forget(self, tensor: Tensor) -> None:
        self._nodes.pop(id(tensor.untyped_storage()), None)

    def expose(self, tensor: Tensor) -> None:
        """From now on, `tensor`'s memory may be written without its version changing."""
        storage = tensor.untyped_storage()
        node = self._entry(storage)
        self._exposed.add(storage)
        self.forget(tensor)
        if node is None or node.version != changes(tensor) or not storage.nbytes():
            return
        # As without save_memory, whatever saved it sees such writes, and other tensors do not.
        memory = tensor.new_empty(0, dtype=node.dtype).set_(storage)
        if node.kept is not None and node.readers:
            node.kept = Kept(memory.clone())
        if node.waiting:
            node.exposed = memory

    def pack(self, tensor: Tensor) -> Saved | Kept:
        if type(tensor) is nn.Parameter and not self.outer:
            return Kept(tensor)
        saved = Saved(tensor)
        self.pending.append((tensor, changes(tensor), saved))
        return saved

    def saved_besides(self, *known: Any) -> list[Tensor]:
        """What the running call has saved, other than the memory of `known`."""
        storages = [each.untyped_storage() for each in known if isinstance(each, Tensor)]
        tensors = (tensor for tensor, _, _ in self.pending if is_plain(tensor))
        return [t for t in tensors if not any(t.untyped_storage() is s for s in storages)]

    def move(self, node: Node, copy: Tensor) -> None:
        """The node's storage has been overwritten, and `copy` holds what it did."""
        node.version = changes(copy)
        self._enter(copy.untyped_storage(), node)

    def kept(self, tensor: Tensor) -> Kept | Packed:
        return Packed(tensor, self.outer, False) if self.outer else Kept(tensor)

    def settle(self) -> None:
        pending, self.pending = self.pending, []
        for tensor, version, saved in pending:
            saved.unsettled = None
            if version != changes(tensor):  # The call itself overwrote it.
                saved.kept = stale = Kept(tensor)
                stale.version = version
                continue
            node = self.node_of(tensor) if is_large(tensor) else None
            if node is None:
                saved.kept = self.kept(tensor)
            elif node.kept is None and (
                node.is_available(set()) or self._narrowed(tensor, node) or self._in_pieces(node)
            ):
                self.recipes_used += 1
                saved.wait_for(node, tensor)
            else:
                self._keep(tensor, saved, node)

    def _narrowed(self, tensor: Tensor, node: Node) -> bool:
        if node.narrow is None or not fills_storage(tensor):
            return False
        arguments = [self.kept(tensor.detach().to(node.narrow)), tensor.dtype]
        node.recipe = Recipe(Tensor.to, arguments, {}, [], geometry_of(tensor), None)
        node.depth = 1
        return True

    def _in_pieces(self, node: Node) -> bool:
        """Keeps a concatenation's pieces in its place, if they recur as a DenseNet's do."""
        if not (node.pieces and node.recipe):
            return False
        sources = node.recipe.sources
        recurs = any(source.is_piece for source in sources)
        for source in sources:
            source.is_piece = True
        if not recurs:
            return False
        alive = (piece for each in node.pieces if (piece := each()) is not None)
        tensors = {self.node_of(piece): piece for piece in alive if fills_storage(piece)}
        missing = {source for source in sources if not source.is_available(set())}
        if not all(source in tensors and source.kept is None for source in missing):
            return False
        for source in missing:
            self._borrow(source, tensors[source].detach())
        return True

    def _borrow(self, node: Node, tensor: Tensor) -> None:
        node.kept = Packed(tensor, self.outer, True) if self.outer else Kept(tensor)
        node.recipe, node.depth, node.is_borrowed = None, 0, True
        self.move(node, tensor)

    def give_back(self, node: Node, tensor: Tensor) -> None:
        """The model is about to overwrite a borrowed tensor, as it may without save_memory."""
        self.forget(tensor)
        self._borrow(node, tensor.detach().clone())

    def _keep(self, tensor: Tensor, saved: Saved, node: Node) -> None:
        storage = tensor.untyped_storage()
        if not self.outer:
            saved.kept = Kept(tensor)
            # Recipes get an alias, which no later assignment to `.data` can move.
            node.kept = node.kept or (Kept(tensor.detach()) if tensor.is_leaf else saved.kept)
        elif node.kept is None and 4 * tensor.nbytes < storage.nbytes():
            saved.kept = self.kept(tensor)
            return
        else:
            if node.kept is None:
                # Hooks may keep just the elements that they are shown, and recipes may read others.
                size, whole = storage.nbytes() // tensor.element_size(), tensor
                if not fills_storage(tensor):
                    whole = tensor.detach().as_strided((size,), (1,), 0)
                node.kept = Packed(whole, self.outer, True)
            saved.wait_for(node, tensor)
        saved.node, node.recipe, node.depth = node, None, 0
        self._enter(storage, node)

    def weight(self, parameter: Tensor) -> View | None:
        """An argument that the model keeps anyway."""
        node = self.node_of(parameter)
        if node is None:
            return None
        node.kept = node.kept or Kept(parameter.detach(), parameter)
        self._enter(parameter.untyped_storage(), node)
        return View(node, geometry_of(parameter))

    def _argument(self, tensor: Tensor, result: Tensor) -> View | Kept | Packed:
        """How a recipe for `result` gets `tensor`."""
        if not is_plain(tensor):
            raise _Unusable
        is_weight = type(tensor) is nn.Parameter
        if tensor.numel() * _SMALLER <= result.numel():
            node = None if is_weight else self._entry(tensor.untyped_storage())
            if node is None or node.kept is None:
                # By backward, FSDP may have freed a weight, and a running mean may have moved.
                return self.kept(tensor.detach().clone())
        node = None if is_weight else self.node_of(tensor)
        if node is None or node.depth >= DEEPEST:
            raise _Unusable
        return View(node, geometry_of(tensor))

    def _arguments(self, values: Iterable[Any], result: Tensor, sources: list[Node]) -> list[Any]:
        arguments = []
        for value in values:
            if isinstance(value, Tensor):
                value = self._argument(value, result)
            if type(value) is View:
                sources.append(value.node)
            elif type(value) in (list, tuple):
                value = self._arguments(value, result, sources)
            arguments.append(value)
        return arguments

    def record(
        self,
        result: Tensor,
        function: Callable[..., Tensor],
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        *,
        in_place: Callable[..., Tensor] | None = None,
        later_changes: int = 0,
    ) -> Node | None:
        """Notes that `function(*args, **kwargs)` makes `result`. Arguments may be held."""
        storage = result.untyped_storage()
        if not fills_storage(result) or storage in self._exposed:
            return None
        sources: list[Node] = []
        kwargs = kwargs or {}
        try:
            arguments = self._arguments(args, result, sources)
            if kwargs:
                keywords = self._arguments(kwargs.values(), result, sources)
                kwargs = dict(zip(kwargs, keywords, strict=True))
        except _Unusable:
            return None
        node = Node(result.dtype, changes(result) + later_changes)
        for source in sources:
            source.readers += 1
            node.depth = max(node.depth, source.depth + 1)
        if node.depth > DEEPEST:
            return None
        node.recipe = Recipe(function, arguments, kwargs, sources, geometry_of(result), in_place)
        self._enter(storage, node)
        return node
