"""RAFT's whole job, as it is timed on a GPU: one pair of maps and a dozen lookups."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.selfcheck import Normal

LOOKUPS = 12
AXES = ("batch", "pixels", "channels")


def size(first: Tensor, *rest: Any) -> tuple[int, ...]:
    batch, channels, height, width = first.shape
    return batch, height * width, channels


def trials(normal: Normal) -> Iterator[tuple[Any, ...]]:
    """A small frame, a batch of training crops, and Sintel, each with smooth flow."""
    for batch, height, width in ((1, 24, 32), (4, 46, 62), (1, 55, 128)):
        places = [torch.arange(count, device=normal.device) for count in (width, height)]
        coords = torch.stack(torch.meshgrid(*places, indexing="xy")) + normal(batch, 2, 1, 1)
        shape = batch, 256, height, width
        yield normal(*shape), normal(*shape), coords + normal(*coords.shape) / 4
