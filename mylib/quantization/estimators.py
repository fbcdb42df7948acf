"""Straight-through estimators, as functions and as a module."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function

from .._core.functions import PublicFunction, refuse_scripting, unscriptable
from .._core.tracing import is_exporting, is_tracing
from . import ops

GradFn = Callable[[Tensor], Tensor]


class _MapGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, grad_fn: GradFn) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, GradFn], output: Tensor) -> None:
        ctx.map = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        # A copy, since grad_fn may work in place on a gradient that others share.
        return ctx.map(grad.clone()), None


def straight_through(input: Tensor, output: Tensor, grad_fn: GradFn | None = None) -> Tensor:
    if grad_fn is not None and not callable(grad_fn):
        raise TypeError(f"grad_fn must be callable or None, got {type(grad_fn).__name__}")
    if isinstance(input, torch.fx.Proxy):
        return handle_torch_function(straight_through, (input,), input, output, grad_fn)
    if isinstance(input, Tensor) and isinstance(output, Tensor):
        if input.is_floating_point() and not (output.is_floating_point() or output.is_complex()):
            output = output.to(input.dtype)
        wants_gradient = input.requires_grad and torch.is_grad_enabled()
        if not (wants_gradient or is_tracing() or ops.broadcasts(input, output)):
            input = output.detach()  # Such as pooling, whose shape matters only to a gradient.
        if grad_fn is not None:
            if is_exporting() or is_tracing():
                return ops.straight_through(input, output, True)
            input, output = _MapGradient.apply(input, grad_fn), _MapGradient.apply(output, grad_fn)
    return ops.straight_through(input, output, False)


class STEFunction(PublicFunction):
    """`apply(input, output, grad_fn=None)` returns `output`'s values, of `output`'s shape.

    Backward gives each of `input` and `output` the incoming gradient, summed to its shape and then
    mapped by `grad_fn`. So an `output` that is still attached to `input` adds its own gradient;
    detach it to get the plain estimator. If `input` needs a gradient, `output`'s shape must be a
    broadcast of its own.

    A subclass may override either pass. `forward` keeps `in_shape`, `out_shape` and `grad_fn`.

    Raises:
        TypeError: If `input` or `output` is no tensor, or `grad_fn` is not callable.
        ValueError: If `input` needs a gradient and its shape does not broadcast to `output`'s.

    Example:
        >>> x = torch.tensor([-1.5, 0.6], requires_grad=True)
        >>> STEFunction.apply(x, x.detach().round()).sum().backward()
        >>> x.grad
        tensor([1., 1.])
    """

    _plain = staticmethod(straight_through)

    @staticmethod
    def forward(ctx: Any, input: Tensor, output: Tensor, grad_fn: GradFn | None = None) -> Tensor:
        ctx.in_shape, ctx.out_shape, ctx.grad_fn = input.shape, output.shape, grad_fn
        return straight_through(input, output)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for index, shape in enumerate((ctx.in_shape, ctx.out_shape)):
            if ctx.needs_input_grad[index]:
                grad = grad_output.sum_to_size(shape)
                grads[index] = grad if ctx.grad_fn is None else ctx.grad_fn(grad.clone())
        return tuple(grads)


def _rounded(x: Tensor, rounding: str) -> Tensor:
    # torch.jit.script compiles only the branch that it takes.
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return torch.ops.mylib.round_ste(x, rounding)
    else:
        return ops.round_ste(x, rounding)


def round_ste(x: Tensor) -> Tensor:
    """Round to the nearest integer, ties to even, with gradient 1. The result has x's shape.

    Args:
        x: A floating-point tensor of any shape.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> x = torch.tensor([-1.5, 0.6], requires_grad=True)
        >>> y = round_ste(x)
        >>> y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()
        ([-2.0, 1.0], [1.0, 1.0])
    """
    return _rounded(x, "round")


def floor_ste(x: Tensor) -> Tensor:
    """Round down, with gradient 1. The result has x's shape.

    Args:
        x: A floating-point tensor of any shape.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> x = torch.tensor([-1.5, 0.6], requires_grad=True)
        >>> y = floor_ste(x)
        >>> y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()
        ([-2.0, 0.0], [1.0, 1.0])
    """
    return _rounded(x, "floor")


def ceil_ste(x: Tensor) -> Tensor:
    """Round up, with gradient 1. The result has x's shape.

    Args:
        x: A floating-point tensor of any shape.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> x = torch.tensor([-1.5, 0.6], requires_grad=True)
        >>> y = ceil_ste(x)
        >>> y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()
        ([-1.0, 1.0], [1.0, 1.0])
    """
    return _rounded(x, "ceil")


def sign_ste(x: Tensor) -> Tensor:
    """-1, 0 or 1 by x's sign, with gradient 1. The result has x's shape.

    Args:
        x: A floating-point tensor of any shape.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> x = torch.tensor([-1.5, 0.6], requires_grad=True)
        >>> y = sign_ste(x)
        >>> y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()
        ([-1.0, 1.0], [1.0, 1.0])
    """
    return _rounded(x, "sign")


@unscriptable
def clamp_ste(
    x: Tensor, min: float | Tensor | None = None, max: float | Tensor | None = None
) -> Tensor:
    """Clamp to [min, max], with gradient 1 everywhere. The result has x's shape.

    Args:
        x: A floating-point tensor of any shape.
        min: A number, None, or a tensor that broadcasts with x. It gets no gradient.
        max: Likewise.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> x = torch.tensor([-1.5, 0.6], requires_grad=True)
        >>> y = clamp_ste(x, -1, 0.5)
        >>> y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()
        ([-1.0, 0.5], [1.0, 1.0])
    """
    low, high = -math.inf if min is None else min, math.inf if max is None else max
    if isinstance(low, Tensor) or isinstance(high, Tensor):
        return straight_through(x, x.clamp(min=low).clamp(max=high).detach())  # type: ignore[arg-type]
    return ops.clamp_ste(x, float(low), float(high))


@unscriptable
def binarize_ste(x: Tensor) -> Tensor:
    """+1 where x >= 0 and -1 below, with gradient 1 where |x| <= 1. The result has x's shape.

    Args:
        x: A floating-point tensor of any shape.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> x = torch.tensor([-1.5, 0.6], requires_grad=True)
        >>> y = binarize_ste(x)
        >>> y.tolist(), torch.autograd.grad(y.sum(), x)[0].tolist()
        ([-1.0, 1.0], [0.0, 1.0])
    """
    return ops.binarize_ste(x)[0]


class StraightThroughEstimator(nn.Module):
    """Returns `target_fn(input)`, and differentiates as the identity followed by `grad_fn`.

    The result's shape must be a broadcast of the input's. `target_fn` sees a detached copy of the
    input and any further arguments; its own parameters still get their gradients.

    Args:
        target_fn: A function or module that returns one tensor.
        grad_fn: Maps the incoming gradient. None passes it on as it is.

    Raises:
        TypeError: If either is not callable.
        NotImplementedError: If `target_fn` returns anything but one tensor.

    Example:
        >>> StraightThroughEstimator(torch.sign)(torch.tensor([-1.5, 0.6]))
        tensor([-1.,  1.])
    """

    def __init__(self, target_fn: Callable[..., Tensor], grad_fn: GradFn | None = None) -> None:
        super().__init__()
        if not callable(target_fn):
            raise TypeError(f"target_fn must be callable, got {type(target_fn).__name__}")
        if not (grad_fn is None or callable(grad_fn)):
            raise TypeError(f"grad_fn must be callable or None, got {type(grad_fn).__name__}")
        self.target_fn = target_fn
        self.grad_fn = grad_fn

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = self.target_fn(input.detach().clone(), *args, **kwargs)
        if not isinstance(output, (Tensor, torch.fx.Proxy)):
            raise NotImplementedError(
                f"target_fn must return one tensor, got {type(output).__name__}"
            )
        return straight_through(input, output, self.grad_fn)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting("a StraightThroughEstimator, which holds Python functions")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(target_fn={self.target_fn}, grad_fn={self.grad_fn})"
