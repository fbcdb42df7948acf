"""What float and int8 modules share: `nn.LSTM`'s options, inputs and states, and their checks."""

import numbers
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence

from .._core.tracing import is_exporting, is_tracing
from ._ops.operators import quick_layer
from ._ops.sequences import Result, State, join

# With their defaults.
OPTIONS = {
    "num_layers": 1,
    "bias": True,
    "batch_first": False,
    "dropout": 0.0,
    "bidirectional": False,
    "proj_size": 0,
}


class ShapeError(ValueError, RuntimeError):
    """Bad input is a `ValueError` in mylib, and code written for `nn.LSTM` catches the other."""


class StateError(TypeError, RuntimeError):
    """A state that is no pair. `nn.LSTM` raises `RuntimeError` for that too."""


def checked_size(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)


def _check_input(x: Any, features: int, dims: tuple[int, ...], forms: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, got {type(x).__name__}")
    if not (x.is_floating_point() or x.is_quantized):
        raise TypeError(f"the input must be floating point, got {x.dtype}")
    shape = x.shape
    if len(shape) not in dims or (not is_tracing() and shape[-1] != features):
        raise ShapeError(f"the input must be {forms.format(features)}, got shape {tuple(shape)}")


def _checked_state(state: Any, *allowed: tuple[tuple[int, ...], tuple[int, ...]]) -> State:
    """`state` if it is a pair with one of the `allowed` pairs of shapes."""
    if not isinstance(state, tuple | list) or len(state) != 2:
        length = f" of {len(state)}" if isinstance(state, tuple | list) else ""
        raise StateError(f"hidden must be an (h, c) pair, got {type(state).__name__}{length}")
    h, c = state
    for name, part in (("h", h), ("c", c)):
        if not isinstance(part, Tensor) or not (part.is_floating_point() or part.is_quantized):
            found = getattr(part, "dtype", type(part).__name__)
            raise TypeError(f"hidden's {name} must be a floating-point tensor, got {found}")
    if is_tracing():
        return h, c
    for h_shape, c_shape in allowed:
        if h.shape == h_shape and c.shape == c_shape:
            return h, c
    raise ShapeError(
        f"hidden's h and c must have shapes {allowed[0][0]} and {allowed[0][1]}, "
        f"got {tuple(h.shape)} and {tuple(c.shape)}"
    )


def _is_unset(state: Any) -> bool:
    return state is None or (
        isinstance(state, tuple | list) and len(state) == 2 and state[0] is state[1] is None
    )


def _either(value: Any, other_name: str, other: Any) -> Any:
    """An argument that may also be given under torch.nn's name for it."""
    if other is not None and value is not None:
        raise TypeError(f"{other_name} repeats an argument that was given already")
    return value if other is None else other


def _as_fx_leaf(module: nn.Module, x: Any, hidden: Any, hx: Any, input: Any) -> Any:
    """Records one call of the whole module, as torch.fx does for torch's own LSTMs."""
    tracer = (x if input is None else input).tracer
    path = tracer.path_of_module(module)
    if not path:
        raise TypeError("torch.fx traces a model that holds an LSTM, not an LSTM by itself")
    return tracer.create_proxy("call_module", path, (x, hidden), {"hx": hx, "input": input})


class Cell(nn.Module):
    """One step of an LSTM. A subclass computes it."""

    def __init__(self, input_dim: int, hidden_dim: int, bias: bool) -> None:
        super().__init__()
        self.input_size = checked_size("input_dim", input_dim)
        self.hidden_size = checked_size("hidden_dim", hidden_dim)
        self.bias = bool(bias)
        self.proj_size = 0

    def _step(self, x: Tensor, state: State | None) -> State:
        raise NotImplementedError

    def _quick_arguments(self) -> Sequence[Any] | None:
        """What `quick_layer` takes, if that is all there is to a step."""
        raise NotImplementedError

    def forward(
        self, x: Any = None, hidden: Any = None, hx: Any = None, input: Any = None
    ) -> State:
        """Take (B, input) and an optional (h, c), each (B, hidden), and return the next (h, c).

        B may be left out of all of them. `input` and `hx` are `nn.LSTMCell`'s names for the two.
        """
        if isinstance(x if input is None else input, Proxy):
            return _as_fx_leaf(self, x, hidden, hx, input)
        if hx is not None or input is not None:
            x, hidden = _either(x, "input", input), _either(hidden, "hx", hx)
        if (
            type(hidden) in (tuple, list)
            and type(x) is Tensor
            and x.ndim == 2
            and not torch.compiler.is_compiling()
        ):
            arguments = self._quick_arguments()
            if arguments and (result := quick_layer(x, hidden, arguments)):
                return result
        _check_input(x, self.input_size, (1, 2), "(batch, {0}) or ({0},)")
        if _is_unset(hidden):
            hidden = None
        else:
            batch, width = tuple(x.shape)[:-1], self.hidden_size
            hidden = _checked_state(hidden, ((*batch, self.proj_size or width), (*batch, width)))
        if x.dim() == 2:
            return self._step(x, hidden)
        h, c = self._step(x[None], hidden and (hidden[0][None], hidden[1][None]))
        return h[0], c[0]

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}" + ("" if self.bias else ", bias=False")


