"""The activations in plain PyTorch.

Each value is written so that autograd gives its slope too, at the kinks and the infinities.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import widened
from .._core.compat import maybe_transformed
from .._core.layouts import pack_bits, unpack_bits
from .._core.tracing import is_exporting_to_onnx


def _far_ends(x: Tensor) -> tuple[float, float]:
    """Beyond these the smooth activations round to zero or to x, and exp(4x) stays finite."""
    return (-750.0, 45.0) if x.dtype == torch.float64 else (-105.0, 20.0)


def _only_values_count() -> bool:
    """True inside a compiled Function, where each `where` makes Inductor save more tensors."""
    # torch.func's forward mode differentiates under no_grad too.
    differentiated = torch.is_grad_enabled() or maybe_transformed()
    return torch.compiler.is_dynamo_compiling() and not differentiated


def _within(x: Tensor, low: float, high: float) -> Tensor:
    if _only_values_count():
        return x.clamp(low, high)
    # clamp's gradient on a bound depends on torch's version, and is 0 at NaN.
    return torch.where(x < low, low, torch.where(x > high, high, x))


def _gated(x: Tensor, low: float, high: float, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """x * gate(x) on [low, high], x above it and its value at `low` below it."""
    inner = _within(x, low, high)
    if _only_values_count():
        return x.clamp(min=low) * gate(inner)
    return torch.where(x > high, x, inner * gate(inner))


def _sigmoid(x: Tensor) -> Tensor:
    # torch.sigmoid flushes to zero where swish is still a normal number.
    e = x.exp()
    return e / (e + 1)


def _swish(x: Tensor) -> Tensor:
    low, high = _far_ends(x)
    if _only_values_count():
        # A clamp ahead of exp costs a quarter more time, and only keeps results under 3e-37.
        return x.clamp(min=low) / (1 + (-x).exp())
    return _gated(x, low, high, _sigmoid)


def _swish_slope(x: Tensor) -> Tensor:
    if _only_values_count():
        gate = torch.sigmoid(x)
        return gate * (1 + x.clamp(*_far_ends(x)) * (1 - gate))
    x = _within(x, *_far_ends(x))
    e = x.exp()
    return e / (e + 1) * (1 + x / (e + 1))


def _tanh_of_softplus(x: Tensor) -> Tensor:
    e = x.exp()
    n = e * (e + 2)
    return n / (n + 2)


def _mish(x: Tensor) -> Tensor:
    return _gated(x, *_far_ends(x), _tanh_of_softplus)


def _mish_slope(x: Tensor) -> Tensor:
    x = _within(x, *_far_ends(x))
    e = x.exp()
    n = e * (e + 2)
    return (n + 4 * x * e * ((e + 1) / (n + 2))) / (n + 2)


def _normal_distribution(x: Tensor) -> Tensor:
    if is_exporting_to_onnx():  # It has no erfc, which keeps the left tail accurate.
        return (1 + torch.erf(x * math.sqrt(0.5))) / 2
    return torch.erfc(x * -math.sqrt(0.5)) / 2


def _gelu(x: Tensor) -> Tensor:
    return _gated(x, -40.0, 10.0, _normal_distribution)


def _gelu_slope(x: Tensor) -> Tensor:
    x = _within(x, -40.0, 10.0)
    return _normal_distribution(x) + x * (x * x / -2).exp() / math.sqrt(2 * math.pi)


# (1 + tanh(u)) / 2 is the sigmoid of 2u, which is x (_LINEAR + _CUBIC x²).
_LINEAR = math.sqrt(8 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gelu_tanh_ends(x: Tensor) -> tuple[float, float]:
    return (-22.0, 8.0) if x.dtype == torch.float64 else (-11.0, 5.75)


def _gelu_tanh(x: Tensor) -> Tensor:
    return _gated(x, *_gelu_tanh_ends(x), lambda x: _sigmoid(x * (_LINEAR + _CUBIC * x * x)))


def _gelu_tanh_slope(x: Tensor) -> Tensor:
    x = _within(x, *_gelu_tanh_ends(x))
    e = (x * (_LINEAR + _CUBIC * x * x)).exp()
    return e / (e + 1) * (1 + x * (_LINEAR + 3 * _CUBIC * x * x) / (e + 1))


def _hard_sigmoid(x: Tensor) -> Tensor:
    if _only_values_count():
        return (x + 3).clamp(0, 6) / 6
    return (torch.where(x.abs() <= 3, x, x.detach().clamp(-3, 3)) + 3) / 6


def _hard_sigmoid_slope(x: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        # Written on x, so that differentiating it gives zeros rather than an error.
        return torch.where(x.abs() <= 3, _within(x, -3, 3) * 0 + 1 / 6, 0.0)
    return (x.abs() <= 3).to(x.dtype) / 6


def _bisected_slope(kind: "Kind", y: Tensor, rising: Tensor) -> Tensor:
    left, right = _far_ends(y)
    inner = torch.full_like(y, kind.lowest or 0.0)
    outer = torch.where(rising, right, torch.full_like(y, left))
    for _ in range(60 if y.dtype == torch.float64 else 30):
        middle = (inner + outer) / 2
        beyond = kind.value(middle) <= y
        inner, outer = torch.where(beyond, middle, inner), torch.where(beyond, outer, middle)
    return torch.where(y.isnan(), y, kind.slope(outer))


class Kind(NamedTuple):
    value: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]
    # The x of the minimum. None for hard_sigmoid, whose bit says whether x lay on its ramp.
    lowest: float | None
    slope_at_output: Callable[["Kind", Tensor, Tensor], Tensor] = _bisected_slope


def _hard_gate(low: float, high: float) -> Kind:
    """x times a ramp from `low` to `high`."""
    width = high - low

    def slope(x: Tensor) -> Tensor:
        return torch.where(x > high, 1.0, torch.where(x < low, 0.0, (2 * x - low) / width))

    def slope_at_output(kind: Kind, y: Tensor, rising: Tensor) -> Tensor:
        size = (y * (4 / width) + (low / width) ** 2).clamp(min=0).sqrt()
        falling = torch.where(y == 0, 0.0, -size)
        return torch.where(rising, torch.where(y > high, 1.0, size), falling)

    def value(x: Tensor) -> Tensor:
        return _gated(x, low, high, lambda inner: (inner - low) / width)

    return Kind(value, slope, low / 2, slope_at_output)


# In the order of visit_kind in _native/activations/formulas.h.
KINDS = {
    "swish": Kind(_swish, _swish_slope, -1.278464542761074),
    "mish": Kind(_mish, _mish_slope, -1.1924312145154954),
    "hard_sigmoid": Kind(_hard_sigmoid, _hard_sigmoid_slope, None),
    "hard_swish": _hard_gate(-3.0, 3.0),
    "hard_mish": _hard_gate(-2.0, 0.0),
    "gelu": Kind(_gelu, _gelu_slope, -0.7517915246935646),
    "gelu_tanh": Kind(_gelu_tanh, _gelu_tanh_slope, -0.7524614220710163),
}


def activation(x: Tensor, kind: str) -> Tensor:
    value = KINDS[kind].value(widened(x))
    # In torch 2.11, a compiled Function that ends in a needless cast has a gradient of zero.
    return value if value.dtype == x.dtype else value.to(x.dtype)


def activation_backward(grad: Tensor, x: Tensor, kind: str) -> Tensor:
    return (widened(grad) * KINDS[kind].slope(widened(x))).to(x.dtype)


def activation_with_bits(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    lowest = KINDS[kind].lowest
    bit = x.abs() <= 3 if lowest is None else ~(widened(x) < lowest)
    return activation(x, kind), pack_bits(bit, x)


def activation_with_bits_backward(
    grad: Tensor, output: Tensor | None, bits: Tensor, order: Sequence[int], kind: str
) -> Tensor:
    bit = unpack_bits(bits, order, grad)
    if output is None:
        return torch.where(bit, widened(grad) / 6, 0.0).to(grad.dtype)
    slope = KINDS[kind].slope_at_output(KINDS[kind], widened(output).detach(), bit)
    return (widened(grad) * slope).to(grad.dtype)
