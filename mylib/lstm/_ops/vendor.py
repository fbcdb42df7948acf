"""Calls `torch.lstm` and `torch.gru`, with the weights laid out as cuDNN wants them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """Describes a call's tensors: x, the state's parts, and then the weights of `flat`."""

    gru: bool
    layers: int
    directions: int
    projects: bool
    batch_sizes: Sequence[int]

    @classmethod
    def of(
        cls, gru: bool, cells: Sequence[Sequence[Any]], layers: int, batch_sizes: Sequence[int]
    ) -> "Layout":
        return cls(gru, layers, len(cells) // layers, cells[0][2] is not None, batch_sizes)

    @property
    def parts(self) -> int:
        return 2 - self.gru

    def split(self, tensors: Sequence[Any]) -> tuple[Tensor, Sequence[Tensor], list[Any]]:
        """x, the state, and each direction's `Weights`."""
        first, size = 1 + self.parts, 4 + self.projects
        own = [tensors[start : start + size] for start in range(first, len(tensors), size)]
        cells = [(*each[:2], each[4] if self.projects else None, *each[2:4]) for each in own]
        return tensors[0], tensors[1:first], cells


def flat(cells: Sequence[Sequence[Any]]) -> list[Tensor]:
    """`Weights` in torch's order. cuDNN's buffer always has room for biases, so they are filled."""
    found = []
    for ih, hh, hr, *biases in cells:
        found += [ih, hh, *[ih.new_zeros(ih.shape[0]) if b is None else b for b in biases]]
        found += [] if hr is None else [hr]
    return found


def _are_flattened(layout: Layout, weights: Sequence[Tensor]) -> bool:
    """Whether `flatten_parameters` has put these weights, and no others, in one buffer."""
    if not layout.gru or type(weights[0]) is not torch.nn.Parameter:
        return False
    first, last = weights[0], weights[-1]
    size = sum([weight.nbytes for weight in weights])
    return first.storage_offset() == 0 and last.data_ptr() + last.nbytes == first.data_ptr() + size


def laid_out(layout: Layout, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """With all matrices and then all biases in one buffer. Otherwise cuDNN warns at each call."""
    first, found = 1 + layout.parts, list(tensors)
    if _are_flattened(layout, tensors[first:]):
        return tensors
    order = sorted(range(first, len(found)), key=lambda place: -found[place].dim())
    pieces = [found[place].flatten() for place in order]
    views = torch.cat(pieces).split_with_sizes([piece.shape[0] for piece in pieces])
    for place, view in zip(order, views, strict=True):
        found[place] = view if found[place].dim() == 1 else view.view_as(found[place])
    return found


def run(layout: Layout, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The outputs, and the parts of the last state."""
    x, weights = tensors[0], tensors[1 + layout.parts :]
    operator: Any = torch.gru if layout.gru else torch.lstm
    state = tensors[1] if layout.gru else tensors[1:3]
    # cuDNN keeps what its backward pass needs only when told to train.
    options = True, layout.layers, 0.0, torch.is_grad_enabled(), layout.directions == 2
    if layout.batch_sizes:
        return operator(x, torch.tensor(layout.batch_sizes, device="cpu"), state, weights, *options)
    return operator(x, state, weights, *options, False)
