"""Rules for the operators inside one of torch's functions, below autograd."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from . import replays, weight_copies
from .nodes import View, geometry_of
from .storages import DEEPEST, StorageTracker, fills_storage, is_large, is_plain


def _operators(names: str) -> set[Any]:
    return {getattr(torch.ops.aten, name, None) for name in names.split()}


_AGAIN = _operators("add sub mul div pow clone")
_NORMS = _operators("native_layer_norm native_group_norm _fused_rms_norm")
_BATCH_NORMS = _operators("native_batch_norm cudnn_batch_norm miopen_batch_norm")
(_CAST,) = _operators("_to_copy")


def _first(operator: Any, *args: Any, **kwargs: Any) -> Tensor:
    return operator(*args, **kwargs)[0]


def note_cast(tracker: StorageTracker, x: Tensor, result: Any) -> None:
    if not (is_large(result) and is_plain(x)) or x.device != result.device:
        return
    if x.dtype is result.dtype or not (x.is_floating_point() and result.is_floating_point()):
        return
    if type(x) is not nn.Parameter:
        tracker.record(result, Tensor.to, (x, result.dtype))
    elif weight := tracker.weight(x):
        node = tracker.record(result, Tensor.to, (weight, result.dtype))
        if node:  # A sharded weight is there only for its own layer, so nothing may build on this.
            node.depth = DEEPEST
            weight_copies.note(node, x)
    if x.element_size() < result.element_size() and (node := tracker.node_of(result)):
        node.narrow = x.dtype


class Inside:
    """A dispatch mode, for the length of one call."""

    def __init__(self, tracker: StorageTracker) -> None:
        self._tracker = tracker

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        outputs = func(*args, **kwargs)
        result = outputs[0] if type(outputs) is tuple else outputs
        if not types and args and is_large(result):
            self._note(func, args, kwargs, outputs, result)
        return outputs

    def _note(self, func: Any, args: Any, kwargs: Any, outputs: Any, result: Tensor) -> None:
        tracker, packet = self._tracker, getattr(func, "overloadpacket", None)
        if result is args[0]:
            self._overwritten(func, packet, args, kwargs)
        elif "out" in kwargs:
            tracker.forget(result)
        elif packet in _AGAIN:
            tracker.record(result, func, args, kwargs)
        elif packet is _CAST:
            note_cast(tracker, args[0], result)
        elif packet in _NORMS or (packet in _BATCH_NORMS and not args[5]):
            tracker.record(result, functools.partial(_first, func), args, kwargs)
        elif packet in _BATCH_NORMS:
            if replay := replays.batch_norm(func, args[7], result, *args[:3], *outputs[1:3]):
                tracker.record(result, replay, (*args[:3], *map(tracker.kept, outputs[1:3])))
        elif packet is torch.ops.aten.native_dropout and args[2] is not False:
            self._as_bits(outputs[1], 0)
            if replay := replays.native_dropout(args[1], args[0], *outputs):
                tracker.record(result, replay, (args[0], outputs[1]))

    def _overwritten(self, func: Any, packet: Any, args: Any, kwargs: Any) -> None:
        """Only dropout's mask is followed. Autograd counts each change after this has seen it."""
        x, tracker = args[0], self._tracker
        node = tracker.node_of(x)
        tracker.forget(x)
        if packet is torch.ops.aten.bernoulli_:
            self._as_bits(x, 1)
        elif packet is torch.ops.aten.div_ and node and node.recipe and not kwargs:
            arguments = View(node, geometry_of(x)), *args[1:]
            tracker.record(x, torch.div, arguments, in_place=Tensor.div_, later_changes=1)

    def _as_bits(self, mask: Tensor, later_changes: int) -> None:
        if fills_storage(mask):
            bits = self._tracker.kept(replays.as_bits(mask))
            arguments = bits, mask.dtype, mask.shape, mask.stride()
            self._tracker.record(mask, replays.from_bits, arguments, later_changes=later_changes)
