"""Operators that mix values along some axes, which stay whole, and leave the others alone."""

import re
from collections.abc import Collection

import numpy as np

from ..call import Call, NoRule, Value, rule
from .elementwise import pointwise


def mix(call: Call, mixed: Collection[int]) -> list[Value]:
    """Pin the `mixed` axes of the input, which each result resizes or drops, and other tensors."""
    axes = call.input.axes
    mixed = {axis % len(axes) for axis in mixed} if axes else set()
    call.pin(axes[axis] for axis in mixed)
    call.pin_others(call.input)
    if len(call.shape) != len(axes):
        return [Value([a for i, a in enumerate(axes) if i not in mixed]) for _ in call.shapes]
    resized = call.fixed(call.shape)
    return [
        Value([resized[i] if i in mixed else a for i, a in enumerate(axes)]) for _ in call.shapes
    ]


def named_axes(call: Call) -> Collection[int]:
    dims = call.args.get("dim", call.args.get("dims"))
    return [dims] if isinstance(dims, int) else dims or range(len(call.input.axes))


@rule("""
    sum prod amax amin argmax argmin logsumexp median any all softmax _softmax log_softmax
    _log_softmax cumsum cumprod flip roll sort topk index_select
""")
def along_dim(call: Call) -> list[Value]:
    return mix(call, named_axes(call))


@rule("norm linalg_vector_norm linalg_norm")
def root_along_dim(call: Call) -> list[Value]:
    call.channels.nonzero += call.input.axes
    return mix(call, named_axes(call))


@rule("max min")
def extremum(call: Call) -> Value | list[Value] | None:
    return pointwise(call) if "other" in call.args else along_dim(call)


@rule("""
    max_pool1d max_pool2d max_pool3d max_pool1d_with_indices max_pool2d_with_indices
    max_pool3d_with_indices avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa
""")
def spatial(call: Call) -> list[Value]:
    return mix(call, range(-int(re.findall(r"(\d)d", call.operator)[0]), 0))


@rule("max_unpool2d max_unpool3d")
def unpool(call: Call) -> Value:
    lead = len(call.shape) - len(call["output_size"])
    values, indices = call.input.axes, call["indices"].axes
    call.pin(values[lead:] + indices[lead:])
    tied = [call.channels.tie(*pair) for pair in zip(values[:lead], indices, strict=False)]
    return Value(tied + call.fixed(call.shape[lead:]))


@rule("grid_sampler")
def grid_sampler(call: Call) -> list[Value]:
    return mix(call, [0, *range(2, len(call.shape))])


@rule("pad constant_pad_nd")
def pad(call: Call) -> list[Value]:
    return mix(call, [-1 - position // 2 for position, size in enumerate(call["pad"]) if size])


@rule("index")
def index(call: Call) -> Value:
    axes = call.input.axes
    indexed = [axis for axis, each in enumerate(call["indices"]) if each is not None]
    call.pin(axes[axis] for axis in indexed)
    call.pin_others(call.input)
    rest = [labels for axis, labels in enumerate(axes) if axis not in indexed]
    # As in NumPy, the index's axes take the place of adjacent indexed ones, or else come first.
    start = indexed[0] if indexed[-1] - indexed[0] == len(indexed) - 1 else 0
    made = call.fixed(call.shape[start : start + len(call.shape) - len(rest)])
    return Value(rest[:start] + made + rest[start:])


@rule("gather")
def gather(call: Call) -> Value:
    """As in relative attention, where each head picks positions by the same index."""
    if not call.channels.reach.heads:
        raise NoRule
    axes = []
    for axis, pair in enumerate(zip(call.input.axes, call["index"].axes, strict=True)):
        is_shared = axis != call.dim() and pair[0].size == pair[1].size
        axes.append(call.channels.tie(*pair) if is_shared else call.pin(pair)[1])
    return Value(axes)


@rule("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(call: Call) -> Value:
    *batch, channels, height, width = call.input.axes
    call.pin([height, width])
    if call.shape[-3] < channels.size:
        channels = call.channels.tie_rows(channels.reshape(call.shape[-3], -1).T)
    else:
        channels = np.repeat(channels, call.shape[-3] // channels.size)
    return Value([*batch, channels, *call.fixed(call.shape[-2:])])


@rule("glu")
def glu(call: Call) -> Value:
    axes = list(call.input.axes)
    axes[call.dim()] = call.channels.tie_rows(axes[call.dim()].reshape(2, -1))
    return Value(axes)


@rule("channel_shuffle native_channel_shuffle")
def channel_shuffle(call: Call) -> Value:
    batch, channels, *rest = call.input.axes
    shared = call.channels.tie_rows(channels.reshape(call["groups"], -1))
    return Value([batch, np.repeat(shared, call["groups"]), *rest])
