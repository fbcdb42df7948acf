"""Local correlation's operators and public function."""

import math
import numbers
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.autotune.autotuner import Candidate
from ..._core.functions import unscriptable
from ..._core.operator import Operator
from ..._core.selfcheck import Normal, Samples
from . import geometry, native, portable, reference
from .geometry import Call

_ARGUMENTS = (
    "Tensor queries, Tensor features, Tensor? coords, Tensor? offsets, Tensor? index, "
    "int[] radius, int[] dilation, str order, int groups, str padding, str mode, str metric, "
    "float scale"
)


def _check_backward(grad: Tensor, *args: Any) -> None:
    geometry.check(call := Call(*args))
    checks.require_shape("grad", grad, call.volume_shape())
    checks.require_same_kind("queries", call.queries, "grad", grad)


def _check_positions_backward(grad: Tensor, *args: Any) -> None:
    _check_backward(grad, *args)
    if Call(*args).is_whole:
        raise ValueError("without coords or offsets, there are no positions to take a gradient")


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    """One for each kind of work, and for each option."""

    def places(*shape: int) -> Tensor:
        # Never whole or half, where the gradient or the nearest point jumps.
        return (checks.widened(normal(*shape)) * 3).floor() + 2.3125

    index = torch.tensor([1, 0, 1], device=normal.device)
    tracks = normal(3, 20, 5), normal(2, 20, 6, 7), places(3, 2, 5), None, index
    yield *tracks, [1, 2], [1, 1], "xy", 1, "zeros", "linear", "dot", 0.5
    shared = normal(1, 6, 2, 19), normal(1, 6, 4, 5), places(1, 2, 2, 1), None, None
    yield *shared, [1, 1], [2, 1], "yx", 2, "border", "linear", "dot", 1.0
    free = (
        normal(2, 70, 3),
        normal(2, 70, 3, 4, 5),
        places(2, 3, 3).floor(),
        places(1, 4, 3, 3) - 2,
        None,
    )
    yield *free, [0] * 3, [1] * 3, "zyx", 1, "zeros", "linear", "ssd", 0.1
    line = normal(2, 4, 3, 2), normal(2, 4, 9), places(1, 1, 3, 2), None, None
    yield *line, [2], [1], "x", 4, "border", "nearest", "ssd", 1.0
    volumes = normal(1, 3, 2, 3, 18), normal(1, 3, 2, 3, 18), None, None, None
    yield *volumes, [1, 1, 2], [1] * 3, "xyz", 1, "zeros", "linear", "ssd", 1.0
    images = normal(1, 4, 3, 9), normal(1, 4, 3, 9), None, None, None
    yield *images, [1, 1], [1, 2], "yx", 2, "zeros", "linear", "dot", 2.0


def _variants(normal: Normal) -> Iterator[tuple[Any, ...]]:
    """A tracker's window of 49 taps, whose queries share it, and RAFT's of 81."""
    for queries, sites, radius in (((1, 70, 2, 49), (2, 1), 3), ((1, 16, 3, 5), (3, 5), 4)):
        coords = (checks.widened(normal(1, 2, *sites)) * 3).floor() + 4.3125
        tensors = normal(*queries), normal(1, queries[1], 9, 10), coords, None, None
        yield *tensors, [radius] * 2, [1, 1], "yx", 1, "zeros", "linear", "dot", 1.0


def _backward_samples(normal: Normal, forward: Samples = _samples) -> Iterator[tuple[Any, ...]]:
    return ((normal(*Call(*args).volume_shape()), *args) for args in forward(normal))


def _trials(normal: Normal) -> Iterator[tuple[Any, ...]]:
    """A few tracks, tracks whose 49 queries share a window, and dense flow."""
    for batch, sites, sharing, radius in ((8, 16, 1, 3), (8, 64, 49, 3), (1, 48 * 64, 1, 4)):
        coords = checks.widened(normal(batch, 2, sites, 1)) * 8 + 24
        tensors = normal(batch, 128, sites, sharing), normal(batch, 128, 48, 64), coords, None, None
        yield *tensors, [radius] * 2, [1, 1], "yx", 1, "zeros", "linear", "dot", 1.0


def _size(*args: Any) -> tuple[int, ...] | None:
    call = Call(*args)
    # Only sampling is timed. And `grid_sample` rounds positions, which can move a nearest point.
    if call.is_whole or call.mode != "linear" or call.metric != "dot" or call.maps is not None:
        return None
    batch, channels, *sizes = call.queries.shape
    sites = math.prod(call.sites())
    return batch * sites, math.prod(sizes) // max(1, sites), channels, call.taps


