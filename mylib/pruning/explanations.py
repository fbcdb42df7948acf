"""Reasons for the summary that concern a whole module, which no single operator can give."""

from torch import nn

from .._model.state import join
from ..lstm import (
    GRU,
    LSTM,
    GRUCell,
    LSTMCell,
)
from .analysis.coupling import Reach
from .cuts import QUANTIZED_RNNS

_BOTH = "cutting them takes both heads=True and embedding=True"
_TIE = "nn.MultiheadAttention ties its heads to its embedding width"


def explain_builtin_attention(model: nn.Module, reach: Reach, left_whole: dict[str, str]) -> None:
    for path, module in model.named_modules() if reach.any else ():
        if isinstance(module, nn.MultiheadAttention):
            for name in left_whole:
                if path in (name, name.rpartition(".")[0]):
                    left_whole[name] = f"{_TIE}, and {left_whole[name] if all(reach) else _BOTH}"


def rounding_layers(module: nn.Module, path: str = "") -> dict[str, str]:
    """The recurrent layers that compute in few bits, each with the reason why it stays whole."""
    if isinstance(module, QUANTIZED_RNNS):
        return {path: "it is a quantized recurrent layer: prune first, and then quantize"}
    if isinstance(module, LSTM | LSTMCell | GRU | GRUCell):
        aware = any(hasattr(part, "weight_bits") for part in module.modules())
        reason = "it is quantization-aware: prune before from_float, or use to_float()"
        return {path: reason} if aware else {}
    found: dict[str, str] = {}
    for name, child in module.named_children():
        found |= rounding_layers(child, join(path, name))
    return found
