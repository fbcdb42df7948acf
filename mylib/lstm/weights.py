"""Reads the options and weights of any float LSTM, GRU or cell: torch's, torch.ao's or mylib's."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._core import compat
from .._model.methods import WrappedMethod
from . import blocks
from ._ops.reference import gate_count
from .base import OPTIONS

# Hooks that compute a weight from other parameters before each call.
WEIGHT_HOOKS = (WeightNorm, SpectralNorm, BasePruningMethod)
KINDS = ("LSTM", "LSTMCell", "GRU", "GRUCell")
# torch's and torch.ao's, for as long as it ships them.
_HOMES = nn, getattr(getattr(getattr(torch, "ao", None), "nn", None), "quantizable", None)
_FLOAT_LAYERS = {getattr(home, name) for home in _HOMES for name in KINDS if hasattr(home, name)}
T = TypeVar("T", bound=type)


class Weights(NamedTuple):
    """One direction of one layer, in the operators' order and under torch.nn's names."""

    weight_ih: Tensor
    weight_hh: Tensor
    weight_hr: Tensor | None
    bias_ih: Tensor | None
    bias_hh: Tensor | None

    @property
    def matrices(self) -> list[Tensor]:
        return [matrix for matrix in self[:3] if matrix is not None]


def shapes(
    inputs: int, hidden: int, projection: int, bias: bool, gru: bool = False
) -> dict[str, tuple[int, ...]]:
    """The tensors that one direction has, in torch.nn's order."""
    gates = gate_count(gru) * hidden
    found: dict[str, tuple[int, ...]]
    found = {"weight_ih": (gates, inputs), "weight_hh": (gates, projection or hidden)}
    if bias:
        found |= {"bias_ih": (gates,), "bias_hh": (gates,)}
    return found | {"weight_hr": (projection, hidden)} if projection else found


def from_names(tensors: dict[str, Any]) -> Weights:
    return Weights._make(tensors.get(name) for name in Weights._fields)


def suffixes(module: Any) -> list[str]:
    """What `nn.LSTM` appends to the names of each direction of each layer. A cell has just one."""
    if not hasattr(module, "num_layers"):
        return [""]
    directions = ("", "_reverse") if module.bidirectional else ("",)
    return [f"_l{layer}{each}" for layer in range(module.num_layers) for each in directions]


def float_layer(kind: T) -> T:
    """Marks one of mylib's classes as one of `KINDS`."""
    _FLOAT_LAYERS.add(kind)
    return kind


def _base(module: Any) -> type | None:
    """The class of torch's or mylib's layers and cells that `module` is an instance of."""
    return next((kind for kind in type(module).__mro__ if kind in _FLOAT_LAYERS), None)


def kind_of(module: Any) -> str | None:
    """Which of `KINDS` it is, if it is a float one."""
    base = _base(module)
    return base.__name__ if base else None


def is_gru(module: Any) -> bool:
    return kind_of(module) in KINDS[2:]


def label_of(module: Any) -> str:
    """What messages call a layer that is in no model."""
    return "the GRU" if is_gru(module) else "the LSTM"


def require_kind(module: Any, kind: str) -> None:
    if kind_of(module) != kind:
        raise TypeError(f"expected a float {kind} of torch or mylib, got {type(module).__name__}")


def made_like(kind: Any, module: Any, **more: Any) -> Any:
    """A new layer or cell of class `kind` with the options of `module`."""
    if not hasattr(module, "num_layers"):
        return kind(module.input_size, module.hidden_size, module.bias, **more)
    options = {name: getattr(module, name, default) for name, default in OPTIONS.items()}
    if not options["proj_size"]:
        del options["proj_size"]  # A GRU takes none.
    # Set afterwards, since the source has given any warning about it already.
    dropout = options.pop("dropout")
    made = kind(module.input_size, module.hidden_size, **options, **more)
    made.dropout = dropout
    return made


def cells(module: Any) -> list[Any]:
    """The cells of a module that is made of blocks; none for the others."""
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return []
    if kind_of(module) == "LSTMCell":
        return [module]
    names = ("layer_fw", "layer_bw") if module.bidirectional else ("layer_fw",)
    return [getattr(layer, name).cell for layer in module.layers for name in names]


def _refresh(module: nn.Module) -> None:
    for hook in compat.forward_pre_hooks_of(module, "Converting a recurrent layer").values():
        if isinstance(hook, WEIGHT_HOOKS):
            hook(module, ())


