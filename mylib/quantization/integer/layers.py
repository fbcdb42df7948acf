"""Layers that hold integer weights. In torch they compute in float, and in ONNX in integers."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._core import state
from ..._core.tracing import is_exporting_graph
from ..fake_quant.modules import FakeQuantize
from ..ops import fake_quantize
from . import choices, exporting, legacy, products, storage
from .choices import ROW, UNQUANTIZED, Choice, Chosen, Options, Switched
from .norms import Affine, mark_foldable
from .products import Product

# A bias stays within this many steps, which leaves an int32 room for the products.
_LARGEST_BIAS = 2.0**30


class _KeepsPrecision(Chosen):
    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        is_scale = any(tensor is buffer for buffer in self.buffers(recurse=False))
        return tensor.to(result.device) if is_scale else result


class Quantize(Switched, _KeepsPrecision):
    """Rounds with a fixed scale and zero point. One whose source saw no data is off."""

    scale: Tensor
    zero_point: Tensor

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.levels = source.quant_min, source.quant_max
        self.register_buffer("scale", source.scale.detach().float())
        self.register_buffer("zero_point", source.zero_point.detach().to(torch.uint8))
        self.start_with([source.is_on() and bool(source.observed.any())], self.scale.device)

    def forward(self, x: Tensor) -> Tensor:
        if not (self.is_on() and x.is_floating_point()):
            return x
        # A replica of nn.DataParallel comes here too.
        scale, zero_point = self.scale.to(x.device), self.zero_point.to(x.device)
        run: Any = exporting.round_trip if is_exporting_graph() else fake_quantize
        return run(x, scale, zero_point, *self.levels)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        if not hasattr(self, "choice"):  # From mylib 0.2.
            self.start_with([True], self.scale.device)


class Integer(_KeepsPrecision):
    """`levels` is a matrix with a row for each output, and `scale` is (rows, groups).

    `storage` has their format. Both are None where the layer that is `related` as "tied" has them.
    """

    levels: Tensor | None
    scale: Tensor | None
    like: Tensor  # Has no elements, and follows `half()` and the like as the weight would have.
    shape: tuple[int, ...]  # The float weight's, with its outputs first.
    options: Options
    related: dict[str, Any]

    def precision(self) -> Choice:
        return Choice(*self.chosen())

    def stored(self) -> tuple[Tensor, Tensor]:
        owner: Any = self.related["tied"] if self.levels is None else self
        return owner.levels.to(self.like.device), owner.scale.to(self.like.device)

    def _layout(self) -> tuple[int, int]:
        return torch.Size(self.shape[1:]).numel(), self.chosen()[1]

    def _saturates(self) -> bool:
        """Whether the weights are too large for signed products on x86 without VNNI."""
        return self.options.reduce_range and self.chosen()[0] == 8

    def _float_matrix(self) -> Tensor:
        widen = exporting.widened if is_exporting_graph() else storage.dequantized
        return widen(*self.stored(), *self._layout()).reshape(self.shape)

    @property
    def weight(self) -> Tensor:
        """A float copy, for code that reads a layer's weight."""
        weight: Any = products.swapped(self, self._float_matrix().to(self.like.dtype))
        if isinstance(self, products.OwnForward):
            weight.layer = self
        return weight

    def is_own(self, weight: Tensor) -> bool:
        return getattr(weight, "layer", None) is self

    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        return result if tensor is self.like else super()._cast(tensor, result)

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str) -> None:
        legacy.upgrade_converted_layer(self, state_dict, prefix)
        if (choice := state_dict.get(prefix + "choice")) is not None and choice.shape == (4,):
            # The checkpoint's choice decides how the weights are stored.
            bits, size = (round(each) for each in choice[:2].tolist())
            is_tied = "tied" in self.related and prefix + "levels" not in state_dict
            shapes = storage.shapes(self.shape[0], self._layout()[0], bits, size)
            for name, shape in zip(("levels", "scale"), shapes, strict=True):
                old, new = getattr(self, name), state_dict.get(prefix + name)
                if is_tied:
                    setattr(self, name, None)
                elif new is not None and new.shape == shape:
                    if old is None or (old.shape, old.dtype) != (new.shape, new.dtype):
                        setattr(self, name, torch.empty_like(new, device=self.like.device))
                else:
                    return  # It is another model's, which torch will say.
        super()._adapt_checkpoint(state_dict, prefix)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        if "options" not in attributes:
            legacy.revive(self)

    def extra_repr(self) -> str:
        bits, size = self.chosen()[:2]
        return f"{self.shape}, bits={bits}" + f", group_size={size}" * (size != ROW)


