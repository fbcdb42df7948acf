"""The operator that widens a pruned layer's output and adds its bias, and its backward."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.operator import Operator
from ..._core.selfcheck import Normal
from . import native, reference

# The wide shape, its channel axis, whether the narrow tensor is packed, and prune_bias.
_SAMPLES = (
    ((2, 11, 3, 7), 1, True, True),
    ((3, 5, 37), 2, True, False),
    ((70, 24), 1, False, True),
    ((5, 4, 6), 0, False, False),
    ((2, 6, 16), 1, True, False),
)


def _check_mask(name: str, tensor: Tensor, mask: Tensor, dim: int) -> None:
    checks.require_float(name, tensor)
    if mask.dtype != torch.bool or mask.dim() != 1:
        raise TypeError(f"mask must be a 1-D bool tensor, got {mask.dtype} {tuple(mask.shape)}")
    checks.require_same_device(name, tensor, "mask", mask)
    if not 0 <= dim < tensor.dim():
        raise ValueError(f"dim must be from 0 to {tensor.dim() - 1} for this {name}, got {dim}")


def _check(input: Tensor, mask: Tensor, bias: Tensor | None, dim: int, prune_bias: bool) -> None:
    _check_mask("input", input, mask, dim)
    if input.size(dim) > mask.size(0):
        raise ValueError(f"input has {input.size(dim)} channels, but mask only {mask.size(0)}")
    if bias is not None:
        checks.require_shape("bias", bias, (mask.size(0),))
        checks.require_same_kind("input", input, "bias", bias)


def _check_backward(grad: Tensor, mask: Tensor, dim: int, kept: int, prune_bias: bool) -> None:
    _check_mask("grad", grad, mask, dim)
    checks.require_shape("mask", mask, (grad.size(dim),))
    if not 0 <= kept <= mask.size(0):
        raise ValueError(f"kept must be from 0 to {mask.size(0)}, got {kept}")


def _backward_samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for shape, dim, packed, prune_bias in _SAMPLES:
        flags = [channel % 3 != 1 for channel in range(shape[dim])]
        mask = torch.tensor(flags, device=normal.device)
        yield normal(*shape), mask, dim, sum(flags) if packed else len(flags), prune_bias


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for wide, mask, dim, kept, prune_bias in _backward_samples(normal):
        bias = normal(len(mask)) if dim else None
        yield wide.narrow(dim, 0, kept).contiguous(), mask, bias, dim, prune_bias


def _save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    input, mask, _, dim, prune_bias = args
    ctx.save_for_backward(mask)
    ctx.options = (dim, input.size(dim), prune_bias)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_input, grad_bias = narrow_channels(grad, *ctx.saved_tensors, *ctx.options)
    return grad_input, None, grad_bias if ctx.needs_input_grad[2] else None


def _save_backward(ctx: Any, args: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    _, mask, dim, _, prune_bias = args
    ctx.save_for_backward(mask)
    ctx.options = (dim, prune_bias)


def _double_backward(ctx: Any, for_input: Tensor, for_bias: Tensor) -> tuple[Tensor | None, ...]:
    # The two operators are linear, and each is the transpose of the other.
    return (widen_channels(for_input, *ctx.saved_tensors, for_bias, *ctx.options),)


widen_channels = Operator(
    "widen_channels(Tensor input, Tensor mask, Tensor? bias, int dim, bool prune_bias) -> Tensor",
    family="pruning",
    check=_check,
    allocate=lambda input, mask, bias, dim, _: native.allocate(input, dim, mask.size(0)),
    reference=reference.widen_channels,
    native=native.widen_channels,
    samples=_samples,
    save=_save,
    backward=_backward,
)

narrow_channels = Operator(
    "narrow_channels(Tensor grad, Tensor mask, int dim, SymInt kept, bool prune_bias)"
    " -> (Tensor, Tensor)",
    family="pruning",
    check=_check_backward,
    allocate=lambda grad, mask, dim, kept, _: (
        native.allocate(grad, dim, kept),
        grad.new_empty(mask.shape),
    ),
    reference=reference.narrow_channels,
    native=native.narrow_channels,
    samples=_backward_samples,
    save=_save_backward,
    backward=_double_backward,
)
