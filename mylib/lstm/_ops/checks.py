"""Argument checks of the operators."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import checks as common
from .reference import gate_count, saved_widths
from .rounding import LONGEST_ROW

_NAMES = ("x", "h", "c", "weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")


def _batch(name: str, sequence: Tensor, batch_sizes: Sequence[int]) -> int:
    shape = sequence.shape
    if not batch_sizes:
        if len(shape) not in (2, 3) or shape[-1] == 0 or (len(shape) == 3 and shape[0] == 0):
            raise ValueError(
                f"{name} must be (steps, batch, features) or (batch, features), with at least one "
                f"step and feature, got shape {tuple(shape)}"
            )
        return shape[-2]
    if batch_sizes[-1] < 1 or any(a < b for a, b in itertools.pairwise(batch_sizes)):
        raise ValueError(f"batch_sizes must be positive and never grow, got {batch_sizes}")
    if len(shape) != 2 or shape[0] != sum(batch_sizes) or shape[1] == 0:
        raise ValueError(
            f"{name} must be ({sum(batch_sizes)}, features) for these batch_sizes, "
            f"got shape {tuple(shape)}"
        )
    return batch_sizes[0]


def _widths(weight_hh: Tensor, weight_hr: Tensor | None, gru: bool) -> tuple[int, int]:
    """The widths of c and h."""
    shape, gates = weight_hh.shape, gate_count(gru)
    if len(shape) != 2 or shape[0] == 0 or shape[1] == 0 or shape[0] % gates:
        raise ValueError(f"weight_hh must be ({gates} * hidden, outputs), got shape {tuple(shape)}")
    hidden = shape[0] // gates
    return hidden, hidden if weight_hr is None else shape[1]


def _shapes(args: Sequence[Any], batch_sizes: Sequence[int], gru: bool) -> None:
    x = args[0]
    batch, (hidden, outputs) = _batch("x", x, batch_sizes), _widths(args[4], args[5], gru)
    gates = gate_count(gru) * hidden
    shapes = ((batch, outputs), (batch, hidden), (gates, x.shape[-1]), (gates, outputs))
    for index, shape in enumerate((*shapes, (outputs, hidden), (gates,), (gates,)), 1):
        if args[index] is not None and args[index].shape != shape:
            common.require_shape(_NAMES[index], args[index], shape)


def layer(*args: Any, gru: bool) -> None:
    x = args[0]
    common.require_float("x", x)
    _shapes(args, args[8], gru)
    dtype, device = x.dtype, x.device
    for index in (7, 6, 5, 4, 3, 1, 2):
        tensor = args[index]
        if tensor is not None and (tensor.dtype != dtype or tensor.device != device):
            common.require_same_kind("x", x, _NAMES[index], tensor)


def int8_layer(*args: Any, gru: bool) -> None:
    _shapes(args, args[11], gru)
    x, scales = args[0], (None, None, None, *args[8:11], None, None)
    device = x.device
    for name, tensor, scale in zip(_NAMES, args, scales, strict=False):
        if tensor is None:
            if scale is not None:
                raise ValueError(f"{name} is missing, but its scale was given")
            continue
        narrow = torch.float16 if scale is None else torch.int8
        if tensor.dtype != torch.float32 and not (name[0] == "w" and tensor.dtype == narrow):
            raise TypeError(
                f"{name} must be float32, or a weight in float16, or one in int8 with a scale, "
                f"got {tensor.dtype}"
            )
        if tensor.device != device:
            common.require_same_device("x", x, name, tensor)
        if scale is not None:
            rows, depth = tensor.shape
            if scale.shape != (rows,) or scale.dtype != torch.float32 or scale.device != device:
                common.require_shape(name.replace("weight", "scale"), scale, (rows,))
                common.require_same_kind("x", x, name.replace("weight", "scale"), scale)
            int8_width(name, depth)


def int8_width(name: str, columns: int) -> None:
    if columns > LONGEST_ROW:
        raise ValueError(f"{name} has {columns} columns, and int8 allows at most {LONGEST_ROW}")


def layer_backward(
    grad_y: Tensor,
    grad_c: Tensor,
    saved: Tensor,
    weight_hh: Tensor,
    weight_hr: Tensor | None,
    batch_sizes: Sequence[int],
    reverse: bool,
    gru: bool,
) -> None:
    common.require_float("grad_y", grad_y)
    batch, (hidden, outputs) = (
        _batch("grad_y", grad_y, batch_sizes),
        _widths(weight_hh, weight_hr, gru),
    )
    common.require_shape("grad_y", grad_y, (*grad_y.shape[:-1], outputs))
    width = sum(saved_widths(hidden, outputs, weight_hr is not None))
    for name, tensor, shape in (
        ("grad_c", grad_c, (batch, hidden)),
        ("saved", saved, (grad_y.numel() // outputs, width)),
        ("weight_hh", weight_hh, (gate_count(gru) * hidden, outputs)),
        ("weight_hr", weight_hr, (outputs, hidden)),
    ):
        if tensor is not None:
            common.require_shape(name, tensor, shape)
            common.require_same_kind("grad_y", grad_y, name, tensor)
