"""Turns a quantization-aware model into one with integer weights."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._model.copies import copy_with
from ..._model.inputs import require_model
from ..._model.pretrained import make_savable
from ..fake_quant.modules import FakeQuantize
from ..integer import storage
from ..integer.layers import Quantize
from ..integer.norms import FoldedNorm, affine_of, is_batch_norm
from . import kinds, layout
from .layers import ActivationQuantizer, Aware, AwareConv, AwareEmbedding

_FOR_TRAINING = ("weight", "bias", "input_mean", "scale_gain", "rounding_shift", "weight_quantizer")


def _weights(layer: Any, norm: Any) -> tuple[Tensor, Tensor]:
    """Its `levels` and `scale`."""
    if (bits := layer.precision().weight_bits) > 8:
        matrix = layer.matrix().detach().flatten(1).clone(memory_format=torch.contiguous_format)
        return matrix, matrix.new_ones(len(matrix), 1, dtype=torch.float32)
    levels, scales = [], []
    for rows in layer.parts():
        values, scale = layer.integers(rows)
        if norm is not None:  # So that the scales are positive once the norm is folded.
            signs = torch.where(affine_of(norm)[0][:, None] * scale < 0, -1.0, 1.0)
            values, scale = values * signs, scale * signs
        levels.append(storage.packed(values, bits))
        scales.append(scale)
    return torch.cat(levels).contiguous(), torch.cat(scales)


def _round_bias(layer: Any, norm: Any) -> None:
    """To what an integer runtime adds, which is whole steps of the product, after the norm."""
    if len(ends := layer.active_quantizers()) < 2 or layer.levels.is_floating_point():
        return
    factor, shift = (1, 0) if norm is None else affine_of(norm)
    step = layer.scale[:, 0] * ends[0].scale
    steps = (layer.bias.float() * factor + shift) / (step * factor)
    change = (steps.round() - steps).nan_to_num(0) * step
    layer.bias = layer.bias + change.to(layer.bias.dtype)


def _probe(layer: Any) -> Tensor:
    """An input that reaches every weight, or every row at the ends of a table."""
    matrix = layer.matrix()
    if isinstance(layer, AwareEmbedding):
        return torch.arange(-4, 4, device=matrix.device) % len(matrix)
    shape = [2, len(layer.input_mean)]
    if matrix.dim() > 2:
        reach = zip(layer.kernel_size, layer.dilation, strict=True)
        padding = [0] * len(layer.dilation) if isinstance(layer.padding, str) else layer.padding
        shape += [size * step + 2 * pad for (size, step), pad in zip(reach, padding, strict=True)]
    count = torch.Size(shape).numel()
    return torch.arange(count, device=matrix.device).square().sin().view(shape).to(matrix.dtype)


def _result(layer: Any, kind: Any, x: Tensor) -> Tensor:
    """Of the product alone, with no hook, no static quantizer and no subclass around it."""
    alone = object.__new__(kind)
    vars(alone).update(vars(layer), inner=())
    return alone.forward(x).float()  # type: ignore[no-any-return]


def _to_integer(layer: Any, path: str, weights: dict[Any, Tensor]) -> None:
    """`weights` has the float weight of each layer that came before."""
    kinds.fix_computed_tensors(layer)
    aware = next(kind for kind in kinds.INTEGER if isinstance(layer, kind))
    norm, matrix = layer.related.pop("norm", None), layer.matrix()
    if norm is not None and (isinstance(norm, FoldedNorm) or is_batch_norm(norm, matrix.dim())):
        norm.__class__ = FoldedNorm
    else:
        norm = None
    expected = _result(layer, aware, x := _probe(layer))
    tensors: dict[str, Any] = {"levels": None, "scale": None}
    owner, weight = layer.related.pop("sharers", [layer])[0], layer.weight
    weights.setdefault(layer, weight)
    if owner is not layer:
        layer.related["tied"] = owner
    if (
        owner is layer
        or weights.get(owner) is not weight
        or owner.chosen()[:2] != layer.chosen()[:2]
    ):
        tensors["levels"], tensors["scale"] = _weights(layer, norm)
    if aware is not AwareEmbedding:
        parts = [layer.operands(rows)[1] for rows in layer.parts()]
        tensors["bias"] = matrix.new_zeros(len(matrix)) if parts[0] is None else torch.cat(parts)
    for name in _FOR_TRAINING:
        if hasattr(layer, name):
            delattr(layer, name)
    kinds.change_class(layer, kinds.INTEGER[aware], getattr(layer, "theirs", None))
    layer.shape = tuple(matrix.shape)
    for name, tensor in tensors.items():
        layer.register_buffer(name, tensor)
    layer.register_buffer("like", matrix.new_empty(0), persistent=False)
    allowed = max(1e-3, 16 * torch.finfo(matrix.dtype).eps) * expected.abs().max()
    if not (_result(layer, kinds.INTEGER[aware], x) - expected).abs().max() <= allowed:
        raise ValueError(
            f"{path!r} would give other results in integers than it gives now. Has something "
            "replaced its quantizers, or changed its shape?"
        )
    if aware is AwareConv:
        _round_bias(layer, norm)


def convert(small: Any) -> Any:
    """In place, on a copy that holds a `Quantize` in the place of each static quantizer."""
    weights: dict[Any, Tensor] = {}
    small.eval().requires_grad_(False)
    for module in small.modules():
        if isinstance(module, FakeQuantize):
            module.enable_fake_quant().freeze()
    with torch.no_grad(), compat.without_autocast():
        for path, layer in list(small.named_modules()):
            if isinstance(layer, Aware):
                _to_integer(layer, path, weights)
    layout.record(small)
    make_savable(small)
    return small


def with_fixed_ranges(model: nn.Module) -> Any:
    """A copy for `convert`. It shares the matrices, which that only reads."""
    layers: Any = [module for module in model.modules() if isinstance(module, Aware)]
    static = [module for module in model.modules() if isinstance(module, ActivationQuantizer)]
    if static and not any(each.observed.any() or not each.is_on() for each in static):
        raise ValueError(
            "the activations have no ranges yet, or have only been zero. "
            "Run calibrate, or train the model."
        )
    matrices = [compat.parameters_of(layer).get("weight") for layer in layers]
    matrices += [getattr(layer, "rounding_shift", None) for layer in layers]
    shared = [matrix for matrix in matrices if matrix is not None]
    small = copy_with(model, {each: Quantize.of(each) for each in static}, shared)
    for layer in small.modules():
        if isinstance(layer, Aware) and "keeper" in layer.related:
            layer.related.pop("keeper")(layer)
    return small


def own_memory(small: nn.Module, source: nn.Module) -> Any:
    """Copies what `small` still shares with `source`, such as a float layer's tied weight."""
    taken = {parameter.data_ptr() for parameter in source.parameters()}
    for parameter in small.parameters():
        if parameter.data_ptr() in taken:
            parameter.data = parameter.data.clone()
    return small


def convert_qat(model: nn.Module) -> Any:
    """A prepared model's copy for inference: integer weights, and fixed ranges and norms.

    It runs on mylib's integer kernels. `torch.onnx.export` gives standard operators that ONNX
    Runtime runs in integers, with the norms folded. Each layer is checked against its prepared
    form. `model` is left as it is, and may train on.

    Args:
        model: The result of `prepare_qat`, after `calibrate` or training.

    Raises:
        ValueError: If the model was not prepared, has seen no data, holds NaN or infinity, or was
            changed so that a layer's integer form differs.

    Example:
        >>> aware = prepare_qat(nn.Linear(8, 4), torch.randn(1, 8), activation_bits=None)
        prepare_qat, with 8-bit weights and float activations. Linear layers: 1
        >>> convert_qat(aware).levels.dtype
        torch.int8
    """
    require_model(model)
    if not any(isinstance(module, Aware) for module in model.modules()):
        raise ValueError("the model has no quantization-aware layer. Give it to prepare_qat first.")
    require_finite(model)
    return own_memory(convert(with_fixed_ranges(model)), model)


def require_finite(model: nn.Module) -> None:
    for name, tensor in model.state_dict().items():
        checked = name.endswith(("weight", "bias", "running_mean", "running_var"))
        checked = checked and tensor.is_floating_point() and tensor.numel() and not tensor.is_meta
        if checked and not torch.stack(tensor.aminmax()).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity")
