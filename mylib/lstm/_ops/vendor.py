"""Calls `torch.lstm` and `torch.gru`, with the weights laid out as cuDNN wants them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.checks import accumulator

# cuDNN refuses longer sequences.
MOST_STEPS = 65535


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
    storage = weights[0].untyped_storage()
    if any(weight.untyped_storage() is not storage for weight in weights):
        return False
    size = sum([weight.nbytes for weight in weights])
    end = weights[-1].data_ptr() + weights[-1].nbytes
    return not weights[0].storage_offset() and end == storage.data_ptr() + size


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


AXES = ("steps", "batch", "hidden")


def precision() -> str:
    # In some versions of torch, importing the submodule of this name hides the setting.
    return getattr(getattr(torch.backends.cudnn, "rnn", None), "fp32_precision", "tf32")


def size(*args: Any, gru: bool) -> tuple[int, ...] | None:
    """Of a call of the layer's operator that `layer` can take."""
    x, _, c, *_, batch_sizes, _, keep = args
    # Only the kernel saves for mylib's backward pass. Where autograd records `layer`, it need not.
    recorded = torch.is_grad_enabled() and x.requires_grad
    if batch_sizes or (keep and not recorded) or not torch.backends.cudnn.enabled:
        return None
    steps = x.shape[0] if x.dim() == 3 else 1
    return (steps, *c.shape) if steps <= MOST_STEPS else None


def layer(*args: Any, gru: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The layer's operator, for unpacked steps, with nothing saved."""
    (x, h, c), hr, reverse = args[:3], args[5], args[9]
    nothing = x.new_empty(0, dtype=accumulator(x.dtype))
    if (
        x.dim() == 2 and hr is None
    ):  # One step gains less from cuDNN than copying the weights costs.
        weights = flat([args[3:8]])
        if gru:
            y = torch.gru_cell(x, h, *weights).contiguous()
            return y, y.clone(), nothing
        y, c = torch.lstm_cell(x, [h, c], *weights)
        return y.contiguous(), c.contiguous(), nothing
    layout = Layout(gru, 1, 1, hr is not None, ())
    steps = x[None] if x.dim() == 2 else x.flip(0) if reverse else x
    state = [part[None].contiguous() for part in (h, c)[: layout.parts]]
    y, *last = run(layout, laid_out(layout, [steps, *state, *flat([args[3:8]])]))
    y = y[0] if x.dim() == 2 else y.flip(0) if reverse else y
    return y.contiguous(), last[-1][0].contiguous(), nothing
