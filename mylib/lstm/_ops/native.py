"""Allocates the operators' outputs and calls the kernels, which take float32 or float64."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._build.loader import Kernels
from ..._core.checks import accumulator, widened
from .reference import saved_widths
from .rounding import weight_integers

Outputs = tuple[Tensor, Tensor, Tensor]


def _new_saved(x: Tensor, h: Tensor, c: Tensor, projects: bool) -> Tensor:
    width = sum(saved_widths(c.shape[1], h.shape[1], projects))
    return x.new_empty(x.numel() // x.shape[-1], width, dtype=accumulator(x.dtype))


def allocate(x: Tensor, h: Tensor, c: Tensor, *rest: Any, gru: bool = False) -> Outputs:
    projects, keep = rest[2] is not None, rest[-1]
    saved = _new_saved(x, h, c, projects) if keep else x.new_empty(0, dtype=accumulator(x.dtype))
    return x.new_empty(*x.shape[:-1], h.shape[1]), c.new_empty(*c.shape), saved


def _multiply_inputs(saved: Any, gru: bool, x: Tensor, *rest: Any) -> None:
    """By cuBLAS, straight into the place of the gates."""
    weight, bias, other = rest[2], rest[5], None if gru else rest[6]
    bias = other if bias is None else bias if other is None else bias + other
    rows, gates = x.flatten(0, -2), saved[:, : weight.shape[0]]
    if bias is None:
        torch.mm(rows, weight.T, out=gates)
    else:
        torch.addmm(bias, rows, weight.T, out=gates)


def _forward(
    kernels: Kernels, tensors: Sequence[Any], rest: Sequence[Any], gru: bool, any_order: bool
) -> Outputs:
    batch_sizes, reverse, keep = rest
    tensors = [tensor if tensor is None else tensor.contiguous() for tensor in tensors]
    y, last_c, saved = allocate(*tensors, keep)
    room = saved if keep else None
    if kernels.device == "cuda" and not keep:
        room = _new_saved(tensors[0], tensors[1], tensors[2], tensors[5] is not None)
    if kernels.device == "cuda" and any_order:
        _multiply_inputs(room, gru, *tensors[:8])
    kernels.lstm_forward(*tensors, y, last_c, room, batch_sizes, reverse, gru, any_order)
    return y, last_c, saved


def layer(kernels: Kernels, *args: Any, gru: bool) -> Outputs:
    x = args[0]
    if x.element_size() > 2:
        return _forward(kernels, (*args[:8], None, None, None), args[8:], gru, any_order=True)
    y, last_c, saved = layer(
        kernels, *[t if t is None else t.float() for t in args[:8]], *args[8:], gru=gru
    )
    return y.to(x.dtype), last_c.to(x.dtype), saved


def int8_layer(kernels: Kernels, *args: Any, gru: bool) -> Outputs:
    tensors = list(args[:11])
    for index, scale in enumerate(args[8:11], 3):
        if scale is not None and args[index].dtype != torch.int8:
            tensors[index] = weight_integers(args[index], scale).to(torch.int8)
    return _forward(kernels, tensors, args[11:], gru, any_order=False)


def step(kernels: Kernels, tensors: Sequence[Any], gru: bool) -> Outputs:
    """One float32 step on the CPU that keeps for backward, with the least work."""
    x, h, c = tensors[0].contiguous(), tensors[1].contiguous(), tensors[2].contiguous()
    batch, hidden = c.shape
    saved = c.new_empty(batch, sum(saved_widths(hidden, h.shape[1], tensors[5] is not None)))
    outputs = torch.empty_like(h), torch.empty_like(c), saved
    kernels.lstm_forward(x, h, c, *tensors[3:], None, None, None, *outputs, (), False, gru, True)
    return outputs


def allocate_backward(
    grad_y: Tensor, grad_c: Tensor, saved: Tensor, *rest: Any, gru: bool = False
) -> tuple[Tensor, ...]:
    batch, hidden = grad_c.shape
    shapes = ((saved.shape[0], 4 * hidden), grad_y.shape, (batch, grad_y.shape[-1]), grad_c.shape)
    return tuple(grad_y.new_empty(shape) for shape in shapes)


def layer_backward(
    kernels: Kernels,
    grad_y: Tensor,
    grad_c: Tensor,
    saved: Tensor,
    weight_hh: Tensor,
    weight_hr: Tensor | None,
    batch_sizes: Sequence[int],
    reverse: bool,
    gru: bool,
) -> tuple[Tensor, ...]:
    def laid_out(weight: Tensor) -> Tensor:
        return widened(weight.T if kernels.device == "cuda" else weight).contiguous()

    outputs = grad_gates, total, grad_h, first_c = allocate_backward(widened(grad_y), grad_c, saved)
    kernels.lstm_backward(
        widened(saved).contiguous(),
        laid_out(weight_hh),
        None if weight_hr is None else laid_out(weight_hr),
        total.copy_(grad_y),
        grad_h.zero_(),
        first_c.copy_(grad_c),
        grad_gates,
        batch_sizes,
        reverse,
        gru,
    )
    return tuple(output.to(grad_y.dtype) for output in outputs)
