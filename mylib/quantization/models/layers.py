"""Layers that train with quantized weights. They keep their parameters' names and their hooks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._core import state
from .. import groups, ranges
from ..fake_quant.modules import FakeQuantize
from ..integer import choices, legacy, products, storage
from ..integer.choices import ROW, Choice, Chosen, Options, Switched
from ..integer.products import Product
from ..ops import fake_quantize, finite_range

ALL = slice(None)


class ActivationQuantizer(Switched, FakeQuantize):
    def __init__(self, bits: int, device: torch.device) -> None:
        super().__init__(bits, observer="average" if bits == 8 else "mse")
        # Ranges must keep up with activations that grow from nothing, early in training.
        self.momentum = 0.1
        self.start_with([True], device)
        self.to(device)

    def reset_parameters(self) -> None:
        chosen = self.chosen()
        super().reset_parameters()
        self.choose(chosen)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.is_on() and x.is_floating_point()):
            return x
        if x.device == self.min_value.device or not self.quantizing:
            return super().forward(x)
        # A replica of nn.DataParallel. As with a batch norm, only the first one observes.
        low, high = finite_range(x.detach(), None)
        stored = self.min_value.to(x.device), self.max_value.to(x.device)
        ends = self.quant_min, self.quant_max
        return fake_quantize(
            x, *ranges.qparams(ranges.otherwise(stored, (low, high)), *ends), *ends
        )


class Aware(Chosen):
    weight: Tensor
    weight_quantizer: FakeQuantize
    options: Options
    # Other modules that matter to this one, by their role. They are not its children.
    related: dict[str, Any]
    # Calibration's view of each product, with its result, which it may replace.
    watcher: Callable[[Any, Product], Tensor] | None = None

    def precision(self) -> Choice:
        return Choice(*self.chosen())

    def is_own(self, weight: Tensor) -> bool:
        return weight is self.weight

    def matrix(self) -> Tensor:
        """The weight, with its outputs on the first axis."""
        return products.swapped(self, self.weight)

    def parts(self) -> list[slice]:
        step = max(storage.PART // max(self.matrix().shape[1:].numel(), 1), 1)
        return [slice(start, start + step) for start in range(0, len(self.matrix()), step)]

    def _follow_choice(self) -> None:
        bits, size = self._chosen[:2]
        old = getattr(self, "weight_quantizer", None)
        self.weight_quantizer = choices.dynamic_quantizer(min(bits, 8), size, True, old)
        if "norm" in self.related:  # Folding it may change the signs of a row.
            self.weight_quantizer.quant_min = -self.weight_quantizer.quant_max

    def is_quantizing(self) -> bool:
        return self.chosen()[0] <= 8 and self.weight_quantizer.quantizing

    def scales(self, weight: Tensor) -> Tensor:
        """(rows, groups) scales that span these rows of the flattened matrix."""
        quantizer = self.weight_quantizer
        low, high = finite_range(groups.as_rows(weight, quantizer.group_size or ROW), 0)
        scale = ranges.qparams((low, high), quantizer.quant_min, quantizer.quant_max)[0]
        return scale.reshape(len(weight), -1)

    def integers(self, rows: slice = ALL) -> tuple[Tensor, Tensor]:
        """The (rows, columns) integers that the weights round to, as floats, and their scales."""
        choice, quantizer = self.precision(), self.weight_quantizer
        weight = self.matrix()[rows].detach().float().flatten(1)
        scale = self.scales(weight)
        if choice.is_compensated:
            scale = scale * self.get_buffer("scale_gain")[rows]
        values = groups.scaled(weight, 1 / scale, choice.group_size).round_()
        if choice.is_compensated:
            values += self.get_buffer("rounding_shift")[rows]
        return values.clamp_(quantizer.quant_min, quantizer.quant_max), scale

    def rounded(self, rows: slice = ALL) -> Tensor:
        """These rows of the matrix as the layer uses them, with the straight-through gradient."""
        weight, choice = self.matrix()[rows], Choice(*self.chosen())
        if not self.is_quantizing():
            return weight
        if not choice.is_compensated:
            return self.weight_quantizer(weight.flatten(1)).reshape(weight.shape)
        values = groups.scaled(*self.integers(rows), choice.group_size)
        values = values.reshape(weight.shape).to(weight.dtype)
        return values + (weight - weight.detach()) if torch.is_grad_enabled() else values

    def multiply(self, product: Product) -> Tensor:
        self.chosen()
        return self.watcher(self, product) if self.watcher else self.compute(product)

    def compute(self, product: Product) -> Tensor:
        raise NotImplementedError

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str) -> None:
        legacy.upgrade_prepared_layer(self, state_dict, prefix)
        super()._adapt_checkpoint(state_dict, prefix)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        if "options" not in attributes:
            legacy.revive(self, ActivationQuantizer)


class AwareProduct(Aware):
    """Its bias makes up for what rounding the weights does to the mean of its output.

    Inputs after a ReLU are far from centred, so that is most of the harm.
    """

    bias: Tensor | None
    input_mean: Tensor  # Of each channel, from `calibrate`. Zeros until then.

    def operands(self, rows: slice = ALL) -> tuple[Tensor, Tensor | None]:
        """These rows of the rounded matrix, and the bias that goes with them."""
        rounded, bias = self.rounded(rows), None if self.bias is None else self.bias[rows]
        if not self.is_quantizing():
            return rounded, bias
        lost = (self.matrix()[rows].detach() - rounded.detach()).reshape(*rounded.shape[:2], -1)
        lost = lost.sum(2) if rounded.dim() > 2 else lost
        mean = self.input_mean.to(lost.dtype).view(-1, 1, lost.shape[1])
        shift = (mean @ lost.reshape(len(mean), -1, lost.shape[1]).mT).flatten().to(lost.dtype)
        return rounded, shift if bias is None else bias + shift


class AwareConv(AwareProduct):
    """It holds the quantizers of its input and output, and those of later sums.

    Hooks apply them where all readers of a tensor get the result. It applies the `inner` ones
    itself. `related` has its "input" and "output" quantizers, the "norm" to fold, and the "joins":
    for each sum or concatenation, the quantizers of its operands and then of its result.
    """

    quantizers: nn.ModuleDict
    inner: tuple[str, ...] = ()

    def forward(self, input: Tensor, output_size: Any = None) -> Tensor:
        return self.multiply(products.convolution(self, input, output_size))

    def parts(self) -> list[slice]:
        return [ALL]

    def multiply(self, product: Product) -> Tensor:
        if "input" in self.inner:
            product = product.on(self.quantizers["input"](product.input))
        y = super().multiply(product)
        return self.quantizers["output"](y) if "output" in self.inner else y

    def compute(self, product: Product) -> Tensor:
        weight, bias = self.operands()
        return product.run(products.swapped(self, weight), bias)


class AwareConv1d(AwareConv, nn.Conv1d):
    pass


class AwareConv2d(AwareConv, nn.Conv2d):
    pass


class AwareConv3d(AwareConv, nn.Conv3d):
    pass


class AwareConvTranspose1d(AwareConv, nn.ConvTranspose1d):
    pass


class AwareConvTranspose2d(AwareConv, nn.ConvTranspose2d):
    pass


class AwareConvTranspose3d(AwareConv, nn.ConvTranspose3d):
    pass


class AwareLinear(AwareProduct, nn.Linear):  # type: ignore[misc]
    """Each token of its input takes its own range. If `transposed`, it was a Conv1D."""

    input_quantizer: FakeQuantize | None
    transposed: bool

    def forward(self, input: Tensor) -> Tensor:
        return self.multiply(Product(functional.linear, input, {}))

    def _follow_choice(self) -> None:
        old = getattr(self, "input_quantizer", None) or getattr(self, "weight_quantizer", None)
        self.input_quantizer = choices.input_quantizer(self.options, self._chosen[2], old)
        super()._follow_choice()

    def compute(self, product: Product) -> Tensor:
        x = product.input if self.input_quantizer is None else self.input_quantizer(product.input)
        whole = torch.is_grad_enabled() or not (self.is_quantizing() and state.is_at_hand(x))
        if whole or len(parts := self.parts()) == 1:
            return functional.linear(x, *self.operands())
        y = None
        for rows in parts:
            part = functional.linear(x, *self.operands(rows))
            y = part.new_empty(*x.shape[:-1], self.out_features) if y is None else y
            y[..., rows] = part
        assert y is not None
        return y


class AwareEmbedding(Aware, nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        options = {"padding_idx": self.padding_idx, "scale_grad_by_freq": self.scale_grad_by_freq}
        return self.multiply(Product(functional.embedding, input, options))

    def compute(self, product: Product) -> Tensor:
        # Each row has scales of its own, so only those that were looked up need rounding.
        rows = functional.embedding(product.input, self.weight, **product.options)
        return self.weight_quantizer(rows) if self.is_quantizing() else rows
