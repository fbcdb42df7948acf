"""Runs the activations as native kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._build.loader import Kernels
from .._core.layouts import empty_bits, empty_in_order, gradient_for, laid_out_as, with_bits
from .reference import KINDS

_NUMBERS = {kind: number for number, kind in enumerate(KINDS)}


def activation(kernels: Kernels, x: Tensor, kind: str) -> Tensor:
    result = torch.empty_like(x)
    source = x if x.is_contiguous() else laid_out_as(x, result)
    kernels.activate(source, result, None, _NUMBERS[kind])
    return result


def overwrite(
    kernels: Kernels, x: Tensor, source: Tensor, kind: str, keeps_bits: bool
) -> Tensor | None:
    """Writes into a dense x, from x itself or from a tensor of its layout."""
    bits = empty_bits(x) if keeps_bits else None
    kernels.activate(source, x, bits, _NUMBERS[kind])
    return bits


def activation_backward(kernels: Kernels, grad: Tensor, x: Tensor, kind: str) -> Tensor:
    result = torch.empty_like(x)
    grad, x = gradient_for(grad, result), laid_out_as(x, result)
    kernels.activate_backward(grad, x, None, result, _NUMBERS[kind])
    return result


def activation_with_bits(kernels: Kernels, x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    result, bits = with_bits(x)
    kernels.activate(laid_out_as(x, result), result, bits, _NUMBERS[kind])
    return result, bits


def activation_with_bits_backward(
    kernels: Kernels,
    grad: Tensor,
    output: Tensor | None,
    bits: Tensor,
    order: Sequence[int],
    kind: str,
) -> Tensor:
    result = empty_in_order(grad, order)
    grad, bits = gradient_for(grad, result), bits.contiguous()
    output = None if output is None else laid_out_as(output, result)
    kernels.activate_backward(grad, output, bits, result, _NUMBERS[kind])
    return result
