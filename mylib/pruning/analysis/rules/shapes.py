"""Operators that move elements without changing them."""

import math
from collections.abc import Iterator

import numpy as np

from ..call import Call, NoRule, Value, rule
from ..coupling import Labels, is_fixed

# Reshaping labels takes memory in proportion to the axes that are merged.
_MAX_MERGED = 2**25


def _aligned_blocks(old: list[int], new: list[int]) -> Iterator[tuple[list[int], list[int]]]:
    """Pair the shortest runs of old and new axes that hold the same elements, skipping 1s."""
    sources = (axis for axis, size in enumerate(old) if size > 1)
    targets = (axis for axis, size in enumerate(new) if size > 1)
    for source in sources:
        left, right = [source], [next(targets)]
        while gap := math.prod(old[i] for i in left) - math.prod(new[i] for i in right):
            if gap < 0:
                left.append(next(sources))
            else:
                right.append(next(targets))
        yield left, right


def _likelihood(call: Call, labels: Labels) -> int:
    """Rank an axis as a holder of channels: key-value heads come before their repeats."""
    if is_fixed(labels):
        return 0
    return 1 if call.channels.reach.any and int(labels[0]) in call.channels.copies else 2


def _reshaped(call: Call, spelled: dict[int, int]) -> Value:
    """Follow labels through a reshape. `spelled` has the sizes given as arguments, by new axis."""
    old, new = call.input.axes, list(call.shape)
    if 0 in new or math.prod(new) != math.prod(axis.size for axis in old):
        raise NoRule
    result = Value(call.fixed(new), call.input.maskable)
    for sources, targets in _aligned_blocks([axis.size for axis in old], new):
        # Only one axis of a block can shrink. The longest is the likeliest to be channels.
        main = max(sources, key=lambda axis: (_likelihood(call, old[axis]), old[axis].size))
        call.pin(old[axis] for axis in sources if axis != main)
        sizes = [new[axis] for axis in targets]
        if is_fixed(old[main]) or math.prod(sizes) > _MAX_MERGED:
            call.pin([old[main]])
            for target in targets:
                result.axes[target] = np.broadcast_to(old[main].min(), new[target]).clip(max=-1)
            continue
        spread = old[main].reshape([-1 if axis == main else 1 for axis in sources])
        block = np.broadcast_to(spread, [old[axis].size for axis in sources]).reshape(sizes)
        varying = [i for i in range(block.ndim) if (block != block.take([0], i)).any()] or [0]
        place, splits = (call.node, targets[0]), call.channels.splits
        if splits is not None and len(varying) > 1:
            fresh = {i: call.channels.fresh(sizes[i]) for i in varying}
            splits.append((place, old[main], fresh))
            for i, labels in fresh.items():
                result.axes[targets[i]] = labels
            continue
        # Channels split over several axes, as in a shuffle, shrink along the heads, the one left
        # to -1 or else the longest. The trial cut confirms that the model's code agrees.
        chosen = max(varying, key=lambda i: (spelled.get(targets[i]) == -1, sizes[i], i))
        if call.channels.head_axes.get(place) in varying:
            chosen = call.channels.head_axes[place]
        rows = np.moveaxis(block, chosen, -1).reshape(-1, sizes[chosen])
        labels = rows[0] if len(varying) == 1 else call.channels.tie_rows(rows)
        result.axes[targets[chosen]] = labels
        result.maskable &= len(varying) == 1
        if len(varying) > 1 or spelled.get(targets[chosen], -1) != -1:
            call.sized(labels)
    return result


@rule("view reshape _unsafe_view")
def reshape(call: Call) -> Value:
    sizes = call["shape"] if "shape" in call.args else call["size"]
    return _reshaped(call, dict(enumerate(sizes)))


@rule("unflatten")
def unflatten(call: Call) -> Value:
    return _reshaped(call, dict(enumerate(call["sizes"], call.dim())))


@rule("flatten unsqueeze ravel")
def flatten(call: Call) -> Value:
    return _reshaped(call, {})


@rule("squeeze")
def squeeze(call: Call) -> Value:
    axes = call.input.axes
    dims = np.atleast_1d(call.args.get("dim", range(len(axes))))
    # An axis cut to one channel would be squeezed away too.
    call.channels.minimums += [(axes[dim], 2) for dim in dims if axes]
    return _reshaped(call, {})


def _like_other(call: Call, result: Value) -> Value:
    pairs = zip(result.axes, call["other"].axes, strict=True)
    return Value([call.channels.tie(*pair) for pair in pairs], result.maskable)


@rule("view_as reshape_as")
def reshape_as(call: Call) -> Value:
    return _like_other(call, _reshaped(call, {}))


def _permuted(call: Call, order: list[int]) -> Value:
    return Value([call.input.axes[axis] for axis in order], call.input.maskable)


@rule("permute")
def permute(call: Call) -> Value:
    return _permuted(call, call["dims"])


@rule("t numpy_T")
def reverse_axes(call: Call) -> Value:
    return _permuted(call, list(reversed(range(len(call.shape)))))


@rule("transpose swapaxes swapdims mT")
def transpose(call: Call) -> Value:
    if not call.shape:
        raise NoRule
    first, second = list(call.args.values())[1:] or (-2, -1)
    order = list(range(len(call.shape)))
    order[first], order[second] = order[second], order[first]
    return _permuted(call, order)


