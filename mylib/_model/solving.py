"""Damped least squares from sums of products."""

import torch
from torch import Tensor

from .moments import Moments

_DAMPINGS = [10 ** (power / 2) for power in range(-12, 7)]
# Variation below this fraction of a feature's mean may be rounding, which a fit must not amplify.
_ROUNDING = 1e-4


def _scales(xx: Tensor, mix: float) -> Tensor:
    """Each feature's variance, raised towards the mean: a rare feature's is poorly known."""
    variances = xx.diagonal(dim1=1, dim2=2).clamp(min=0)
    mean = variances.mean(1, keepdim=True)
    return torch.where(mean > 0, torch.lerp(variances, mean, mix), 1)


def _factor(xx: Tensor, ridge: Tensor) -> Tensor:
    """The Cholesky factor, with more damping if rounding has left the matrix indefinite."""
    while True:
        damped = xx.clone()
        damped.diagonal(dim1=1, dim2=2).add_(ridge)
        root, failed = torch.linalg.cholesky_ex(damped)
        if not failed.any():
            return root
        ridge = ridge * 10


def damped_factor(xx: Tensor, rows: int, mix: float) -> Tensor:
    """A covariance's Cholesky factor, trusted less the fewer rows there are for each feature.

    The damping follows each feature's own variance, and with the fraction `mix` their mean.
    """
    damping = min(max(0.1 * xx.size(1) / rows, 1e-5), 1)
    return _factor(xx, damping * _scales(xx, mix))


def damped_inverse(xx: Tensor, rows: int) -> Tensor:
    # Nearly each feature's own variance, so that a constant one costs next to nothing.
    return torch.cholesky_inverse(damped_factor(xx, rows, 0.01))


def solve(fitting: Moments, checking: Moments, centred: bool) -> tuple[Tensor, Tensor]:
    """Return the weights, (groups, features, outputs), and the offsets that best give y from x.

    The damping is the one with which a fit to the first moments does best on the second.
    """
    count = fitting.count + checking.count
    pairs = zip(fitting.means(), checking.means(), strict=True)
    means = [torch.lerp(first, second, checking.count / count) * centred for first, second in pairs]
    (xx, xy), (other_xx, other_xy) = fitting.about(*means), checking.about(*means)
    scales = _scales(xx + other_xx, 0.2)
    floor = count * (_ROUNDING * means[0][:, 0]).square()
    errors: dict[int, float] = {}

    def error(level: int) -> float:
        if level not in errors:
            fit = torch.cholesky_solve(xy, _factor(xx, _DAMPINGS[level] * scales + floor))
            errors[level] = float((fit * (other_xx @ fit - 2 * other_xy)).sum())
        return errors[level]

    level = _DAMPINGS.index(0.1)
    for step in (-1, 1):
        while 0 <= level + step < len(_DAMPINGS) and error(level + step) < error(level):
            level += step
    root = _factor(xx + other_xx, _DAMPINGS[level] * scales + floor)
    weights = torch.cholesky_solve(xy + other_xy, root)
    return weights, means[1] - means[0] @ weights
