"""Makes a quantization-aware copy of a model."""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import checks, compat, layers
from ..._core.copies import copy_with, left_as_found
from ..._core.inputs import Arguments, as_arguments, paths_of, require_model, tensors_in
from ..._core.table import listed
from ..modules import FakeQuantize
from . import attention
from .activations import Activations, norm_after
from .flow import Flow, Op, Value
from .integer import Integer
from .layers import (
    Aware,
    AwareConv,
    AwareConv1d,
    AwareConv2d,
    AwareConv3d,
    AwareEmbedding,
    AwareLinear,
)
from .sites import Placer

_AWARE: dict[Any, type[Aware]] = {
    nn.Conv1d: AwareConv1d,
    nn.Conv2d: AwareConv2d,
    nn.Conv3d: AwareConv3d,
    nn.Linear: AwareLinear,
    nn.Embedding: AwareEmbedding,
}
# Ranges must keep up with activations that grow from nothing, early in training.
_MOMENTUM = 0.1


def _is_transposed_linear(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def _aware_class(module: nn.Module) -> type[Aware] | None:
    if _is_transposed_linear(module):
        return AwareLinear
    return next((aware for kind, aware in _AWARE.items() if isinstance(module, kind)), None)


def _obstacle(module: Any, flow: Flow, static: bool) -> str | None:
    """Why a module that holds a matrix stays in float."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return "recurrent layers are for quantize_rnn"
    aware = _aware_class(module)
    if aware is None:
        part = "a parameter of " * any(True for _ in module.children())
        return f"{part}{type(module).__name__} has no integer form"
    if not flow.calls.get(module):
        return "the example's run did not call it"
    base = next((kind for kind in _AWARE if isinstance(module, kind)), type(module))
    own = {
        name
        for kind in type(module).__mro__[: type(module).__mro__.index(base)]
        for name in vars(kind)
    }
    if any(name.endswith("forward") for name in own) or "forward" in vars(module):
        return f"{type(module).__name__} has a forward of its own"
    if "weight" not in compat.parameters_of(module):
        return "its weight is computed, as by a parametrization or a mask that awaits shrink()"
    if aware is AwareEmbedding and (module.max_norm is not None or module.sparse):
        return "it is sparse or has a max_norm"
    if issubclass(aware, AwareConv):
        if isinstance(module.padding, str) and module.padding_mode != "zeros":
            return f"its padding is {module.padding!r} and not zeros"
        call = flow.once(module)
        if static and not (call and call.input):
            return "it is called more than once, or by keyword"
    return None


def _holds_matrix(module: nn.Module) -> bool:
    own = compat.parameters_of(module).values()
    is_parametrization = type(module).__name__ == "ParametrizationList"
    return not is_parametrization and (
        _aware_class(module) is not None or any(p is not None and p.dim() > 1 for p in own)
    )


def _bits(name: str, value: Any) -> int:
    if not 2 <= (bits := checks.as_integer(name, value)) <= 8:
        raise ValueError(f"{name} must be from 2 to 8, got {value}")
    return bits


@contextlib.contextmanager
def _in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    with left_as_found(model), torch.no_grad():
        for module in model.modules():
            # Batch statistics would refuse a batch of one.
            module.training = training and not isinstance(module, layers.BATCH_NORMS)
        yield


def _record(model: nn.Module, arguments: Arguments) -> tuple[Flow, Flow | None]:
    try:
        with _in_mode(model, False):
            flow = Flow(model, arguments)
    except Exception as error:
        raise ValueError(f"the model fails on example_inputs in eval mode: {error}") from error
    # Some models, such as detectors, take other arguments in training mode.
    with contextlib.suppress(Exception), _in_mode(model, True):
        return flow, Flow(model, arguments)
    return flow, None


def _require_same_result(model: nn.Module, arguments: Arguments, expected: Any) -> None:
    """With copies in place of the roundings, the model must give what it gave."""
    with contextlib.ExitStack() as undo:
        undo.enter_context(_in_mode(model, False))
        for each in model.modules():
            if isinstance(each, FakeQuantize) and getattr(each, "is_placed", False):
                undo.enter_context(each.register_forward_hook(lambda _, args, y: args[0].clone()))
        args, kwargs = compat.map_tensors(torch.clone, arguments)
        actual = list(tensors_in(model(*args, **kwargs)))
    for ours, theirs in zip(actual, tensors_in(expected), strict=True):
        if ours.is_floating_point() and ours.numel():
            allowed = (
                max(1e-3, 16 * torch.finfo(ours.dtype).eps) * theirs.nan_to_num(0, 0, 0).abs().max()
            )
            if ours.shape != theirs.shape or ((ours - theirs).nan_to_num(0).abs() > allowed).any():
                raise ValueError(
                    "the model's result changes when its activations are copied: it may change a "
                    "tensor in place and read it under another name. List those layers in ignore."
                )


def _summary(chosen: list[Any], joined: list[Op], left: dict[str, list[str]], bits: str) -> str:
    kinds = {AwareLinear: "linear layers", AwareEmbedding: "embeddings"}
    counts = Counter(kinds.get(type(layer), "convolutions") for layer in chosen)
    counts.update("sums" if op.name == "add" else "concatenations" for op in joined)
    counts.update("norms to fold" for layer in chosen if "norm" in getattr(layer, "related", ()))
    done = ", ".join(f"{kind}: {count}" for kind, count in counts.items())
    lines = [f"  left {listed(list(dict.fromkeys(names)))}: {why}" for why, names in left.items()]
    return "\n".join([f"prepare_qat, with {bits}. {done.capitalize()}", *lines])


def _quantizer(like: Tensor, bits: int, **options: Any) -> FakeQuantize:
    quantizer = FakeQuantize(bits, **options).to(like.device)
    quantizer.is_placed = True  # type: ignore[assignment]
    return quantizer


def _make_aware(
    layer: Any, weight_bits: int, input_bits: int | None, group_size: int | None
) -> None:
    aware, transposed = _aware_class(layer), _is_transposed_linear(layer)
    layer.__class__ = aware
    make = functools.partial(_quantizer, layer.weight, observer="dynamic")
    if isinstance(layer, AwareConv):
        layer.quantizers, layer.related, group_size = nn.ModuleDict(), {}, None
    elif isinstance(layer, AwareEmbedding):
        group_size = group_size or -1
    else:
        layer.transposed, layer.input_quantizer = (
            transposed,
            make(input_bits) if input_bits else None,
        )
        layer.out_features, layer.in_features = layer.matrix().shape
    layer.weight_quantizer = make(weight_bits, symmetric=True, axis=0, group_size=group_size)
    if not isinstance(layer, AwareEmbedding):
        channels = layer.matrix().shape[1] * getattr(layer, "groups", 1)
        layer.register_buffer("input_mean", layer.weight.new_zeros(channels))


def _stay_on_the_slow_path(module: nn.Module, args: Any) -> None:
    """Without a hook, torch's encoder layer reads its Linears' weights and never calls them."""


def prepare_qat(
    model: nn.Module,
    example_inputs: Any,
    weight_bits: int = 8,
    activation_bits: int | None = 8,
    group_size: int | None = None,
    ignore: Iterable[nn.Module | str] = (),
    *,
    reduce_range: bool = True,
) -> Any:
    """A copy of `model` that computes as its integer form will, to calibrate or train and convert.

    The copy has the model's class, shapes and parameter names, except that `nn.MultiheadAttention`
    gets the Linears `q_proj`, `k_proj` and `v_proj`. Convolutions, and the sums and concatenations
    between them, get observed activation ranges. Linear layers take their input's range at each
    call. What was quantized and what was left is printed. `model` is left as it is.

    Args:
        model: Any module.
        example_inputs: A tensor, a tuple of the model's arguments or a dict of keyword arguments.
            Only the path that they take matters, not their values or sizes.
        weight_bits: From 2 to 8. Each output channel has its own symmetric grid.
        activation_bits: From 2 to 8, or None to quantize the weights alone.
        group_size: Gives every so many inputs of a linear layer or embedding a grid of their own.
        ignore: Modules, or their names, that stay in float with all that they hold.
        reduce_range: Beside 8-bit activations, give 8-bit weights 7 bits. On x86 processors
            without VNNI, ONNX Runtime's sums would otherwise saturate.

    Raises:
        ValueError: If the model fails on `example_inputs`, or holds nothing to quantize.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        >>> aware = prepare_qat(model, torch.randn(1, 3, 8, 8))
        prepare_qat, with 7-bit weights and 8-bit activations. Convolutions: 1, norms to fold: 1
    """
    require_model(model)
    weight_bits = _bits("weight_bits", weight_bits)
    activation_bits = None if activation_bits is None else _bits("activation_bits", activation_bits)
    if group_size is not None and checks.as_integer("group_size", group_size) < 1:
        raise ValueError(f"group_size must be at least 1, got {group_size}")
    for module in model.modules():
        if isinstance(module, Aware | Integer):
            raise ValueError("the model has been prepared already")
        if compat.is_compiled_wrapper(module) or isinstance(
            module, nn.parallel.DistributedDataParallel
        ):
            raise ValueError(f"prepare the model before it goes into {type(module).__name__}")
    paths, aware = paths_of(model, ignore, "ignore"), copy_with(model, {})
    ignored = {module for path in paths for module in aware.get_submodule(path).modules()}
    for module in [each for each in aware.modules() if each not in ignored]:
        attention.split(module)
    names = {module: path or type(module).__name__ for path, module in aware.named_modules()}
    for module in names:
        compat.undo_compile(module)
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    arguments = as_arguments(aware, example_inputs)
    flow, training = _record(aware, arguments)

    chosen: list[Any] = []
    left: dict[str, list[str]] = defaultdict(list)
    for module in filter(_holds_matrix, names):
        reason = (
            "it is in ignore"
            if module in ignored
            else _obstacle(module, flow, bool(activation_bits))
        )
        left[reason].append(names[module]) if reason else chosen.append(module)
    if not chosen:
        reasons = "".join(f". {listed(each)}: {why}" for why, each in left.items())
        raise ValueError(
            f"the model holds no convolution, linear layer or embedding to quantize{reasons}"
        )

    placer, product_bits = Placer(aware, flow, training), weight_bits
    if reduce_range and weight_bits == activation_bits == 8:
        product_bits = 7
    outputs: dict[Any, Value] = {}
    for layer in chosen:
        multiplies = not isinstance(layer, nn.Embedding) and not (
            group_size and layer.weight.dim() == 2
        )
        _make_aware(layer, product_bits if multiplies else weight_bits, activation_bits, group_size)
        if isinstance(layer, AwareConv) and (call := flow.once(layer)) and call.output:
            outputs[layer] = call.output
    with _in_mode(aware, False):
        norms = {layer: norm_after(flow, value) for layer, value in outputs.items()}
    for layer, found in norms.items():
        if found and found[0] not in ignored:
            layer.related["norm"], outputs[layer] = found
            # Folding scales each row, which leaves its levels as they are, but for their signs.
            layer.weight_quantizer.quant_min = -layer.weight_quantizer.quant_max

    joined: list[Op] = []
    if activation_bits and outputs:

        def make() -> FakeQuantize:
            observer = "average" if activation_bits == 8 else "mse"
            quantizer = _quantizer(chosen[0].weight, activation_bits, observer=observer)
            quantizer.momentum = _MOMENTUM
            return quantizer

        joined, unjoined = Activations(flow, placer, outputs, make).place(ignored)
        for op in unjoined:
            left["it has a sum or concatenation with a float operand"].append(names[op.modules[-1]])
    for module in names:
        if isinstance(module, nn.TransformerEncoderLayer):
            module.register_forward_pre_hook(_stay_on_the_slow_path)
    for layer in chosen:
        layer.train(layer.training)
    _require_same_result(aware, arguments, flow.result)
    activations = f"{activation_bits}-bit" if activation_bits else "float"
    print(
        _summary(chosen, joined, left, f"{product_bits}-bit weights and {activations} activations")
    )
    return aware