@rule("movedim moveaxis")
def move_axes(call: Call) -> Value:
    # NumPy does the bookkeeping, on an array whose sizes are the axis numbers.
    numbered = np.empty(range(len(call.shape)))
    return _permuted(call, list(np.moveaxis(numbered, call["source"], call["destination"]).shape))


@rule("expand broadcast_to repeat tile")
def repeat(call: Call) -> Value:
    old = call.fixed([1] * (len(call.shape) - len(call.input.axes))) + call.input.axes
    axes = [
        call.channels.fresh(size) if axis.size <= 1 else np.tile(axis, size // axis.size)
        for axis, size in zip(old, call.shape, strict=True)
    ]
    call.sized(*axes)
    pairs = zip(old, axes, strict=True)
    call.channels.copies.update(int(new[0]) for axis, new in pairs if axis.size == 1 < new.size)
    return Value(axes)


@rule("expand_as")
def expand_as(call: Call) -> Value:
    own, axes = call.input.axes, list(call["other"].axes)
    for back in range(1, len(own) + 1):
        if own[-back].size == axes[-back].size:
            axes[-back] = call.channels.tie(own[-back], axes[-back])
    return Value(axes)


@rule("repeat_interleave")
def repeat_interleave(call: Call) -> Value:
    if not isinstance(call["repeats"], int):
        raise NoRule
    axes = list(call.input.axes)
    axes[call.dim()] = np.repeat(axes[call.dim()], call["repeats"])
    return Value(axes)


def _tied_axes(call: Call, parts: list[list[Labels]], skip: int | None = None) -> list[Labels]:
    return [
        np.concatenate(labels) if axis == skip else call.channels.tie(*labels)
        for axis, labels in enumerate(zip(*parts, strict=True))
    ]


def _layered(call: Call, lead: list[Labels], layers: list[Labels]) -> Value:
    """Stacked recurrent states. Their layers are tied only if something uses several at once."""
    call.channels.balance(layers)
    return Value([*lead, layers[0]], layers=layers)


@rule("cat concat concatenate")
def concatenate(call: Call) -> Value:
    # torch ignores empty 1-D tensors here, whatever the rank of the others.
    parts = [part for part in call["tensors"] if len(part.axes) == len(call.shape)]
    dim = call.dim(rank=len(call.shape))
    if all(part.layers for part in parts):
        lead = _tied_axes(call, [part.axes[:-1] for part in parts], dim)
        return _layered(call, lead, [labels for part in parts for labels in part.layers])
    axes = _tied_axes(call, [part.axes for part in parts], dim)
    maskable = all(part.maskable for part in parts)
    if maskable:  # One weight in pieces, such as an LSTM's separate gates.
        others = [axis for axis in range(len(axes)) if axis != dim]
        call.channels.tied_axes += [(axes[i], part.axes[i]) for part in parts[1:] for i in others]
    return Value(axes, maskable)


@rule("stack")
def stack(call: Call) -> Value:
    parts, dim = [part.axes for part in call["tensors"]], call.dim(rank=len(call.shape))
    new = call.fixed([call.shape[dim]])
    if dim == 0 and getattr(call.module, "mylib_stacks_states", False):
        lead = new + _tied_axes(call, [axes[:-1] for axes in parts])
        return _layered(call, lead, [axes[-1] for axes in parts])
    axes = _tied_axes(call, parts)
    return Value(axes[:dim] + new + axes[dim:])


def _with_axis(call: Call, labels: Labels) -> Value:
    axes = list(call.input.axes)
    axes[call.dim()] = labels
    return Value(axes, call.input.maskable)


@rule("chunk unsafe_chunk split unsafe_split split_with_sizes tensor_split")
def split(call: Call) -> list[Value]:
    """Each part keeps the same fraction, so that sizes computed from the width still fit."""
    labels = call.input.axes[call.dim()]
    ends = np.cumsum([shape[call.dim()] for shape in call.shapes])
    if ends[-1] != labels.size or len(list(call.tensors())) > 1:
        raise NoRule
    parts = np.split(labels, ends[:-1])
    call.channels.balance(parts)
    if "chunks" not in call.args:
        call.sized(labels)
    return [_with_axis(call, part) for part in parts]


@rule("slice narrow")
def slice_(call: Call) -> Value:
    labels, size = call.input.axes[call.dim()], call.shape[call.dim()]
    if isinstance(call["start"], Value):
        raise NoRule
    start, _, _ = slice(call["start"], None).indices(labels.size)
    if call.args.get("step", 1) != 1:
        call.pin([labels])
        return _with_axis(call, call.fixed([size])[0])
    parts = np.split(labels, [start, start + size])
    call.channels.balance(parts)
    call.sized(labels)
    return _with_axis(call, parts[1])


@rule("select unbind")
def select(call: Call) -> list[Value]:
    axes, layers = list(call.input.axes), call.input.layers
    selected = axes.pop(call.dim())
    # BART and its kin take `x[..., -1]` only to read its shape.
    if call.node.users or not call.channels.reach.embedding:
        call.pin([selected])
    if layers is None:
        return [Value(axes, call.input.maskable) for _ in call.shapes]
    chosen = [layers[call["index"]]] if "index" in call.args else layers
    return [Value([*axes[:-1], labels]) for labels in chosen]
