"""The operator behind both norms.

`groups` is 0 for a batch norm. It returns the result, and the mean and the biased variance that it
used. Those are computed unless they are given, and take no gradient.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.operator import Operator
from ..._core.selfcheck import Normal
from . import native, reference
from .reference import ACTIVATIONS, statistics_shape


def check_vectors(x: Tensor, shape: tuple[int, ...], **vectors: Tensor | None) -> None:
    for name, vector in vectors.items():
        if vector is None:
            continue
        if not (vector.dtype is x.dtype and vector.shape == shape and vector.is_cpu and x.is_cpu):
            checks.require_float(name, vector)
            checks.require_shape(name, vector, shape)
            checks.require_same_device(name, vector, "x", x)


def _check(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    groups: int,
    eps: float,
    kind: str,
) -> None:
    checks.require_float("x", x)
    if x.dim() < 2:
        raise ValueError(f"x must have shape (N, C, ...), got {tuple(x.shape)}")
    channels = x.shape[1]
    if groups < 0 or (groups and channels % groups):
        raise ValueError(f"the number of groups must divide x's {channels} channels, got {groups}")
    check_vectors(x, (channels,), weight=weight, bias=bias)
    if (mean is None) != (variance is None):
        raise ValueError("mean and variance must be given together")
    if mean is not None:
        check_vectors(x, statistics_shape(x, groups), mean=mean, variance=variance)
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    if kind not in ACTIVATIONS:
        raise ValueError(f"kind must be one of {', '.join(ACTIVATIONS)}, got {kind!r}")


def _check_backward(grad: Tensor, x: Tensor, *rest: Any) -> None:
    weight, bias, mean, variance, _, groups, eps, kind = rest
    _check(x, weight, bias, mean, variance, groups, eps, kind)
    checks.require_alike("grad", grad, "x", x)


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    shapes = [(3, 6, 5, 7), (5, 6, 3), (2, 6, 3, 3)]
    for number, kind in enumerate(("swish", *(kind for kind in ACTIVATIONS if kind != "swish"))):
        x = 2 * normal(*shapes[number % 3]) + 1
        x = x.contiguous(memory_format=torch.channels_last) if number % 3 == 2 else x
        yield x, normal(6), normal(6), None, None, 3 * (number % 2), 1e-5, kind
    yield normal(7, 5), None, None, None, None, 0, 1e-3, "none"
    yield normal(2, 3, 37), normal(3), normal(3), normal(3), normal(3).abs(), 0, 0.1, "swish"
    # With its statistics given, as when `save_memory` makes the result again.
    x = normal(2, 6, 3, 5).contiguous(memory_format=torch.channels_last)
    yield x, normal(6), normal(6), normal(2, 3), normal(2, 3).abs(), 3, 0.1, "gelu"


def _backward_samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for args in _samples(normal):
        x, weight, bias, mean, _, *options = args
        statistics = reference.norm_act(*args)[1:]
        yield normal(*x.shape), x, weight, bias, *statistics, mean is not None, *options


def _save(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    x, weight, bias, mean, _, *options = args
    ctx.options = mean is not None, *options
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, weight, bias, *outputs[1:])


def gradients(
    grad: Tensor, saved: tuple[Any, ...], options: tuple[Any, ...]
) -> tuple[Tensor | None, ...]:
    """Of x, weight and bias, from those three and the statistics."""
    x, weight, bias, *statistics = saved
    fixed, groups = options[:2]
    if torch.is_grad_enabled() and not fixed:
        # A second derivative passes through the statistics too.
        statistics = list(reference.statistics(x, groups))
    grad_x, grad_weight, grad_bias = norm_act_backward(grad, x, weight, bias, *statistics, *options)
    return grad_x, None if weight is None else grad_weight, None if bias is None else grad_bias


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    return () if grad is None else gradients(grad, ctx.saved_tensors, ctx.options)


norm_act = Operator(
    "norm_act(Tensor x, Tensor? weight, Tensor? bias, Tensor? mean, Tensor? variance, int groups,"
    " float eps, str kind) -> (Tensor, Tensor, Tensor)",
    family="activations",
    check=_check,
    allocate=lambda x, *rest: native.with_two_vectors(x, statistics_shape(x, rest[4])),
    reference=reference.norm_act,
    native=native.norm_act,
    samples=_samples,
    save=_save,
    backward=_backward,
)

norm_act_backward: Operator = Operator(
    "norm_act_backward(Tensor grad, Tensor x, Tensor? weight, Tensor? bias, Tensor mean,"
    " Tensor variance, bool fixed, int groups, float eps, str kind) -> (Tensor, Tensor, Tensor)",
    family="activations",
    check=_check_backward,
    allocate=lambda grad, x, *rest: native.with_two_vectors(x, (x.shape[1],)),
    reference=reference.norm_act_backward,
    native=native.norm_act_backward,
    samples=_backward_samples,
)
