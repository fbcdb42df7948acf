"""A call of local correlation: its arguments, their checks, and the shapes that follow."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core import checks

# As in local.h and bind_local.h.
MAX_RADIUS = 128
MAX_TAPS = 1 << 18
MAX_LENGTH = 1 << 24

_CHOICES = {"padding": ("zeros", "border"), "mode": ("linear", "nearest"), "metric": ("dot", "ssd")}


class Call(NamedTuple):
    """The operator's arguments. `radius` and `dilation` have an entry for each axis of the map."""

    queries: Tensor
    features: Tensor
    coords: Tensor | None
    offsets: Tensor | None  # Always (B or 1, K, axes, *Q), where any of Q may be 1.
    maps: Tensor | None  # The public `index`.
    radius: Sequence[int]
    dilation: Sequence[int]
    order: str
    groups: int
    padding: str
    mode: str
    metric: str
    scale: float

    @property
    def axes(self) -> int:
        return self.features.dim() - 2

    @property
    def taps(self) -> int:
        if self.offsets is not None:
            return self.offsets.shape[1]
        return math.prod([2 * each + 1 for each in self.radius])

    @property
    def is_whole(self) -> bool:
        """Whether every query looks around its own place, by whole steps."""
        return self.coords is None and self.offsets is None

    def steps(self) -> list[int]:
        """For x, y and z: how far apart a window's neighbouring taps lie among the K."""
        steps, step = {}, 1
        for name in self.order[::-1]:
            steps[name], step = step, step * (2 * self.radius[-1 - "xyz".index(name)] + 1)
        return [steps[name] for name in "xyz"[: self.axes]]

    def sites(self) -> tuple[int, ...]:
        """Q, with 1 for the last axes along which the queries share their positions."""
        sizes = list(self.queries.shape[2:])
        given = [each for each in (self.coords, self.offsets) if each is not None]
        for back in range(1, len(sizes) + 1):
            if self.coords is None or any(each.shape[-back] != 1 for each in given):
                break
            sizes[-back] = 1
        return tuple(sizes)

    def volume_shape(self) -> tuple[int, ...]:
        return (self.queries.shape[0], self.groups, self.taps, *self.queries.shape[2:])

    def positions_shape(self) -> tuple[int, ...]:
        """Of the gradient of each position that moves by itself."""
        count = 1 if self.offsets is None else self.taps
        return (self.queries.shape[0], count, self.axes, *self.sites())


def _check_positions(name: str, tensor: Tensor, shape: tuple[int, ...], call: Call) -> None:
    """Any axis but those of K and of (x, y, z) may be 1."""
    fixed = len(shape) - call.queries.dim() + 1
    pairs = enumerate(zip(tensor.shape, shape, strict=False))
    if tensor.dim() != len(shape) or any(n != m and (n != 1 or i == fixed) for i, (n, m) in pairs):
        raise ValueError(
            f"{name} must have shape {shape} for these queries and features, or 1 for the batch or "
            f"an axis of the queries; got {tuple(tensor.shape)}"
        )
    if tensor.dtype != checks.accumulator(call.queries.dtype):
        raise TypeError(
            f"{name} must be {checks.accumulator(call.queries.dtype)}, got {tensor.dtype}"
        )
    checks.require_same_device("queries", call.queries, name, tensor)


def _check_window(call: Call) -> None:
    axes = call.axes
    for name, values, least in (("radius", call.radius, 0), ("dilation", call.dilation, 1)):
        most = MAX_RADIUS if name == "radius" else MAX_LENGTH // MAX_RADIUS
        if len(values) != axes or not all(least <= each <= most for each in values):
            raise ValueError(
                f"{name} must be from {least} to {most}, for each of the features' {axes} "
                f"spatial axes; got {tuple(values)}"
            )
    if sorted(call.order) != list("xyz"[:axes]):
        raise ValueError(
            f"order must hold each letter of {'xyz'[:axes]!r} once, got {call.order!r}"
        )
    if call.offsets is not None and (any(call.radius) or max(call.dilation) > 1):
        raise ValueError("offsets replace the window, so give no radius or dilation with them")
    if call.taps > MAX_TAPS:
        source = "radius" if call.offsets is None else "offsets"
        raise ValueError(f"{source} asks for {call.taps} taps, and the limit is {MAX_TAPS}")


def check(call: Call) -> None:
    queries, features, coords, offsets, index = call[:5]
    checks.require_float("queries", queries)
    checks.require_same_kind("queries", queries, "features", features)
    if queries.dim() < 2 or not 3 <= features.dim() <= 5 or queries.shape[1] != features.shape[1]:
        raise ValueError(
            "queries must be (B, C, *Q) and features (M, C, *S) with 1, 2 or 3 spatial axes, "
            f"got {tuple(queries.shape)} and {tuple(features.shape)}"
        )
    if any(not 0 < size <= MAX_LENGTH for size in features.shape[2:]):
        raise ValueError(
            f"each spatial axis of features must be from 1 to {MAX_LENGTH}, "
            f"got {tuple(features.shape)}"
        )
    batch, channels, *sizes = queries.shape
    if call.groups < 1 or channels % call.groups:
        raise ValueError(f"groups must divide the {channels} channels evenly, got {call.groups}")
    for name, choices in _CHOICES.items():
        if getattr(call, name) not in choices:
            raise ValueError(f"{name} must be one of {choices}, got {getattr(call, name)!r}")
    if coords is not None:
        _check_positions("coords", coords, (batch, call.axes, *sizes), call)
    elif len(sizes) != call.axes:
        raise ValueError(
            f"without coords, queries must have the features' {call.axes} spatial axes, "
            f"got shape {tuple(queries.shape)}"
        )
    if offsets is not None:
        taps = offsets.shape[1] if offsets.dim() > 1 else 1
        _check_positions("offsets", offsets, (batch, taps, call.axes, *sizes), call)
    _check_window(call)
    if index is None and features.shape[0] != batch:
        raise ValueError(
            f"without index, features must hold a map for each of the {batch} entries of queries, "
            f"got {features.shape[0]}"
        )
    if index is not None:
        if index.dtype != torch.int64:
            raise TypeError(f"index must hold integers, got {index.dtype}")
        checks.require_shape("index", index, (batch,))
        checks.require_same_device("queries", queries, "index", index)
        if batch > 0 and features.shape[0] == 0:
            raise ValueError("index is out of range: features holds no maps")


def check_index(call: Call) -> None:
    index, count = call.maps, call.features.shape[0]
    if index is not None and index.is_cpu and index.numel():  # Reading a GPU's would wait for it.
        low, high = (int(each) for each in index.aminmax())
        if low < 0 or high >= count:
            culprit = low if low < 0 else high
            raise ValueError(f"index holds {culprit}, which is out of range for {count} maps")
