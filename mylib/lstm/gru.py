"""The float GRU and its cell. They hold their weights as torch.nn's do."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks, compat
from . import aware, scripting, weights
from ._interop import cudnn
from ._ops import sequences, stack
from ._ops.sequences import Result, Results, State
from .arguments import checked_size
from .base import Cell, Stack
from .observable import Observable
from .weights import Weights


def _require_float(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in checks.FLOAT_DTYPES:
        raise TypeError(f"dtype must be float64, float32, float16 or bfloat16, got {dtype}")


class _Float(Observable, aware.MaybeAware):
    def _adopt(self, layers: list[Weights], int8: list[Any]) -> None:
        weights.assign(self, layers, share=False)
        if int8[0] is not None:
            self._become_aware([flag for each in int8 for flag in each], layers[0].weight_ih.device)

    def _arguments(self, number: int) -> Sequence[Any]:
        """One direction's tensors, as `run_layer` takes them."""
        suffix = weights.suffixes(self)[number]
        own = Weights._make(getattr(self, name + suffix, None) for name in Weights._fields)
        int8 = self._precisions()
        return own if int8 is None else aware.with_scales(own, int8[2 * number : 2 * number + 2])

    def _own_plan(self, form: int) -> stack.Plan | None:
        table, sizes, suffixes = compat.parameters_of(self), vars(self), weights.suffixes(self)
        names = weights.shapes(1, 1, 0, sizes["bias"])
        if self._recorder or self._int8 or any(n + s not in table for n in names for s in suffixes):
            return None
        places = [[(table, name + suffix) for name in Weights._fields] for suffix in suffixes]
        return stack.plan(places, stack.GRU | form)


@weights.float_layer
class GRU(Stack, nn.RNNBase, _Float):  # type: ignore[misc]
    """`nn.GRU` as one fused operator for each layer, with its arguments and parameter names.

    It maps (T, B, input_size) and an optional h of (D * num_layers, B, hidden_size) to
    (T, B, D * hidden_size) and the final h, with D directions; see `forward`.

    Raises:
        ValueError: For a size that is not positive, or an input or state of the wrong shape.

    Example:
        >>> y, h = GRU(8, 16, num_layers=2)(torch.randn(5, 3, 8))
        >>> y.shape, h.shape
        (torch.Size([5, 3, 16]), torch.Size([2, 3, 16]))
    """

    # It is no nn.GRU, since torch.compile breaks its graph at those.
    _gru = True
    flatten_parameters = nn.RNNBase.flatten_parameters

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _require_float(dtype)
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__("GRU", input_size, hidden_size, *options, device=device, dtype=dtype)

    @classmethod
    def from_float(cls, other: nn.Module, qconfig: Any = None) -> "GRU":
        """An observed or quantization-aware copy of a float GRU, as `LSTM.from_float` makes one."""
        weights.require_kind(other, "GRU")
        module = weights.made_like(cls, other, device="meta")
        module._prepare(other, qconfig)
        module.flatten_parameters()
        return module

    def to_float(self) -> nn.GRU:
        """An `nn.GRU` with copies of the weights."""
        target = weights.in_torch_module(
            weights.made_like(nn.GRU, self, device="meta"), self, share=False
        )
        target.flatten_parameters()
        return target

    def reset_parameters(self) -> None:
        """Draw all weights anew, as `nn.GRU` does."""
        super().reset_parameters()
        self._reset_bits()

    def _plan(self) -> stack.Plan | None:
        return self._own_plan(stack.BIDIRECTIONAL if self.bidirectional else 0)

    def _all_arguments(self) -> list[Sequence[Any]]:
        return [self._arguments(n) for n in range(self.num_layers * self._directions)]

    def _leaves_graph(self, x: Any) -> bool:
        return not self._int8 and cudnn.leaves_graph(x)

    def _layers(
        self, x: Tensor, states: Sequence[State | None], batch_sizes: Sequence[int]
    ) -> Results:
        found = cudnn.whole_stack(self, x, states, batch_sizes)
        return found or super()._layers(x, states, batch_sizes)

    def _layer(
        self, index: int, x: Tensor, state: State | None, batch_sizes: Sequence[int]
    ) -> Result:
        numbers = range(index * self._directions, (index + 1) * self._directions)
        cells = [self._arguments(number) for number in numbers]
        plain = cudnn.is_preferred(x) and not self._int8
        if plain and (found := cudnn.layer(True, cells, x, state, batch_sizes)):
            return found
        directions = [functools.partial(sequences.fused, True, each) for each in cells]
        return sequences.each_direction(directions, x, state, batch_sizes)

    def __prepare_scriptable__(self) -> nn.Module:
        self._require_scriptable()
        target = weights.made_like(scripting.GRU, self, device="meta")
        return weights.in_torch_module(target, self, share=True).__prepare_scriptable__()


@weights.float_layer
class GRUCell(Cell, nn.RNNCellBase, _Float):  # type: ignore[misc]
    """`nn.GRUCell` as one fused operator, with its arguments and parameter names.

    It maps (B, input_size) and an optional h of (B, hidden_size) to the next h.

    Raises:
        ValueError: For a size that is not positive, or an input or state of the wrong shape.

    Example:
        >>> GRUCell(8, 16)(torch.randn(3, 8)).shape
        torch.Size([3, 16])
    """

    _gru = True

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        _require_float(dtype)
        sizes = checked_size("input_size", input_size), checked_size("hidden_size", hidden_size)
        super().__init__(*sizes, bool(bias), num_chunks=3, device=device, dtype=dtype)

    @classmethod
    def from_float(cls, other: nn.Module, qconfig: Any = None) -> "GRUCell":
        """An observed or quantization-aware copy of a cell, as `LSTM.from_float` makes one."""
        weights.require_kind(other, "GRUCell")
        cell = weights.made_like(cls, other, device="meta")
        cell._prepare(other, qconfig)
        return cell

    def reset_parameters(self) -> None:
        """Draw all weights anew, as `nn.GRUCell` does."""
        super().reset_parameters()
        self._reset_bits()

    def _plan(self) -> stack.Plan | None:
        return self._own_plan(0)

    def _step(self, x: Tensor, state: State | None) -> State:
        last = sequences.fused(True, self._arguments(0), x, state)[1]
        if self._recorder and not self.training:
            self._recorder.add(x[None], [state], (), [last])
        return last

    def __prepare_scriptable__(self) -> nn.Module:
        self._require_scriptable()
        target = weights.made_like(nn.GRUCell, self, device="meta")
        return weights.in_torch_module(target, self, share=True)
