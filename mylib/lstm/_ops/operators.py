"""The operators, each of which runs one direction of one layer over a whole sequence.

`x` is (T, B, I), or (N, I) packed by `batch_sizes`, or a single (B, I) step. `h` is (B, P) and `c`
is (B, H), where P is H unless there is a `weight_hr`. They return the outputs, the last c, and
what the backward pass needs; without `keep` that is empty, and a backward pass computes it again.

In `lstm_layer_int8` a weight that has a scale is used in 8 bits. It is either int8 within +-127,
or float32, and then the operator rounds it and passes its gradient straight through.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import compat
from ..._core.checks import widened
from ..._core.operator import Operator
from ..._core.tracing import is_exporting, is_tracing
from . import checks, native, reference, samples
from .rounding import rounded_rows, rounded_weight

_TENSORS = (
    "Tensor x, Tensor h, Tensor c, Tensor weight_ih, Tensor weight_hh, Tensor? weight_hr, "
    "Tensor? bias_ih, Tensor? bias_hh"
)
_SCALES = "Tensor? scale_ih, Tensor? scale_hh, Tensor? scale_hr"
_REST = "int[] batch_sizes, bool reverse, bool keep) -> (Tensor, Tensor, Tensor)"

Gradients = tuple[Tensor | None, ...]


def _save(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    # The outputs are not saved, so callers may change them in place.
    ctx.save_for_backward(outputs[2], *args[:-3])
    ctx.mark_non_differentiable(outputs[2])
    ctx.set_materialize_grads(False)
    ctx.batch_sizes, ctx.reverse, ctx.kept = args[-3:]


def _through_reference(
    ctx: Any, operator: Operator, tensors: Sequence[Any], grads: Sequence[Tensor]
) -> Gradients:
    """Gradients that can be differentiated again."""
    needs = ctx.needs_input_grad[:8]
    # Aliases keep one argument's gradient apart from another's that it was computed from.
    tensors = [tensor if tensor is None else tensor.view_as(tensor) for tensor in tensors]
    outputs = operator.reference(*tensors, ctx.batch_sizes, ctx.reverse, False)[:2]
    live = [pair for pair in zip(outputs, grads, strict=True) if pair[0].requires_grad]
    wanted = [tensor for tensor, needed in zip(tensors, needs, strict=False) if needed]
    if not wanted:
        return ()
    outputs, grads = zip(*live, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=True, allow_unused=True))
    return tuple(next(found) if needed else None for needed in needs)


def _gradients(
    ctx: Any, saved: Tensor, tensors: Sequence[Any], grad_y: Tensor, grad_c: Tensor
) -> Gradients:
    x, h, c = tensors[:3]
    needs, scales = ctx.needs_input_grad, tensors[8:] or (None, None, None)

    def weight(index: int) -> Any:
        given = tensors[3 + index]
        return None if given is None else widened(rounded_weight(given, scales[index]))

    def weight_gradient(index: int, grad: Tensor, rows: Tensor) -> Tensor:
        rows = widened(rows) if scales[index] is None else rounded_rows(rows)
        return grad.reshape(rows.shape[0], grad.shape[-1]).T @ rows

    grad_gates, total, grad_h, grad_c = _layer_backward(
        widened(grad_y), widened(grad_c), saved, weight(1), weight(2), ctx.batch_sizes, ctx.reverse
    )
    widths = reference.saved_widths(c.shape[1], h.shape[1], tensors[5] is not None)
    _, _, h_in, unprojected = saved.split(widths, 1)
    grad_bias = grad_gates.sum(0) if needs[6] or needs[7] else None
    grads = (
        (grad_gates @ weight(0)).reshape(x.shape) if needs[0] else None,
        grad_h if needs[1] else None,
        grad_c if needs[2] else None,
        weight_gradient(0, grad_gates, x.flatten(0, -2)) if needs[3] else None,
        weight_gradient(1, grad_gates, h_in) if needs[4] else None,
        weight_gradient(2, total, unprojected) if needs[5] else None,
        grad_bias if needs[6] else None,
        grad_bias if needs[7] else None,
    )
    return tuple(grad if grad is None else grad.to(x.dtype) for grad in grads)


def _backward(ctx: Any, grad_y: Tensor | None, grad_c: Tensor | None, _: None) -> Gradients:
    saved, *tensors = ctx.saved_tensors
    x, h, c = tensors[:3]
    operator = _layer if len(tensors) == 8 else _int8_layer
    grad_y = x.new_zeros((*x.shape[:-1], h.shape[1])) if grad_y is None else grad_y
    grad_c = torch.zeros_like(c) if grad_c is None else grad_c
    with compat.without_autocast():
        if torch.is_grad_enabled():
            return _through_reference(ctx, operator, tensors, (grad_y, grad_c))
        if not ctx.kept:
            saved = operator(*tensors, ctx.batch_sizes, ctx.reverse, True)[2]
        return _gradients(ctx, saved, tensors, grad_y, grad_c)


_layer = Operator(
    f"lstm_layer({_TENSORS}, {_REST}",
    family="lstm",
    check=checks.layer,
    allocate=native.allocate,
    reference=reference.layer,
    native=native.layer,
    samples=samples.layer,
    save=_save,
    backward=_backward,
    autocast=("x", "h", "c", "weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"),
)

_int8_layer = Operator(
    f"lstm_layer_int8({_TENSORS}, {_SCALES}, {_REST}",
    family="lstm",
    check=checks.int8_layer,
    allocate=native.allocate,
    reference=reference.int8_layer,
    native=native.int8_layer,
    samples=samples.int8_layer,
    save=_save,
    backward=_backward,
)

# Gives the gradients of the gates' sums, of y with what later steps add, and of the first h and c.
_layer_backward = Operator(
    "lstm_layer_backward(Tensor grad_y, Tensor grad_c, Tensor saved, Tensor weight_hh, "
    "Tensor? weight_hr, int[] batch_sizes, bool reverse) -> (Tensor, Tensor, Tensor, Tensor)",
    family="lstm",
    check=checks.layer_backward,
    allocate=native.allocate_backward,
    reference=reference.layer_backward,
    native=native.layer_backward,
    samples=samples.layer_backward,
)


def _expects_backward(tensors: Sequence[Tensor | None]) -> bool:
    # A recorded graph fixes the answer, and is mostly run for inference.
    if not torch.is_grad_enabled() or is_exporting() or is_tracing():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def run_layer(
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Sequence[Any],
    batch_sizes: Sequence[int] = (),
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The outputs and the last c, for five `Weights`, or for those and three scales."""
    tensors = (x, h, c, *weights)
    keep = _expects_backward(tensors)
    if len(tensors) == 8:
        return _layer(*tensors, batch_sizes, reverse, keep)[:2]
    if x.dtype == h.dtype == c.dtype == torch.float32:
        return _int8_layer(*tensors, batch_sizes, reverse, keep)[:2]
    y, c, _ = _int8_layer(x.float(), h.float(), c.float(), *weights, batch_sizes, reverse, keep)
    return y.to(x.dtype), c.to(x.dtype)


