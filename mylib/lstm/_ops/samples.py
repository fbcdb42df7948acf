"""Small arguments for the operators, to check native against reference."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._core.selfcheck import Normal
from .reference import gate_count, saved_widths
from .rounding import weight_integers, weight_scale

Arguments = tuple[Any, ...]

# The leading sizes of x, batch_sizes, (inputs, hidden, proj_size), reverse and keep.
_LAYERS: tuple[tuple[Any, Any, Any, bool, bool], ...] = (
    ((2, 3), (), (5, 7, 0), False, True),
    ((9,), (5, 3, 1), (19, 18, 3), True, True),
    ((4,), (2, 2), (3, 17, 0), False, False),
    ((1,), (), (70, 5, 0), False, False),
)
# Batches that take CUDA's tiled step. Each has one step, since in int8 a longer run would give
# the last bits many chances to change an integer.
_BATCHES = (((35,), (), (5, 133, 0), False, True), ((9,), (), (3, 6, 5), False, True))


def layer_arguments(
    normal: Normal,
    leading: Sequence[int],
    batch_sizes: Sequence[int],
    sizes: Sequence[int],
    reverse: bool = False,
    keep: bool = True,
    gru: bool = False,
) -> Arguments:
    inputs, hidden, projection = sizes
    gates, projection = gate_count(gru) * hidden, 0 if gru else projection
    batch, outputs = batch_sizes[0] if batch_sizes else leading[-1], projection or hidden
    return (
        normal(*leading, inputs),
        normal(batch, outputs),
        normal(batch, hidden),
        normal(gates, inputs) * inputs**-0.5,
        normal(gates, outputs) * outputs**-0.5,
        normal(outputs, hidden) * hidden**-0.5 if projection else None,
        normal(gates) if keep else None,
        None if projection else normal(gates),
        list(batch_sizes),
        reverse,
        keep,
    )


def as_int8(args: Arguments, forms: Sequence[str]) -> Arguments:
    """The arguments with each matrix "int8", "rounded" by the layer, "half" or "float"."""
    tensors = [None if tensor is None else tensor.float() for tensor in args[:8]]
    scales = []
    for index, form in enumerate(forms, 3):
        weight, scale = tensors[index], None
        if weight is not None and form == "half":
            tensors[index] = weight.half()
        elif weight is not None and form != "float":
            scale = weight_scale(weight)
            tensors[index] = (
                weight_integers(weight, scale).to(torch.int8) if form == "int8" else weight
            )
        scales.append(scale)
    return *tensors, *scales, *args[8:]


def as_backward(normal: Normal, args: Arguments) -> Arguments:
    x, h, c, _, weight_hh, weight_hr = args[:6]
    width = sum(saved_widths(c.shape[1], h.shape[1], weight_hr is not None))
    saved = normal(x.shape[:-1].numel(), width).sigmoid()
    grads = normal(*x.shape[:-1], h.shape[1]), normal(*c.shape)
    return *grads, saved, weight_hh, weight_hr, *args[8:10]


def layer(normal: Normal, gru: bool = False, table: Any = _LAYERS) -> Iterator[Arguments]:
    return (layer_arguments(normal, *each, gru=gru) for each in table)  # type: ignore[misc]


def int8_layer(normal: Normal, gru: bool = False) -> Iterator[Arguments]:
    forms = ("rounded int8 float", "half int8 int8", "int8 rounded float", "int8 half float")
    return (
        as_int8(args, form.split()) for args, form in zip(layer(normal, gru), forms, strict=True)
    )


def layer_backward(normal: Normal, gru: bool = False, table: Any = _LAYERS) -> Iterator[Arguments]:
    return (as_backward(normal, args) for args in layer(normal, gru, table))


def layer_variants(normal: Normal, gru: bool) -> Iterator[Arguments]:
    return layer(normal, gru, _BATCHES)


def int8_variants(normal: Normal, gru: bool) -> Iterator[Arguments]:
    return (as_int8(args, ["int8"] * 3) for args in layer_variants(normal, gru))


def backward_variants(normal: Normal, gru: bool) -> Iterator[Arguments]:
    return layer_backward(normal, gru, _BATCHES)


def trials(normal: Normal, gru: bool = False) -> Iterator[Arguments]:
    """A frame, a step of a batch, a stream, and small and large batches."""
    shapes = ((1,), 256), ((64,), 512), ((64, 1), 256), ((64, 16), 128), ((32, 64), 512)
    for leading, hidden in shapes:
        args = layer_arguments(normal, leading, (), (hidden, hidden, 0), gru=gru)
        # As in the modules, a GRU's c is its h.
        yield *args[:2], args[2 - gru], *args[3:-1], torch.is_grad_enabled()
