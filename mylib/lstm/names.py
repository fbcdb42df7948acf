"""torch.nn's names for the weights, such as `weight_hh_l0`, on modules that are made of blocks."""

import re
from typing import Any

from torch import nn

from .._core.checks import require_shape

# Where each of `nn.LSTMCell`'s tensors lies in a cell.
IN_BLOCKS = {
    "weight_ih": ("igates", "weight"),
    "weight_hh": ("hgates", "weight"),
    "weight_hr": ("projection", "weight"),
    "bias_ih": ("igates", "bias"),
    "bias_hh": ("hgates", "bias"),
}
PATTERN = re.compile(rf"({'|'.join(IN_BLOCKS)})(_l\d+(?:_reverse)?)?")


class TorchNames(nn.Module):
    """Reads and writes the blocks' own parameters under those names, or says why it cannot."""

    def _cell_for(self, suffix: str) -> Any:
        raise NotImplementedError

    def _holder(self, name: str, found: re.Match[str]) -> tuple[Any, str]:
        (block_name, leaf), cell = IN_BLOCKS[found[1]], self._cell_for(found[2] or "")
        block = getattr(cell, block_name, None)
        if isinstance(block, nn.ModuleDict):
            raise AttributeError(
                f"with split_gates, {name} is four tensors. Use each gate's, such as the cell's "
                f"{block_name}['input'].{leaf}, or load_state_dict."
            )
        absent_cell_bias = block is not None and not found[2]  # As in nn.LSTMCell, that is None.
        if getattr(block, leaf, None) is None and not absent_cell_bias:
            raise AttributeError(f"this {type(self).__name__} has no {name}")
        return block, leaf

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("weight_", "bias_")) and (found := PATTERN.fullmatch(name)):
            return getattr(*self._holder(name, found))
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not (found := PATTERN.fullmatch(name)):
            return super().__setattr__(name, value)
        block, leaf = self._holder(name, found)
        if not hasattr(value, "shape"):
            raise TypeError(f"{name} must be a Parameter, got {type(value).__name__}")
        rows = block.weight.shape[:1]
        require_shape(name, value, tuple(rows if leaf == "bias" else block.weight.shape))
        return setattr(block, leaf, value)
