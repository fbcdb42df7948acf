"""What all the modules share: the options, inputs and states of torch.nn's LSTM and GRU."""

import numbers
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from .._core.tracing import is_exporting, is_exporting_to_onnx, is_tracing
from ._ops import portable, stack
from ._ops.sequences import Joined, Result, Results, State, join
from .arguments import (
    ShapeError,
    as_fx_leaf,
    check_input,
    checked_gru_state,
    checked_size,
    checked_state,
    is_unset,
    under_either_name,
)
from .recorder import Recorder

# With their defaults.
OPTIONS = {
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "dropout": 0.0,
    "bidirectional": False,
    "proj_size": 0,
}


class Cell(nn.Module):
    """One step of an LSTM or a GRU. A subclass computes it."""

    _gru = False
    proj_size = 0

    def _set_options(self, input_dim: int, hidden_dim: int, bias: bool) -> None:
        self.input_size = checked_size("input_dim", input_dim)
        self.hidden_size = checked_size("hidden_dim", hidden_dim)
        self.bias = bool(bias)
        self.proj_size = 0

    def _step(self, x: Tensor, state: State | None) -> State:
        raise NotImplementedError

    def _plan(self) -> stack.Plan | None:
        """Where the weights lie, if they are all that there is to a step."""
        raise NotImplementedError

    def forward(self, x: Any = None, hidden: Any = None, hx: Any = None, input: Any = None) -> Any:
        """Take (B, input) and an optional (h, c), each (B, hidden), and return the next (h, c).

        A GRU's state is h alone. B may be left out of all of them.
        `input` and `hx` are `nn.LSTMCell`'s names for the two.
        """
        if hx is not None or input is not None:
            x, hidden = under_either_name(self, x, hidden, hx, input)
        if found := stack.run(self, x, hidden, stack.CELL):
            return found[0] if self._gru else (found[0], found[1])
        if isinstance(x, Proxy):
            return as_fx_leaf(self, x, hidden)
        check_input(x, self.input_size, (1, 2), "(batch, {0}) or ({0},)")
        batch, width = tuple(x.shape)[:-1], self.hidden_size
        if self._gru and hidden is not None:
            hidden = checked_gru_state(hidden, (*batch, width))
        elif is_unset(hidden):
            hidden = None
        else:
            hidden = checked_state(hidden, ((*batch, self.proj_size or width), (*batch, width)))
        if x.dim() == 2:
            last = self._step(x, hidden)
            return last[0] if self._gru else last
        h, c = self._step(x[None], hidden and (hidden[0][None], hidden[1][None]))
        return h[0] if self._gru else (h[0], c[0])

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}" + ("" if self.bias else ", bias=False")


