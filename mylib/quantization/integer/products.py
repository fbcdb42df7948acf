"""How each kind of layer calls its product, for both its prepared and its converted form."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_WINDOW = ("stride", "padding", "dilation", "groups")
_TRANSPOSED_WINDOW = ("stride", "padding", "output_padding", "groups", "dilation")
_LOOKUP = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
_CONVOLUTIONS = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSED = (
    functional.conv_transpose1d,
    functional.conv_transpose2d,
    functional.conv_transpose3d,
)
# The arguments of each function, after the input and the weight.
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    functional.linear: ("bias",),
    functional.embedding: _LOOKUP,
    **dict.fromkeys(_CONVOLUTIONS, ("bias", *_WINDOW)),
    **dict.fromkeys(_TRANSPOSED, ("bias", *_TRANSPOSED_WINDOW)),
}


class Product(NamedTuple):
    """A call of a function such as `conv2d`, without its weight and bias."""

    function: Callable[..., Tensor]
    input: Tensor
    options: dict[str, Any]

    def run(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.function(self.input, weight, bias, **self.options)

    def on(self, input: Tensor) -> "Product":
        return Product(self.function, input, self.options)


def parse(function: Any, args: Any, kwargs: Any) -> tuple[Product, Tensor, Any] | None:
    """The product, its weight and its bias, if `function` is one."""
    if function not in _ARGUMENTS:
        return None
    given = dict(zip(("input", "weight", *_ARGUMENTS[function]), args, strict=False)) | kwargs
    input, weight, bias = given.pop("input"), given.pop("weight"), given.pop("bias", None)
    return Product(function, input, given), weight, bias


def convolution(layer: Any, x: Tensor, output_size: Any = None) -> Product:
    axes = len(layer.kernel_size)
    if layer.transposed:
        options = {name: getattr(layer, name) for name in _TRANSPOSED_WINDOW}
        if output_size is not None:
            window = zip(
                layer.kernel_size, layer.stride, layer.padding, layer.dilation, strict=True
            )
            options["output_padding"] = [
                wanted - ((size - 1) * stride - 2 * padding + dilation * (kernel - 1) + 1)
                for wanted, size, (kernel, stride, padding, dilation) in zip(
                    output_size[-axes:], x.shape[-axes:], window, strict=True
                )
            ]
        return Product(_TRANSPOSED[axes - 1], x, options)
    options = {name: getattr(layer, name) for name in _WINDOW}
    if layer.padding_mode != "zeros":
        ends = [size for size in reversed(layer.padding) for _ in range(2)]
        x, options["padding"] = functional.pad(x, ends, layer.padding_mode), 0
    return Product(_CONVOLUTIONS[axes - 1], x, options)


def swapped(layer: Any, weight: Tensor) -> Tensor:
    """A transposed layer's weight with its outputs first, or the other way round."""
    if not getattr(layer, "transposed", False):
        return weight
    if weight.dim() == 2:
        return weight.t()
    return weight.unflatten(0, (layer.groups, -1)).transpose(1, 2).flatten(0, 1)


class _Redirect(TorchFunctionMode):
    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found, layer = parse(func, args, kwargs or {}), self.layer
        if found and layer.is_own(found[1]) and found[2] is getattr(layer, "bias", None):
            return layer.multiply(found[0])
        return func(*args, **(kwargs or {}))


class OwnForward(nn.Module):
    """For a subclass whose `forward` wraps the plain call. That code runs, around our product."""

    ours: type
    theirs: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Redirect(self):
            return self.theirs.forward(self, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _empty, (self.ours, self.theirs), self.__getstate__()


@functools.cache
def with_own_forward(ours: type, theirs: type) -> Any:
    # `super().forward` in their code must lead to torch's, so ours comes first.
    name = ("Aware" if ours.__name__.startswith("Aware") else "Integer") + theirs.__name__
    return type(name, (OwnForward, ours, theirs), {"ours": ours, "theirs": theirs})


def _empty(ours: type, theirs: type) -> Any:
    return object.__new__(with_own_forward(ours, theirs))
