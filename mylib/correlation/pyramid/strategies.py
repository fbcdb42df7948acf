"""The ways to serve one pyramid's lookups. `choose` picks one as the pyramid is built.

A call that its strategy cannot take, such as a compiled one, goes to the operator.
"""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import backend, checks, compat
from ..._core.autotune import autotuner
from ..._core.operator import eager_kernels, is_eager
from ..._core.tracing import is_exporting_to_onnx, is_tracing
from . import layout, native, ops, portable, trials


class Maps(NamedTuple):
    first: Tensor
    pyramid: Tensor
    sizes: tuple[int, int, bool]  # The number of levels, the radius, and whether they are planar.
    dtype: torch.dtype  # Before widening.

    @classmethod
    def of(cls, fmap1: Tensor, fmap2: Tensor, sizes: tuple[int, int, bool]) -> "Maps":
        # Half types are widened once, since coordinates and pooled levels need the precision.
        # Always a copy, since a streaming caller may reuse its buffer for the next frame.
        wide = checks.accumulator(fmap1.dtype)
        first = fmap1.to(wide, memory_format=torch.contiguous_format, copy=True)
        return cls(first, layout.build(checks.widened(fmap2), *sizes[::2]), sizes, fmap1.dtype)

    def arguments(self, coords: Tensor) -> tuple[Any, ...]:
        return self.first, self.pyramid, coords, *self.sizes

    def stored_bytes(self) -> int:
        batch, _, height, width = self.first.shape
        points = self.pyramid.shape[2] // (1 if self.sizes[2] else max(1, height))
        return batch * height * width * points * self.first.element_size()


def _wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and compat.any_requires_grad(*tensors)


def _may_autotune() -> bool:
    return backend.current() == "auto" and not torch.are_deterministic_algorithms_enabled()


class OnDemand:
    """The operator, which computes each product as it is needed."""

    def __init__(self, maps: Maps) -> None:
        self.maps = maps

    def __call__(self, coords: Tensor) -> Tensor:
        return ops.lookup(*self.maps.arguments(coords))


class OnTensorCores(OnDemand):
    """Tells the kernel that the maps hold values of a half type."""

    def __call__(self, coords: Tensor) -> Tensor:
        args = self.maps.arguments(coords)
        if kernels := eager_kernels("correlation", *args[:3]):
            return ops.lookup_widened(*args, (kernels, self.maps.dtype))
        return super().__call__(coords)


class Sampled(OnDemand):
    """`grid_sample` in a stored volume: for ONNX, without kernels, or where timed as quicker."""

    def __init__(self, maps: Maps, is_quicker: bool = False) -> None:
        self.maps, self.is_quicker = maps, is_quicker
        with compat.without_autocast():
            self.volumes = portable.Volumes(maps.first, maps.pyramid, *maps.sizes)

    def sample(self, coords: Tensor) -> Tensor:
        args = self.maps.arguments(coords)
        if not is_tracing():
            ops.lookup.check(*args)
        found = self.volumes(coords)
        return found if is_exporting_to_onnx() else ops.FromVolumes.apply(found, *args)

    def __call__(self, coords: Tensor) -> Tensor:
        serves = is_exporting_to_onnx() or (
            is_eager(self.maps.first, coords)
            and ((self.is_quicker and _may_autotune()) or not eager_kernels("correlation", coords))
        )
        return self.sample(coords) if serves else super().__call__(coords)


class Stored(OnDemand):
    """The 1-D form on the CPU. Inference reads a stored volume, which its first call builds."""

    @functools.cached_property
    def volume(self) -> Tensor:
        return native.stored_volume(*self.maps[:2], self.maps.sizes[0])

    def __call__(self, coords: Tensor) -> Tensor:
        args = self.maps.arguments(coords)
        kernels = None if compat.any_autocast() else eager_kernels("correlation", *args[:3])
        if not kernels or _wants_gradient(*args[:3]):
            return super().__call__(coords)
        ops.lookup.check(*args)
        return native.stored_lookup(kernels, self.maps.first, self.volume, coords, *self.maps.sizes)


def _on_gpu(maps: Maps) -> OnDemand:
    return OnTensorCores(maps) if maps.dtype.itemsize == 2 else OnDemand(maps)


def _sampling_wins(maps: Maps, kernels: Any) -> bool:
    first, training = maps.first, _wants_gradient(*maps[:2])
    like = first.new_empty(0, dtype=maps.dtype)
    wins = _AUTOTUNERS[maps.sizes[2]].torch_wins(kernels, like, trials.size(first), training)
    # A backward pass holds the volume, its gradient, and one lookup's part of that.
    return wins and autotuner.has_room(first, maps.stored_bytes() * (3 if training else 1))


def choose(maps: Maps, most_stored_bytes: int) -> OnDemand:
    first, planar = maps.first, maps.sizes[2]
    if is_exporting_to_onnx():
        return Sampled(maps)
    if not (is_eager(first, maps.pyramid) and first.numel()):
        return OnDemand(maps)
    kernels, fits = eager_kernels("correlation", first), maps.stored_bytes() <= most_stored_bytes
    if not kernels:
        # On a GPU, `grid_sample` has no deterministic backward.
        may_sample = first.is_cpu or not torch.are_deterministic_algorithms_enabled()
        return Sampled(maps) if fits and may_sample else OnDemand(maps)
    if kernels.entry or kernels.device == "cuda":
        with contextlib.suppress(torch.OutOfMemoryError):
            if fits and _sampling_wins(maps, kernels):
                return Sampled(maps, is_quicker=True)
        return _on_gpu(maps)
    return Stored(maps) if fits and not planar else OnDemand(maps)


def _autotuner(name: str, planar: bool) -> autotuner.Autotuner:
    def job(stored: bool, fmap1: Tensor, fmap2: Tensor, coords: Tensor) -> list[Tensor]:
        maps = Maps.of(fmap1, fmap2, (4, 4, planar))
        look_up = Sampled(maps).sample if stored else _on_gpu(maps)
        coords = checks.widened(coords.detach())
        return [look_up(coords) for _ in range(trials.LOOKUPS)]

    run = functools.partial(job, True)
    candidate = autotuner.Candidate(trials.trials, trials.size, trials.AXES, run, trains=True)
    return autotuner.Autotuner(name, "correlation", functools.partial(job, False), candidate)


# By whether the levels are planar.
_AUTOTUNERS = _autotuner("pyramid_1d", False), _autotuner("pyramid", True)