class IntegerConv(Integer):
    bias: Tensor
    quantizers: nn.ModuleDict
    inner: tuple[str, ...] = ()

    def forward(self, input: Tensor, output_size: Any = None) -> Tensor:
        return self.multiply(products.convolution(self, input, output_size))

    def multiply(self, product: Product) -> Tensor:
        if "input" in self.inner:
            product = product.on(self.quantizers["input"](product.input))
        if is_exporting_graph():
            y = self._exported(product, None)
            mark_foldable(y, product.input, functools.partial(self._exported, product))
        else:
            y = self._run(product, self._float_matrix(), self.bias)
        return self.quantizers["output"](y) if "output" in self.inner else y

    def active_quantizers(self) -> list[Any]:
        """Of its input and its output. With both, a runtime multiplies in integers."""
        return [q for q in map(self.related.get, ("input", "output")) if q and q.is_on()]

    def _run(self, product: Product, matrix: Tensor, bias: Tensor) -> Tensor:
        dtype = product.input.dtype
        return product.run(products.swapped(self, matrix).to(dtype), bias.to(dtype))

    def _exported(self, product: Product, norm: Affine | None) -> Tensor:
        (levels, scale), bias = self.stored(), self.bias.float()
        if norm is not None:
            scale, bias = scale * norm[0][:, None], bias * norm[0] + norm[1]
        ends = self.active_quantizers()
        if len(ends) < 2 or levels.is_floating_point():
            x = exporting.barrier(product.input) if ends else product.input
            matrix = exporting.widened(levels, scale, *self._layout()).reshape(self.shape)
            return self._run(product.on(x), matrix, bias)
        # A channel that is nearly off has steps too fine to count its bias in. With coarser ones,
        # its products are still nothing beside that bias.
        input_scale = ends[0].scale.to(scale.device)
        finest = (bias.abs() / _LARGEST_BIAS + 2.0**-100) / input_scale
        steps = torch.where(scale[:, 0].abs() < finest, finest, scale[:, 0])
        arguments = levels, steps, bias, input_scale, list(self.shape), self._saturates()
        return self._run(product, *exporting.convolution_operands(*arguments))


class IntegerLinear(Integer):
    bias: Tensor
    input_quantizer: FakeQuantize | None

    def forward(self, input: Tensor) -> Tensor:
        return self.multiply(Product(functional.linear, input, {}))

    def _follow_choice(self) -> None:
        old = getattr(self, "input_quantizer", None)
        self.input_quantizer = choices.input_quantizer(self.options, self._chosen[2], old)

    def _in_float(self, x: Tensor) -> Tensor:
        """On the CPU in parts, which stay in the cache, so that no float matrix is ever whole."""
        layout, tensors = self._layout(), (*self.stored(), self.bias.to(x.dtype))
        rows = max(storage.PART // layout[0], 1) if state.is_at_hand(x) else self.shape[0]
        parts = (
            zip(*(t.split(rows) for t in tensors), strict=True)
            if rows < self.shape[0]
            else [tensors]
        )
        results = [
            functional.linear(x, storage.dequantized(levels, scale, *layout).to(x.dtype), bias)
            for levels, scale, bias in parts
        ]
        return torch.cat(results, -1) if len(results) > 1 else results[0]

    def multiply(self, product: Product) -> Tensor:
        x, input_group_size = product.input, self.chosen()[2]
        in_bytes = is_exporting_graph() and self.options.activation_bits == 8
        in_bytes = in_bytes and exporting.has_product(self.stored()[0], *self.chosen()[1:3])
        if self.input_quantizer is not None and not in_bytes:
            x, input_group_size = self.input_quantizer(x), UNQUANTIZED
        if not is_exporting_graph():
            return self._in_float(x)
        arguments = *self.stored(), *self._layout(), input_group_size, self._saturates()
        return exporting.linear(x, *arguments) + self.bias.to(x.dtype)


class IntegerEmbedding(Integer):
    def forward(self, input: Tensor) -> Tensor:
        return self.multiply(Product(functional.embedding, input, {}))

    def multiply(self, product: Product) -> Tensor:
        levels, scale = (functional.embedding(product.input, each) for each in self.stored())
        return storage.dequantized(levels, scale, *self._layout()).to(self.like.dtype)
