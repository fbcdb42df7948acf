"""Checks of the sizes, inputs and states that the modules are given."""

import operator
from typing import Any

from torch import Tensor, nn
from torch.fx import Proxy

from .._core.tracing import is_tracing
from ._ops.sequences import State


class ShapeError(ValueError, RuntimeError):
    """Bad input is a `ValueError` in mylib, and code written for `nn.LSTM` catches the other."""


class StateError(TypeError, RuntimeError):
    """A state of the wrong kind. `nn.LSTM` raises `RuntimeError` for that too."""


def checked_size(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)


def check_input(x: Any, features: int, dims: tuple[int, ...], forms: str) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, got {type(x).__name__}")
    if not (x.is_floating_point() or x.is_quantized):
        raise TypeError(f"the input must be floating point, got {x.dtype}")
    shape = x.shape
    if len(shape) not in dims or (not is_tracing() and shape[-1] != features):
        raise ShapeError(f"the input must be {forms.format(features)}, got shape {tuple(shape)}")


def checked_state(state: Any, *allowed: tuple[tuple[int, ...], tuple[int, ...]]) -> State:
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


def checked_gru_state(h: Any, shape: tuple[int, ...]) -> State:
    if not isinstance(h, Tensor) or not (h.is_floating_point() or h.is_quantized):
        found = getattr(h, "dtype", type(h).__name__)
        raise StateError(f"a GRU's hidden must be one floating-point tensor, got {found}")
    if not is_tracing() and h.shape != shape:
        raise ShapeError(f"hidden must have shape {shape}, got {tuple(h.shape)}")
    return h, h


def is_unset(state: Any) -> bool:
    return state is None or (
        isinstance(state, tuple | list) and len(state) == 2 and state[0] is state[1] is None
    )


def _either(value: Any, other_name: str, other: Any) -> Any:
    if other is not None and value is not None:
        raise TypeError(f"{other_name} repeats an argument that was given already")
    return value if other is None else other


def under_either_name(
    module: nn.Module, x: Any, hidden: Any, hx: Any, input: Any
) -> tuple[Any, Any]:
    """The input and the state, which may also be given under torch.nn's names for them."""
    if isinstance(x, Proxy) and isinstance(input, Proxy):
        as_fx_leaf(module, x, hidden)  # A module that is traced by itself gets all four.
    return _either(x, "input", input), _either(hidden, "hx", hx)


def as_fx_leaf(module: nn.Module, x: Any, hidden: Any) -> Any:
    """Records one call of the whole module, as torch.fx does for torch's own LSTMs."""
    tracer = x.tracer
    path = tracer.path_of_module(module)
    if not path:
        raise TypeError("torch.fx traces a model that holds a recurrent layer, not one by itself")
    return tracer.create_proxy("call_module", path, (x, hidden), {})
