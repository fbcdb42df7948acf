"""Autocast's copies of weights, which must keep their values when the weights are updated.

Backward makes such a copy again from the weight. So it is kept from the first backward pass for as
long as the graph is retained, and made early if an optimizer steps before that.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._core import compat
from .nodes import Kept, Node

_weights: weakref.WeakKeyDictionary[Node, Tensor] = weakref.WeakKeyDictionary()


def _is_fresh(node: Node) -> bool:
    """A stale one raises in backward, if there is one."""
    return node.recipe is not None and all(each.is_available(set()) for each in node.recipe.sources)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or not _weights:
        return
    updated = {weight for group in optimizer.param_groups for weight in group["params"]}
    with torch.no_grad(), compat.without_autocast():
        for node in [each for reference in _weights.keyrefs() if (each := reference())]:
            if node.waiting and _weights.get(node) in updated and _is_fresh(node):
                node.kept = node.kept or Kept(node.value({}))


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def note(node: Node, weight: Tensor) -> None:
    _watch_optimizers()
    node.is_weight_copy, _weights[node] = True, weight
