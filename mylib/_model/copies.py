"""Working on a model without changing it."""

import contextlib
import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from .inputs import tensors_in


def copy_with(
    model: nn.Module, replacements: Mapping[Any, nn.Module], shared: Iterable[Tensor] = ()
) -> Any:
    """A deep copy, in which every reference to a replaced module leads to its replacement.

    The copies of the `shared` parameters and buffers use the same memory.
    """
    memo: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    for tensor in shared:
        is_parameter, alias = isinstance(tensor, nn.Parameter), tensor.detach()
        memo[id(tensor)] = nn.Parameter(alias, tensor.requires_grad) if is_parameter else alias
    for module in model.modules():
        # weight_norm leaves a computed weight, and a stream its state. deepcopy refuses those.
        for value in tensors_in(vars(module)):
            if not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


@contextlib.contextmanager
def keeping_random_state(model: nn.Module) -> Iterator[None]:
    tensors = *model.parameters(), *model.buffers()
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng({t.get_device() for t in tensors if t.is_cuda}))
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        yield


@contextlib.contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """Undoes what trial runs do to modes, buffers and random generators."""
    with contextlib.ExitStack() as undo, keeping_random_state(model), torch.inference_mode(False):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield
