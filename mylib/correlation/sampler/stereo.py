"""The group-wise stereo volume: the sampler's products, with each group as an image of its own."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ... import _checks
from ..._dispatch import Operator
from ..._native.loader import Kernels
from ..._selfcheck import Normal
from . import bilinear
from .geometry import MAX_SHIFTS
from .native import Lattice
from .reference import shifted


def _check_features(name: str, features: Tensor, disparities: int, groups: int) -> None:
    _checks.require_feature_map(name, features)
    if not 1 <= disparities <= MAX_SHIFTS:
        raise ValueError(f"max_disparity must be from 1 to {MAX_SHIFTS}, got {disparities}")
    if features.shape[1] == 0:
        raise ValueError(f"{name} must have channels to take a mean over, got 0")
    if groups < 1 or features.shape[1] % groups:
        raise ValueError(
            f"groups must divide the {features.shape[1]} channels evenly, got {groups}"
        )


def _shape(features: Tensor, disparities: int, groups: int) -> tuple[int, ...]:
    return (features.shape[0], groups, disparities, *features.shape[2:])


def _check(left: Tensor, right: Tensor, disparities: int, groups: int) -> None:
    _checks.require_alike("left", left, "right", right)
    _check_features("left and right", left, disparities, groups)


def _check_backward(grad: Tensor, other: Tensor, second: bool, *sizes: int) -> None:
    _check_features("other", other, *sizes)
    _checks.require_same_kind("grad", grad, "other", other)
    _checks.require_shape("grad", grad, _shape(other, *sizes))


def _grouped(features: Tensor, groups: int) -> Tensor:
    batch, channels, height, width = features.shape
    return features.reshape(batch, groups, channels // groups, height, width)


def _paired(features: Tensor, disparities: int) -> Tensor:
    """(D, 1, W): where x >= d."""
    columns = torch.arange(features.shape[-1], device=features.device)
    return columns >= torch.arange(disparities, device=features.device).view(-1, 1, 1)


def reference(left: Tensor, right: Tensor, disparities: int, groups: int) -> Tensor:
    first, second = (_grouped(_checks.widened(each), groups) for each in (left, right))
    planes = [(first * moved).mean(2) for moved in shifted(second, -1, range(0, -disparities, -1))]
    return torch.where(_paired(left, disparities), torch.stack(planes, 2), 0.0).to(left.dtype)


def _reference_backward(
    grad: Tensor, other: Tensor, second: bool, disparities: int, groups: int
) -> Tensor:
    source, paired = _grouped(_checks.widened(other), groups), _paired(other, disparities)
    total = torch.zeros_like(source)
    for d, weights in enumerate(_checks.widened(grad).unsqueeze(3).unbind(2)):
        if second:
            total = total + shifted(weights * source, -1, [d])[0]
        else:
            total = total + torch.where(paired[d], weights * shifted(source, -1, [-d])[0], 0.0)
    return (total / source.shape[2]).reshape(other.shape).to(other.dtype)


def _as_images(features: Tensor, groups: int) -> Tensor:
    return _grouped(features.contiguous(), groups).flatten(0, 1)


def _geometry(features: Tensor, disparities: int, groups: int) -> tuple[Lattice, Lattice, float]:
    _, channels, height, width = features.shape
    columns = Lattice(0, 1, width, 1 - disparities, 1, disparities, reversed=1)
    return Lattice(0, 1, height, 0, 1, 1), columns, groups / channels


def _native(kernels: Kernels, left: Tensor, right: Tensor, disparities: int, groups: int) -> Tensor:
    volume = left.new_empty(_shape(left, disparities, groups))
    if left.numel():
        images = _as_images(left, groups), _as_images(right, groups)
        kernels.products(*images, volume, *_geometry(left, disparities, groups))
    return volume


def _native_backward(
    kernels: Kernels, grad: Tensor, other: Tensor, second: bool, disparities: int, groups: int
) -> Tensor:
    result = other.new_empty(other.shape)
    if other.numel():
        tensors = grad.contiguous(), _as_images(other, groups), result
        kernels.products_backward(*tensors, second, *_geometry(other, disparities, groups))
    return result


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for shape, sizes in (((2, 6, 4, 37), (5, 2)), ((1, 5, 2, 9), (12, 1))):
        yield normal(*shape), normal(*shape), *sizes


def _backward_samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for features, _, *sizes in _samples(normal):
        grad = normal(*_shape(features, *sizes))
        yield from ((grad, features, second, *sizes) for second in (False, True))


_volume = Operator(
    "stereo_cost_volume(Tensor left, Tensor right, int max_disparity, int groups) -> Tensor",
    family="correlation",
    check=_check,
    allocate=lambda left, right, *sizes: left.new_empty(_shape(left, *sizes)),
    reference=reference,
    native=_native,
    samples=_samples,
    save=bilinear.save_inputs,
    backward=lambda ctx, grad: bilinear.backward(ctx, grad, _volume_backward),
    autocast=("left", "right"),
)

_volume_backward: Operator = Operator(
    "stereo_cost_volume_backward(Tensor grad, Tensor other, bool second, int max_disparity,"
    " int groups) -> Tensor",
    family="correlation",
    check=_check_backward,
    allocate=bilinear.allocate_gradient,
    reference=_reference_backward,
    native=_native_backward,
    samples=_backward_samples,
    save=bilinear.save_backward_inputs,
    backward=lambda ctx, grad: bilinear.double_backward(ctx, grad, _volume, _volume_backward),
)


def stereo_cost_volume(left: Tensor, right: Tensor, max_disparity: int, groups: int = 1) -> Tensor:
    """The mean over each group's channels of `left[..., x] * right[..., x - d]`, and 0 where x < d.

    Args:
        left: (B, C, H, W) features.
        right: (B, C, H, W) features, of the same dtype and device.
        max_disparity: How many disparities there are: d runs from 0 to one below this.
        groups: How many equal groups the channels form.

    Returns:
        (B, groups, max_disparity, H, W)
    """
    disparities = _checks.as_integer("max_disparity", max_disparity)
    return _volume(left, right, disparities, _checks.as_integer("groups", groups))
