"""The way into torch.ao's flow, for as long as torch ships it. No other file names torch.ao.

torch.ao knows an observed LSTM by `isinstance`, so mylib's inherits from torch's and replaces all
that it does. Everything else here is reached only through a torch.ao qconfig.
"""

import warnings
from typing import Any

import torch
from torch import nn

from ..._core import compat
from .. import blocks
from ..blocks import Arithmetic

try:
    from torch.ao.nn import quantizable
except ImportError:
    quantizable = None  # type: ignore[assignment]

_Base: Any = getattr(quantizable, "LSTM", nn.Module)


class KnownToTorchAo(_Base):  # type: ignore[misc]
    def __init__(self) -> None:
        nn.Module.__init__(self)  # Not torch.ao's, which would build layers of its own.


def is_qconfig(qconfig: Any) -> bool:
    return hasattr(qconfig, "activation") and hasattr(qconfig, "weight")


def adopt_arithmetic(module: nn.Module) -> None:
    """Swaps the sums and products for the class that torch.ao observes and converts."""
    from torch.ao.nn.quantized import FloatFunctional

    for name, child in list(module.named_children()):
        if type(child) is Arithmetic:
            block = FloatFunctional().train(child.training)
            block.activation_post_process = child.activation_post_process
            setattr(module, name, block)
        elif isinstance(child, nn.ModuleDict):
            adopt_arithmetic(child)


def observe(module: Any, qconfig: Any) -> None:
    """Adds observers in eval mode, and fake quantization in training mode."""
    from torch.ao import quantization

    module.qconfig = qconfig
    if module.training:
        # It initialises each new Linear before it hands over the weights.
        with torch.random.fork_rng(devices=[]):
            quantization.prepare_qat(module, inplace=True)
    else:
        quantization.prepare(module, inplace=True)
        module.eval()


def is_converted(cell: Any) -> bool:
    """Whether `convert` has given the cell blocks for quantized tensors, and it has no others."""
    if quantizable is None or cell.proj_size:
        return False
    from torch.ao.nn.quantized import Linear

    return all(isinstance(block, Linear) for block in blocks.parts(cell.igates))


def torchs_cell(cell: Any) -> nn.Module:
    """torch's own cell, which scripts, around the converted blocks of `cell`."""
    with torch.random.fork_rng(devices=[]):
        theirs = quantizable.LSTMCell(1, 1, cell.bias, split_gates=cell.split_gates)
    for name, block in compat.children_of(cell).items():
        if hasattr(theirs, name):
            setattr(theirs, name, block)
    names = ["input_size", "hidden_size", "hidden_state_dtype", "cell_state_dtype"]
    for name in (*names, "initial_hidden_state_qparams", "initial_cell_state_qparams"):
        setattr(theirs, name, getattr(cell, name))
    return theirs.train(cell.training)


def _empty_stack(bidirectional: bool) -> Any:
    from torch.ao.nn.quantized import LSTM

    with torch.random.fork_rng(devices=[]):
        return LSTM(1, 1, bidirectional=bidirectional)


def _warn_of_clipping() -> None:
    warnings.warn(
        "once scripted, a statically quantized LSTM joins its directions and its layers' states as "
        "torch.ao does: clipped to the range of the first. torch.jit.trace keeps mylib's results.",
        stacklevel=2,
    )


def torchs_layer(cells: list[Any]) -> nn.Module:
    layer = _empty_stack(len(cells) == 2).layers[0]
    for direction, cell in zip(layer.children(), cells, strict=True):
        direction.cell = torchs_cell(cell)
    if len(cells) == 2:
        _warn_of_clipping()
    return layer.train(cells[0].training)


def torchs_stack(module: Any) -> nn.Module:
    """Its layers are mylib's, which scripting goes on to replace with `torchs_layer`."""
    stack = _empty_stack(module.bidirectional)
    for name in ("input_size", "hidden_size", "num_layers", "bias", "batch_first"):
        setattr(stack, name, getattr(module, name))
    stack.layers = nn.ModuleList(module.layers)
    if module.num_layers > 1:
        _warn_of_clipping()
    return stack.train(module.training)
