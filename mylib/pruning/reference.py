"""Channel widening in plain PyTorch: the definition, the fallback and the test oracle."""

import torch
from torch import Tensor


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """View a (C,) vector so that it broadcasts along `dim` of a tensor with `rank` dimensions."""
    return vector.view(-1, *[1] * (rank - 1 - dim % rank))


def widen_channels(
    input: Tensor, mask: Tensor, bias: Tensor | None, dim: int, prune_bias: bool
) -> Tensor:
    """Spread `input`'s channels over the places where `mask` (C,) is true and add `bias` (C,)."""
    rank, width = input.dim(), mask.numel()
    if input.size(dim) == 0:
        padding = [0, 0] * (rank - 1 - dim % rank) + [0, width]
        input = torch.nn.functional.pad(input, padding)
    elif input.size(dim) != width:
        source = (mask.cumsum(0) - 1).clamp(0, input.size(dim) - 1)
        input = input.index_select(dim, source)
    # Selecting, unlike multiplying, gives zero for a pruned channel that holds inf or NaN.
    output = torch.where(along(mask, dim, rank), input, 0)
    if bias is None:
        return output
    return output + along(torch.where(mask, bias, 0) if prune_bias else bias, dim, rank)
