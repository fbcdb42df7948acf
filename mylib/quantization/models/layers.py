"""Layers that train with quantized weights. They keep their parameters' names and their hooks."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from ..modules import FakeQuantize

_CONVOLVE = (functional.conv1d, functional.conv2d, functional.conv3d)


def convolve(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        ends = [size for size in reversed(padding) for _ in range(2)]
        x, padding = functional.pad(x, ends, layer.padding_mode), 0
    run: Any = _CONVOLVE[weight.dim() - 3]
    return run(x, weight, bias, layer.stride, padding, layer.dilation, layer.groups)


class Aware(nn.Module):
    weight: Tensor
    weight_quantizer: FakeQuantize

    def matrix(self) -> Tensor:
        """The weight, with its outputs on the first axis."""
        return self.weight


class AwareProduct(Aware):
    """Its bias makes up for what rounding the weights does to the mean of its output.

    Inputs after a ReLU are far from centred, so that is most of the harm.
    """

    bias: Tensor | None
    input_mean: Tensor  # Of each channel, from `calibrate`. Zeros until then.

    def bias_beside(self, rounded: Tensor) -> Tensor:
        lost = (self.matrix().detach() - rounded.detach()).reshape(*rounded.shape[:2], -1)
        lost = lost.sum(2) if lost.shape[2] > 1 else lost
        mean = self.input_mean.to(lost.dtype).view(-1, 1, lost.shape[1])
        shift = (mean @ lost.reshape(len(mean), -1, lost.shape[1]).mT).flatten().to(lost.dtype)
        return shift if self.bias is None else self.bias + shift

    def _operands(self) -> tuple[Tensor, Tensor | None]:
        rounded = self.weight_quantizer(self.matrix())
        return rounded, self.bias_beside(rounded) if self.weight_quantizer.quantizing else self.bias


class AwareConv(AwareProduct):
    """Hooks quantize its input and output. It holds their quantizers, and those of later sums."""

    quantizers: nn.ModuleDict
    # The "input" quantizer and the "norm" to fold, where there are any. They belong elsewhere.
    related: dict[str, Any]

    def forward(self, input: Tensor) -> Tensor:
        return convolve(self, input, *self._operands())


class AwareConv1d(AwareConv, nn.Conv1d):
    pass


class AwareConv2d(AwareConv, nn.Conv2d):
    pass


class AwareConv3d(AwareConv, nn.Conv3d):
    pass


class AwareLinear(AwareProduct, nn.Linear):  # type: ignore[misc]
    """Its input takes its own range at each call. If `transposed`, it was a Conv1D."""

    input_quantizer: FakeQuantize | None
    transposed: bool

    def matrix(self) -> Tensor:
        return self.weight.t() if self.transposed else self.weight

    def forward(self, input: Tensor) -> Tensor:
        x = input if self.input_quantizer is None else self.input_quantizer(input)
        return functional.linear(x, *self._operands())


class AwareEmbedding(Aware, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        # Each row has grids of its own, so only those that were looked up need rounding.
        return self.weight_quantizer(super().forward(input))


def affine_of(norm: Any) -> tuple[Tensor, Tensor]:
    """The factor and the shift of each channel of a batch norm in eval mode, in float64."""
    factor = (norm.running_var.double() + getattr(norm, "eps", 1e-5)).rsqrt()
    factor = factor if norm.weight is None else factor * norm.weight.detach().double()
    shift = -norm.running_mean.double() * factor
    return factor, shift if norm.bias is None else shift + norm.bias.detach().double()
