"""Showing the export what each FakeQuantize asks of the channels that it rounds.

In a graph, groups are a padding and two reshapes that merge rows with columns, which no labels can
follow. So for the export, one operator stands in for them.
"""

import functools

import torch
from torch import Tensor, nn

from ..._build.process import process_wide
from ...quantization import FakeQuantize

if not hasattr(torch.ops.mylib_analysis, "in_groups"):
    _library = process_wide("groups", lambda: torch.library.Library("mylib_analysis", "FRAGMENT"))
    _library.define("in_groups(Tensor x, int size, bool dynamic) -> Tensor")
    _library.impl("in_groups", lambda x, size, dynamic: torch.empty_like(x), "Meta")


def _in_groups(size: int, dynamic: bool, x: Tensor) -> Tensor:
    return torch.ops.mylib_analysis.in_groups(x, size, dynamic)


def expose_quantizers(model: nn.Module) -> None:
    """Prepare a sandboxed model for the export."""
    for module in model.modules():
        if isinstance(module, FakeQuantize):
            module.enable_fake_quant()  # One that is off must still fit when it is turned on.
            if module.group_size is not None:
                dynamic = module.observer == "dynamic"
                vars(module)["forward"] = functools.partial(_in_groups, module.group_size, dynamic)
