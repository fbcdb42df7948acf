"""How a converted layer stores a matrix: as `levels`, with a float32 `scale` for each group.

`levels` is int8, or up to 4 bits uint8, with the two halves of a row in the low and the high bits
of its bytes. Weights that stay in float are stored as they are, with scales of 1.
"""

import torch
from torch import Tensor
from torch.nn import functional

from .. import groups

# A large matrix is rounded or widened in parts of this many weights.
PART = 2**21


def shapes(rows: int, columns: int, bits: int, group_size: int) -> list[tuple[int, int]]:
    """Of `levels` and `scale`."""
    count = 1 if group_size < 0 or bits > 8 else -(-columns // group_size)
    return [(rows, -(-columns // 2) if bits <= 4 else columns), (rows, count)]


def packed(values: Tensor, bits: int) -> Tensor:
    if bits > 4:
        return values.to(torch.int8)
    low, high = (functional.pad(values, (0, values.shape[1] % 2)) + 8).to(torch.uint8).chunk(2, 1)
    return low + 16 * high


def unpacked(levels: Tensor, columns: int) -> Tensor:
    """In float32, in which every runtime can do this."""
    if levels.dtype != torch.uint8:
        return levels.float()
    high = (levels.float() / 16).floor()
    return torch.cat([levels.float() - 16 * high, high], -1)[..., :columns] - 8


def dequantized(levels: Tensor, scale: Tensor, columns: int, group_size: int) -> Tensor:
    if levels.is_floating_point():
        return levels * scale
    return groups.scaled(unpacked(levels, columns), scale, group_size)
