"""Reads the prepared and converted models that mylib 0.2 stored, as pickles or checkpoints.

They hold no `choice`. Their linear layers take one range for a whole input, their norms are folded
into int32 biases, and some kinds of layers are in float.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .choices import FLOAT, ROW, UNQUANTIZED, WHOLE, Choice, Options, Switched
from .norms import FoldedNorm
from .products import swapped

State = dict[str, Any]


class _InputScale(NamedTuple):
    """All that a converted convolution knew of the quantizer before it."""

    scale: Tensor

    def is_on(self) -> bool:
        return True


def _choice_of(layer: Any) -> Choice:
    """What 0.2 made of the same arguments."""
    options = layer.options
    if hasattr(layer, "quantizers"):
        return Choice(options.product_bits())
    if not hasattr(layer, "input_quantizer"):
        return Choice(options.weight_bits, options.group_size or ROW)
    bits = options.weight_bits if options.group_size else options.product_bits()
    inputs = WHOLE if options.activation_bits else UNQUANTIZED
    return Choice(bits, options.group_size or ROW, inputs)


def _add_choice(layer: Any, state: State, prefix: str, choice: Choice) -> None:
    state[prefix + "choice"] = torch.tensor(choice, dtype=torch.float32)
    for name in ("scale_gain", "rounding_shift"):  # This choice does not read them.
        if hasattr(layer, name):
            state[prefix + name] = getattr(layer, name)


def upgrade_prepared_layer(layer: Any, state: State, prefix: str) -> None:
    if prefix + "choice" in state:
        return
    if prefix + "input_mean" in state:
        _add_choice(layer, state, prefix, _choice_of(layer))
    elif not hasattr(layer, "input_mean") and prefix + "weight" in state:
        _add_choice(layer, state, prefix, layer.precision())  # It may be a float checkpoint's.


def upgrade_converted_layer(layer: Any, state: State, prefix: str) -> None:
    if prefix + "levels" in state and prefix + "choice" not in state:
        _add_choice(layer, state, prefix, _choice_of(layer))
        if (steps := state.pop(prefix + "bias_scale", None)) is not None:
            state[prefix + "bias"] = state[prefix + "bias"] * steps


def _float_weight(state: State, prefix: str) -> Tensor | None:
    """Takes it out of `state`."""
    for names in (
        ("weight_g", "weight_v"),
        ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ):
        if all(prefix + name in state for name in names):
            length, direction = (state.pop(prefix + name) for name in names)
            axes = [n for n in range(direction.dim()) if not length.dim() or length.shape[n] == 1]
            return length * direction / torch.linalg.vector_norm(direction, 2, axes, True)
    return state.pop(prefix + "weight", None)


def _keep_in_float(layer: Any, state: State, prefix: str) -> None:
    if hasattr(layer, "levels"):
        if (weight := _float_weight(state, prefix)) is None:
            return
        state[prefix + "levels"] = swapped(layer, weight).flatten(1)
        state[prefix + "scale"] = torch.ones(layer.shape[0], 1)
        if hasattr(layer, "bias"):
            state.setdefault(prefix + "bias", torch.zeros_like(layer.bias))
    elif hasattr(layer, "input_mean"):
        state[prefix + "input_mean"] = torch.zeros_like(layer.input_mean)
    _add_choice(layer, state, prefix, Choice(FLOAT))


def _fill_folded_norm(norm: nn.Module, state: State, prefix: str) -> None:
    """If its convolution holds all of it, it must change nothing."""
    unit = {"weight": 1, "running_var": 1 - getattr(norm, "eps", 1e-5)}
    for name, tensor in norm.state_dict().items() if prefix + "running_var" not in state else ():
        if "." not in name:
            state[prefix + name] = torch.full_like(tensor, unit.get(name, 0))


def upgrade_checkpoint(model: nn.Module, state: State, prefix: str, *_: Any) -> None:
    """A hook on the whole model. One layer cannot tell an old checkpoint from a float one."""
    names = {name.rpartition(".")[2] for name in state if name.startswith(prefix)}
    is_old = bool(names & {"input_mean", "levels"}) and "choice" not in names
    modules = model.named_modules(remove_duplicate=False)
    for path, module in [(prefix + path + "." * bool(path), module) for path, module in modules]:
        own = {
            name for name in ("levels", "input_mean", "scale", "min_value") if path + name in state
        }
        if is_old and isinstance(module, Switched) and not own:
            state |= module.state_dict(prefix=path) | {path + "choice": torch.zeros(1)}
        elif is_old and isinstance(getattr(module, "options", None), Options) and not own:
            if (
                module.is_plain
                and not hasattr(module, "levels")
                and not hasattr(module, "input_mean")
            ):
                _add_choice(module, state, path, _choice_of(module))
            else:
                _keep_in_float(module, state, path)
        elif "levels" in names and isinstance(module, FoldedNorm):
            _fill_folded_norm(module, state, path)


def revive(layer: Any, activation_quantizer: type | None = None) -> None:
    """Brings a layer that has just been unpickled up to date."""
    inputs, is_converted = getattr(layer, "input_quantizer", None), hasattr(layer, "levels")
    layer.related = getattr(layer, "related", {})
    if is_converted:
        # Nothing says how many bits there are, but the largest weight of a row takes them all.
        is_packed = layer.levels.dtype == torch.uint8
        bits = 4 if is_packed else 7 + bool(layer.levels.float().abs().max() > 64)
        size, like = vars(layer).pop("group_size"), getattr(layer, "like", layer.scale)
        if getattr(layer, "bias_scale", None) is not None:
            layer.bias = layer.bias * layer.bias_scale
            layer.related["input"] = _InputScale(layer.bias_scale[:1] / layer.scale[0])
        if hasattr(layer, "bias_scale"):
            del layer.bias_scale
        layer.register_buffer("like", like.new_empty(0), persistent=False)
    else:
        bits, size, like = (
            layer.weight_quantizer.bits,
            layer.weight_quantizer.group_size,
            layer.weight,
        )
    quantizers = getattr(layer, "quantizers", {})
    for quantizer in quantizers.values() if activation_quantizer else ():
        quantizer.__class__ = activation_quantizer
        quantizer.start_with([True], like.device)
    layer.related |= {name: quantizers[name] for name in ("input", "output") if name in quantizers}
    layer.is_plain = True
    activation_bits = inputs.bits if inputs else 8 if "input" in layer.related else None
    is_reduced = (bits, activation_bits) == (7, 8)
    layer.options = Options(bits + is_reduced, activation_bits, size, is_reduced)
    layer.start_with(Choice(bits, size or ROW, WHOLE if inputs else UNQUANTIZED), like.device)
