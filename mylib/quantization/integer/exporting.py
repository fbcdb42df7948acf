"""The ONNX nodes of converted layers, in the forms that ONNX Runtime runs in integers.

Each function comes in two forms: plain torch, and nodes. An exported program keeps it as one
operator, so the nodes are still there for a later ONNX export.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core import onnx
from ..fake_quant import qdq
from ..ops import dynamic_fake_quantize, fake_quantize
from . import ops, storage
from .choices import GROUP, ROW, UNQUANTIZED, WHOLE


def _plain_round_trip(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    return fake_quantize(x, scale, zero_point, low, high)


@onnx.exported(
    "quantize_dequantize(Tensor x, Tensor scale, Tensor zero_point, int low, int high) -> Tensor",
    _plain_round_trip,
)
def round_trip(x: Tensor, scale: Tensor, zero_point: Tensor, low: int, high: int) -> Tensor:
    return qdq.round_trip(x, scale, zero_point, low, high, None)


@onnx.exported("fusion_barrier(Tensor x) -> Tensor", torch.clone)
def barrier(x: Tensor) -> Tensor:
    """ONNX Runtime turns all that lies right between two quantizers to integers, unless hidden."""
    return onnx.node("Sum", [x], Tensor.clone, [(x.dtype, x.shape)])


@onnx.exported(
    "dequantize_weight(Tensor levels, Tensor scale, int columns, int group_size) -> Tensor",
    storage.dequantized,
)
def widened(levels: Tensor, scale: Tensor, columns: int, group_size: int) -> Tensor:
    """The file holds integers, and a runtime makes float weights of them as it loads."""
    return storage.dequantized(onnx.unfolded(levels), scale, columns, group_size)


def _bytes(levels: Tensor, columns: int, unsigned: bool) -> Tensor:
    """With `unsigned`, 128 stands for zero. Products of two unsigned bytes never saturate."""
    if levels.dtype == torch.int8 and not unsigned:
        return levels
    values = storage.unpacked(onnx.unfolded(levels), columns)
    return (values + 128).to(torch.uint8) if unsigned else values.to(torch.int8)


def _plain_operands(
    levels: Tensor, scale: Tensor, bias: Tensor, input_scale: Tensor, shape: list[int], _: bool
) -> tuple[Tensor, Tensor]:
    columns = torch.Size(shape[1:]).numel()
    return storage.dequantized(levels, scale[:, None], columns, ROW).reshape(shape), bias.clone()


@onnx.exported(
    "dequantize_convolution(Tensor levels, Tensor scale, Tensor bias, Tensor input_scale, "
    "int[] shape, bool unsigned) -> (Tensor, Tensor)",
    _plain_operands,
)
def convolution_operands(
    levels: Tensor,
    scale: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    shape: list[int],
    unsigned: bool,
) -> tuple[Tensor, Tensor]:
    """The weight, and the bias in whole steps of the product."""
    values = _bytes(levels, torch.Size(shape[1:]).numel(), unsigned).reshape(shape)
    zeros = torch.full(shape[:1], 128 * unsigned, dtype=values.dtype, device=scale.device)
    steps = scale * input_scale
    whole = (bias / steps).round().int()
    return qdq.dequantize(values, scale, zeros, 0), qdq.dequantize(whole, steps, None, 0)


def _has_blocks(levels: Tensor, size: int, input_size: int) -> bool:
    is_four_bits = levels.dtype == torch.uint8
    return is_four_bits and size in (ROW, 16, 32, 64, 128, 256) and input_size != WHOLE


def has_product(levels: Tensor, size: int, input_size: int) -> bool:
    """Whether a runtime multiplies these weights as they are."""
    by_rows = size == ROW and input_size in (ROW, WHOLE) and not levels.is_floating_point()
    return by_rows or _has_blocks(levels, size, input_size)


def _plain_linear(
    x: Tensor, levels: Tensor, scale: Tensor, columns: int, size: int, input_size: int, _: bool
) -> Tensor:
    if input_size == WHOLE:
        x = dynamic_fake_quantize(x, 0, 255, None)[0]
        input_size = UNQUANTIZED
    if levels.is_floating_point():
        return functional.linear(x, levels.to(x.dtype))
    return ops.linear(x, levels, scale, None, size, input_size)


def _integer_product(x: Tensor, weight: Tensor, scale: Tensor, input_size: int) -> Tensor:
    """With (outputs, inputs) bytes."""
    values, input_scale, zero_point = (qdq.dynamic_quantize if input_size == WHOLE else qdq.by_row)(
        x
    )
    centres = [zero_point] + [qdq.middle(x.device)] * (weight.dtype == torch.uint8)

    def compute(values: Tensor, weight: Tensor, zero_point: Tensor, centre: Tensor = 0) -> Tensor:  # type: ignore[assignment]
        return ((values.float() - zero_point) @ (weight.float() - centre)).int()

    results = [(torch.int32, (*x.shape[:-1], weight.shape[0]))]
    sums = onnx.node("MatMulInteger", [values, weight.t(), *centres], compute, results).float()
    # In the first form the runtime joins all of it, and in the second no scale grows to a matrix.
    return sums * (input_scale * scale) if input_size == WHOLE else sums * scale * input_scale


def _four_bit_product(
    x: Tensor, levels: Tensor, scale: Tensor, columns: int, size: int, in_bytes: bool
) -> Tensor:
    """ONNX Runtime's `MatMulNBits`, which it also makes of the standard nodes of opset 21."""
    rows, values = len(levels), storage.unpacked(onnx.unfolded(levels), columns)
    if size == ROW:
        size, scale = GROUP, onnx.unfolded(scale).expand(-1, -(-columns // GROUP))
    if onnx.has_opset(21):
        integers = qdq.cast(values.to(torch.int8).t(), qdq.four_bits(True))
        inputs, shape = [integers, scale.t()], (columns, rows)
        results: Any = [(torch.float32, shape)]
        return x @ onnx.node(
            "DequantizeLinear", inputs, torch.mul, results, axis=0, block_size=size
        )

    def compute(x: Tensor, blocks: Tensor, scale: Tensor) -> Tensor:
        values = torch.stack([blocks % 16, blocks // 16], -1).flatten(2).float() - 8
        return x @ (values * scale.view(rows, -1, 1)).flatten(1)[:, :columns].T

    pairs = (functional.pad(values, (0, -columns % size)) + 8).reshape(rows, -1, size // 2, 2)
    blocks = (pairs[..., 0] + 16 * pairs[..., 1]).to(torch.uint8)
    # At level 4 the runtime rounds each block of the input to bytes.
    layout = {
        "K": columns,
        "N": rows,
        "bits": 4,
        "block_size": size,
        "accuracy_level": 4 * in_bytes,
    }
    inputs, results = [x, blocks, scale.flatten()], [(torch.float32, (*x.shape[:-1], rows))]
    return onnx.node("com.microsoft::MatMulNBits", inputs, compute, results, **layout)


@onnx.exported(
    "quantized_matmul(Tensor x, Tensor levels, Tensor scale, int columns, int group_size, "
    "int input_group_size, bool unsigned) -> Tensor",
    _plain_linear,
)
def linear(
    x: Tensor,
    levels: Tensor,
    scale: Tensor,
    columns: int,
    size: int,
    input_size: int,
    unsigned: bool,
) -> Tensor:
    """The product without its bias. Unless `input_size` is UNQUANTIZED, `x` is rounded to bytes."""
    if _has_blocks(levels, size, input_size):
        y = _four_bit_product(x.float(), levels, scale, columns, size, input_size != UNQUANTIZED)
    elif has_product(levels, size, input_size):
        # Not transposed in the file, where an embedding may share it.
        weight = _bytes(onnx.unfolded(levels), columns, unsigned)
        y = _integer_product(x.float(), weight, scale[:, 0], input_size)
    else:
        y = functional.linear(x, widened(levels, scale, columns, size).to(x.dtype))
    return y.to(x.dtype)
