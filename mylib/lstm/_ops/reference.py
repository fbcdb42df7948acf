"""One direction of one layer in plain PyTorch, with the arguments of the operators in ops.py."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import widened
from .rounding import product


def saved_widths(hidden: int, outputs: int, projects: bool) -> list[int]:
    """A saved row: the four gates, the c and h that came in, and what the projection read."""
    return [4 * hidden, hidden, outputs, hidden if projects else 0]


def step_sizes(sequence: Tensor, batch_sizes: Sequence[int]) -> list[int]:
    """How many rows each step has, for (T, B, F) steps, (N, F) packed rows or one (B, F) step."""
    if sequence.dim() == 3:
        return [sequence.shape[1]] * sequence.shape[0]
    return list(batch_sizes) or [sequence.shape[0]]


def _head(whole: Tensor, like: Tensor, batch_sizes: Sequence[int]) -> Tensor:
    """The state of the samples that have the step `like`."""
    return whole[: like.shape[0]] if batch_sizes else whole


def _with_head(head: Tensor, whole: Tensor, batch_sizes: Sequence[int]) -> Tensor:
    return torch.cat([head, whole[head.shape[0] :]]) if batch_sizes else head.contiguous()


def int8_layer(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    weight_hr: Tensor | None,
    bias_ih: Tensor | None,
    bias_hh: Tensor | None,
    scale_ih: Tensor | None,
    scale_hh: Tensor | None,
    scale_hr: Tensor | None,
    batch_sizes: Sequence[int],
    reverse: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    from_inputs = product(x.flatten(0, -2), weight_ih, scale_ih)
    for bias in (bias_ih, bias_hh):
        from_inputs = from_inputs if bias is None else from_inputs + bias
    order = slice(None, None, -1 if reverse else 1)
    outputs, saved = [], []
    for sums in from_inputs.split(step_sizes(x, batch_sizes))[order]:
        h_in, c_in = _head(h, sums, batch_sizes), _head(c, sums, batch_sizes)
        i, f, g, o = (sums + product(h_in, weight_hh, scale_hh)).chunk(4, 1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        c_out = f * c_in + i * g
        h_out = o * c_out.tanh()
        kept = [i, f, g, o, c_in, h_in]
        if weight_hr is not None:
            kept.append(h_out)
            h_out = product(h_out, weight_hr, scale_hr)
        outputs.append(h_out)
        if keep:
            saved.append(torch.cat(kept, 1).detach())
        h, c = _with_head(h_out, h, batch_sizes), _with_head(c_out, c, batch_sizes)
    y = torch.cat(outputs[order]).reshape(*x.shape[:-1], h.shape[1])
    return y, c, torch.cat(saved[order]) if keep else x.new_empty(0)


def layer(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    tensors = [None if tensor is None else widened(tensor) for tensor in args[:8]]
    arguments: list[Any] = [*tensors, None, None, None, *args[8:]]
    y, c, saved = int8_layer(*arguments)
    return y.to(args[0].dtype), c.to(args[0].dtype), saved


def layer_backward(
    grad_y: Tensor,
    grad_c: Tensor,
    saved: Tensor,
    weight_hh: Tensor,
    weight_hr: Tensor | None,
    batch_sizes: Sequence[int],
    reverse: bool,
) -> tuple[Tensor, ...]:
    dtype, sizes, hidden = grad_y.dtype, step_sizes(grad_y, batch_sizes), grad_c.shape[1]
    grad_c, weight_hh = widened(grad_c), widened(weight_hh)
    grad_h = grad_c.new_zeros(grad_c.shape[0], grad_y.shape[-1])
    grad_rows = widened(grad_y).reshape(saved.shape[0], grad_y.shape[-1])
    steps = list(zip(grad_rows.split(sizes), widened(saved).split(sizes), strict=True))
    order = slice(None, None, 1 if reverse else -1)
    grad_gates, totals = [], []
    for grad, kept in steps[order]:
        i, f, g, o, c = kept[:, : 5 * hidden].chunk(5, 1)
        totals.append(grad + _head(grad_h, grad, batch_sizes))
        grad_out = totals[-1] if weight_hr is None else totals[-1] @ widened(weight_hr)
        squashed = (f * c + i * g).tanh()
        grad = _head(grad_c, grad, batch_sizes) + grad_out * o * (1 - squashed * squashed)
        gates = [grad * g * i * (1 - i), grad * c * f * (1 - f), grad * i * (1 - g * g)]
        grad_gates.append(torch.cat([*gates, grad_out * squashed * o * (1 - o)], 1))
        grad_h = _with_head(grad_gates[-1] @ weight_hh, grad_h, batch_sizes)
        grad_c = _with_head(grad * f, grad_c, batch_sizes)
    total = torch.cat(totals[order]).reshape(grad_y.shape)
    return tuple(each.to(dtype) for each in (torch.cat(grad_gates[order]), total, grad_h, grad_c))
