"""Greedy second-order selection: the order in which units go, and what each costs.

With H the inputs' covariance and W the weights, dropping the columns S and refitting the others
costs trace(W[:, S] inv(inv(H)[S, S]) W[:, S]'), as in Optimal Brain Surgeon and ZipLM.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Each round ranks a shortlist exactly, and only then updates the full matrices.
_ROUNDS = 16


class Share(NamedTuple):
    """What one consumer sees of some units. Each has an equal run of columns, in their order."""

    # inv(H), (columns, columns), and W', (columns, outputs).
    inverse: Tensor
    weights: Tensor


def _blocks(matrix: Tensor, units: int) -> Tensor:
    """The diagonal block of each unit."""
    size = len(matrix) // units
    return matrix.view(units, size, units, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _losses(inverse: Tensor, gram: Tensor) -> Tensor:
    """From each unit's blocks of inv(H) and of W'W."""
    if inverse.size(-1) == 1:
        return (gram / inverse)[..., 0, 0]
    return torch.linalg.solve_ex(inverse, gram)[0].diagonal(dim1=-2, dim2=-1).sum(-1)


def _columns(fraction: Share, count: int, units: Tensor) -> Tensor:
    columns = torch.arange(len(fraction.inverse), device=units.device)
    return columns.view(count, -1)[units].flatten()


def _without(fraction: Share, count: int, gone: Tensor, rest: Tensor) -> Share:
    gone, rest = _columns(fraction, count, gone), _columns(fraction, count, rest)
    rows = fraction.inverse[gone]
    root = torch.linalg.cholesky_ex(rows[:, gone])[0]
    across = torch.linalg.solve_triangular(root, rows[:, rest], upper=False)
    lost = torch.linalg.solve_triangular(root, fraction.weights[gone], upper=False)
    return Share(
        fraction.inverse[rest[:, None], rest].addmm_(across.T, across, alpha=-1),
        fraction.weights[rest].addmm_(across.T, lost, alpha=-1),
    )


def _one_by_one(fractions: list[Share], count: int, listed: Tensor, steps: int) -> dict[int, float]:
    """Remove `steps` of the listed units, always the cheapest. Returns each with its loss."""
    by_size: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for fraction in fractions:
        columns = _columns(fraction, count, listed)
        weights = fraction.weights[columns]
        pair = fraction.inverse[columns[:, None], columns], weights @ weights.T
        by_size.setdefault(len(columns) // len(listed), []).append(pair)
    stacks = {
        size: [torch.stack(each) for each in zip(*pairs, strict=True)]
        for size, pairs in by_size.items()
    }
    removed: dict[int, float] = {}
    barred = fractions[0].inverse.new_zeros(len(listed), dtype=torch.bool)
    blocks = [[torch.vmap(_blocks, (0, None))(m, len(listed)) for m in s] for s in stacks.values()]
    for _ in range(steps):
        losses = torch.stack([_losses(*pair).sum(0) for pair in blocks]).sum(0)
        loss, best = losses.nan_to_num_(math.inf).masked_fill_(barred, math.inf).min(0)
        barred[unit := int(best)] = True
        removed[unit] = float(loss)
        for size, (inverse, gram) in stacks.items():
            own = slice(unit * size, (unit + 1) * size)
            rows = inverse[:, own].clone()
            moves = torch.linalg.solve_ex(rows[..., own], rows)[0]
            inverse.baddbmm_(moves.mT, rows, alpha=-1)
            gram.baddbmm_(moves.mT, gram[:, own].clone(), alpha=-1)
            gram.baddbmm_(gram[..., own].clone(), moves, alpha=-1)
    return removed


def removal_losses(fractions: list[Share], count: int) -> np.ndarray:
    """Remove all `count` units greedily, and return each one's loss, which rises with its turn."""
    left = torch.arange(count, device=fractions[0].inverse.device)
    result, highest = np.zeros(count), 0.0
    batch = min(math.ceil(count / _ROUNDS), 96)
    while size := len(left):
        parts = [(_blocks(s.inverse, size), s.weights.unflatten(0, (size, -1))) for s in fractions]
        losses = torch.stack([_losses(block, w @ w.mT) for block, w in parts]).sum(0)
        listed = losses.argsort(stable=True)[: 1 if batch == 1 else 3 * batch]
        removed = _one_by_one(fractions, size, listed, min(batch, size))
        gone = listed[list(removed)]
        for unit, loss in zip(left[gone].tolist(), removed.values(), strict=True):
            result[unit] = highest = max(loss, highest * (1 + 1e-9) + 1e-300)
        rest = torch.ones_like(left, dtype=torch.bool).index_fill_(0, gone, False).nonzero()[:, 0]
        fractions, left = (
            [_without(fraction, size, gone, rest) for fraction in fractions],
            left[rest],
        )
    return result
