"""Runs one layer's directions over a sequence, and joins what they give."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .operators import run_layer

# (h, c). One layer's are (B, width), or (2, B, width) with both directions. A GRU's c is its h.
State = tuple[Tensor, Tensor]
Result = tuple[Tensor, State]


class Joined(NamedTuple):
    """All layers' last states, already as callers get them: h, and an LSTM's c."""

    parts: Sequence[Tensor]


# The outputs of all layers, and their last states.
Results = tuple[Tensor, list[State] | Joined]


def join(how: Callable[..., Tensor], tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat` or `torch.stack`, which would clip quantized tensors to the first one's range."""
    first = tensors[0]
    if not first.is_quantized or len({(t.q_scale(), t.q_zero_point()) for t in tensors}) == 1:
        return how(list(tensors), dim)
    limits = torch.iinfo(first.dtype)
    values = [tensor.dequantize() for tensor in tensors]
    # An initial state of zeros fits any range, and its own is arbitrary.
    ends = [
        (limit - tensor.q_zero_point()) * tensor.q_scale()
        for tensor, value in zip(tensors, values, strict=True)
        for limit in (limits.min, limits.max)
        if value.any()
    ] or [0.0, 1.0]
    scale = (max(ends) - min(ends)) / (limits.max - limits.min)
    zero_point = limits.min - round(min(ends) / scale)
    return torch.quantize_per_tensor(how(values, dim), scale, zero_point, first.dtype)


def batch_of(x: Tensor, batch_sizes: Sequence[int]) -> int:
    return batch_sizes[0] if batch_sizes else x.shape[-2]


def zero_state(gru: bool, x: Tensor, batch: int, weights: Sequence[Any]) -> State:
    gates, outputs = weights[1].shape
    h = x.new_zeros((batch, outputs))
    return h, h if gru else x.new_zeros((batch, gates // 4))


def _last_rows(batch_sizes: Sequence[int]) -> list[int]:
    """The packed row at which each sample ends."""
    rows: list[int] = []
    starts = itertools.accumulate(batch_sizes[:-1], initial=0)
    for start, size in reversed(list(zip(starts, batch_sizes, strict=True))):
        rows.extend(range(start + len(rows), start + size))
    return rows


def fused(
    gru: bool,
    weights: Sequence[Any],
    x: Tensor,
    state: State | None,
    reverse: bool = False,
    batch_sizes: Sequence[int] = (),
) -> Result:
    """One direction as one operator. The h that it returns may be a view of the outputs."""
    h, c = state or zero_state(gru, x, batch_of(x, batch_sizes), weights)
    y, c = run_layer(gru, x, h, c, weights, batch_sizes, reverse)
    if gru:
        return y, (c, c)
    if not batch_sizes:
        return y, (y[0 if reverse else -1], c)
    return y, (y[: batch_sizes[0]] if reverse else y[_last_rows(batch_sizes)], c)


def step_by_step(
    cell: Callable[..., State],
    x: Tensor,
    state: Any,
    reverse: bool,
    batch_sizes: Sequence[int],
) -> Result:
    """One direction as a call of `cell` for each step, on the samples that have that step."""
    order = slice(None, None, -1 if reverse else 1)
    outputs = []
    for step in (x.split(list(batch_sizes)) if batch_sizes else x.unbind())[order]:
        rows = step.shape[0]
        if not batch_sizes or rows == batch_sizes[0]:
            state = cell(step, state)
            outputs.append(state[0])
        else:
            h, c = state
            next_h, next_c = cell(step, (h[:rows], c[:rows]))
            state = join(torch.cat, [next_h, h[rows:]]), join(torch.cat, [next_c, c[rows:]])
            outputs.append(next_h)
    return join(torch.cat if batch_sizes else torch.stack, outputs[order]), state


def each_direction(
    directions: Sequence[Callable[..., Result]],
    x: Tensor,
    state: State | None,
    batch_sizes: Sequence[int],
) -> Result:
    """One layer. Each of its one or two `directions` takes (x, state, reverse, batch_sizes)."""
    if len(directions) == 1:
        return directions[0](x, state, False, batch_sizes)
    (y, (h, c)), (back_y, (back_h, back_c)) = (
        run(x, state and (state[0][index], state[1][index]), bool(index), batch_sizes)
        for index, run in enumerate(directions)
    )
    both_h = join(torch.stack, [h, back_h])
    both_c = both_h if c is h else join(torch.stack, [c, back_c])
    return join(torch.cat, [y, back_y], -1), (both_h, both_c)
