"""Puts torch.ao's observers on the blocks. No other file imports torch.ao, and only a torch.ao
qconfig leads here."""

from typing import Any

import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional

from ..blocks import Arithmetic


def adopt_arithmetic(module: nn.Module) -> None:
    """Swaps the sums and products for the class that torch.ao observes and converts."""
    for name, child in list(module.named_children()):
        if type(child) is Arithmetic:
            block = FloatFunctional().train(child.training)
            block.activation_post_process = child.activation_post_process
            setattr(module, name, block)
        elif isinstance(child, nn.ModuleDict):
            adopt_arithmetic(child)


def observe(module: Any, qconfig: Any) -> None:
    """Adds observers in eval mode, and fake quantization in training mode."""
    module.qconfig = qconfig
    if module.training:
        # It initialises each new Linear before it hands over the weights.
        with torch.random.fork_rng(devices=[]):
            quantization.prepare_qat(module, inplace=True)
    else:
        quantization.prepare(module, inplace=True)
        module.eval()