class Stack(nn.Module):
    """Layers over a sequence, called as `nn.LSTM` is. A subclass computes `_layer`."""

    # Tells other families that it stacks its layers' states, whose channels need not be tied.
    mylib_stacks_states = True
    _gru = False
    _recorder: Recorder | None = None

    def _set_options(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        bias: bool,
        batch_first: bool,
        dropout: float,
        bidirectional: bool,
        proj_size: int,
    ) -> None:
        self.input_size = checked_size("input_size", input_size)
        self.hidden_size = checked_size("hidden_size", hidden_size)
        self.num_layers = checked_size("num_layers", num_layers)
        self.proj_size = checked_size("proj_size", proj_size, 0)
        if proj_size >= hidden_size:
            raise ValueError(
                f"proj_size must be below hidden_size ({hidden_size}), got {proj_size}"
            )
        number: Any = dropout
        if (
            isinstance(number, bool)
            or not isinstance(number, numbers.Real)
            or not 0 <= dropout <= 1
        ):
            raise ValueError(f"dropout must be a number from 0 to 1, got {dropout!r}")
        if dropout > 0 and num_layers == 1:
            message = f"dropout={dropout} acts between layers, so does nothing with num_layers=1"
            warnings.warn(message, stacklevel=3)
        self.dropout = float(dropout)
        self.bias, self.batch_first = bool(bias), bool(batch_first)
        self.bidirectional = bool(bidirectional)

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _input_sizes(self) -> list[int]:
        """One for each direction of each layer."""
        later = self._directions * (self.proj_size or self.hidden_size)
        sizes = [self.input_size] + [later] * (self.num_layers - 1)
        return [size for size in sizes for _ in range(self._directions)]

    def _layer(
        self, index: int, x: Tensor, state: State | None, batch_sizes: Sequence[int]
    ) -> Result:
        raise NotImplementedError

    def _plan(self) -> stack.Plan | None:
        """Where the weights lie, if they are all that there is to a call."""
        raise NotImplementedError

    def _all_arguments(self) -> list[Sequence[Any]] | None:
        """Each direction's tensors as `run_layer` takes them, if there is no more to a call."""
        raise NotImplementedError

    def _leaves_graph(self, x: Any) -> bool:
        """Whether torch.compile should run this call eagerly."""
        return False

    def _as_onnx(self, x: Tensor, hidden: Any) -> Sequence[Tensor] | None:
        """The graph that torch.nn's module would give. Layer by layer, it has more nodes."""
        state = [] if hidden is None else [hidden] if self._gru else hidden
        if (
            self.proj_size
            or (self.dropout and self.training)
            or not all(map(torch.is_tensor, state))
        ):
            return None
        found = self._all_arguments()
        if not found or (len(found[0]) > 5 and x.dtype != torch.float32):
            return None
        weights = [portable.float_weights(each) for each in found]
        return portable.layers(self._gru, x, state, weights, self._directions)

    def _layers(
        self, x: Tensor, states: Sequence[State | None], batch_sizes: Sequence[int]
    ) -> Results:
        given, last = x, []
        for index, state in enumerate(states):
            if index and self.training and self.dropout and not x.is_quantized:
                x = functional.dropout(x, self.dropout)
            x, state = self._layer(index, x, state, batch_sizes)
            last.append(state)
        if self._recorder and not self.training:
            self._recorder.add(given, states, batch_sizes, last)
        return x, last

    def _packed_layers(
        self, x: Tensor, states: Sequence[State | None], batch_sizes: Tensor
    ) -> Results:
        if not is_tracing():
            return self._layers(x, states, _as_numbers(batch_sizes))
        found = self._all_arguments()
        if not found or (len(found[0]) > 5 and not is_exporting_to_onnx()):
            raise NotImplementedError(
                "torch.jit.trace takes packed sequences only in a plain float layer. For this one "
                "it would fix the example's lengths. Pass a padded tensor, or use torch.compile."
            )
        weights = [portable.float_weights(each) for each in found]
        dropout = self.dropout * self.training
        return portable.packed_layers(self._gru, x, states, weights, batch_sizes, dropout)

    def _layer_states(self, hidden: Any, batch: tuple[int, ...]) -> Sequence[State | None]:
        """`hidden` as a pair for each layer. `batch` is () for unbatched input."""
        layers, directions = self.num_layers, self._directions

        def shapes(*leading: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
            return (*leading, self.proj_size or self.hidden_size), (*leading, self.hidden_size)

        pairs: list[State | None]
        if self._gru:
            h = checked_gru_state(hidden, shapes(layers * directions, *batch)[0])[0]
            h = h if batch else h.unsqueeze(1)
            return [(each, each) for each in (h.unbind() if directions == 1 else h.chunk(layers))]
        if is_unset(hidden):
            return [None] * layers
        if (
            isinstance(hidden, tuple | list)
            and hidden
            and (
                isinstance(hidden[0], tuple | list)
                or (hidden[0] is None and not torch.is_tensor(hidden[-1]))
            )
        ):
            if len(hidden) != layers:
                raise ShapeError(f"hidden must have {layers} (h, c) pairs, got {len(hidden)}")
            allowed = [shapes(directions, *batch)] + [shapes(*batch)] * (directions == 1)
            pairs = [None if is_unset(pair) else checked_state(pair, *allowed) for pair in hidden]
        else:
            h, c = checked_state(hidden, shapes(layers * directions, *batch))
            if batch and directions == 1:
                return list(zip(h.unbind(), c.unbind(), strict=True))
            pairs = list(zip(h.chunk(layers), c.chunk(layers), strict=True))
        h_shape, c_shape = shapes(*(2,) * (directions - 1), *(batch or (1,)))
        return [pair and (pair[0].reshape(h_shape), pair[1].reshape(c_shape)) for pair in pairs]

    def _joined(self, states: list[State] | Joined, change: Callable[[Tensor], Tensor]) -> Any:
        """The layers' states as callers get them, with `change` applied to each part."""
        if isinstance(states, Joined):
            h = change(states.parts[0])
            return h if self._gru else (h, change(states.parts[1]))
        how: Any = torch.cat if self.bidirectional else torch.stack
        h = change(join(how, [h for h, _ in states]))
        return h if self._gru else (h, change(join(how, [c for _, c in states])))

    def _forward_packed(self, x: PackedSequence, hidden: Any) -> tuple[PackedSequence, Any]:
        check_input(x.data, self.input_size, (2,), "packed from rows of {0} features")
        states: Sequence[State | None] = [None] * self.num_layers
        if hidden is not None:
            pairs = self._layer_states(hidden, (_first_size(x.batch_sizes),))
            sort = _reordering(x.sorted_indices)
            states = [pair and (sort(pair[0]), sort(pair[1])) for pair in pairs]
        y, last = self._packed_layers(x.data, states, x.batch_sizes)
        packed = PackedSequence(y, x.batch_sizes, x.sorted_indices, x.unsorted_indices)
        return packed, self._joined(last, _reordering(x.unsorted_indices))

    def forward(
        self, x: Any = None, hidden: Any = None, hx: Any = None, input: Any = None
    ) -> tuple[Any, Any]:
        """Run a sequence. Below, D is the number of directions and P is `proj_size or hidden_size`.

        Args:
            x: (T, B, input), or (B, T, input) with `batch_first`, or (T, input), or a
                `PackedSequence`. `input` is `nn.LSTM`'s name for it.
            hidden: (h, c) of shapes (D * layers, B, P) and (D * layers, B, hidden), or a list of
                such pairs for one layer each. A GRU takes and returns h alone. Zero by default.
                `hx` is `nn.LSTM`'s name for it.

        Returns:
            The last layer's outputs, laid out as `x` with D * P features, and the final (h, c).
        """
        if hx is not None or input is not None:
            x, hidden = under_either_name(self, x, hidden, hx, input)
        if not (self.dropout and self.training) and (
            found := stack.run(self, x, hidden, stack.BATCH_FIRST if self.batch_first else 0)
        ):
            return found[0], found[1] if self._gru else (found[1], found[2])
        if is_dynamo_compiling() and self._leaves_graph(x):
            return torch.compiler.disable(self._forward)(x, hidden)
        return self._forward(x, hidden)

    def _forward(self, x: Any, hidden: Any) -> tuple[Any, Any]:
        if isinstance(x, Proxy):
            return as_fx_leaf(self, x, hidden)
        if isinstance(x, PackedSequence):
            return self._forward_packed(x, hidden)
        leading = "batch, steps" if self.batch_first else "steps, batch"
        check_input(x, self.input_size, (2, 3), "(" + leading + ", {0}) or (steps, {0})")
        batched = x.dim() == 3
        steps = x.unsqueeze(1) if not batched else x.transpose(0, 1) if self.batch_first else x
        if not is_tracing() and steps.shape[0] == 0:
            raise ShapeError(f"the input must have at least one step, got shape {tuple(x.shape)}")
        states: Sequence[State | None] = [None] * self.num_layers
        if hidden is not None:
            states = self._layer_states(hidden, (steps.shape[1],) if batched else ())
        if batched and is_exporting_to_onnx() and (nodes := self._as_onnx(steps, hidden)):
            y, *parts = nodes
            return y.transpose(0, 1) if self.batch_first else y, parts[0] if self._gru else tuple(
                parts
            )
        y, last = self._layers(steps, states, ())
        if not batched:
            return y.squeeze(1), self._joined(last, lambda part: part.squeeze(1))
        return y.transpose(0, 1) if self.batch_first else y, self._joined(last, lambda part: part)

    def flatten_parameters(self) -> None:
        """Does nothing. It lets code written for `nn.LSTM` run unchanged."""

    def extra_repr(self) -> str:
        chosen = [(name, getattr(self, name)) for name in OPTIONS]
        changed = [f"{name}={value}" for name, value in chosen if value != OPTIONS[name]]
        return ", ".join([str(self.input_size), str(self.hidden_size), *changed])


def _as_numbers(batch_sizes: Tensor) -> list[int]:
    if not is_exporting():
        return batch_sizes.tolist()
    if type(batch_sizes.shape[0]) is int and type((sizes := batch_sizes.tolist())[0]) is int:
        return sizes
    raise NotImplementedError(
        "torch.export takes no packed sequences, as with nn.LSTM. Pass a padded tensor."
    )


def _first_size(batch_sizes: Tensor) -> Any:
    return batch_sizes[0] if is_tracing() else _as_numbers(batch_sizes)[0]


def _reordering(order: Tensor | None) -> Callable[[Tensor], Tensor]:
    return lambda part: part if order is None else part.index_select(-2, order)
