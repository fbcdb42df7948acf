"""The activations under timm's names.

`inplace` is accepted as timm accepts it, and the input is never overwritten. `save="input"` keeps
the input for backward. `save="output"` keeps the output, which the next layer usually keeps anyway,
and one bit an element. Every function takes a floating-point tensor of any shape, and returns one
of that shape, dtype and layout.
"""

import torch
from torch import Tensor

from .ops import Save, activate, activation_backward


def _backward(x: Tensor, grad_output: Tensor, kind: str) -> Tensor:
    dtype = torch.result_type(x, grad_output)
    x, grad = torch.broadcast_tensors(x, grad_output)
    return activation_backward(grad.to(dtype), x.to(dtype) if x.is_floating_point() else x, kind)


def swish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·σ(x), of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "swish", save)


def swish_fwd(x: Tensor) -> Tensor:
    """x·σ(x), of x's shape."""
    return activate(x, "swish")


def swish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times swish's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "swish")


class SwishAutoFn:
    """`apply(x)` is `swish_me(x)`, of x's shape."""

    apply = staticmethod(swish_me)


def mish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·tanh(softplus(x)), of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "mish", save)


def mish_fwd(x: Tensor) -> Tensor:
    """x·tanh(softplus(x)), of x's shape."""
    return activate(x, "mish")


def mish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times mish's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "mish")


class MishAutoFn:
    """`apply(x)` is `mish_me(x)`, of x's shape."""

    apply = staticmethod(mish_me)


def hard_sigmoid_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """clamp(x + 3, 0, 6) / 6, of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "hard_sigmoid", save)


def hard_sigmoid_fwd(x: Tensor, inplace: bool = False) -> Tensor:
    """clamp(x + 3, 0, 6) / 6, of x's shape."""
    return activate(x, "hard_sigmoid")


def hard_sigmoid_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times hard_sigmoid's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "hard_sigmoid")


class HardSigmoidAutoFn:
    """`apply(x)` is `hard_sigmoid_me(x)`, of x's shape."""

    apply = staticmethod(hard_sigmoid_me)


def hard_swish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·clamp(x + 3, 0, 6) / 6, of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "hard_swish", save)


def hard_swish_fwd(x: Tensor) -> Tensor:
    """x·clamp(x + 3, 0, 6) / 6, of x's shape."""
    return activate(x, "hard_swish")


def hard_swish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times hard_swish's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "hard_swish")


class HardSwishAutoFn:
    """`apply(x)` is `hard_swish_me(x)`, of x's shape."""

    apply = staticmethod(hard_swish_me)


def hard_mish_me(x: Tensor, inplace: bool = False, *, save: Save = "input") -> Tensor:
    """x·clamp(x + 2, 0, 2) / 2, of x's shape. Backward keeps the "input" or the "output"."""
    return activate(x, "hard_mish", save)


def hard_mish_fwd(x: Tensor) -> Tensor:
    """x·clamp(x + 2, 0, 2) / 2, of x's shape."""
    return activate(x, "hard_mish")


def hard_mish_bwd(x: Tensor, grad_output: Tensor) -> Tensor:
    """`grad_output` times hard_mish's derivative at x, of their broadcast shape."""
    return _backward(x, grad_output, "hard_mish")


class HardMishAutoFn:
    """`apply(x)` is `hard_mish_me(x)`, of x's shape."""

    apply = staticmethod(hard_mish_me)
