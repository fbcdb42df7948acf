"""The backward pass of a layer, whose arguments are here always in the LSTM's form."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import compat
from ..._core.checks import widened
from . import reference
from .rounding import rounded_rows, rounded_weight

Gradients = tuple[Tensor | None, ...]


class Call(NamedTuple):
    """What a forward pass was given."""

    gru: bool
    tensors: Sequence[Any]  # x, h, c, five `Weights`, and in an int8 layer three scales.
    batch_sizes: Sequence[int]
    reverse: bool
    needs: Sequence[bool]  # Which of the first eight want a gradient.


def differentiable(
    formula: Callable[..., Sequence[Tensor]],
    given: Sequence[Any],
    needs: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Gradients:
    """The gradients of `formula`'s leading arguments, in a form that has gradients itself."""
    # Aliases keep one argument's gradient apart from another's that it was computed from.
    tensors = [tensor if tensor is None else tensor.view_as(tensor) for tensor in given]
    pairs = zip(formula(*tensors), grads, strict=True)
    live = [(output, grad) for output, grad in pairs if output.requires_grad and grad is not None]
    wanted: list[Any] = [tensor for tensor, needed in zip(tensors, needs, strict=False) if needed]
    if not (wanted and live):
        return (None,) * len(needs)
    outputs, weights = zip(*live, strict=True)
    found = iter(
        torch.autograd.grad(outputs, wanted, weights, create_graph=True, allow_unused=True)
    )
    return tuple(next(found) if needed else None for needed in needs)


def _through_reference(call: Call, grads: Sequence[Tensor]) -> Gradients:
    layer: Any = reference.layer if len(call.tensors) == 8 else reference.int8_layer

    def formula(*tensors: Any) -> Sequence[Tensor]:
        return layer(*tensors, call.batch_sizes, call.reverse, False, gru=call.gru)[:2]

    return differentiable(formula, call.tensors, call.needs, grads)


def _through_kernel(
    call: Call, through_time: Callable[..., Any], saved: Tensor, grads: Sequence[Tensor]
) -> Gradients:
    gru, tensors, batch_sizes, reverse, needs = call
    x, h, c = tensors[:3]
    hidden, scales = c.shape[1], tensors[8:] or (None, None, None)

    def weight(index: int) -> Any:
        given = tensors[3 + index]
        return None if given is None else widened(rounded_weight(given, scales[index]))

    def weight_gradient(index: int, grad: Tensor, rows: Tensor) -> Tensor:
        rows = widened(rows) if scales[index] is None else rounded_rows(rows)
        return grad.reshape(rows.shape[0], grad.shape[-1]).T @ rows

    def rolled(rows: Tensor, gates: int) -> Tensor:
        # The gradient of a GRU's candidate comes first, and its weights last.
        return rows.roll(gates * hidden, 0) if gru else rows

    grad_gates, total, grad_h, grad_c = through_time(
        widened(grads[0]), widened(grads[1]), saved, weight(1), weight(2), batch_sizes, reverse
    )
    widths = reference.saved_widths(hidden, h.shape[1], tensors[5] is not None)
    _, _, h_in, unprojected = saved.split(widths, 1)
    of_input = of_state = grad_gates
    sums: Any = grad_gates.sum(0) if needs[6] or needs[7] else None
    if gru:
        of_input, of_state = grad_gates[:, : 3 * hidden], grad_gates[:, hidden:]
    found = (
        (of_input @ rolled(weight(0), 1)).reshape(x.shape) if needs[0] else None,
        grad_h if needs[1] else None,
        grad_c if needs[2] else None,
        rolled(weight_gradient(0, of_input, x.flatten(0, -2)), -1) if needs[3] else None,
        weight_gradient(1, of_state, h_in) if needs[4] else None,
        weight_gradient(2, total, unprojected) if needs[5] else None,
        rolled(sums[: of_input.shape[1]], -1) if needs[6] else None,
        sums[hidden if gru else 0 :] if needs[7] else None,
    )
    return tuple(grad if grad is None else grad.to(x.dtype) for grad in found)


def of_layer(
    call: Call,
    through_time: Callable[..., Any],
    saved: Callable[[], Tensor],
    grad_y: Tensor | None,
    grad_c: Tensor | None,
) -> Gradients:
    """The gradients of the first eight tensors. `through_time` is the backward operator."""
    x, h, c = call.tensors[:3]
    grad_y = x.new_zeros((*x.shape[:-1], h.shape[1])) if grad_y is None else grad_y
    grad_c = torch.zeros_like(c) if grad_c is None else grad_c
    with compat.without_autocast():
        if torch.is_grad_enabled():
            return _through_reference(call, (grad_y, grad_c))
        return _through_kernel(call, through_time, saved(), (grad_y, grad_c))
