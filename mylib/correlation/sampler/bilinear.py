"""Gradients of an operator that is linear in each of its first two arguments.

Its backward operator takes (grad, other input, whether the second input's gradient is wanted), then
the same parameters. The three passes are the partial derivatives of one trilinear form, so they
also give each other's gradients, to any order.
"""

from typing import Any

from torch import Tensor

from ..._core.operator import Operator

Gradients = tuple[Tensor | None, ...]


def allocate_gradient(grad: Tensor, other: Tensor, *rest: Any) -> Tensor:
    return other.new_empty(other.shape)


def save_inputs(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    needs_first, needs_second = ctx.needs_input_grad[:2]
    ctx.save_for_backward(args[0] if needs_second else None, args[1] if needs_first else None)
    ctx.parameters = args[2:]


def backward(ctx: Any, grad: Tensor, backward_op: Operator) -> Gradients:
    first, second = ctx.saved_tensors
    grad = grad.contiguous()
    return (
        None if second is None else backward_op(grad, second, False, *ctx.parameters),
        None if first is None else backward_op(grad, first, True, *ctx.parameters),
    )


def save_backward_inputs(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*args[:2])
    ctx.second, ctx.parameters = args[2], args[3:]


def double_backward(
    ctx: Any, upstream: Tensor, forward_op: Operator, backward_op: Operator
) -> Gradients:
    grad, other = ctx.saved_tensors
    needs_grad, needs_other = ctx.needs_input_grad[:2]
    inputs = (other, upstream) if ctx.second else (upstream, other)
    return (
        forward_op(*inputs, *ctx.parameters) if needs_grad else None,
        backward_op(grad, upstream, not ctx.second, *ctx.parameters) if needs_other else None,
    )
