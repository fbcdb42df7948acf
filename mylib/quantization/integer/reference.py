"""The linear layer on integer weights, in plain PyTorch."""

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import widened
from ..._core.operator import is_eager
from .. import groups
from ..ops import dynamic_fake_quantize
from . import storage


def rounded(x: Tensor, group_size: int) -> Tensor:
    """In float32 or wider. Unless the size is 0, each group is rounded to signed bytes."""
    x = widened(x)
    if not group_size or (is_eager(x) and not x.numel()):
        return x
    rows = dynamic_fake_quantize(groups.as_rows(x, group_size), -128, 127, 0)[0]
    return groups.shaped_as(rows, x, group_size)


def linear(
    x: Tensor,
    weight: Tensor,
    scale: Tensor,
    bias: Tensor | None,
    group_size: int,
    input_group_size: int,
) -> Tensor:
    wide = rounded(x, input_group_size)
    matrix = storage.dequantized(weight, scale.to(wide.dtype), x.shape[-1], group_size)
    return functional.linear(wide, matrix, None if bias is None else bias.to(wide.dtype)).to(
        x.dtype
    )


def linear_backward(
    grad: Tensor, weight: Tensor, scale: Tensor, inputs: int, group_size: int
) -> Tensor:
    wide = widened(grad)
    matrix = storage.dequantized(weight, scale.to(wide.dtype), inputs, group_size)
    return (wide @ matrix).to(grad.dtype)


def scale_gradient(grad: Tensor, x: Tensor, weight: Tensor, group_size: int) -> Tensor:
    """`x` is rounded."""
    products = widened(grad).reshape(-1, len(weight)).T @ x.reshape(-1, x.shape[-1])
    products = products * storage.unpacked(weight, x.shape[-1])
    return torch.sum(groups.as_rows(products, group_size), 1).view(len(weight), -1)
