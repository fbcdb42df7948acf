"""The activations under timm's names.

`inplace` is accepted as timm accepts it, and the input is never overwritten. `save="input"` keeps
the input for backward. `save="output"` keeps the output, which the next layer usually keeps anyway,
and one bit an element. Every function takes a floating-point tensor of any shape, and returns one
of that shape, dtype and layout.
"""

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
    """x·σ(x), of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "swish", save)


def swish_fwd(x: Tensor) -> Tensor:
    """x·σ(x), of x's shape."""
    return _forward(x, "swish")


def swish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times swish's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "swish")


class SwishAutoFn(PublicFunction):
    """`apply(x)` is `swish_me(x)`, of x's shape. A subclass may override a pass."""

    _plain = staticmethod(swish_me)
    forward, backward = _passes("swish")


@unscriptable
def mish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·tanh(softplus(x)), of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "mish", save)


def mish_fwd(x: Tensor) -> Tensor:
    """x·tanh(softplus(x)), of x's shape."""
    return _forward(x, "mish")


def mish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times mish's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "mish")


class MishAutoFn(PublicFunction):
    """`apply(x)` is `mish_me(x)`, of x's shape. A subclass may override a pass."""

    _plain = staticmethod(mish_me)
    forward, backward = _passes("mish")


@unscriptable
def hard_sigmoid_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """clamp(x + 3, 0, 6) / 6, of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "hard_sigmoid", save)


def hard_sigmoid_fwd(x: Tensor, inplace: bool = False) -> Tensor:
    """clamp(x + 3, 0, 6) / 6, of x's shape."""
    return _forward(x, "hard_sigmoid")


def hard_sigmoid_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times hard_sigmoid's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "hard_sigmoid")


class HardSigmoidAutoFn(PublicFunction):
    """`apply(x)` is `hard_sigmoid_me(x)`, of x's shape. A subclass may override a pass."""

    _plain = staticmethod(hard_sigmoid_me)
    forward, backward = _passes("hard_sigmoid")


@unscriptable
def hard_swish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·clamp(x + 3, 0, 6) / 6, of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "hard_swish", save)


def hard_swish_fwd(x: Tensor) -> Tensor:
    """x·clamp(x + 3, 0, 6) / 6, of x's shape."""
    return _forward(x, "hard_swish")


def hard_swish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times hard_swish's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "hard_swish")


class HardSwishAutoFn(PublicFunction):
    """`apply(x)` is `hard_swish_me(x)`, of x's shape. A subclass may override a pass."""

    _plain = staticmethod(hard_swish_me)
    forward, backward = _passes("hard_swish")


@unscriptable
def hard_mish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·clamp(x + 2, 0, 2) / 2, of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "hard_mish", save)


def hard_mish_fwd(x: Tensor) -> Tensor:
    """x·clamp(x + 2, 0, 2) / 2, of x's shape."""
    return _forward(x, "hard_mish")


def hard_mish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times hard_mish's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "hard_mish")


class HardMishAutoFn(PublicFunction):
    """`apply(x)` is `hard_mish_me(x)`, of x's shape. A subclass may override a pass."""

    _plain = staticmethod(hard_mish_me)
    forward, backward = _passes("hard_mish")


@unscriptable
def gelu_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·Φ(x), the exact GELU, of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "gelu", save)


def gelu_fwd(x: Tensor) -> Tensor:
    """x·Φ(x), the exact GELU, of x's shape."""
    return _forward(x, "gelu")


def gelu_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times gelu's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "gelu")


class GeluAutoFn(PublicFunction):
    """`apply(x)` is `gelu_me(x)`, of x's shape. A subclass may override a pass."""

    _plain = staticmethod(gelu_me)
    forward, backward = _passes("gelu")


@unscriptable
def gelu_tanh_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """GELU's tanh approximation, of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "gelu_tanh", save)


def gelu_tanh_fwd(x: Tensor) -> Tensor:
    """GELU's tanh approximation, of x's shape."""
    return _forward(x, "gelu_tanh")


def gelu_tanh_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times gelu_tanh's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "gelu_tanh")


class GeluTanhAutoFn(PublicFunction):
    """`apply(x)` is `gelu_tanh_me(x)`, of x's shape. A subclass may override a pass."""

    _plain = staticmethod(gelu_tanh_me)
    forward, backward = _passes("gelu_tanh")
