"""Layers that hold integer weights."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._core import compat
from ..._core.compat import any_autocast, buffers_of
from ..._core.operator import eager_kernels
from ..._core.tracing import is_exporting_graph, is_recording
from ..fake_quant.modules import FakeQuantize
from ..ops import fake_quantize
from . import choices, convolution, exporting, legacy, native, ops, products, storage
from .choices import ROW, UNQUANTIZED, WHOLE, Choice, Chosen, Options, Switched
from .norms import Affine, mark_foldable
from .products import Product
from .weight import LazyWeight

# A bias stays within this many steps, which leaves an int32 room for the products.
_LARGEST_BIAS = 2.0**30
_WINDOW = ("stride", 1), ("padding", 0), ("dilation", 1)


def _pair(value: Any) -> Any:
    return (value, value) if type(value) is int else value


class _KeepsPrecision(Chosen):
    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        is_scale = any(tensor is buffer for buffer in self.buffers(recurse=False))
        return tensor.to(result.device) if is_scale else result


class Quantize(Switched, _KeepsPrecision):
    """Rounds with a fixed scale and zero point. One whose source saw no data is off."""

    scale: Tensor
    zero_point: Tensor

    def __init__(
        self, levels: tuple[int, int], scale: Tensor, zero_point: Tensor, on: bool
    ) -> None:
        super().__init__()
        self.levels = levels
        self.register_buffer("scale", scale)
        self.register_buffer("zero_point", zero_point)
        self.start_with([on], scale.device)

    @classmethod
    def of(cls, source: Any) -> "Quantize":
        qparams = source.scale.detach().float(), source.zero_point.detach().to(torch.uint8)
        is_on = source.is_on() and bool(source.observed.any())
        return cls((source.quant_min, source.quant_max), *qparams, is_on)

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

    def fits_choice(self) -> bool:
        bits, size = self.chosen()[:2]
        weight, scale = self.stored()
        dtype = weight.dtype if bits > 8 else torch.int8 if bits > 4 else torch.uint8
        shapes = storage.shapes(self.shape[0], self._layout()[0], bits, size)
        return [weight.shape, scale.shape] == shapes and weight.dtype == dtype

    def _saturates(self) -> bool:
        """Whether the weights are too large for signed products on x86 without VNNI."""
        return self.options.reduce_range and self.chosen()[0] == 8

    def _float_matrix(self, dtype: torch.dtype) -> Tensor:
        if is_exporting_graph():
            return exporting.widened(*self.stored(), *self._layout()).reshape(self.shape).to(dtype)
        return native.dequantized(*self.stored(), *self._layout(), dtype).reshape(self.shape)

    def _float_weight(self) -> Tensor:
        return products.swapped(self, self._float_matrix(self.like.dtype))

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Its float values, for code that reads a layer's weight."""
        if compat.HAS_LAZY_TENSORS and not is_recording():
            shape = self.shape
            if getattr(self, "transposed", False):
                shape = products.swapped(self, torch.empty(shape, device="meta")).shape
            return LazyWeight.of(self, shape, lambda: self._float_weight().contiguous())
        weight: Any = self._float_weight()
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
            y: Any = self._exported(product, None)
            mark_foldable(y, product.input, functools.partial(self._exported, product))
        elif (y := self._natively(product)) is None:
            y = self._run(product, self._float_matrix(product.input.dtype), self.bias)
        return self.quantizers["output"](y) if "output" in self.inner else y

    def _natively(self, product: Product) -> Tensor | None:
        """torch's own convolution takes what the kernel does not."""
        x, options, buffers = product.input, product.options, buffers_of(self)
        tensors = buffers["levels"], buffers["scale"], buffers["bias"]
        kernels = eager_kernels("quantization", x, *tensors)
        if not (kernels and kernels.device == "cpu" and product.function is functional.conv2d):
            return None
        if any_autocast() or (torch.is_grad_enabled() and compat.any_requires_grad(x, *tensors)):
            return None
        groups, source = options.get("groups", 1), self.related.get("input")
        if x.dtype is not torch.float32 or not x.is_contiguous() or (groups > 1 < self.shape[1]):
            return None
        is_rounded = groups == 1 and isinstance(source, Quantize) and source.is_on()
        qparams = (source.scale.item(), source.zero_point.item()) if is_rounded else (0.0, 0.0)  # type: ignore[union-attr]
        try:
            pairs = [_pair(options.get(name, value)) for name, value in _WINDOW]
            window = [*self.shape[2:], *pairs[0], *pairs[1], *pairs[2], groups]
            return convolution.convolve(kernels, x, *tensors, window, *qparams)
        except (ValueError, RuntimeError, TypeError):
            return None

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


