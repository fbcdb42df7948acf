"""The int8 arithmetic in plain PyTorch, as formulas.h has it. Everything here is float32."""

import torch
from torch import Tensor
from torch.nn import functional

from ..._core.checks import widened
from ..._core.tracing import is_tracing

# As kLongestInt8Row in layer.h.
LONGEST_ROW = 32768
_SMALLEST_STEP = 2.0**-60


def weight_scale(weight: Tensor) -> Tensor:
    """(rows,) steps that map each row of `weight` onto -127 to 127."""
    weight = weight.detach()
    largest = torch.maximum(weight.amax(1), -weight.amin(1))
    return (largest / 127).clamp(min=_SMALLEST_STEP)


def weight_integers(weight: Tensor, scale: Tensor) -> Tensor:
    """`weight` in whole steps of `scale`. An int8 weight is that already."""
    if weight.dtype == torch.int8:
        return weight
    return (weight.detach() / scale.detach()[:, None]).round().clamp(-127, 127)


def rounded_weight(weight: Tensor, scale: Tensor | None) -> Tensor:
    """The values that a product with `weight` really uses."""
    return weight if scale is None else weight_integers(weight, scale) * scale.detach()[:, None]


def _row_integers(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row in whole steps from zero, of which 255 span it, and the (rows, 1) steps."""
    rows = rows.detach()
    low, high = rows.amin(1, keepdim=True).clamp(max=0), rows.amax(1, keepdim=True).clamp(min=0)
    step = (high * (1 / 255) - low * (1 / 255)).clamp(min=_SMALLEST_STEP)
    inverse = step.reciprocal()
    lowest = (low * inverse).round()
    return (rows * inverse).round().clamp(max=lowest + 255), step


def rounded_rows(rows: Tensor) -> Tensor:
    """The values that an int8 product with (N, K) `rows` really uses."""
    integers, step = _row_integers(rows)
    return integers.mul_(step)


def _straight_through(tensor: Tensor, value: Tensor) -> Tensor:
    return value + (tensor - tensor.detach()) if tensor.is_floating_point() else value


def product(rows: Tensor, weight: Tensor, scale: Tensor | None) -> Tensor:
    """`rows @ weight.T`. With a scale it is in 8 bits, and gradients pass straight through."""
    if scale is None:
        return functional.linear(rows, widened(weight))
    integers, step = _row_integers(rows)
    # float32 holds the sums exactly for short rows only, but MPS has nothing wider.
    short = not is_tracing() and weight.shape[1] * 255 * 127 < 2**24
    wide = torch.float32 if short or rows.device.type == "mps" else torch.float64
    sums = functional.linear(integers.to(wide), weight_integers(weight, scale).to(wide))
    exact = sums.float() * (scale.detach() * step)
    smooth = functional.linear(
        _straight_through(rows, integers * step),
        _straight_through(weight, rounded_weight(weight, scale)),
    )
    return _straight_through(smooth, exact)
