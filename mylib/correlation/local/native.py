"""Runs local correlation as native kernels."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._build.loader import Kernels
from ..._core.checks import accumulator, widened
from ..._core.layouts import empty_in_order
from .. import relayout
from ..sampler.native import Lattice, as_images, may_use_tf32
from .geometry import Call

# The kernel for planar shifts stages rows with this much padding at most.
_LONGEST_STAGED_REACH = 1024
_CACHED_BYTES = 8 << 20


def _empty_last(like: Tensor, dtype: torch.dtype) -> Tensor:
    return like.new_empty((like.shape[0], *like.shape[2:], like.shape[1]), dtype=dtype)


def allocate_gradients(
    grad: Tensor, queries: Tensor, features: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """With channels last, as the kernels write them."""
    return tuple(empty_in_order(t, (0, *range(2, t.dim()), 1)) for t in (queries, features))


def _arguments(call: Call, queries: Tensor, features: Tensor, planar_queries: bool) -> list[Any]:
    """As `LocalCall` in bind_local.h takes them."""
    batch, channels, *sizes = call.queries.shape
    sites, coords, offsets = call.sites(), call.coords, call.offsets
    count = math.prod(sites)
    offset_sizes = [1, 1]
    if coords is not None:
        coords = coords.expand(batch, -1, *sites).contiguous()
    if offsets is not None:
        shared = offsets.shape[3:].numel() == 1
        offsets = (offsets if shared else offsets.expand(-1, -1, -1, *sites)).contiguous()
        offset_sizes = [len(offsets), 1 if shared else count]
    numbers = [batch, len(features), channels, call.groups, count, math.prod(sizes) // count]
    numbers += [call.taps, *offset_sizes, call.axes, call.padding == "border"]
    numbers += [call.mode == "nearest" or call.is_whole, call.metric == "ssd", planar_queries]
    for back, step in enumerate(call.steps(), 1):
        extent = sizes[-back] if coords is None else 1
        numbers += [
            call.features.shape[-back],
            extent,
            call.radius[-back],
            call.dilation[-back],
            step,
        ]
    numbers += [1, 1, 0, 1, 1] * (3 - call.axes)
    index = call.maps if call.maps is None else call.maps.contiguous()
    return [queries, features, coords, offsets, index, list(map(int, numbers)), float(call.scale)]


def _with_channels_last(kernels: Kernels, call: Call) -> list[Any]:
    queries, features = (relayout.channels_last(kernels, each) for each in call[:2])
    return _arguments(call, queries, features, False)


def _sampler_lattice(call: Call) -> tuple[Lattice, Lattice, float] | None:
    """The sampler's products serve dot products at whole shifts of one or two planar axes."""
    if not (
        call.is_whole
        and call.maps is None
        and (call.padding, call.metric) == ("zeros", "dot")
        and call.order in ("x", "yx")
        and call.features.is_contiguous()
        and call.features.shape == call.queries.shape
    ):
        return None
    axes = zip(call.queries.shape[2:], call.radius, call.dilation, strict=True)
    lattices = [Lattice(0, 1, size, -r * d, d, 2 * r + 1) for size, r, d in axes]
    return (
        Lattice(0, 1, 1, 0, 1, 1) if call.axes == 1 else lattices[0],
        lattices[-1],
        float(call.scale),
    )


def _as_images(kernels: Kernels, maps: Tensor, groups: int) -> Tensor:
    return as_images(kernels, maps if maps.dim() == 4 else maps[:, :, None], groups)


def _in_cached_parts(kernels: Kernels, call: Call, volume: Tensor) -> Iterator[tuple[Call, Tensor]]:
    """Planar maps are laid out a few at a time, so that the kernel finds them in the cache."""
    count = max(1, _CACHED_BYTES * len(call.features) // max(1, call.features.nbytes))
    is_laid_out = call.features.movedim(1, -1).is_contiguous()
    if kernels.device != "cpu" or is_laid_out or call.maps is not None or count >= len(volume):
        yield call, volume
        return
    fields = call._asdict().items()
    batched = {name: t for name, t in fields if isinstance(t, Tensor) and len(t) == len(volume)}
    for start in range(0, len(volume), count):
        parts: dict[str, Any] = {name: t[start : start + count] for name, t in batched.items()}
        yield call._replace(**parts), volume[start : start + count]


def local_correlation(kernels: Kernels, *args: Any) -> Tensor:
    call = Call(*args)
    queries, features = call[:2]
    volume = queries.new_empty(call.volume_shape())
    if not (queries.numel() and volume.numel()):
        return volume.zero_()
    if lattice := _sampler_lattice(call):
        images = [_as_images(kernels, each, call.groups) for each in call[:2]]
        kernels.products(*images, volume, *lattice, may_use_tf32(kernels, queries))
    elif (
        kernels.device == "cpu"
        and call.is_whole
        and features.is_contiguous()
        and call.radius[-1] * call.dilation[-1] <= _LONGEST_STAGED_REACH
    ):
        kernels.local_shifts(
            *_arguments(call, relayout.planar(kernels, queries), features, True), volume
        )
    else:
        for part, outputs in _in_cached_parts(kernels, call, volume):
            is_planar = part.queries.is_contiguous()
            left = part.queries if is_planar else relayout.channels_last(kernels, part.queries)
            right = relayout.channels_last(kernels, part.features)
            kernels.local(*_arguments(part, left, right, is_planar), outputs)
    return volume


def local_correlation_backward(kernels: Kernels, grad: Tensor, *args: Any) -> tuple[Tensor, ...]:
    call = Call(*args)
    if not (call.queries.numel() and grad.numel()):
        return tuple(each.zero_() for each in allocate_gradients(grad, *args))
    if lattice := _sampler_lattice(call):
        grad, results = grad.contiguous(), []
        for second, other in enumerate((call.features, call.queries)):
            images, result = _as_images(kernels, other, call.groups), other.new_empty(other.shape)
            kernels.products_backward(grad, images, result, bool(second), *lattice)
            results.append(relayout.channels_last(kernels, result))
        return tuple(result.movedim(-1, 1) for result in results)
    arguments = [*_with_channels_last(kernels, call), widened(grad).contiguous()]
    results = [_empty_last(each, accumulator(grad.dtype)) for each in call[:2]]
    if kernels.device == "cpu":
        kernels.local_backward(*arguments, *results)
    else:
        cells = grad.new_empty(len(grad) * math.prod(call.sites()) * call.taps, dtype=torch.int64)
        kernels.local_queries_backward(*arguments, results[0], cells)
        kernels.local_features_backward(*arguments, *cells.sort(stable=True), results[1])
    return tuple(result.to(grad.dtype).movedim(-1, 1) for result in results)


def allocate_positions(grad: Tensor, *args: Any) -> Tensor:
    return grad.new_empty(Call(*args).positions_shape(), dtype=accumulator(grad.dtype))


def local_correlation_positions_backward(kernels: Kernels, grad: Tensor, *args: Any) -> Tensor:
    call, result = Call(*args), allocate_positions(grad, *args)
    if call.mode == "nearest" or not (call.queries.numel() and grad.numel()):
        return result.zero_()
    arguments = _with_channels_last(kernels, call)
    kernels.local_positions_backward(*arguments, widened(grad).contiguous(), result)
    return result
