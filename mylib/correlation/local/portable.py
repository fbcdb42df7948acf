"""Local correlation as `grid_sample` and a product: the fallback, and the route to ONNX."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import widened
from ..._core.tracing import is_recording, is_tracing
from .. import grids
from . import reference
from .geometry import Call


def _compared(call: Call, queries: Tensor, keys: Tensor) -> Tensor:
    """(B, C, N, S) queries and (B, C, K, N) keys, to (B, groups, K, N, S)."""
    queries, keys = (each.unflatten(1, (call.groups, -1)) for each in (queries, keys))
    if call.metric == "ssd":
        return (queries[:, :, :, None] - keys[..., None]).square().sum(2)
    if is_tracing() or queries.shape[-1] > 1:
        return (keys.permute(0, 1, 4, 3, 2) @ queries.transpose(2, 3)).transpose(2, 3)
    return (queries[:, :, :, None] * keys[..., None]).sum(2)


def _keys(call: Call, maps: Tensor, positions: Tensor) -> Tensor:
    """(B, C, K, N) at (B, K, N, axes) positions."""
    grid = (2 * positions + 1) / grids.extent(maps, call.axes) - 1
    if call.axes == 1:
        maps, grid = maps[:, :, None], torch.cat([grid, torch.zeros_like(grid)], -1)
    mode = "nearest" if call.mode == "nearest" or call.is_whole else "bilinear"
    grid = grid[:, None] if call.axes == 3 else grid
    keys = functional.grid_sample(maps, grid, mode, call.padding, align_corners=False)
    return keys[:, :, 0] if call.axes == 3 else keys


def _by_sampling(call: Call) -> Tensor:
    positions, poison = grids.tamed(reference.positions(call)[..., None].flatten(3).transpose(2, 3))
    features, batch, sites = widened(call.features), positions.shape[0], positions.shape[2]
    queries = widened(call.queries).reshape(batch, features.shape[1], sites, -1)
    each_site = (
        4 * features.shape[1] * call.taps * (queries.shape[3] if call.metric == "ssd" else 1)
    )
    maps = call.maps if call.maps is None else call.maps.clamp(0, features.shape[0] - 1)
    each_map = 0 if maps is None else 4 * features[0].numel()
    entries = []
    for entry in grids.tiles(batch, each_site * sites + each_map):
        own = features[entry] if maps is None else features[maps[entry]]
        parts = [
            _compared(call, queries[entry, :, part], _keys(call, own, positions[entry, :, part]))
            for part in grids.tiles(sites, each_site * own.shape[0])
        ]
        entries.append(grids.joined(parts, 3))
    return grids.joined(entries, 0) + poison.sum(3)[:, None, :, :, None]


def _by_shifting(call: Call) -> Tensor:
    """One pass over the maps for each shift, which reads less than sampling them would."""
    queries, features = widened(call.queries), widened(call.features)
    reach = [r * d for r, d in zip(call.radius, call.dilation, strict=True)]
    margins = list(itertools.chain(*zip(reach[::-1], reach[::-1], strict=True)))
    padded = functional.pad(
        features, margins, "replicate" if call.padding == "border" else "constant"
    )
    volume = queries.new_empty(call.volume_shape())
    for tap, offset in enumerate(reference.window(call._replace(queries=torch.empty(0))).tolist()):
        moved = padded
        for axis, (margin, shift) in enumerate(zip(reach, offset[::-1], strict=True), 2):
            moved = moved.narrow(axis, margin + shift, queries.shape[axis])
        terms = queries * moved if call.metric == "dot" else (queries - moved).square_()
        volume[:, :, tap] = terms.unflatten(1, (call.groups, -1)).sum(2)
        del terms  # So that the next ones take its memory, which is still in the cache.
    return volume


def local_correlation(*args: Any) -> Tensor:
    call = Call(*args)
    if not is_recording() and (call.queries.numel() == 0 or call.taps == 0):
        return reference.local_correlation(*args)
    shifts = not is_recording() and call.is_whole and call.maps is None and max(call.dilation) <= 16
    shifts = shifts and call.queries.shape == call.features.shape
    volume = _by_shifting(call) if shifts else _by_sampling(call)
    volume = volume if call.scale == 1 else volume * call.scale
    return volume.reshape(call.volume_shape()).to(call.queries.dtype)


def _in_tiles(grad: Tensor, call: Call) -> Iterator[tuple[slice, slice, Tensor, Call]]:
    """Runs of batch entries, and of their sites, each as a call with one axis of sites."""
    places = reference.positions(call._replace(maps=None, mode="linear"))[..., None].flatten(3)
    batch, _, _, sites = places.shape
    queries = call.queries.reshape(batch, call.queries.shape[1], sites, -1)
    grad = grad.reshape(batch, call.groups, call.taps, sites, -1)
    origin = places.new_zeros(1, call.axes, 1, 1)
    each_site = 4 * queries[0, :, 0].numel() * call.taps
    for entry in grids.tiles(batch, each_site * sites):
        maps = (
            (call.features[entry], None) if call.maps is None else (call.features, call.maps[entry])
        )
        for part in grids.tiles(sites, each_site * len(queries[entry])):
            piece = call._replace(
                queries=queries[entry, :, part],
                features=maps[0],
                coords=origin,
                offsets=places[entry, :, :, part, None],
                maps=maps[1],
                radius=[0] * call.axes,
                dilation=[1] * call.axes,
            )
            yield entry, part, grad[entry, :, :, part], piece


def _gradients(grad: Tensor, piece: Call, of: tuple[int, ...]) -> tuple[Tensor, ...]:
    """Of the piece's arguments at these places, by autograd through the sampling."""
    arguments: list[Any] = [each.detach() if isinstance(each, Tensor) else each for each in piece]
    for place in of:
        arguments[place] = widened(arguments[place]).requires_grad_()
    with torch.enable_grad():
        volume = _by_sampling(Call(*arguments))
    leaves = [arguments[place] for place in of]
    return torch.autograd.grad(volume, leaves, widened(grad) * piece.scale)


def local_correlation_backward(grad: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    call = Call(*args)
    if is_recording() or not (grad.numel() and call.queries.numel()):
        return reference.local_correlation_backward(grad, *args)
    grad_features = torch.zeros_like(widened(call.features))
    grad_queries = grad_features.new_empty(*call.queries.shape[:2], math.prod(call.sites()), 1)
    grad_queries = grad_queries.expand(
        -1, -1, -1, call.queries.numel() // grad_queries.numel()
    ).clone()
    for entry, part, own, piece in _in_tiles(grad, call):
        grad_queries[entry, :, part], share = _gradients(own, piece, (0, 1))
        grad_features[entry if call.maps is None else slice(None)] += share
    return grad_queries.reshape(call.queries.shape).to(grad.dtype), grad_features.to(grad.dtype)


def local_correlation_positions_backward(grad: Tensor, *args: Any) -> Tensor:
    call = Call(*args)
    if is_recording() or call.mode == "nearest" or not (grad.numel() and call.queries.numel()):
        return reference.local_correlation_positions_backward(grad, *args)
    shape = call.positions_shape()
    result = widened(grad).new_empty(*shape[:3], math.prod(shape[3:]))
    for entry, part, own, piece in _in_tiles(grad, call):
        slopes = _gradients(own, piece, (3,))[0][..., 0]
        result[entry, :, :, part] = slopes.sum(1, keepdim=True) if call.offsets is None else slopes
    return result.reshape(shape)