def _require_standard(cell: Any) -> None:
    """Refuses a cell whose weights do not say all that it computes."""
    expected: dict[str, Any] = blocks.ACTIVATIONS | dict.fromkeys(blocks.MATRICES, nn.Linear)
    for name in expected.keys() & compat.children_of(cell).keys():
        for block in blocks.parts(getattr(cell, name)):
            known = expected[name].forward, blocks.QuantizationAwareLinear.forward
            is_known = type(block).forward in known or hasattr(block, "weight_fake_quant")
            if not (isinstance(block, expected[name]) and is_known):
                raise TypeError(
                    f"the block {name} must be a plain {expected[name].__name__} to be converted, "
                    f"got {type(block).__module__}.{type(block).__name__}"
                )
            _refresh(block)


def of_blocks(cell: Any) -> Weights:
    found = compat.children_of(cell)
    weight_ih, bias_ih = blocks.matrix(found["igates"])
    weight_hh, bias_hh = blocks.matrix(found["hgates"])
    weight_hr = found["projection"].weight if "projection" in found else None
    return Weights(weight_ih, weight_hh, weight_hr, bias_ih, bias_hh)


def read(module: Any) -> list[Weights]:
    """The weights that the next call would use, for each direction of each layer. No copies."""
    # With gradients on, a computed weight shows whether its parameters are frozen.
    with torch.enable_grad():
        if found := cells(module):
            for cell in found:
                _require_standard(cell)
            return [of_blocks(cell) for cell in found]
        _refresh(module)
        return [
            Weights._make(getattr(module, name + suffix, None) for name in Weights._fields)
            for suffix in suffixes(module)
        ]


def _starts_its_own_way(cell: Any) -> bool:
    standard = getattr(_base(cell), "initialize_hidden", None)
    return getattr(cell.initialize_hidden, "__func__", None) is not standard


def own_hooks(module: nn.Module) -> list[compat.ForwardHook]:
    """Without those that compute its weights, or observe it for torch.ao."""
    hooks = [] if hasattr(module, "activation_post_process") else compat.all_forward_hooks(module)
    return [hook for hook in hooks if not isinstance(hook.function, WEIGHT_HOOKS)]


def require_standard_forward(module: Any, name: str) -> None:
    """Refuses a module whose weights do not say all that it computes, for code of its own."""
    if type(module).forward is not getattr(_base(module), "forward", None):
        raise TypeError(
            f"{name} is a {type(module).__name__}, whose own forward would be lost. "
            "Hold the layer as a submodule instead of inheriting from it."
        )
    for cell in cells(module):
        if cell is not module:
            require_standard_forward(cell, f"a cell of {name}")
        elif _starts_its_own_way(cell):
            raise TypeError(
                f"{name} has an initialize_hidden of its own, which would be lost. "
                "Pass the first state as an argument instead."
            )


def require_no_patches(module: Any, name: str) -> None:
    """Refuses what was added to one instance, and cannot be carried over to an int8 layer."""
    patched = vars(module).get("forward")
    is_ours = isinstance(patched, WrappedMethod) and not patched.replaced
    if patched and not (is_ours or hasattr(module, "_hf_hook")):  # accelerate's only moves tensors.
        raise TypeError(f"{name} has had its forward replaced, which would be lost. Use a hook.")
    for path, part in list(module.named_modules())[1:] if cells(module) else ():
        if own_hooks(part):
            raise TypeError(
                f"'{path}' of {name} has a hook, which would be lost: an int8 layer has no blocks. "
                "Remove it, or put it on the layer itself."
            )


def matrix_names(module: Any) -> list[str]:
    """Such as "weight_ih_l0", in the order of `read`."""
    names = Weights._fields[: 3 if getattr(module, "proj_size", 0) else 2]
    return [name + suffix for suffix in suffixes(module) for name in names]


def assign(target: Any, layers: list[Weights], share: bool) -> None:
    """Sets parameters under torch.nn's names, as copies unless they can be shared."""
    for suffix, weights in zip(suffixes(target), layers, strict=True):
        for name, tensor in weights._asdict().items():
            if tensor is not None:
                shared = share and isinstance(tensor, nn.Parameter)
                own = tensor if shared else blocks.parameter(tensor, tensor.requires_grad)
                setattr(target, name + suffix, own)


def in_torch_module(target: Any, source: Any, share: bool) -> Any:
    """Gives a torch.nn module the weights and the mode of `source`."""
    assign(target, read(source), share)
    return target.train(source.training)
