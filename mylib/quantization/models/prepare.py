"""Makes a quantization-aware copy of a model."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..._core import checks, compat
from ..._core.table import listed
from ..._model import runs
from ..._model.copies import copy_with
from ..._model.flow import Flow, Op
from ..._model.inputs import Arguments, as_arguments, paths_of, require_model, tensors_in
from ..._model.outputs import mismatch
from ..._model.runs import in_both_modes, in_mode
from ..fake_quant.modules import FakeQuantize
from ..integer import legacy
from ..integer.choices import ROW, Options
from ..integer.layers import Integer
from ..integer.norms import norm_after
from . import attention, kinds
from .activations import Activations, Ends
from .layers import ActivationQuantizer, Aware, AwareConv, AwareEmbedding, AwareLinear
from .sites import NormKeeper, Placer

Ignored = Iterable[nn.Module | type | str]


def _bits(name: str, value: Any) -> int:
    if not 2 <= (bits := checks.as_integer(name, value)) <= 8:
        raise ValueError(f"{name} must be from 2 to 8, got {value}")
    return bits


def checked_options(
    weight_bits: Any, activation_bits: Any, size: Any, reduce_range: bool
) -> Options:
    activation_bits = None if activation_bits is None else _bits("activation_bits", activation_bits)
    size = None if size is None else checks.as_integer("group_size", size)
    if size is not None and size < 1 and size != ROW:
        raise ValueError(f"group_size must be at least 1, or -1, got {size}")
    return Options(_bits("weight_bits", weight_bits), activation_bits, size, bool(reduce_range))


def _record(model: nn.Module, arguments: Arguments) -> tuple[Flow, Flow | None]:
    try:
        flows = in_both_modes(model, lambda: Flow(model, arguments), training_first=False)
    except Exception as error:
        raise ValueError(f"the model fails on example_inputs in eval mode: {error}") from error
    return flows[0], flows[1] if flows[1:] else None


def _require_same_result(model: nn.Module, arguments: Arguments, expected: Any) -> None:
    """With copies in place of the roundings, the model must give what it gave."""
    with in_mode(model, False), torch.no_grad(), contextlib.ExitStack() as undo:
        for each in model.modules():
            if isinstance(each, ActivationQuantizer):
                undo.enter_context(each.register_forward_hook(lambda _, args, y: args[0].clone()))
            for child in each.children() if isinstance(each, Aware) else ():
                if isinstance(child, FakeQuantize):
                    undo.callback(child.disable_fake_quant().enable_fake_quant)
        actual = list(tensors_in(runs.call(model, arguments)))
    pairs = zip(tensors_in(expected), actual, strict=True)
    floats = [
        [t.nan_to_num(0, 0, 0) for t in pair] for pair in pairs if pair[0].is_floating_point()
    ]
    if mismatch([before for before, _ in floats], [after for _, after in floats]):
        raise ValueError(
            "the model's result changes when its activations are copied: it may change a "
            "tensor in place and read it under another name. List those layers in ignore."
        )


def _summary(chosen: list[Any], joined: list[Op], left: dict[str, list[str]], bits: str) -> str:
    names = {AwareConv: "convolutions", AwareLinear: "linear layers", AwareEmbedding: "embeddings"}
    counts = Counter(n for layer in chosen for kind, n in names.items() if isinstance(layer, kind))
    counts.update("sums" if op.name == "add" else "concatenations" for op in joined)
    counts.update("norms to fold" for layer in chosen if "norm" in layer.related)
    done = ", ".join(f"{kind}: {count}" for kind, count in counts.items())
    lines = [f"  left {listed(list(dict.fromkeys(names)))}: {why}" for why, names in left.items()]
    return "\n".join([f"with {bits}. {done.capitalize()}", *lines])


def _ends(layer: Any, flow: Flow) -> Ends:
    if not (call := flow.once(layer)):
        return Ends(None, None)
    if not hasattr(layer, "theirs"):
        return Ends(call.input, call.output)
    op: Any = kinds.product_in(layer, flow)
    given = call.input if call.input is op.inputs[0] else None
    return Ends(given, call.output if call.output is op.output else None)


def _place_activations(
    model: nn.Module, chosen: list[Any], flows: tuple[Flow, Flow | None], ignored: set[nn.Module]
) -> tuple[list[Op], list[Op]]:
    """Finds the norms too. Returns the sums and concatenations that are quantized, and the rest."""
    flow, bits = flows[0], chosen[0].options.activation_bits
    # ONNX Runtime has no integer form of a transposed convolution.
    convolutions = [each for each in chosen if isinstance(each, AwareConv) and not each.transposed]
    ends = {layer: _ends(layer, flow) for layer in convolutions}
    with in_mode(model, False), torch.no_grad():
        norms = {layer: y and norm_after(flow, y) for layer, (_, y) in ends.items()}
    for layer, found in norms.items():
        if found and found[0] not in ignored:
            layer.related["norm"], ends[layer] = found[0], Ends(ends[layer][0], found[1])
    placer, device = Placer(model, *flows, set(chosen)), chosen[0].weight.device
    activations = Activations(flow, placer, ends, lambda: ActivationQuantizer(bits, device))
    # Plain layers go first, so that their quantizers' names do not depend on the others.
    for is_plain in (True, False) if bits else ():
        if some := {layer: both for layer, both in ends.items() if layer.is_plain == is_plain}:
            activations.place(some, ignored)
    placer.finish()
    homes = {
        child: (each, name) for each in model.modules() for name, child in each.named_children()
    }
    for layer in convolutions:
        if (norm := layer.related.get("norm")) is not None:
            layer.related["keeper"] = NormKeeper(*homes[norm], placer.sites_after.get(norm))
            layer.register_forward_pre_hook(layer.related["keeper"])
    return activations.joined, activations.unjoined(ignored)


def _note_shared_weights(chosen: list[Any]) -> None:
    by_weight = defaultdict(list)
    for layer in chosen:
        if "weight" in compat.parameters_of(layer) and not isinstance(layer, AwareConv):
            by_weight[id(layer.weight), getattr(layer, "transposed", False)].append(layer)
    for sharers in by_weight.values():
        for layer in sharers if len(sharers) > 1 else ():
            layer.related["sharers"] = sharers


def _note_heads(chosen: list[Any], flow: Flow) -> None:
    """The layers with no other between them and the model's result."""
    known = set(chosen)
    logits = getattr(flow.result, "logits", None)
    waiting = [flow.value(each) for each in tensors_in(flow.result if logits is None else logits)]
    seen: set[Op] = set()
    while waiting:
        if (value := waiting.pop()) is None or (op := value.producer) is None or op in seen:
            continue
        seen.add(op)
        if not (inside := known.intersection(op.modules)):
            waiting += op.inputs
        for layer in inside:
            layer.related["is_head"] = not isinstance(layer, AwareEmbedding)


