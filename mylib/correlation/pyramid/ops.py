"""The pyramid lookup's operators. `planar` is False for the 1-D form."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._build.loader import Kernels
from ..._core import checks
from ..._core.operator import Operator, recorder
from ..._core.selfcheck import Normal, Shortcut
from . import layout, native, portable, reference

_ARGUMENTS = "Tensor fmap1, Tensor pyramid, Tensor coords, int num_levels, int radius, bool planar"


def _check(
    first: Tensor, pyramid: Tensor, coords: Tensor, num_levels: int, radius: int, planar: bool
) -> None:
    checks.require_feature_map("fmap1", first)
    layout.check_sizes(num_levels, radius)
    checks.require_shape("pyramid", pyramid, layout.pyramid_shape(first, num_levels, planar))
    checks.require_shape("coords", coords, (first.shape[0], 2, *first.shape[2:]))
    checks.require_same_kind("fmap1", first, "pyramid", pyramid)
    checks.require_same_kind("fmap1", first, "coords", coords)


def _check_backward(
    grad: Tensor, first: Tensor, pyramid: Tensor, coords: Tensor, *sizes: Any
) -> None:
    _check(first, pyramid, coords, *sizes)
    checks.require_shape("grad", grad, layout.volume_shape(first, *sizes))
    checks.require_same_kind("fmap1", first, "grad", grad)


# The second is spread so far that neighbours' windows do not overlap.
_SAMPLES = (
    ((2, 16, 5, 6), 2, (2, 1, True)),
    ((1, 32, 9, 11), 6, (1, 0, True)),
    ((1, 16, 2, 19), 5, (3, 2, False)),
)
# RAFT's settings, RAFT-small's with more channels than CUDA stages at once, and RAFT-Stereo's.
_VARIANTS = (
    ((1, 20, 8, 11), 5, (4, 4, True)),
    ((1, 272, 3, 4), 2, (2, 3, True)),
    ((1, 20, 2, 19), 7, (4, 4, False)),
)


def _samples(normal: Normal, table: Any = _SAMPLES) -> Iterator[tuple[Any, ...]]:
    for shape, spread, sizes in table:
        pyramid = layout.build(checks.widened(normal(*shape)), sizes[0], sizes[2]).to(normal.dtype)
        # Never whole at any level, where the gradient jumps.
        coords = (normal(shape[0], 2, *shape[2:]) * spread).abs().floor().clamp(max=20) + 0.25
        yield normal(*shape), pyramid, coords, *sizes


def _backward_samples(normal: Normal, table: Any = _SAMPLES) -> Iterator[tuple[Any, ...]]:
    for args in _samples(normal, table):
        yield normal(*layout.volume_shape(args[0], *args[3:])), *args


def _save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*args[:3])
    ctx.sizes = args[3:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    args = (grad.contiguous(), *ctx.saved_tensors, *ctx.sizes)
    features = _features_backward(*args) if any(ctx.needs_input_grad[:2]) else (None, None)
    return *features, _coords_backward(*args) if ctx.needs_input_grad[2] else None


class FromVolumes(torch.autograd.Function):
    """A lookup that `grid_sample` has made. That has one derivative, so the operator gives more."""

    @staticmethod
    def forward(ctx: Any, found: Tensor, *args: Any) -> Tensor:
        _save(ctx, args, found)
        return found.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if not torch.is_grad_enabled():
            return grad, *[None] * 6
        args = (grad.contiguous(), *ctx.saved_tensors, *ctx.sizes)
        return None, *_features_backward(*args), _coords_backward(*args), None, None, None


def _empty(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(t, memory_format=torch.contiguous_format) for t in tensors)


lookup = Operator(
    f"pyramid_lookup({_ARGUMENTS}) -> Tensor",
    family="correlation",
    check=_check,
    allocate=lambda first, _, __, *sizes: first.new_empty(layout.volume_shape(first, *sizes)),
    reference=reference.lookup,
    portable=portable.lookup,
    native=native.lookup,
    samples=_samples,
    variants=partial(_samples, table=_VARIANTS),
    save=_save,
    backward=_backward,
)


def _look_up_widened(*args: Any) -> Tensor:
    *own, (kernels, dtype) = args
    _check(*own)
    return native.lookup(kernels, *own, widened_from=dtype)


# `lookup` in eager mode, given also the kernels and the half type that the maps were widened from.
# Tensor cores then lose nothing.
lookup_widened = recorder(lookup, _look_up_widened, extra=1)

_features_backward = Operator(
    f"pyramid_lookup_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)",
    family="correlation",
    check=_check_backward,
    allocate=lambda *args: _empty(*args[1:3]),
    reference=reference.lookup_backward,
    native=native.lookup_backward,
    samples=_backward_samples,
    variants=partial(_backward_samples, table=_VARIANTS),
)

_coords_backward = Operator(
    f"pyramid_lookup_coords_backward(Tensor grad, {_ARGUMENTS}) -> Tensor",
    family="correlation",
    check=_check_backward,
    allocate=lambda *args: _empty(args[3])[0],
    reference=reference.lookup_coords_backward,
    native=native.lookup_coords_backward,
    samples=_backward_samples,
    variants=partial(_backward_samples, table=_VARIANTS),
)


def _from_stored(kernels: Kernels, *args: Any) -> Tensor:
    first, pyramid, coords = map(checks.widened, args[:3])
    stored = native.stored_volume(first, pyramid, args[3])
    return native.stored_lookup(kernels, first, stored, coords, *args[3:]).to(args[0].dtype)


_rows = partial(_samples, table=(_SAMPLES[2], _VARIANTS[2]))
Shortcut("pyramid_stored_lookup", "correlation", _rows, _from_stored, reference.lookup, "cpu")