class IntegerLinear(Integer, nn.Linear):  # type: ignore[misc, override]
    """It is an `nn.Linear` so that libraries such as peft take it for one."""

    bias: Tensor  # type: ignore[assignment]
    input_quantizer: FakeQuantize | None
    # The choice as last read, and the kernel's sizes if that is all there is to a call.
    _direct: tuple[Any, Any] = None, None

    def _follow_choice(self) -> None:
        old = getattr(self, "input_quantizer", None)
        self.input_quantizer = choices.input_quantizer(self.options, self._chosen[2], old)

    def _rounds_in_kernel(self) -> bool:
        """Other roundings than to symmetric bytes come before the product."""
        bits, _, input_size, _ = self.chosen()
        return bits <= 8 and self.options.activation_bits == 8 and input_size != WHOLE

    def forward(self, input: Tensor) -> Tensor:
        # A token takes hundreds of these calls, so the usual one leaves all checks to the kernel.
        kernels = eager_kernels("quantization", input)
        if not kernels or kernels.device != "cpu" or input.requires_grad or any_autocast():
            return self._linear(input)
        buffers = buffers_of(self)
        owner = buffers if buffers["levels"] is not None else buffers_of(self.related["tied"])
        weight, scale, bias = owner["levels"], owner["scale"], buffers["bias"]
        try:
            choice, sizes = self._direct
            if choice != buffers["choice"].tolist():
                choice, sizes = self._note_direct()
            if sizes and type(weight) is Tensor and not (scale.requires_grad or bias.requires_grad):
                y = input.new_empty(*input.shape[:-1], self.shape[0])
                kernels.linear(input.contiguous(), weight, scale, bias, y, *sizes)
                return y
        except (ValueError, RuntimeError):
            pass  # The long way takes it, or explains the fault.
        return self._linear(input)

    def _note_direct(self) -> tuple[Any, Any]:
        bits, size, input_size, _ = self.chosen()
        if self.input_quantizer is None:
            input_size = UNQUANTIZED
        is_whole = bits <= 8 and (input_size == UNQUANTIZED or self._rounds_in_kernel())
        self._direct = self.choice.tolist(), is_whole and (self.shape[1], size, input_size)
        return self._direct

    def multiply(self, product: Product) -> Tensor:
        return IntegerLinear.forward(self, product.input)

    def _linear(self, x: Tensor) -> Tensor:
        (_, size, input_size, _), (weight, scale) = self.chosen(), self.stored()
        if is_exporting_graph():
            fused = self.options.activation_bits == 8
            fused = fused and exporting.has_product(weight, size, input_size)
        else:
            fused = self._rounds_in_kernel()
        if self.input_quantizer is None or not fused:
            x = x if self.input_quantizer is None else self.input_quantizer(x)
            input_size = UNQUANTIZED
        if is_exporting_graph():
            arguments = weight, scale, *self._layout(), input_size, self._saturates()
            return exporting.linear(x, *arguments) + self.bias.to(x.dtype)
        if weight.is_floating_point():
            return functional.linear(x, weight.to(x.dtype), self.bias.to(x.dtype))
        if not is_recording() and x.shape[-1:] != self.shape[1:]:
            raise RuntimeError(f"a layer with {self.shape[1]} inputs got shape {tuple(x.shape)}")
        return ops.linear(x, weight, scale, self.bias, size, input_size)


class IntegerEmbedding(Integer, nn.Embedding):  # type: ignore[misc, override]
    def forward(self, input: Tensor) -> Tensor:
        return self.multiply(Product(functional.embedding, input, {}))

    def multiply(self, product: Product) -> Tensor:
        levels, scale = (functional.embedding(product.input, each) for each in self.stored())
        if is_recording():
            return storage.dequantized(levels, scale, *self._layout()).to(self.like.dtype)
        levels, scale = (each.view(-1, each.shape[-1]) for each in (levels, scale))
        found = native.dequantized(levels, scale, *self._layout(), self.like.dtype)
        return found.view(*product.input.shape, self.shape[1])
