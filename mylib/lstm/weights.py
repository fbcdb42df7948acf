"""Reads the options and weights of any float LSTM or cell: torch's, torch.ao's or mylib's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import compat
from . import blocks
from .base import OPTIONS

# Hooks that compute a weight from other parameters before each call.
_REPARAMETRIZING = (
    "torch.nn.utils.prune",
    "torch.nn.utils.weight_norm",
    "torch.nn.utils.spectral_norm",
)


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


def shapes(inputs: int, hidden: int, projection: int, bias: bool) -> dict[str, tuple[int, ...]]:
    """The tensors that one direction has, in torch.nn's order."""
    gates = 4 * hidden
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


def _base(module: Any) -> type | None:
    """The class of torch's or mylib's LSTMs and cells that `module` is an instance of."""
    homes = ("torch.nn.modules.rnn", "torch.ao.nn.quantizable", __package__)
    for kind in type(module).__mro__:
        if kind.__name__ in ("LSTM", "LSTMCell") and kind.__module__.startswith(homes):
            return kind
    return None


def kind_of(module: Any) -> str | None:
    """Whether it is a float "LSTM" or "LSTMCell"."""
    base = _base(module)
    return base.__name__ if base else None


def require_kind(module: Any, kind: str) -> None:
    if kind_of(module) != kind:
        raise TypeError(f"expected a float {kind} of torch or mylib, got {type(module).__name__}")


def made_like(kind: Any, module: Any, **more: Any) -> Any:
    """A new LSTM of class `kind` with the options of `module`."""
    options = {name: getattr(module, name, default) for name, default in OPTIONS.items()}
    # Set afterwards, since the source has given any warning about it already.
    dropout = options.pop("dropout")
    made = kind(module.input_size, module.hidden_size, **options, **more)
    made.dropout = dropout
    return made


def cells(module: Any) -> list[Any]:
    """The cells of a module that is made of blocks; none for torch.nn's."""
    if isinstance(module, nn.LSTM | nn.LSTMCell):
        return []
    if kind_of(module) == "LSTMCell":
        return [module]
    names = ("layer_fw", "layer_bw") if module.bidirectional else ("layer_fw",)
    return [getattr(layer, name).cell for layer in module.layers for name in names]


def _refresh(module: nn.Module) -> None:
    for hook in compat.forward_pre_hooks_of(module, "Converting an LSTM").values():
        if type(hook).__module__ in _REPARAMETRIZING:
            hook(module, ())


def _require_standard(cell: Any) -> None:
    """Refuses a cell whose weights do not say all that it computes."""
    expected: dict[str, Any] = blocks.ACTIVATIONS | dict.fromkeys(blocks.MATRICES, nn.Linear)
    for name in expected.keys() & compat.children_of(cell).keys():
        for block in blocks.parts(getattr(cell, name)):
            home = type(block).forward.__module__
            if not (isinstance(block, expected[name]) and home.startswith(("torch.", __package__))):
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


def require_standard_forward(module: Any, name: str) -> None:
    """Refuses a module whose weights do not say all that it computes, for code of its own."""
    if type(module).forward is not getattr(_base(module), "forward", None):
        raise TypeError(
            f"{name} is a {type(module).__name__}, whose own forward would be lost. "
            "Hold the LSTM as a submodule instead of inheriting from it."
        )
    for cell in cells(module):
        if cell is not module:
            require_standard_forward(cell, f"a cell of {name}")
        elif _starts_its_own_way(cell):
            raise TypeError(
                f"{name} has an initialize_hidden of its own, which would be lost. "
                "Pass the first state as an argument instead."
            )


def in_torch_module(target: Any, source: Any, share: bool) -> Any:
    """Gives a torch.nn module the weights of `source`, as copies unless they can be shared."""
    for suffix, weights in zip(suffixes(target), read(source), strict=True):
        for name, tensor in weights._asdict().items():
            if tensor is not None:
                shared = share and isinstance(tensor, nn.Parameter)
                own = (
                    tensor
                    if shared
                    else nn.Parameter(tensor.detach().clone(), tensor.requires_grad)
                )
                setattr(target, name + suffix, own)
    return target.train(source.training)
