"""Batch norms after convolutions. An export folds them, where it sees that it may.

Only there is it known that a norm's input is that convolution's result, and unchanged. Any other
path, reader or hook still gets the convolution's own result.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._core import compat
from ..._model.flow import Flow, Value

Affine = tuple[Tensor, Tensor]
_STATISTICS = ("running_mean", "running_var", "weight", "bias")


def affine_of(norm: Any) -> Affine:
    """The factor and the shift of each channel of a batch norm in eval mode."""
    factor = 1 / (norm.running_var.float() + getattr(norm, "eps", 1e-5)).sqrt()
    factor = factor if norm.weight is None else factor * norm.weight.detach().float()
    shift = -norm.running_mean.float() * factor
    return factor, shift if norm.bias is None else shift + norm.bias.detach().float()


class _Foldable(NamedTuple):
    """Rides on a convolution's result during an export."""

    again: Callable[[Affine], Tensor]
    input: Tensor
    versions: tuple[int | None, int | None]


def mark_foldable(y: Tensor, x: Tensor, again: Callable[[Affine], Tensor]) -> None:
    """`again` gives `y`, the convolution of `x`, with a factor and a shift on each channel."""
    if not torch.compiler.is_dynamo_compiling():
        vars(y)["foldable"] = _Foldable(again, x, (compat.version(x), compat.version(y)))


class FoldedNorm(nn.Module):
    """A batch norm with fixed statistics, and then any activation that it held.

    In a pickle of mylib 0.2 it has no statistics, since its convolution holds them.
    """

    def forward(self: Any, x: Tensor) -> Tensor:
        # A module's attributes are slow, and a mobile network has fifty of these.
        tensors = compat.buffers_of(self) | compat.parameters_of(self)
        if "running_var" in tensors or hasattr(self, "running_var"):
            found = getattr(x, "foldable", None)
            if found and found.versions == (compat.version(found.input), compat.version(x)):
                x = found.again(affine_of(self))
            else:
                mean, variance, *affine = [
                    tensors[n] if n in tensors else getattr(self, n) for n in _STATISTICS
                ]
                eps = getattr(self, "eps", 1e-5)
                x = functional.batch_norm(x, mean, variance, affine[0], affine[1], eps=eps)
        for child in compat.children_of(self).values():
            x = x if child is None else child(x)
        return x


def is_batch_norm(norm: Any, axes: int) -> bool:
    """Whether in eval mode it computes what a `FoldedNorm` would. Libraries have their own."""
    if not all(hasattr(norm, name) for name in _STATISTICS) or norm.running_var is None:
        return False
    mean, shape = norm.running_mean, (2, len(norm.running_mean), *[3] * (axes - 2))
    # Without drawing random numbers.
    x = torch.arange(torch.Size(shape).numel(), device=mean.device).sin().view(shape)
    x = (mean.view(-1, *[1] * (axes - 2)) + 3 * x).to(mean.dtype)
    try:
        expected, actual = FoldedNorm.forward(norm, x.clone()), norm.forward(x.clone())
    except Exception:  # It takes other arguments, or its children are no chain.
        return False
    allowed = max(1e-4, 8 * torch.finfo(x.dtype).eps) * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= allowed)


def norm_after(flow: Flow, value: Value) -> tuple[nn.Module, Value] | None:
    """The batch norm that alone reads `value`, and its result before any activation of its own."""
    norm: Any = value.users[0].modules[-1] if value.users and value.users[0].modules else None
    call = flow.once(norm)
    if not (call and call.input is value and all(op.modules[-1:] == (norm,) for op in value.users)):
        return None
    children: Any = [flow.once(child) for child in norm.children()]
    if None in children or not is_batch_norm(norm, len(value.shape)):
        return None
    results = [child.input for child in children] + [call.output]
    if any(child.output is not result for child, result in zip(children, results[1:], strict=True)):
        return None
    return (norm, results[0]) if len(norm.running_mean) == value.shape[1] else None
