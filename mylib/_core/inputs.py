"""A model's inputs, as users give them: a tensor, a tuple or list of arguments, or keywords."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.utils.rnn import PackedSequence

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def as_arguments(model: nn.Module, inputs: Any) -> Arguments:
    """`inputs` as (args, kwargs). A dict is one argument if `model` takes it only in that way."""
    if isinstance(inputs, Mapping):
        as_keywords = _accepts(model, (), inputs) or not _accepts(model, (inputs,), {})
        return ((), dict(inputs)) if as_keywords else ((inputs,), {})
    if isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence):
        return tuple(inputs), {}
    return (inputs,), {}


def _accepts(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True