class Stack(nn.Module):
    """Layers over a sequence, called as `nn.LSTM` is. A subclass computes `_layer`."""

    def __init__(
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
        super().__init__()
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

    def _layers(
        self, x: Tensor, states: Sequence[State | None], batch_sizes: Sequence[int]
    ) -> tuple[Tensor, list[State]]:
        last = []
        for index, state in enumerate(states):
            if index and self.training and self.dropout and not x.is_quantized:
                x = functional.dropout(x, self.dropout)
            x, state = self._layer(index, x, state, batch_sizes)
            last.append(state)
        return x, last

    def _packed_layers(
        self, x: Tensor, states: Sequence[State | None], batch_sizes: Tensor
    ) -> tuple[Tensor, list[State]]:
        if is_tracing():
            raise NotImplementedError(
                "torch.jit.trace takes packed sequences only in a plain float LSTM. For this one "
                "it would fix the example's lengths. Pass a padded tensor, or use torch.compile."
            )
        return self._layers(x, states, _as_numbers(batch_sizes))

    def _layer_states(self, hidden: Any, batch: tuple[int, ...]) -> Sequence[State | None]:
        """`hidden` as a pair for each layer. `batch` is () for unbatched input."""
        layers, directions = self.num_layers, self._directions

        def shapes(*leading: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
            return (*leading, self.proj_size or self.hidden_size), (*leading, self.hidden_size)

        if _is_unset(hidden):
            return [None] * layers
        pairs: list[State | None]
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
            pairs = [None if _is_unset(pair) else _checked_state(pair, *allowed) for pair in hidden]
        else:
            h, c = _checked_state(hidden, shapes(layers * directions, *batch))
            if batch and directions == 1:
                return list(zip(h.unbind(), c.unbind(), strict=True))
            pairs = list(zip(h.chunk(layers), c.chunk(layers), strict=True))
        h_shape, c_shape = shapes(*(2,) * (directions - 1), *(batch or (1,)))
        return [pair and (pair[0].reshape(h_shape), pair[1].reshape(c_shape)) for pair in pairs]

    def _joined(self, states: Sequence[State]) -> State:
        how: Any = torch.cat if self.bidirectional else torch.stack
        return join(how, [h for h, _ in states]), join(how, [c for _, c in states])

    def _forward_packed(self, x: PackedSequence, hidden: Any) -> tuple[PackedSequence, State]:
        _check_input(x.data, self.input_size, (2,), "packed from rows of {0} features")
        states: Sequence[State | None] = [None] * self.num_layers
        if hidden is not None:
            pairs = self._layer_states(hidden, (_first_size(x.batch_sizes),))
            states = [pair and _reordered(pair, x.sorted_indices) for pair in pairs]
        y, last = self._packed_layers(x.data, states, x.batch_sizes)
        packed = PackedSequence(y, x.batch_sizes, x.sorted_indices, x.unsorted_indices)
        return packed, _reordered(self._joined(last), x.unsorted_indices)

    def forward(
        self, x: Any = None, hidden: Any = None, hx: Any = None, input: Any = None
    ) -> tuple[Any, State]:
        """Run a sequence. Below, D is the number of directions and P is `proj_size or hidden_size`.

        Args:
            x: (T, B, input), or (B, T, input) with `batch_first`, or (T, input), or a
                `PackedSequence`. `input` is `nn.LSTM`'s name for it.
            hidden: (h, c) of shapes (D * layers, B, P) and (D * layers, B, hidden), or a list of
                such pairs for one layer each. Zero by default. `hx` is `nn.LSTM`'s name for it.

        Returns:
            The last layer's outputs, laid out as `x` with D * P features, and the final (h, c).
        """
        if isinstance(x if input is None else input, Proxy):
            return _as_fx_leaf(self, x, hidden, hx, input)
        x, hidden = _either(x, "input", input), _either(hidden, "hx", hx)
        if isinstance(x, PackedSequence):
            return self._forward_packed(x, hidden)
        leading = "batch, steps" if self.batch_first else "steps, batch"
        _check_input(x, self.input_size, (2, 3), "(" + leading + ", {0}) or (steps, {0})")
        batched = x.dim() == 3
        steps = x.unsqueeze(1) if not batched else x.transpose(0, 1) if self.batch_first else x
        if not is_tracing() and steps.shape[0] == 0:
            raise ShapeError(f"the input must have at least one step, got shape {tuple(x.shape)}")
        states: Sequence[State | None] = [None] * self.num_layers
        if hidden is not None:
            states = self._layer_states(hidden, (steps.shape[1],) if batched else ())
        y, last = self._layers(steps, states, ())
        h, c = self._joined(last)
        if not batched:
            return y.squeeze(1), (h.squeeze(1), c.squeeze(1))
        return y.transpose(0, 1) if self.batch_first else y, (h, c)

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


def _reordered(state: State, order: Tensor | None) -> State:
    if order is None:
        return state
    return state[0].index_select(-2, order), state[1].index_select(-2, order)
