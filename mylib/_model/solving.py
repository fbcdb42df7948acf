"""Damped least squares from sums of products."""

import functools

import torch
from torch import Tensor

_LEAST, _STEP, _MOST = 1e-7, 4.0, 1e3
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
    return _factor(xx, min(max(0.1 * xx.size(1) / rows, 1e-5), 1) * _scales(xx, mix))


def damped_inverse(xx: Tensor, damping: float) -> Tensor:
    # Half of each feature's own variance, so that a constant one is the cheapest.
    return torch.cholesky_inverse(_factor(xx, damping * _scales(xx, 0.5)))


def solve(xx: Tensor, xy: Tensor, damping: float, offsets: Tensor) -> Tensor:
    """The weights that best give y from x. `offsets` is what centring took from the diagonal."""
    ridge = damping * _scales(xx[None], 1) + _ROUNDING**2 * offsets
    return torch.cholesky_solve(xy, _factor(xx[None], ridge)[0])


def best_damping(folds: list[tuple[Tensor, Tensor]], start: float, offsets: Tensor) -> float:
    """The one with which a fit to the first fold's x'x and x'y does best on the second's."""
    (xx, xy), (other_xx, other_xy) = folds

    @functools.cache
    def error(level: int) -> float:
        fit = solve(xx, xy, start * _STEP**level, offsets)
        return float((fit * (other_xx @ fit - 2 * other_xy)).sum())

    level = 0
    for step in (-1, 1):
        while _LEAST < start * _STEP ** (level + step) < _MOST and error(level + step) < error(
            level
        ):
            level += step
    return float(start * _STEP**level)
