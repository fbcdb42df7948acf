"""Working on a model without changing it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def copy_with(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> Any:
    """A deep copy, in which every reference to a replaced module leads to its replacement."""
    memo: dict[int, Any] = {id(old): new for old, new in replacements.items()}
    for module in model.modules():
        for value in vars(module).values():
            # weight_norm and pruning leave computed weights, which deepcopy refuses.
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


@contextlib.contextmanager
def left_as_found(model: nn.Module) -> Iterator[None]:
    """Undoes what trial runs do to modes, buffers and random generators."""
    gpus = {tensor.get_device() for tensor in model.parameters() if tensor.is_cuda}
    with contextlib.ExitStack() as undo, torch.random.fork_rng(gpus), torch.inference_mode(False):
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield
