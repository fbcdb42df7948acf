"""Which layers can be quantized, and how one becomes its prepared or converted form."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from ..._core import compat
from ..._model.flow import Flow, Op
from ..integer import products
from ..integer.choices import ROW, UNQUANTIZED, Choice, Options
from ..integer.layers import IntegerConv, IntegerEmbedding, IntegerLinear
from . import layers
from .layers import Aware, AwareConv, AwareEmbedding, AwareLinear

_AWARE: dict[Any, type[Aware]] = {
    nn.Conv1d: layers.AwareConv1d,
    nn.Conv2d: layers.AwareConv2d,
    nn.Conv3d: layers.AwareConv3d,
    nn.ConvTranspose1d: layers.AwareConvTranspose1d,
    nn.ConvTranspose2d: layers.AwareConvTranspose2d,
    nn.ConvTranspose3d: layers.AwareConvTranspose3d,
    nn.Linear: AwareLinear,
    nn.Embedding: AwareEmbedding,
}
INTEGER = {AwareConv: IntegerConv, AwareLinear: IntegerLinear, AwareEmbedding: IntegerEmbedding}
# Neighbouring pixels are so alike that convolutions gain from compensated rounding even at 8 bits.
# With more inputs than this, the gain is not worth its time.
_NARROW = 2304
# What a subclass must not use for something of its own.
_RESERVED = {"choice", "compute", "inner", "levels", "like", "matrix", "multiply", "options"}
_RESERVED |= {"parts", "precision", "related", "rounded", "scale", "scales", "shape", "stored"}


def is_transposed_linear(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def aware_class(module: nn.Module) -> type[Aware] | None:
    if is_transposed_linear(module):
        return AwareLinear
    return next((aware for kind, aware in _AWARE.items() if isinstance(module, kind)), None)


def holds_matrix(module: nn.Module) -> bool:
    own = compat.parameters_of(module).values()
    return not isinstance(module, parametrize.ParametrizationList) and (
        aware_class(module) is not None or any(p is not None and p.dim() > 1 for p in own)
    )


def has_own_forward(module: nn.Module) -> bool:
    base = next((kind for kind in _AWARE if isinstance(module, kind)), type(module))
    below = type(module).__mro__[: type(module).__mro__.index(base)]
    return any(name.endswith("forward") for kind in below for name in vars(kind))


def _is_under_accelerate(module: nn.Module) -> bool:
    """Its hook keeps the class's `forward` by another name, and puts a wrapper in its place."""
    inner = vars(module).get("_old_forward")
    return getattr(inner, "__func__", None) is type(module).forward


def _is_weight_normed(module: Any) -> bool:
    if parametrize.is_parametrized(module):
        kinds = {n: [type(each).__name__ for each in p] for n, p in module.parametrizations.items()}
        return kinds == {"weight": ["_WeightNorm"]}
    hooks = compat.forward_pre_hooks_of(module, "Quantizing a computed weight").values()
    return any(isinstance(hook, WeightNorm) and hook.name == "weight" for hook in hooks)


def product_in(layer: Any, flow: Flow) -> Op | None:
    """The one operation in the layer's first call that reads its weight, if it is the product."""
    call, weight = flow.calls[layer][0], flow.value(layer.weight)
    readers = [op for op in flow.ops[call.first : call.end] if weight in op.inputs]
    if len(readers) != 1:
        return None
    given = readers[0].options
    args = [value for key, value in given.items() if isinstance(key, int)]
    kwargs = {key: value for key, value in given.items() if isinstance(key, str)}
    found: Any = products.parse(readers[0].function, args, kwargs)
    is_plain = found and found[1] is weight and found[2] is flow.value(getattr(layer, "bias", None))
    return readers[0] if is_plain else None


def _is_alias(layer: Any, flow: Flow) -> bool:
    """Whether a layer that did run has its matrix, as with T5's `shared`."""
    weight = compat.parameters_of(layer).get("weight")
    ran = (each for each, calls in flow.calls.items() if calls and aware_class(each))
    is_matrix = weight is not None and weight.dim() == 2
    return is_matrix and any(compat.parameters_of(each).get("weight") is weight for each in ran)


def obstacle(module: Any, flow: Flow) -> str | None:
    """Why a module that holds a matrix stays in float."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return "recurrent layers are for quantize_rnn"
    aware, kind = aware_class(module), type(module).__name__
    if aware is None:
        return (
            "a parameter of " * any(True for _ in module.children()) + f"{kind} has no integer form"
        )
    if not (ran := flow.calls.get(module)) and not _is_alias(module, flow):
        return "the example's run did not call it"
    is_computed = "weight" not in compat.parameters_of(module)
    if is_computed and (has_own_forward(module) or not _is_weight_normed(module)):
        return "its weight is computed, as by a parametrization or a mask that awaits shrink()"
    if module.weight.is_meta or not module.weight.is_floating_point() or not module.weight.numel():
        return "its weight is offloaded, empty or no float"
    is_patched = "forward" in vars(module) and not _is_under_accelerate(module)
    if is_patched or (
        has_own_forward(module)
        and (_RESERVED & {*dir(module)} or (ran and not product_in(module, flow)))
    ):
        return f"{kind} has a forward of its own"
    if aware is AwareEmbedding and (module.max_norm is not None or module.sparse):
        return "it is sparse or has a max_norm"
    if issubclass(aware, AwareConv) and isinstance(module.padding, str):
        return (
            None
            if module.padding_mode == "zeros"
            else f"its padding is {module.padding!r} and not zeros"
        )
    return None


def is_plain(layer: Any, flow: Flow) -> bool:
    """Whether it is torch's own layer that ran with a stored weight, a convolution just once."""
    if has_own_forward(layer) or "forward" in vars(layer) or not flow.calls.get(layer):
        return False
    call, is_convolution = flow.once(layer), hasattr(layer, "kernel_size")
    is_simple = not is_convolution or bool(call and call.input and not layer.transposed)
    return is_simple and "weight" in compat.parameters_of(layer)


def change_class(layer: Any, kind: type, theirs: type | None) -> None:
    """With `theirs`, that class's `forward` goes on running."""
    is_hooked = _is_under_accelerate(layer)
    kind = products.with_own_forward(kind, theirs) if theirs else kind
    if parametrize.is_parametrized(layer):  # Its class holds the property that gives the weight.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(layer))))
    layer.__class__ = kind
    if is_hooked:
        vars(layer)["_old_forward"] = type(layer).forward.__get__(layer)


def fix_computed_tensors(layer: Any) -> None:
    """Gives the layer the values that its parametrizations and their hooks compute."""
    for hook in list(compat.forward_pre_hooks_of(layer, "convert_qat").values()):
        if isinstance(hook, WeightNorm):
            nn.utils.remove_weight_norm(layer, hook.name)
        elif isinstance(hook, SpectralNorm):
            nn.utils.remove_spectral_norm(layer, hook.name)
    for name in ("weight", "bias"):
        if hasattr(layer, f"{name}_mask") and prune.is_pruned(layer):
            prune.remove(layer, name)  # type: ignore[no-untyped-call]
    if parametrize.is_parametrized(layer):
        # torch's own removal would change the class, which the prepared model shares.
        values = {name: getattr(layer, name) for name in layer.parametrizations}
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
        compat.drop_loading_hooks(layer, nn.utils.parametrizations.__name__)
        for name, value in values.items():
            layer.register_buffer(name, value)


def first_choice(layer: Any) -> Choice:
    """Where calibration starts from: as few bits as were asked for."""
    options: Options = layer.options
    if isinstance(layer, AwareConv):
        return Choice(options.product_bits() if "input" in layer.related else options.weight_bits)
    size = options.linear_group_size(options.weight_bits)
    sharers = [layer, *layer.related.get("sharers", ())]
    multiplies = size == ROW and any(isinstance(each, AwareLinear) for each in sharers)
    bits = options.product_bits() if multiplies else options.weight_bits
    rounds_input = isinstance(layer, AwareLinear) and options.activation_bits
    # An integer product over groups of weights can give the input the same groups.
    return Choice(bits, size, size if rounds_input else UNQUANTIZED)


def make_aware(layer: Any, options: Options, flow: Flow) -> None:
    """All but its choice, which depends on the other layers."""
    aware: Any = aware_class(layer)
    layer.is_plain = is_plain(layer, flow)
    if aware is AwareLinear:
        layer.transposed = is_transposed_linear(layer)
    change_class(layer, aware, type(layer) if has_own_forward(layer) else None)
    layer.options, layer.related, matrix = options, {}, layer.matrix()
    if aware is AwareLinear:
        layer.out_features, layer.in_features = matrix.shape
    elif issubclass(aware, AwareConv):
        layer.quantizers = nn.ModuleDict()
    if aware is AwareEmbedding:
        return
    layer.register_buffer(
        "input_mean", matrix.new_zeros(matrix.shape[1] * getattr(layer, "groups", 1))
    )
    is_narrow = aware is not AwareLinear and matrix[0].numel() <= _NARROW
    if options.weight_bits < 8 or is_narrow:
        size, columns = options.linear_group_size(options.weight_bits), matrix[0].numel()
        count = -(-columns // size) if aware is AwareLinear and size != ROW else 1
        layer.register_buffer("scale_gain", matrix.new_ones(len(matrix), count))
        shift = torch.zeros(len(matrix), columns, dtype=torch.int8, device=matrix.device)
        layer.register_buffer("rounding_shift", shift)
