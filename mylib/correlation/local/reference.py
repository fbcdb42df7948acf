"""Local correlation in plain PyTorch: the definition. It holds every tap's key at once."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import accumulator, widened
from .geometry import Call


def window(call: Call) -> Tensor:
    """(K, axes): each tap's whole offset, as (x, y, z)."""
    numbers, offsets = torch.arange(call.taps, device=call.queries.device), []
    for step, radius, dilation in zip(
        call.steps(), call.radius[::-1], call.dilation[::-1], strict=True
    ):
        place = torch.div(numbers, step, rounding_mode="floor") % (2 * radius + 1)
        offsets.append((place - radius) * dilation)
    return torch.stack(offsets, 1)


def positions(call: Call) -> Tensor:
    """(B, K, axes, *sites). They are NaN for an index out of range, which a GPU lets through."""
    queries, coords, offsets = call.queries, call.coords, call.offsets
    dtype, sizes = accumulator(queries.dtype), queries.shape[2:]
    if coords is None:
        places = [torch.arange(size, device=queries.device).to(dtype) for size in sizes]
        coords = torch.stack(torch.meshgrid(*places, indexing="ij")[::-1])[None]
    if offsets is None:
        offsets = window(call).to(dtype).reshape(1, -1, call.axes, *[1] * len(sizes))
    found = (coords[:, None] + offsets).expand(queries.shape[0], -1, -1, *call.sites())
    if call.maps is not None:
        known = (call.maps >= 0) & (call.maps < call.features.shape[0])
        found = torch.where(known.reshape(-1, *[1] * (found.dim() - 1)), found, math.nan)
    return found.detach().round() if call.mode == "nearest" else found


class _Taps:
    """The points that each tap reads. Tensors are (B, K, *sites), and then any channels."""

    def __init__(self, call: Call) -> None:
        self.call, found = call, positions(call)
        self.rows = widened(call.features).movedim(1, -1).flatten(0, -2)
        self.lost = found.isnan().any(2)
        self.sizes = call.features.shape[2:][::-1]
        # Beyond these bounds nothing changes any more.
        self.places = [
            torch.where(self.lost, -2.0, each).clamp(min=-2).minimum(each.new_ones(()) * (size + 1))
            for each, size in zip(found.unbind(2), self.sizes, strict=True)
        ]
        maps = call.maps
        if maps is None:
            maps = torch.arange(found.shape[0], device=found.device)
        known = (maps >= 0) & (maps < call.features.shape[0])
        self.maps = torch.where(known, maps, 0).reshape(-1, *[1] * (self.lost.dim() - 1))

    def corners(self) -> Iterator[tuple[Tensor, Tensor, list[Tensor], tuple[int, ...]]]:
        """The row of each point, whether it is inside, its weight along each axis, and its side."""
        sides = (0,) if self.call.mode == "nearest" else (0, 1)
        for corner in itertools.product(sides, repeat=self.call.axes):
            row, inside = self.maps, ~self.lost
            weights: list[Tensor] = []
            for place, size, side in reversed(
                list(zip(self.places, self.sizes, corner, strict=True))
            ):
                low = place.detach().floor()
                cell = low.long() + side
                if self.call.padding == "zeros":
                    inside = inside & (cell >= 0) & (cell < size)
                row = row * size + torch.where(cell < size, cell.clamp(min=0), size - 1)
                weights.insert(0, place - low if side else 1 - (place - low))
            yield row, inside[..., None], weights, corner

    def points(self, row: Tensor) -> Tensor:
        return self.rows.index_select(0, row.flatten()).reshape(*row.shape, self.rows.shape[1])

    def keys(self) -> Tensor:
        terms = (
            math.prod(weights)[..., None] * torch.where(inside, self.points(row), 0.0)  # type: ignore[index]
            for row, inside, weights, _ in self.corners()
        )
        return sum(terms)  # type: ignore[return-value]


def _queries(call: Call) -> Tensor:
    return widened(call.queries).movedim(1, -1)[:, None]


def local_correlation(*args: Any) -> Tensor:
    call = Call(*args)
    taps, queries = _Taps(call), _queries(call)
    keys = taps.keys()
    terms = queries * keys if call.metric == "dot" else (queries - keys).square()
    sums = terms.unflatten(-1, (call.groups, queries.shape[-1] // call.groups)).sum(-1)
    sums = sums + torch.where(taps.lost, math.nan, 0.0)[..., None]
    return (sums * call.scale).movedim(-1, 1).to(call.queries.dtype)


def _term_gradients(grad: Tensor, call: Call, taps: _Taps) -> tuple[Tensor, Tensor]:
    """Of the queries and of the keys, with channels last."""
    queries, keys = _queries(call), taps.keys()
    grad = widened(grad).movedim(1, -1) * call.scale
    grad = grad[..., None].expand(*grad.shape, queries.shape[-1] // call.groups).flatten(-2)
    if call.metric == "dot":
        return (grad * keys).sum(1), (grad * queries).sum_to_size(keys.shape)
    slopes = 2 * grad * (queries - keys)
    return slopes.sum(1), -slopes.sum_to_size(keys.shape)


def local_correlation_backward(grad: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    call = Call(*args)
    taps = _Taps(call)
    grad_queries, grad_keys = _term_gradients(grad, call, taps)
    grad_rows = torch.zeros_like(taps.rows)
    for row, inside, weights, _ in taps.corners():
        shares = torch.where(inside, math.prod(weights)[..., None] * grad_keys, 0.0)  # type: ignore[index]
        grad_rows = grad_rows.index_add(0, row.flatten(), shares.flatten(0, -2))
    grad_features = grad_rows.reshape(call.features.movedim(1, -1).shape)
    return grad_queries.movedim(-1, 1).to(grad.dtype), grad_features.movedim(-1, 1).to(grad.dtype)


def local_correlation_positions_backward(grad: Tensor, *args: Any) -> Tensor:
    call = Call(*args)
    taps = _Taps(call)
    grad_keys = _term_gradients(grad, call, taps)[1]
    slopes = [torch.zeros_like(taps.places[0])] * call.axes
    for row, inside, weights, corner in taps.corners() if call.mode == "linear" else ():
        dots = torch.where(inside, grad_keys * taps.points(row), 0.0).sum(-1)
        for axis, side in enumerate(corner):
            others = math.prod(weights[:axis] + weights[axis + 1 :])
            slopes[axis] = slopes[axis] + dots * others * (1 if side else -1)
    return torch.stack(slopes, 2).sum_to_size(call.positions_shape())
