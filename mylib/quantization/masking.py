"""The backward pass of every estimator whose gradient passes only where a saved bit is set."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from .. import _checks, _elementwise
from .._dispatch import Operator
from .._selfcheck import Normal
from . import native, reference


def _check(grad: Tensor, bits: Tensor, order: Sequence[int]) -> None:
    _checks.require_float("grad", grad)
    _elementwise.check_bits(bits, order, grad)


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    grad = normal(3, 5, 37)
    for order in ([], [2, 0, 1]):
        yield grad, _elementwise.pack_bits(normal(3, 5, 37) > 0, grad), order


def save_mask(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, Tensor]) -> None:
    ctx.order = _elementwise.memory_order(outputs[0])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(outputs[1])


def masked_backward(ctx: Any, grad: Tensor | None, _: None = None) -> tuple[Tensor | None, ...]:
    return (None if grad is None else _mask_backward(grad, *ctx.saved_tensors, ctx.order),)


_mask_backward = Operator(
    "mask_backward(Tensor grad, Tensor bits, int[] order) -> Tensor",
    family="quantization",
    check=_check,
    allocate=lambda grad, bits, order: _elementwise.empty_in_order(grad, order),
    reference=reference.mask_backward,
    native=native.mask_backward,
    samples=_samples,
)
