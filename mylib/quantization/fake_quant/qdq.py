"""Fake quantization as ONNX's QuantizeLinear and DequantizeLinear. Only an export calls these."""

from typing import Any

import torch
from torch import Tensor

from ..._core import onnx

# ONNX's numbers for types that torch cannot compute in, by whether they are signed.
_FOUR_BITS, _SIXTEEN_BITS = (21, 22), (4, 5)


def _along(values: Tensor, x: Tensor, axis: int | None) -> Tensor:
    return values if axis is None else values.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


def _attributes(axis: int | None, block: int | None) -> dict[str, int]:
    return {"axis": -1, "block_size": block} if block else {} if axis is None else {"axis": axis}


def cast(quant_range: Tensor, kind: torch.dtype | int) -> Tensor:
    if isinstance(kind, torch.dtype):
        return quant_range.to(kind)
    return onnx.node("Cast", [quant_range], Tensor.clone, [(kind, quant_range.shape)], to=kind)


def four_bits(signed: bool) -> int:
    return _FOUR_BITS[signed]


def dequantize(
    quant_range: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    axis: int | None,
    block: int | None = None,
) -> Tensor:
    def compute(quant_range: Tensor, scale: Tensor, zero_point: Any = None) -> Tensor:
        centre = 0 if zero_point is None else _along(zero_point.float(), quant_range, axis)
        return (quant_range.float() - centre) * _along(scale, quant_range, axis)

    inputs = [quant_range, scale] if zero_point is None else [quant_range, scale, zero_point]
    results = [(torch.float32, quant_range.shape)]
    return onnx.node("DequantizeLinear", inputs, compute, results, **_attributes(axis, block))


def _container(low: int, high: int, block: int | None) -> torch.dtype | int | None:
    """The type that holds the integers. Runtimes compute in bytes, so only blocks get four bits."""
    if block and (low, high) in ((0, 15), (-8, 7)):
        return four_bits(low < 0)
    if high - low < 256:
        return torch.int8 if low < 0 else torch.uint8
    return _SIXTEEN_BITS[low < 0] if high - low == 65535 and onnx.has_opset(21) else None


def can_express(x: Tensor, low: int, high: int) -> bool:
    return (
        x.is_floating_point()
        and x.dtype != torch.float64
        and _container(low, high, None) is not None
    )


def round_trip(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    low: int,
    high: int,
    axis: int | None,
    block: int | None = None,
) -> Tensor:
    """`fake_quantize`. With `block`, which needs opset 21, each block has its own qparams."""
    kind = _container(low, high, block)
    assert kind is not None
    if axis is None and not block:
        scale, zero_point = scale.reshape(()), zero_point.reshape(())
    scale, zero_point = scale.float(), cast(zero_point, kind)

    def compute(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        quant_range = (x / _along(scale, x, axis)).round() + _along(zero_point, x, axis)
        return quant_range.clamp(low, high).to(zero_point.dtype)

    inputs = [x.float(), scale, zero_point]
    quant_range = onnx.node(
        "QuantizeLinear", inputs, compute, [(kind, x.shape)], **_attributes(axis, block)
    )
    if isinstance(kind, torch.dtype) and high - low < 255:
        # After the rounding, so that a runtime still joins that to the operator before it.
        bounds = [torch.tensor(bound, dtype=kind, device=x.device) for bound in (low, high)]
        quant_range = onnx.node("Clip", [quant_range, *bounds], torch.clamp, [(kind, x.shape)])
    return dequantize(quant_range, scale, zero_point, axis, block).to(x.dtype)


def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes, their scale and their zero point, from the range of `x`."""

    def compute(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low, high = x.min().clamp(max=0), x.max().clamp(min=0)
        scale = ((high - low) / 255).clamp(min=2.0**-126)
        zero_point = (-low / scale).round()
        return ((x / scale).round() + zero_point).clamp(0, 255).byte(), scale, zero_point.byte()

    results: Any = [(torch.uint8, x.shape), (torch.float32, ()), (torch.uint8, ())]
    return tuple(onnx.node("DynamicQuantizeLinear", [x], compute, results))


def middle(device: torch.device) -> Tensor:
    """The zero point of signed values in unsigned bytes."""
    return torch.full((), 128, dtype=torch.uint8, device=device)


def by_row(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """As `dynamic_quantize`, with a symmetric range for each row along the last axis."""

    def compute(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return (x.round() + 128).clamp(0, 255).byte()

    below, above = x.amin(-1, keepdim=True) / -128, x.amax(-1, keepdim=True) / 127
    scale, zero_point = torch.maximum(below, above).clamp(min=2.0**-126), middle(x.device)
    inputs = [x * (1 / scale), torch.ones((), device=x.device), zero_point]
    return onnx.node("QuantizeLinear", inputs, compute, [(torch.uint8, x.shape)]), scale, zero_point
