"""How the pyramid is stored: every level's points in one axis, with channels in blocks of 16."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

BLOCK = 16
MAX_LEVELS = 16
MAX_RADIUS = 32


class Level(NamedTuple):
    height: int
    width: int
    offset: int


def check_sizes(num_levels: int, radius: int) -> None:
    if not 1 <= num_levels <= MAX_LEVELS:
        raise ValueError(f"num_levels must be from 1 to {MAX_LEVELS}, got {num_levels}")
    if not 0 <= radius <= MAX_RADIUS:
        raise ValueError(f"radius must be from 0 to {MAX_RADIUS}, got {radius}")


def levels(first: Tensor, count: int, planar: bool) -> list[Level]:
    found = [Level(first.shape[2], first.shape[3], 0)]
    while len(found) < count:
        height, width, offset = found[-1]
        found.append(Level(height // 2 if planar else height, width // 2, offset + height * width))
    return found


def pyramid_shape(first: Tensor, num_levels: int, planar: bool) -> tuple[int, ...]:
    points = levels(first, num_levels + 1, planar)[-1].offset
    return (first.shape[0], (first.shape[1] + BLOCK - 1) // BLOCK, points, BLOCK)


def volume_shape(first: Tensor, num_levels: int, radius: int, planar: bool) -> tuple[int, ...]:
    return (first.shape[0], num_levels * (2 * radius + 1) ** (1 + planar), *first.shape[2:])


def blocked(features: Tensor, block: int = BLOCK) -> Tensor:
    """(B, C, H, W) as (B, blocks, H * W, 16): a view, unless channels must be padded with zeros."""
    batch, channels, height, width = features.shape
    blocks = (channels + block - 1) // block
    if blocks * block != channels:
        features = functional.pad(features, (0, 0, 0, 0, 0, blocks * block - channels))
    return features.reshape(batch, blocks, block, height * width).transpose(2, 3)


def unblocked(features: Tensor, like: Tensor) -> Tensor:
    return features.transpose(2, 3).flatten(1, 2)[:, : like.shape[1]].reshape(like.shape)


def build(features: Tensor, num_levels: int, planar: bool) -> Tensor:
    """TorchScript compiles this too."""
    parts, rows = [blocked(features).contiguous()], 2 if planar else 1
    batch, blocks, _, block = parts[0].shape
    # Each block as an image with channels last, which pools several times quicker.
    level = parts[0].view(batch * blocks, features.shape[2], features.shape[3], block)
    level = level.permute(0, 3, 1, 2)
    for _level in range(1, num_levels):
        if (level.shape[2] // rows) * (level.shape[3] // 2) == 0:
            break
        level = functional.avg_pool2d(level, (rows, 2))
        points = level.shape[2] * level.shape[3]
        parts.append(level.permute(0, 2, 3, 1).reshape(batch, blocks, points, block))
    return torch.cat(parts, 2).contiguous()
