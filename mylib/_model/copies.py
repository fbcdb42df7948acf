"""Deep copies of a model."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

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