def prepare_qat(
    model: nn.Module,
    example_inputs: Any,
    weight_bits: int = 8,
    activation_bits: int | None = 8,
    group_size: int | None = None,
    ignore: Ignored = (),
    *,
    reduce_range: bool = True,
) -> Any:
    """A copy of `model` that computes as its integer form will, to calibrate or train and convert.

    The copy has the model's class, shapes and parameter names, except that `nn.MultiheadAttention`
    gets the Linears `q_proj`, `k_proj` and `v_proj`. Convolutions, and the sums and concatenations
    between them, get observed activation ranges. Linear layers take a range for each
    token. What was quantized and what was left is printed. `model` is left as it is.

    Args:
        model: Any module.
        example_inputs: A tensor, a tuple of the model's arguments or a dict of keyword arguments.
            Only the path that they take matters, not their values or sizes.
        weight_bits: From 2 to 8. Each output channel has its own scale.
        activation_bits: From 2 to 8, or None to quantize the weights alone.
        group_size: Gives every so many inputs of a linear layer or embedding a scale of their own.
            -1 is a whole row. The default is that at 8 bits, and 32 below.
        ignore: Modules that stay in float with all they hold, or their classes, names or patterns.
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
    options = checked_options(weight_bits, activation_bits, group_size, reduce_range)
    aware, summary = prepare(model, as_arguments(model, example_inputs), options, ignore)
    print(f"prepare_qat, {summary}")
    return aware


class NothingToQuantizeError(ValueError):
    pass


def prepare(
    model: nn.Module,
    arguments: Arguments,
    options: Options,
    ignore: Ignored,
    others: list[str] | None = None,
) -> tuple[Any, str]:
    """The copy and what was done.

    `others` are layers that the caller will quantize. With that list, the copy is not for training
    and shares the model's matrices.
    """
    for module in model.modules():
        if isinstance(module, Aware | Integer):
            raise ValueError("the model has been prepared already")
        if compat.is_compiled_wrapper(module) or isinstance(
            module, nn.parallel.DistributedDataParallel
        ):
            raise ValueError(f"prepare the model before it goes into {type(module).__name__}")
    # An embedding with a max_norm changes its weight as it runs.
    steady = [m for m in model.modules() if others is not None and not getattr(m, "max_norm", 0)]
    shared = [p for m in filter(kinds.aware_class, steady) for p in m.parameters(recurse=False)]
    paths, aware = paths_of(model, ignore, "ignore"), copy_with(model, {}, shared)
    ignored = {module for path in paths for module in aware.get_submodule(path).modules()}
    for module in [each for each in aware.modules() if each not in ignored]:
        attention.split(module)
    names = {module: path or type(module).__name__ for path, module in aware.named_modules()}
    for module in names:
        compat.undo_compile(module)
        attention.keep_dense(module)
    flow, training = _record(aware, arguments)

    chosen: list[Any] = []
    left: dict[str, list[str]] = defaultdict(list)
    taken = {each for path in others or () for each in aware.get_submodule(path).modules()}
    for module in [each for each in names if kinds.holds_matrix(each) and each not in taken]:
        reason = "it is in ignore" if module in ignored else kinds.obstacle(module, flow)
        left[reason].append(names[module]) if reason else chosen.append(module)
    if not chosen:
        reasons = "".join(f". {listed(each)}: {why}" for why, each in left.items())
        raise NothingToQuantizeError(
            f"the model holds no convolution, linear layer or embedding to quantize{reasons}"
        )

    for layer in chosen:
        kinds.make_aware(layer, options, flow)
    _note_shared_weights(chosen)
    _note_heads(chosen, flow)
    joined, unjoined = _place_activations(aware, chosen, (flow, training), ignored)
    for op in unjoined:
        left["it has a sum or concatenation with a float operand"].append(names[op.modules[-1]])
    for layer in chosen:
        layer.start_with(kinds.first_choice(layer), layer.weight.device)
        layer.train(layer.training)
    for module in names:
        attention.keep_calling_layers(module)
    aware.register_load_state_dict_pre_hook(legacy.upgrade_checkpoint)
    _require_same_result(aware, arguments, flow.result)
    activations = f"{options.activation_bits}-bit" if options.activation_bits else "float"
    bits = f"{options.product_bits()}-bit weights and {activations} activations"
    return aware, _summary(chosen, joined, left, bits)
