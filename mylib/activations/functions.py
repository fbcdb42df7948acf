"""The activations under timm's names."""

from typing import Any

import torch
from torch import Tensor

from .._core.functions import PublicFunction, unscriptable
from .ops import Save, activate, activation_backward


def _forward(x: Tensor, kind: str) -> Tensor:
    # torch.jit.script compiles only the branch that it takes.
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return torch.ops.mylib.activation(x, kind)
    else:
        return activate(x, kind)


def _backward(x: Tensor, grad_output: Tensor, kind: str) -> Tensor:
    dtype = torch.result_type(x, grad_output)
    x, grad = torch.broadcast_tensors(x, grad_output)
    grad, x = grad.to(dtype), x.to(dtype) if x.is_floating_point() else x
    if torch.jit.is_scripting():  # type: ignore[attr-defined]
        return torch.ops.mylib.activation_backward(grad, x, kind)
    else:
        return activation_backward(grad, x, kind)


def _passes(kind: str) -> tuple[Any, Any]:
    """A Function's `forward` and `backward`. As in timm, the first saves x alone."""

    def forward(ctx: Any, x: Tensor, inplace: bool = False) -> Tensor:
        ctx.save_for_backward(x)
        return activate(x, kind)

    def backward(ctx: Any, grad_output: Tensor) -> Any:
        grad = activation_backward(grad_output, ctx.saved_tensors[0], kind)
        others = len(ctx.needs_input_grad) - 1
        return (grad, *[None] * others) if others else grad

    return staticmethod(forward), staticmethod(backward)


