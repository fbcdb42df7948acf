"""Layers that hold integer weights. In torch they compute in float, and in ONNX in integers."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._core import compat, onnx
from ..._core.tracing import is_exporting_to_onnx
from .. import groups, qdq
from ..modules import FakeQuantize
from ..ops import fake_quantize
from .layers import convolve


class _KeepsPrecision(compat.Extensible):
    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        is_scale = any(tensor is buffer for buffer in self.buffers(recurse=False))
        return tensor.to(result.device) if is_scale else result


class Quantize(_KeepsPrecision):
    """Rounds to a fixed grid."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, source: FakeQuantize) -> None:
        super().__init__()
        self.levels = source.quant_min, source.quant_max
        self.register_buffer("scale", source.scale.detach().float())
        self.register_buffer("zero_point", source.zero_point.detach().to(torch.uint8))

    def forward(self, x: Tensor) -> Tensor:
        run = qdq.round_trip if is_exporting_to_onnx() else fake_quantize
        return run(x, self.scale, self.zero_point, *self.levels, None)


def packed(levels: Tensor) -> Tensor:
    """Rows of levels from -8 to 7, with their two halves in the low and the high bits of bytes."""
    low, high = (functional.pad(levels, (0, levels.shape[1] % 2)) + 8).to(torch.uint8).chunk(2, 1)
    return low + 16 * high


class Integer(_KeepsPrecision):
    """`levels` is a matrix with a row for each output, and `scale` is (rows, groups)."""

    levels: Tensor
    scale: Tensor
    shape: tuple[int, ...]  # The float weight's, with its outputs first.
    group_size: int | None

    def _unpacked(self, stored: Tensor) -> Tensor:
        if stored.dtype == torch.int8:
            return stored
        high = (stored.float() / 16).floor()
        both = torch.cat([stored.float() - 16 * high, high], -1)
        return (both[..., : torch.Size(self.shape[1:]).numel()] - 8).to(torch.int8)

    def _scaled(self, levels: Tensor, scale: Tensor) -> Tensor:
        if self.group_size is None:
            return levels.float() * scale
        rows = groups.as_rows(levels.float(), self.group_size) * scale.reshape(-1, 1)
        return groups.shaped_as(rows, levels, self.group_size)

    def _levels(self) -> Tensor:
        """In int8. An export stores them packed."""
        folds = self.levels.dtype != torch.int8 and is_exporting_to_onnx()
        return self._unpacked(onnx.unfolded(self.levels) if folds else self.levels)

    def _float_weight(self) -> Tensor:
        stored = onnx.unfolded(self.levels) if is_exporting_to_onnx() else self.levels
        return self._scaled(self._unpacked(stored), self.scale).reshape(self.shape)

    @property
    def weight(self) -> Tensor:
        """A float copy, for code that reads a layer's weight."""
        weight = self._float_weight()
        return weight.t() if getattr(self, "transposed", False) else weight

    def extra_repr(self) -> str:
        return f"{self.shape}" + (f", group_size={self.group_size}" if self.group_size else "")


class IntegerConv(Integer):
    """With quantized activations, `bias` is in whole steps of `bias_scale`."""

    bias: Tensor
    bias_scale: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        bias = self.bias
        if self.bias_scale is not None and is_exporting_to_onnx():
            zeros = torch.zeros(self.shape[0], dtype=torch.int8, device=self.scale.device)
            weight = qdq.dequantize(self._levels().reshape(self.shape), self.scale[:, 0], zeros, 0)
            bias = qdq.dequantize(bias, self.bias_scale, None, 0)
        else:
            weight = self._float_weight()
            bias = bias if self.bias_scale is None else bias * self.bias_scale
        return convolve(self, input, weight.to(input.dtype), bias.to(input.dtype))


class IntegerLinear(Integer):
    bias: Tensor
    input_quantizer: FakeQuantize | None

    def forward(self, input: Tensor) -> Tensor:
        quantizer = self.input_quantizer
        if quantizer and quantizer.bits == 8 and not self.group_size and is_exporting_to_onnx():
            y = qdq.dynamic_linear(input.float(), self._levels(), self.scale[:, 0]).to(input.dtype)
            return y + self.bias
        x = input if quantizer is None else quantizer(input)
        return functional.linear(x, self._float_weight().to(x.dtype), self.bias.to(x.dtype))


class IntegerEmbedding(Integer):
    # Has no elements, and follows `half()` and the like as the weight would have.
    like: Tensor

    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        return result if tensor is self.like else super()._cast(tensor, result)

    def forward(self, input: Tensor) -> Tensor:
        levels = self._unpacked(functional.embedding(input, self.levels))
        return self._scaled(levels, functional.embedding(input, self.scale)).to(self.like.dtype)


class FoldedNorm(nn.Module):
    """What is left of a batch norm that has joined its convolution: at most an activation."""

    def forward(self, x: Tensor) -> Tensor:
        for child in self.children():
            x = child(x)
        return x