def _save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*args[:5])
    ctx.options = args[5:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    args, needs = (*ctx.saved_tensors, *ctx.options), ctx.needs_input_grad
    grads = _features_backward(grad, *args) if needs[0] or needs[1] else (None, None)
    if not (needs[2] or needs[3]):
        return grads
    each = _positions_backward(grad, *args)
    return (
        *grads,
        each.sum(1).sum_to_size(args[2].shape) if needs[2] else None,
        each.sum_to_size(args[3].shape) if needs[3] else None,
    )


_correlate = Operator(
    f"local_correlation({_ARGUMENTS}) -> Tensor",
    family="correlation",
    check=lambda *args: geometry.check(Call(*args)),
    check_values=lambda *args: geometry.check_index(Call(*args)),
    allocate=lambda *args: args[0].new_empty(Call(*args).volume_shape()),
    reference=reference.local_correlation,
    portable=portable.local_correlation,
    candidate=Candidate(_trials, _size, ("windows", "sharing", "channels", "taps")),
    native=native.local_correlation,
    samples=_samples,
    variants=_variants,
    save=_save,
    backward=_backward,
    autocast=("queries", "features"),
)

_features_backward = Operator(
    f"local_correlation_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)",
    family="correlation",
    check=_check_backward,
    allocate=native.allocate_gradients,
    reference=reference.local_correlation_backward,
    portable=portable.local_correlation_backward,
    native=native.local_correlation_backward,
    samples=_backward_samples,
    variants=partial(_backward_samples, forward=_variants),
)

_positions_backward = Operator(
    f"local_correlation_positions_backward(Tensor grad, {_ARGUMENTS}) -> Tensor",
    family="correlation",
    check=_check_positions_backward,
    allocate=native.allocate_positions,
    reference=reference.local_correlation_positions_backward,
    portable=portable.local_correlation_positions_backward,
    native=native.local_correlation_positions_backward,
    samples=lambda normal: [args for args in _backward_samples(normal) if args[3] is not None],
    variants=partial(_backward_samples, forward=_variants),
)


def _for_each_axis(name: str, value: Any, axes: int) -> list[int]:
    values = value if isinstance(value, tuple | list) else [value] * axes
    return [checks.as_integer(name, each) for each in values]


def _as_positions(name: str, value: Any, queries: Tensor) -> Tensor | None:
    if value is not None and not (isinstance(value, Tensor) and not value.is_complex()):
        raise TypeError(f"{name} must be a real tensor or None, got {type(value).__name__}")
    return value if value is None else value.to(checks.accumulator(queries.dtype))


@unscriptable
def local_correlation(
    queries: Tensor,
    features: Tensor,
    coords: Tensor | None = None,
    *,
    radius: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    offsets: Tensor | None = None,
    groups: int = 1,
    index: Tensor | None = None,
    padding: str = "zeros",
    mode: str = "linear",
    metric: str = "dot",
    scale: float = 1.0,
    order: str | None = None,
) -> Tensor:
    """Compare each query with a map at K positions around its coordinates.

    Gradients go to `queries`, `features`, `coords` and `offsets`. Below, n is the number of the
    map's spatial axes. Positions are (x, y, z) in pixels, with whole numbers at pixel centres.

    Args:
        queries: (B, C, *Q).
        features: (M, C, *S) with 1, 2 or 3 spatial axes. With channels last in memory it is read
            as it lies; otherwise each call with `coords` or `offsets` lays a copy out so.
        coords: (B, n, *Q). An axis of size 1 broadcasts, and last axes of size 1 make their queries
            share one window. None is each query's own place.
        radius: Of a window of 2 * radius + 1 taps an axis: an int, or one for each of S.
        dilation: The distance between the window's taps, likewise.
        offsets: In place of a window: (K, n), or (B, K, n, *Q) for each query its own.
        groups: How many equal groups of channels get a sum of their own.
        index: (B,) integers: the map that each entry reads. None needs M = B.
        padding: Outside the map, "zeros" or the "border".
        mode: Between pixels, "linear" or "nearest".
        metric: The "dot" product, or "ssd", the sum of squared differences.
        scale: A factor on every result.
        order: The window's axes from the slowest to the fastest. The default is "x", "yx" or "zyx".

    Returns:
        (B, groups, K, *Q), in the dtype of `queries`.

    Raises:
        TypeError: If `queries` and `features` are not floating-point tensors of one dtype, or
            another argument has the wrong type.
        ValueError: If shapes or devices do not match, an option is unknown or out of range, or
            `offsets` comes with a radius or a dilation.
        IndexError: If `index` names no map. On a GPU, that entry's results are NaN instead.

    Example:
        >>> tracks, frame = torch.randn(1, 16, 100), torch.randn(1, 16, 24, 32)
        >>> points = 20 * torch.rand(1, 2, 100)
        >>> local_correlation(tracks, frame, points, radius=3).shape
        torch.Size([1, 1, 49, 100])
    """
    for name, value in (("queries", queries), ("features", features)):
        checks.require_tensor(name, value)
    for name, text in (
        ("padding", padding),
        ("mode", mode),
        ("metric", metric),
        ("order", order or ""),
    ):
        if not isinstance(text, str):
            raise TypeError(f"{name} must be a string, got {text!r}")
    if not isinstance(scale, (int, float, numbers.Real, torch.SymFloat)):
        raise TypeError(f"scale must be a number, got {type(scale).__name__}")
    axes = features.dim() - 2
    coords, offsets = (
        _as_positions("coords", coords, queries),
        _as_positions("offsets", offsets, queries),
    )
    if offsets is not None and offsets.dim() == 2:
        offsets = offsets.reshape(1, *offsets.shape, *[1] * (queries.dim() - 2))
    if isinstance(index, Tensor) and index.dtype in (
        torch.int32,
        torch.int16,
        torch.int8,
        torch.uint8,
    ):
        index = index.long()
    window = _for_each_axis("radius", radius, axes), _for_each_axis("dilation", dilation, axes)
    options = order or "zyx"[3 - axes :], checks.as_integer("groups", groups), padding, mode, metric
    return _correlate(queries, features, coords, offsets, index, *window, *options, scale * 1.0)