@unscriptable
def swish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·σ(x), in one pass forward and one backward.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        TypeError: If x is no floating-point tensor.
        ValueError: For any other `save`.

    Example:
        >>> swish_me(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """
    return activate(x, "swish", save)


def swish_fwd(x: Tensor) -> Tensor:
    """x·σ(x), in a form that `torch.jit.script` takes.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> swish_fwd(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """
    return _forward(x, "swish")


def swish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times swish's derivative at x, of their broadcast shape.

    Args:
        x: The activation's input: a floating-point tensor of any shape.
        grad_output: The gradient of its output.

    Raises:
        TypeError: If x is no floating-point tensor.
        RuntimeError: If the shapes do not broadcast.

    Example:
        >>> swish_bwd(torch.tensor([-1.0, 2.0]), torch.ones(2))
        tensor([0.0723, 1.0908])
    """
    return _backward(x, grad_output, "swish")


class SwishAutoFn(PublicFunction):
    """`apply(x)` is `swish_me(x)`, with its shapes and errors.

    A subclass may override `forward` or `backward`.

    Example:
        >>> SwishAutoFn.apply(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """

    _plain = staticmethod(swish_me)
    forward, backward = _passes("swish")


@unscriptable
def mish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·tanh(softplus(x)), in one pass forward and one backward.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        TypeError: If x is no floating-point tensor.
        ValueError: For any other `save`.

    Example:
        >>> mish_me(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """
    return activate(x, "mish", save)


def mish_fwd(x: Tensor) -> Tensor:
    """x·tanh(softplus(x)), in a form that `torch.jit.script` takes.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> mish_fwd(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """
    return _forward(x, "mish")


def mish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times mish's derivative at x, of their broadcast shape.

    Args:
        x: The activation's input: a floating-point tensor of any shape.
        grad_output: The gradient of its output.

    Raises:
        TypeError: If x is no floating-point tensor.
        RuntimeError: If the shapes do not broadcast.

    Example:
        >>> mish_bwd(torch.tensor([-1.0, 2.0]), torch.ones(2))
        tensor([0.0592, 1.0693])
    """
    return _backward(x, grad_output, "mish")


class MishAutoFn(PublicFunction):
    """`apply(x)` is `mish_me(x)`, with its shapes and errors.

    A subclass may override `forward` or `backward`.

    Example:
        >>> MishAutoFn.apply(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """

    _plain = staticmethod(mish_me)
    forward, backward = _passes("mish")


@unscriptable
def hard_sigmoid_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """clamp(x + 3, 0, 6) / 6, in one pass forward and one backward.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        TypeError: If x is no floating-point tensor.
        ValueError: For any other `save`.

    Example:
        >>> hard_sigmoid_me(torch.tensor([-1.0, 2.0]))
        tensor([0.3333, 0.8333])
    """
    return activate(x, "hard_sigmoid", save)


def hard_sigmoid_fwd(x: Tensor, inplace: bool = False) -> Tensor:
    """clamp(x + 3, 0, 6) / 6, in a form that `torch.jit.script` takes.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.
        inplace: Accepted as in timm. x is never overwritten.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> hard_sigmoid_fwd(torch.tensor([-1.0, 2.0]))
        tensor([0.3333, 0.8333])
    """
    return _forward(x, "hard_sigmoid")


def hard_sigmoid_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times hard_sigmoid's derivative at x, of their broadcast shape.

    Args:
        x: The activation's input: a floating-point tensor of any shape.
        grad_output: The gradient of its output.

    Raises:
        TypeError: If x is no floating-point tensor.
        RuntimeError: If the shapes do not broadcast.

    Example:
        >>> hard_sigmoid_bwd(torch.tensor([-1.0, 2.0]), torch.ones(2))
        tensor([0.1667, 0.1667])
    """
    return _backward(x, grad_output, "hard_sigmoid")


class HardSigmoidAutoFn(PublicFunction):
    """`apply(x)` is `hard_sigmoid_me(x)`, with its shapes and errors.

    A subclass may override `forward` or `backward`.

    Example:
        >>> HardSigmoidAutoFn.apply(torch.tensor([-1.0, 2.0]))
        tensor([0.3333, 0.8333])
    """

    _plain = staticmethod(hard_sigmoid_me)
    forward, backward = _passes("hard_sigmoid")


@unscriptable
def hard_swish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·clamp(x + 3, 0, 6) / 6, in one pass forward and one backward.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        TypeError: If x is no floating-point tensor.
        ValueError: For any other `save`.

    Example:
        >>> hard_swish_me(torch.tensor([-1.0, 2.0]))
        tensor([-0.3333,  1.6667])
    """
    return activate(x, "hard_swish", save)


def hard_swish_fwd(x: Tensor) -> Tensor:
    """x·clamp(x + 3, 0, 6) / 6, in a form that `torch.jit.script` takes.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> hard_swish_fwd(torch.tensor([-1.0, 2.0]))
        tensor([-0.3333,  1.6667])
    """
    return _forward(x, "hard_swish")


def hard_swish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times hard_swish's derivative at x, of their broadcast shape.

    Args:
        x: The activation's input: a floating-point tensor of any shape.
        grad_output: The gradient of its output.

    Raises:
        TypeError: If x is no floating-point tensor.
        RuntimeError: If the shapes do not broadcast.

    Example:
        >>> hard_swish_bwd(torch.tensor([-1.0, 2.0]), torch.ones(2))
        tensor([0.1667, 1.1667])
    """
    return _backward(x, grad_output, "hard_swish")


class HardSwishAutoFn(PublicFunction):
    """`apply(x)` is `hard_swish_me(x)`, with its shapes and errors.

    A subclass may override `forward` or `backward`.

    Example:
        >>> HardSwishAutoFn.apply(torch.tensor([-1.0, 2.0]))
        tensor([-0.3333,  1.6667])
    """

    _plain = staticmethod(hard_swish_me)
    forward, backward = _passes("hard_swish")


@unscriptable
def hard_mish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·clamp(x + 2, 0, 2) / 2, in one pass forward and one backward.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        TypeError: If x is no floating-point tensor.
        ValueError: For any other `save`.

    Example:
        >>> hard_mish_me(torch.tensor([-1.0, 2.0]))
        tensor([-0.5000,  2.0000])
    """
    return activate(x, "hard_mish", save)


def hard_mish_fwd(x: Tensor) -> Tensor:
    """x·clamp(x + 2, 0, 2) / 2, in a form that `torch.jit.script` takes.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> hard_mish_fwd(torch.tensor([-1.0, 2.0]))
        tensor([-0.5000,  2.0000])
    """
    return _forward(x, "hard_mish")


def hard_mish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times hard_mish's derivative at x, of their broadcast shape.

    Args:
        x: The activation's input: a floating-point tensor of any shape.
        grad_output: The gradient of its output.

    Raises:
        TypeError: If x is no floating-point tensor.
        RuntimeError: If the shapes do not broadcast.

    Example:
        >>> hard_mish_bwd(torch.tensor([-1.0, 2.0]), torch.ones(2))
        tensor([0., 1.])
    """
    return _backward(x, grad_output, "hard_mish")


class HardMishAutoFn(PublicFunction):
    """`apply(x)` is `hard_mish_me(x)`, with its shapes and errors.

    A subclass may override `forward` or `backward`.

    Example:
        >>> HardMishAutoFn.apply(torch.tensor([-1.0, 2.0]))
        tensor([-0.5000,  2.0000])
    """

    _plain = staticmethod(hard_mish_me)
    forward, backward = _passes("hard_mish")


@unscriptable
def gelu_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·Φ(x), the exact GELU, in one pass forward and one backward.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        TypeError: If x is no floating-point tensor.
        ValueError: For any other `save`.

    Example:
        >>> gelu_me(torch.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545])
    """
    return activate(x, "gelu", save)


def gelu_fwd(x: Tensor) -> Tensor:
    """x·Φ(x), the exact GELU, in a form that `torch.jit.script` takes.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> gelu_fwd(torch.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545])
    """
    return _forward(x, "gelu")


def gelu_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times gelu's derivative at x, of their broadcast shape.

    Args:
        x: The activation's input: a floating-point tensor of any shape.
        grad_output: The gradient of its output.

    Raises:
        TypeError: If x is no floating-point tensor.
        RuntimeError: If the shapes do not broadcast.

    Example:
        >>> gelu_bwd(torch.tensor([-1.0, 2.0]), torch.ones(2))
        tensor([-0.0833,  1.0852])
    """
    return _backward(x, grad_output, "gelu")


class GeluAutoFn(PublicFunction):
    """`apply(x)` is `gelu_me(x)`, with its shapes and errors.

    A subclass may override `forward` or `backward`.

    Example:
        >>> GeluAutoFn.apply(torch.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545])
    """

    _plain = staticmethod(gelu_me)
    forward, backward = _passes("gelu")


@unscriptable
def gelu_tanh_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """GELU's tanh approximation, in one pass forward and one backward.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        TypeError: If x is no floating-point tensor.
        ValueError: For any other `save`.

    Example:
        >>> gelu_tanh_me(torch.tensor([-1.0, 2.0]))
        tensor([-0.1588,  1.9546])
    """
    return activate(x, "gelu_tanh", save)


def gelu_tanh_fwd(x: Tensor) -> Tensor:
    """GELU's tanh approximation, in a form that `torch.jit.script` takes.

    Args:
        x: A floating-point tensor of any shape. The result has its shape, dtype and layout.

    Raises:
        TypeError: If x is no floating-point tensor.

    Example:
        >>> gelu_tanh_fwd(torch.tensor([-1.0, 2.0]))
        tensor([-0.1588,  1.9546])
    """
    return _forward(x, "gelu_tanh")


def gelu_tanh_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times gelu_tanh's derivative at x, of their broadcast shape.

    Args:
        x: The activation's input: a floating-point tensor of any shape.
        grad_output: The gradient of its output.

    Raises:
        TypeError: If x is no floating-point tensor.
        RuntimeError: If the shapes do not broadcast.

    Example:
        >>> gelu_tanh_bwd(torch.tensor([-1.0, 2.0]), torch.ones(2))
        tensor([-0.0830,  1.0861])
    """
    return _backward(x, grad_output, "gelu_tanh")


class GeluTanhAutoFn(PublicFunction):
    """`apply(x)` is `gelu_tanh_me(x)`, with its shapes and errors.

    A subclass may override `forward` or `backward`.

    Example:
        >>> GeluTanhAutoFn.apply(torch.tensor([-1.0, 2.0]))
        tensor([-0.1588,  1.9546])
    """

    _plain = staticmethod(gelu_tanh_me)
    forward, backward = _passes("gelu_tanh")
