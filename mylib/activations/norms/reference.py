"""A norm and its activation in plain PyTorch. `groups` is 0 for a batch norm."""

import math

import torch
from torch import Tensor

from ..._core.checks import widened
from ..reference import KINDS, Kind


def _rectifier(cap: float | None) -> Kind:
    def is_flat(z: Tensor) -> Tensor:
        return z <= 0 if cap is None else (z <= 0) | (z >= cap)

    def value(z: Tensor) -> Tensor:
        return torch.where(is_flat(z), z.detach().clamp(0, cap), z)

    return Kind(value, lambda z: (~is_flat(z)).to(z.dtype), None)


# In the order of visit_norm_kind in _native/activations/norm.h.
ACTIVATIONS = {
    "none": Kind(lambda z: z, torch.ones_like, None),
    "relu": _rectifier(None),
    "relu6": _rectifier(6.0),
    **KINDS,
}


def statistics_shape(x: Tensor, groups: int) -> tuple[int, ...]:
    return (x.shape[0], groups) if groups else (x.shape[1],)


def _in_sets(x: Tensor, groups: int) -> Tensor:
    """As (batch, groups, channels of a group, positions)."""
    sets = groups or x.shape[1]
    size = x.shape[1] // groups if groups else 1
    return widened(x).reshape(x.shape[0], sets, size, math.prod(x.shape[2:]))


def _average(sets: Tensor, groups: int) -> Tensor:
    axes = (2, 3) if groups else (0, 2, 3)
    return sets.mean(axes) if 0 not in sets.shape else sets.sum(axes)


def _spread(statistic: Tensor) -> Tensor:
    return statistic[..., None, None]


def _per_channel(vector: Tensor, sets: Tensor) -> Tensor:
    return vector.to(sets.dtype).reshape(sets.shape[1], sets.shape[2], 1)


def _affine(normal: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = normal if weight is None else normal * _per_channel(weight, normal)
    return scaled if bias is None else scaled + _per_channel(bias, normal)


def statistics(x: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance, which are zero for no elements."""
    sets = _in_sets(x, groups)
    mean = _average(sets, groups)
    return mean, _average((sets - _spread(mean)).square(), groups)


def norm_act(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    groups: int,
    eps: float,
    kind: str,
) -> tuple[Tensor, Tensor, Tensor]:
    sets = _in_sets(x, groups)
    if mean is None or variance is None:
        # From the same widened tensor, so that the parts of x's gradient are rounded once.
        mean, variance = statistics(sets.reshape(x.shape), groups)
    else:
        mean, variance = (given.detach().to(sets.dtype, copy=True) for given in (mean, variance))
    normal = (sets - _spread(mean)) * _spread((variance + eps).rsqrt())
    result = ACTIVATIONS[kind].value(_affine(normal, weight, bias))
    return result.reshape(x.shape).to(x.dtype), mean.detach(), variance.detach()


def norm_act_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    fixed: bool,
    groups: int,
    eps: float,
    kind: str,
) -> tuple[Tensor, Tensor, Tensor]:
    sets = _in_sets(x, groups)
    inverse = _spread((variance.to(sets.dtype) + eps).rsqrt())
    normal = (sets - _spread(mean.to(sets.dtype))) * inverse
    inner = _in_sets(grad, groups) * ACTIVATIONS[kind].slope(_affine(normal, weight, bias))
    through = _affine(inner, weight, None)
    if not fixed:
        along = _spread(_average(through * normal, groups))
        through = through - _spread(_average(through, groups)) - normal * along
    return (
        (through * inverse).reshape(x.shape).to(x.dtype),
        (inner * normal).sum((0, 3)).flatten(),
        inner.sum((0, 3)).flatten(),
    )