class _Step(torch.autograd.Function):
    """Records a step that `quick_layer` runs, with the operator's gradient."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        tensors, kernels = args[:-1], args[-1]
        h, c, saved = native.unchecked(kernels, tensors, reverse=False, keep=True)
        ctx.save_for_backward(saved, *tensors)
        return h, c

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        ctx.batch_sizes, ctx.reverse, ctx.kept = (), False, True
        found = _backward(ctx, grads[0], grads[1], None)
        return found + (None,) * (len(ctx.needs_input_grad) - len(found))


_record_step = compat.bare_apply(_Step)


def quick_layer(
    x: Any, state: Any, weights: Sequence[Any], reverse: bool = False
) -> tuple[Tensor, Tensor] | None:
    """`run_layer` for the usual float32 calls on the CPU. None for any other, or a wrong one.

    A streaming step is so short that the operator's checks would take longer. Here the kernel's
    own checks serve, and a caller that gets None goes the long way, which explains any fault.
    """
    tensors = (x, *state, *weights)
    operator = _layer if len(weights) == 5 else _int8_layer
    kernels = operator.direct_kernels(tensors) if len(state) == 2 else None
    if kernels is None or x.dtype is not torch.float32:
        return None
    shape, (h, c) = x.shape, state
    if not (
        len(shape) in (2, 3) and shape[0] and h.ndim == c.ndim == 2 and h.shape[0] == shape[-2]
    ):
        return None
    try:
        if not (torch.is_grad_enabled() and compat.any_requires_grad(*tensors)):
            return native.unchecked(kernels, tensors, reverse, keep=False)[:2]
        return _record_step(*tensors, kernels) if len(shape) == 2 else None
    except (ValueError, RuntimeError):
        return None
