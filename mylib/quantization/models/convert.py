"""Turns a quantization-aware model into one with integer weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._core.copies import copy_with
from ..._core.inputs import require_model
from .. import groups, ranges
from ..modules import FakeQuantize
from ..ops import finite_range
from .integer import FoldedNorm, IntegerConv, IntegerEmbedding, IntegerLinear, Quantize, packed
from .layers import Aware, AwareConv, AwareEmbedding, AwareProduct, affine_of

# A bias stays within this many steps, which leaves an int32 room for the products.
_LARGEST_BIAS = 2.0**30


def _levels(weight: Tensor, quantizer: FakeQuantize) -> tuple[Tensor, Tensor]:
    """The (rows, columns) levels that `quantizer` rounds to, and their (rows, groups) scales."""
    weight, ends = weight.detach().float().flatten(1), (quantizer.quant_min, quantizer.quant_max)
    size = quantizer.group_size or -1
    rows = groups.as_rows(weight, size)
    low, high = finite_range(rows, 0)
    scale = ranges.grid((low, high), *ends)[0][:, None]
    levels = (rows * (1 / scale)).round().clamp(*ends)
    return groups.shaped_as(levels, weight, size), scale.reshape(len(weight), -1)


def _clear(module: nn.Module, *names: str) -> None:
    for name in names or [*compat.parameters_of(module), *compat.buffers_of(module)]:
        delattr(module, name)


def _convolution(layer: Any, levels: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """Folds its norm and rounds its bias. Returns the levels and the scales that result."""
    bias, steps, bias_scale = layer.bias.double(), scale[:, 0].double(), None
    if (norm := layer.related.get("norm")) is not None:
        factor, shift = affine_of(norm)
        levels, steps = levels * factor.sign()[:, None], steps * factor.abs()
        bias = bias * factor + shift
        _clear(norm)
        norm.__class__ = FoldedNorm
    if (source := layer.related.get("input")) is not None:
        # A channel that is nearly off has steps too fine to count its bias in.
        finest = (bias.abs() / _LARGEST_BIAS).clamp(min=2.0**-100)
        coarser = torch.maximum(steps, finest / source.scale.double())
        levels, steps = (levels * (steps / coarser)[:, None]).round(), coarser
        bias_scale = steps.float() * source.scale
        bias = (bias / bias_scale).round().int()
    _clear(layer, "related")
    layer.bias = bias.to(layer.bias.dtype) if source is None else bias
    layer.register_buffer("bias_scale", bias_scale)
    return levels, steps.float()[:, None]


def _to_integer(layer: Any) -> None:
    quantizer, weight = layer.weight_quantizer, layer.matrix()
    levels, scale = _levels(weight, quantizer)
    kind: type = IntegerLinear
    if isinstance(layer, AwareProduct):
        bias = layer.bias_beside(quantizer.enable_fake_quant()(weight))
        _clear(layer, "bias", "input_mean")
        layer.register_buffer("bias", bias)
    if isinstance(layer, AwareConv):
        kind, (levels, scale) = IntegerConv, _convolution(layer, levels, scale)
    elif isinstance(layer, AwareEmbedding):
        kind = IntegerEmbedding
        layer.register_buffer("like", weight.new_empty(0), persistent=False)
    _clear(layer, "weight", "weight_quantizer")
    layer.__class__, layer.shape = kind, tuple(weight.shape)
    layer.group_size = quantizer.group_size if scale.shape[1] > 1 else None
    levels = packed(levels) if quantizer.bits <= 4 else levels.to(torch.int8)
    layer.register_buffer("levels", levels.contiguous())
    layer.register_buffer("scale", scale.contiguous())


def convert_qat(model: nn.Module) -> Any:
    """A prepared model's copy for inference: integer weights, fixed ranges and folded norms.

    In torch it computes in float what an integer runtime would. `torch.onnx.export` gives standard
    operators that ONNX Runtime runs in integers. `model` is left as it is, and may train on.

    Args:
        model: The result of `prepare_qat`, after `calibrate` or training.

    Raises:
        ValueError: If the model was not prepared, has seen no data, or holds NaN or infinity.

    Example:
        >>> aware = prepare_qat(nn.Linear(8, 4), torch.randn(1, 8), activation_bits=None)
        prepare_qat, with 8-bit weights and float activations. Linear layers: 1
        >>> convert_qat(aware).levels.dtype
        torch.int8
    """
    require_model(model)
    aware = [module for module in model.modules() if isinstance(module, Aware)]
    if not aware:
        raise ValueError("the model has no quantization-aware layer. Give it to prepare_qat first.")
    for name, tensor in model.state_dict().items():
        checked = name.endswith(("weight", "bias", "running_mean", "running_var"))
        if checked and tensor.is_floating_point() and not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
    static = [
        q for layer in aware if isinstance(layer, AwareConv) for q in layer.quantizers.values()
    ]
    quantizers: list[Any] = static
    if quantizers and not any(quantizer.observed.any() for quantizer in quantizers):
        raise ValueError(
            "the activations have no ranges yet, or have only been zero. "
            "Run calibrate, or train the model."
        )
    small = copy_with(model, {quantizer: Quantize(quantizer) for quantizer in quantizers})
    with torch.no_grad():
        for layer in [module for module in small.modules() if isinstance(module, Aware)]:
            _to_integer(layer)
    for module in small.modules():
        if isinstance(module, FakeQuantize):
            module.enable_fake_quant().freeze()
    return small.eval().requires_grad_(False)
