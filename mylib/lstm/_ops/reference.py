"""One direction of one layer in plain PyTorch, with the arguments of the LSTM's operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import widened
from .rounding import product


def gate_count(gru: bool) -> int:
    return 3 if gru else 4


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


def _lstm_step(sums: Tensor, from_state: Tensor, c: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The output, the next c, and the four values that are saved."""
    i, f, g, o = (sums + from_state).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    c = f * c + i * g
    return o * c.tanh(), c, [i, f, g, o]


def _gru_step(sums: Tensor, from_state: Tensor, c: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    (r, z, n), (state_r, state_z, multiplied) = sums.chunk(3, 1), from_state.chunk(3, 1)
    r, z = (r + state_r).sigmoid(), (z + state_z).sigmoid()
    n = (n + r * multiplied).tanh()
    c = n + z * (c - n)
    return c, c, [r, z, n, multiplied]


def _lstm_gradients(kept: Tensor, grad_out: Tensor, grad_c: Tensor) -> tuple[Tensor, Tensor]:
    """Those of the gates' sums and of the c that came in, as formulas.h orders them."""
    i, f, g, o, c = kept.chunk(5, 1)
    squashed = (f * c + i * g).tanh()
    grad = grad_c + grad_out * o * (1 - squashed * squashed)
    gates = [grad * g * i * (1 - i), grad * c * f * (1 - f), grad * i * (1 - g * g)]
    return torch.cat([*gates, grad_out * squashed * o * (1 - o)], 1), grad * f


def _gru_gradients(kept: Tensor, grad_out: Tensor, grad_c: Tensor) -> tuple[Tensor, Tensor]:
    r, z, n, multiplied, c = kept.chunk(5, 1)
    grad = grad_out + grad_c
    of_n = grad * (1 - z) * (1 - n * n)
    gates = [of_n, of_n * multiplied * r * (1 - r), grad * (c - n) * z * (1 - z), of_n * r]
    return torch.cat(gates, 1), grad * z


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
    gru: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    from_inputs = product(x.flatten(0, -2), weight_ih, scale_ih)
    for bias in (bias_ih, None if gru else bias_hh):
        from_inputs = from_inputs if bias is None else from_inputs + bias
    order = slice(None, None, -1 if reverse else 1)
    outputs, saved = [], []
    for sums in from_inputs.split(step_sizes(x, batch_sizes))[order]:
        h_in, c_in = _head(h, sums, batch_sizes), _head(c, sums, batch_sizes)
        from_state = product(h_in, weight_hh, scale_hh)
        if gru and bias_hh is not None:
            from_state = from_state + bias_hh
        h_out, c_out, gates = (_gru_step if gru else _lstm_step)(sums, from_state, c_in)
        kept = [*gates, c_in, h_in]
        if weight_hr is not None:
            kept.append(h_out)
            h_out = product(h_out, weight_hr, scale_hr)
        outputs.append(h_out)
        if keep:
            saved.append(torch.cat(kept, 1).detach())
        h, c = _with_head(h_out, h, batch_sizes), _with_head(c_out, c, batch_sizes)
    y = torch.cat(outputs[order]).reshape(*x.shape[:-1], h.shape[1])
    return y, c, torch.cat(saved[order]) if keep else x.new_empty(0)


def layer(*args: Any, gru: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    tensors = [None if tensor is None else widened(tensor) for tensor in args[:8]]
    arguments: list[Any] = [*tensors, None, None, None, *args[8:], gru]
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
    gru: bool = False,
) -> tuple[Tensor, ...]:
    dtype, sizes, hidden = grad_y.dtype, step_sizes(grad_y, batch_sizes), grad_c.shape[1]
    grad_c, weight_hh = widened(grad_c), widened(weight_hh)
    grad_h = grad_c.new_zeros(grad_c.shape[0], grad_y.shape[-1])
    grad_rows = widened(grad_y).reshape(saved.shape[0], grad_y.shape[-1])
    steps = list(zip(grad_rows.split(sizes), widened(saved).split(sizes), strict=True))
    order = slice(None, None, 1 if reverse else -1)
    grad_gates, totals = [], []
    for grad, kept in steps[order]:
        totals.append(grad + _head(grad_h, grad, batch_sizes))
        grad_out = totals[-1] if weight_hr is None else totals[-1] @ widened(weight_hr)
        gates, grad = (_gru_gradients if gru else _lstm_gradients)(
            kept[:, : 5 * hidden], grad_out, _head(grad_c, grad, batch_sizes)
        )
        grad_gates.append(gates)
        grad_h = _with_head(gates[:, hidden if gru else 0 :] @ weight_hh, grad_h, batch_sizes)
        grad_c = _with_head(grad, grad_c, batch_sizes)
    total = torch.cat(totals[order]).reshape(grad_y.shape)
    return tuple(each.to(dtype) for each in (torch.cat(grad_gates[order]), total, grad_h, grad_c))
