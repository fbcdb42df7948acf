"""Channel widening in plain PyTorch: the definition, the fallback and the test oracle."""

import torch
from torch import Tensor

from ..._core.checks import widened


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """View a (C,) vector so that it broadcasts along `dim` of a tensor with `rank` dimensions."""
    return vector.reshape([vector.size(0)] + [1] * (rank - 1 - dim))


def _ranks(mask: Tensor, kept: int) -> Tensor:
    """Each kept channel's place among the kept ones, and `kept` for a pruned channel."""
    return torch.where(mask, mask.long().cumsum(0) - 1, kept).clamp(max=kept)


def widen_channels(
    input: Tensor, mask: Tensor, bias: Tensor | None, dim: int, prune_bias: bool
) -> Tensor:
    """Spread `input`'s channels over the places where `mask` (C,) is true and add `bias` (C,).

    An input that already has C channels stays in place, and its pruned channels become zero.
    """
    rank, kept = input.dim(), input.size(dim)
    if kept == mask.size(0):
        # Selecting, unlike multiplying, gives zero for a pruned channel that holds inf or NaN.
        output = torch.where(along(mask, dim, rank), input, 0)
    else:
        zeros = input.new_zeros([1 if axis == dim else n for axis, n in enumerate(input.shape)])
        output = torch.cat([input, zeros], dim).index_select(dim, _ranks(mask, kept))
    if bias is None:
        return output
    return output + along(torch.where(mask, bias, 0) if prune_bias else bias, dim, rank)


def narrow_channels(
    grad: Tensor, mask: Tensor, dim: int, kept: int, prune_bias: bool
) -> tuple[Tensor, Tensor]:
    """The gradients of `widen_channels` for its input, of `kept` channels, and for its bias."""
    rank, channels = grad.dim(), mask.size(0)
    if kept == channels:
        grad_input = torch.where(along(mask, dim, rank), grad, 0)
    else:
        positions = torch.arange(channels, device=mask.device)
        sources = positions.new_zeros(kept + 1).scatter(0, _ranks(mask, kept), positions)
        grad_input = grad.index_select(dim, sources[:kept])
    others = [0] + [axis + 1 for axis in range(rank) if axis != dim]
    grad_bias = widened(grad).unsqueeze(0).sum(others).to(grad.dtype)
    return grad_input, torch.where(mask, grad_bias, 0) if prune_bias else grad_bias
