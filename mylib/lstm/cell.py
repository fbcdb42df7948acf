"""The float cell, made of blocks that can each be observed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core import checks, compat
from . import aware, blocks, names, observable, weights
from ._interop import torch_ao
from ._ops import stack
from ._ops.operators import run_layer
from ._ops.sequences import State, zero_state
from .base import Cell
from .blocks import GATES, MATRICES
from .weights import Weights


def random_weights(
    inputs: int, hidden: int, projection: int, bias: bool, device: Any, dtype: torch.dtype | None
) -> Weights:
    """Drawn as torch.nn draws them, so that one seed gives both the same weights."""
    if dtype is not None and dtype not in checks.FLOAT_DTYPES:
        raise TypeError(f"dtype must be float64, float32, float16 or bfloat16, got {dtype}")
    tensors = {
        name: torch.empty(shape, device=device, dtype=dtype).uniform_(-(hidden**-0.5), hidden**-0.5)
        for name, shape in weights.shapes(inputs, hidden, projection, bias).items()
    }
    return weights.from_names({name: tensor.requires_grad_() for name, tensor in tensors.items()})


@weights.float_layer
class LSTMCell(Cell, names.TorchNames, observable.Observable, aware.MaybeAware):
    """One LSTM step from (B, input_dim) and an (h, c) of (B, hidden_dim) each to the next (h, c).

    Its blocks are the Linears `igates` and `hgates`, their sum `gates`, the activations
    `input_gate`, `forget_gate`, `cell_gate` and `output_gate`, and the products and sum
    `fgate_cx`, `igate_cgate`, `fgate_cx_igate_cgate` and `ogate_cy`. They are called only if one
    has a hook or an observer, or was replaced. Otherwise the step is one fused operator.

    Args:
        input_dim: Features of the input.
        hidden_dim: Features of the state.
        bias: Whether the Linears have biases.
        split_gates: Makes `igates`, `hgates` and `gates` ModuleDicts with a block for each of
            "input", "forget", "cell" and "output".

    Raises:
        ValueError: For a size that is not positive, or an input or state of the wrong shape.

    Example:
        >>> h, c = LSTMCell(8, 16)(torch.randn(3, 8))
        >>> h.shape
        torch.Size([3, 16])
    """

    _FLOAT_MODULE = nn.LSTMCell
    _printed_name = "QuantizableLSTMCell"

    igates: Any
    hgates: Any
    gates: Any
    projection: Any
    input_gate: Any
    forget_gate: Any
    cell_gate: Any
    output_gate: Any
    fgate_cx: Any
    igate_cgate: Any
    fgate_cx_igate_cgate: Any
    ogate_cy: Any

    def __init__(
        self,
        input_dim: int,
        hidden_dim: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        split_gates: bool = False,
    ) -> None:
        super().__init__()
        self._set_options(input_dim, hidden_dim, bias)
        self.split_gates = bool(split_gates)
        self.initial_hidden_state_qparams = self.initial_cell_state_qparams = (1.0, 0)
        self.hidden_state_dtype = self.cell_state_dtype = getattr(torch, "quint8", None)
        drawn = random_weights(self.input_size, self.hidden_size, 0, self.bias, device, dtype)
        self._adopt([drawn], [None])

    def _adopt(self, layers: list[Weights], int8: list[Any]) -> None:
        (own,), (flags,) = layers, int8
        kind = nn.Linear if flags is None else blocks.QuantizationAwareLinear
        size = self.hidden_size

        def for_gates(make: Any) -> nn.Module:
            if not self.split_gates:
                return make(slice(None))
            return nn.ModuleDict(
                {gate: make(slice(n * size, (n + 1) * size)) for n, gate in enumerate(GATES)}
            )

        self.igates = for_gates(lambda rows: blocks.linear(kind, own.weight_ih, own.bias_ih, rows))
        self.hgates = for_gates(lambda rows: blocks.linear(kind, own.weight_hh, own.bias_hh, rows))
        self.gates = for_gates(lambda rows: blocks.Arithmetic())
        for name, activation in blocks.ACTIVATIONS.items():
            setattr(self, name, activation())
        for name in blocks.ARITHMETIC:
            setattr(self, name, blocks.Arithmetic())
        if own.weight_hr is not None:
            self.projection = blocks.linear(kind, own.weight_hr, None, slice(None))
            self.proj_size = self.projection.out_features
        self._int8 = None
        if flags is not None:
            self._become_aware(flags, own.weight_ih.device)

    def _set_int8(self, flags: Sequence[bool]) -> None:
        super()._set_int8(flags)
        for name, flag in zip(MATRICES, flags, strict=False):
            for block in blocks.parts(getattr(self, name)):
                block.int8 = flag

    def _cell_for(self, suffix: str) -> Any:
        return None if suffix else self

    @classmethod
    def from_params(
        cls,
        wi: Tensor,
        wh: Tensor,
        bi: Tensor | None = None,
        bh: Tensor | None = None,
        split_gates: bool = False,
    ) -> "LSTMCell":
        """A cell with copies of (4H, input) and (4H, H) weights, and of two (4H,) biases."""
        if (bi is None) != (bh is None):
            raise ValueError("bi and bh must be given together")
        given = {"wi": wi, "wh": wh} | ({} if bi is None else {"bi": bi, "bh": bh})
        tensors: list[Any] = []
        for name, tensor in given.items():
            if not isinstance(tensor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
            checks.require_float(name, tensor)
            checks.require_same_kind("wi", wi, name, tensor)
            if name[0] == "w" and tensor.dim() != 2:
                raise ValueError(f"{name} must be a matrix, got shape {tuple(tensor.shape)}")
            tensors.append(tensor if isinstance(tensor, nn.Parameter) else nn.Parameter(tensor))
        cell = cls(wi.shape[1], wh.shape[1], bi is not None, "meta", split_gates=split_gates)
        expected = weights.shapes(cell.input_size, cell.hidden_size, 0, cell.bias)
        for name, tensor, shape in zip(given, tensors, expected.values(), strict=True):
            checks.require_shape(name, tensor, shape)
        cell._adopt([weights.from_names(dict(zip(expected, tensors, strict=True)))], [None])
        return cell

    @classmethod
    def from_float(
        cls, other: nn.Module, use_precomputed_fake_quant: bool = False, split_gates: bool = False
    ) -> "LSTMCell":
        """A copy of a float cell, prepared under its `qconfig` as by `LSTM.from_float`.

        `use_precomputed_fake_quant` is accepted because torch.ao passes it, and has no effect.
        """
        weights.require_kind(other, "LSTMCell")
        cell = weights.made_like(cls, other, device="meta", split_gates=split_gates)
        cell._prepare(other, None)
        return cell

    def reset_parameters(self) -> None:
        """Draw all weights anew, as `nn.LSTMCell` does."""
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(self.hidden_size**-0.5), self.hidden_size**-0.5)
        self._reset_bits()

    def initialize_hidden(self, batch_size: int, is_quantized: bool = False) -> State:
        """Zero (h, c) of (batch_size, hidden_dim) each, like the weights or else quantized."""
        like = next(self.parameters(), torch.empty(0))
        return self._zeros(like, batch_size, is_quantized)

    def _zeros(self, like: Tensor, batch: int, quantized: bool) -> State:
        dtype = torch.float32 if quantized else like.dtype
        h, c = (
            torch.zeros((batch, width), dtype=dtype, device=like.device)
            for width in (self.proj_size or self.hidden_size, self.hidden_size)
        )
        if not quantized:
            return h, c
        quantize: Any = torch.quantize_per_tensor
        return (
            quantize(h, *self.initial_hidden_state_qparams, self.hidden_state_dtype),
            quantize(c, *self.initial_cell_state_qparams, self.cell_state_dtype),
        )

    def _starts_at_zero(self) -> bool:
        standard = type(self).initialize_hidden is _STANDARD_START
        return standard and "initialize_hidden" not in vars(self)

    def _first_state(self, x: Tensor, batch: int) -> State | None:
        """What an overridden `initialize_hidden` gives, or None for zeros."""
        return None if self._starts_at_zero() else self.initialize_hidden(batch, x.is_quantized)

    def _fuses(self) -> bool:
        return blocks.all_plain(self, self._int8 is not None)

    def _arguments(self) -> Sequence[Any]:
        """The weights, and the scales of a quantization-aware cell, as `run_layer` takes them."""
        own = weights.of_blocks(self)
        return own if (int8 := self._precisions()) is None else aware.with_scales(own, int8)

    def _places(self) -> list[stack.Place] | None:
        """Where the weights lie, if the cell is plain float and holds them as it was built to."""
        if (
            self._int8 is not None
            or self.split_gates
            or not self._fuses()
            or not self._starts_at_zero()
        ):
            return None
        children, found = compat.children_of(self), []
        for block, leaf in names.IN_BLOCKS.values():
            table = compat.parameters_of(children[block]) if block in children else {leaf: None}
            if leaf not in table:
                return None
            found.append((table, leaf))
        return found  # type: ignore[return-value]

    def _plan(self) -> stack.Plan | None:
        places = None if self._recorder else self._places()
        return stack.plan([places], 0, stack.while_unchanged(self)) if places else None

    def _through_blocks(self, x: Tensor, h: Tensor, c: Tensor) -> State:
        if not compat.any_autocast():
            for name, part in (("h", h), ("c", c)):
                if not (x.is_quantized and part.is_quantized):
                    checks.require_same_kind("x", x, name, part)
        self._precisions()
        if self.split_gates:
            i, f, g, o = (self.gates[n].add(self.igates[n](x), self.hgates[n](h)) for n in GATES)
        else:
            i, f, g, o = self.gates.add(self.igates(x), self.hgates(h)).chunk(4, 1)
        i, f, g, o = self.input_gate(i), self.forget_gate(f), self.cell_gate(g), self.output_gate(o)
        c = self.fgate_cx_igate_cgate.add(self.fgate_cx.mul(f, c), self.igate_cgate.mul(i, g))
        h = self.ogate_cy.mul(o, torch.tanh(c))
        return self.projection(h) if self.proj_size else h, c

    def _step(self, x: Tensor, state: State | None) -> State:
        state = state or self._first_state(x, x.shape[0])
        if self._fuses():
            arguments = self._arguments()
            result = run_layer(
                False, x, *(state or zero_state(False, x, x.shape[0], arguments)), arguments
            )
        else:
            result = self._through_blocks(x, *(state or self._zeros(x, x.shape[0], x.is_quantized)))
        if self._recorder and not self.training:
            self._recorder.add(x[None], [state], (), [result])
        return result

    def __setattr__(self, name: str, value: Any) -> None:
        # torch.ao's `prepare` sets this on a module just before it looks at the children.
        if name == "qconfig" and torch_ao.is_qconfig(value):
            torch_ao.adopt_arithmetic(self)
        super().__setattr__(name, value)

    def _adapt_checkpoint(self, state_dict: Any, prefix: str) -> None:
        """Also takes `nn.LSTMCell`'s keys, and those of split and unsplit cells alike."""
        for name, (block, leaf) in names.IN_BLOCKS.items():
            if block not in compat.children_of(self):
                continue
            whole, split = (
                f"{prefix}{block}.{leaf}",
                [f"{prefix}{block}.{gate}.{leaf}" for gate in GATES],
            )
            if prefix + name in state_dict and whole not in state_dict:
                state_dict[whole] = state_dict.pop(prefix + name)
            if self.split_gates and block != "projection":
                if isinstance(state_dict.get(whole), Tensor) and state_dict[whole].dim():
                    state_dict.update(
                        zip(split, state_dict.pop(whole).tensor_split(4), strict=True)
                    )
            elif all(each in state_dict for each in split):
                state_dict[whole] = torch.cat([state_dict.pop(each) for each in split])
        super()._adapt_checkpoint(state_dict, prefix)

    def __prepare_scriptable__(self) -> nn.Module:
        if torch_ao.is_converted(self):
            return torch_ao.torchs_cell(self)
        self._require_scriptable()
        target = weights.made_like(nn.LSTMCell, self, device="meta")
        return weights.in_torch_module(target, self, share=True)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", split_gates=True" if self.split_gates else "")


_STANDARD_START = LSTMCell.initialize_hidden
