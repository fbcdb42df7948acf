"""The CPU's kernel for a converted 2-D convolution, where no gradient is needed."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._build.loader import Kernels
from ..._core.selfcheck import Normal, Shortcut
from . import storage


def convolve(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor,
    window: list[int],
    input_scale: float,
    zero_point: float,
) -> Tensor:
    """`window` is the kernel's size, stride, padding and dilation, each for both axes, and groups.

    The product is in integers if x is bytes with that scale and zero point. A scale may be 0.
    """
    batch, _, height, width = x.shape
    height = (height + 2 * window[4] - window[6] * (window[0] - 1) - 1) // window[2] + 1
    width = (width + 2 * window[5] - window[7] * (window[1] - 1) - 1) // window[3] + 1
    y = x.new_empty(batch, len(weight), height, width)
    kernels.convolve(x, weight, scale, bias, y, window, input_scale, zero_point)
    return y


def arguments(
    normal: Normal, shape: tuple[int, ...], outputs: int, window: list[int], bits: int, step: float
) -> tuple[Any, ...]:
    top, inputs = 2 ** (bits - 1), shape[1] // window[8] * window[0] * window[1]
    weight = storage.packed((normal(outputs, inputs) * top / 2).round().clamp(-top, top - 1), bits)
    x = (normal(*shape) * 70).round().clamp(-100, 155) * step if step else normal(*shape)
    return x, weight, normal(outputs, 1) / top, normal(outputs), window, step, 100.0


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for shape, outputs, window, bits, step in (
        ((2, 8, 9, 11), 7, [3, 3, 1, 1, 1, 1, 1, 1, 1], 7, 0.03125),
        ((1, 3, 13, 21), 5, [3, 2, 2, 2, 1, 0, 1, 3, 1], 4, 0.0),
        ((2, 16, 5, 7), 9, [1, 1, 1, 1, 0, 0, 1, 1, 1], 8, 0.03125),
        ((2, 5, 12, 19), 5, [5, 5, 2, 2, 2, 2, 1, 1, 5], 8, 0.0),
    ):
        if normal.dtype is torch.float32:
            yield arguments(normal, shape, outputs, window, bits, step)


def reference(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor, *rest: Any) -> Tensor:
    window = rest[0]
    shape = torch.Size([x.shape[1] // window[8], *window[:2]])
    matrix = storage.dequantized(weight, scale, shape.numel(), -1).view(-1, *shape)
    return functional.conv2d(x, matrix, bias, window[2:4], window[4:6], window[6:8], window[8])


Shortcut("integer_convolution", "quantization", _samples, convolve, reference, only_on="cpu")
