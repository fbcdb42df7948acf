"""`batch_norm_act` and `group_norm_act`, with the arguments of torch's functions."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from ..._build.loader import Kernels
from ..._core import checks
from ..._core.functions import unscriptable
from ..._core.state import has_values
from ..._core.tracing import is_tracing
from ..ops import cpu_kernels
from . import native
from .ops import check_vectors, norm_act
from .reference import ACTIVATIONS

_TORCHS_NAMES = {"silu": "swish", "hardswish": "hard_swish", "hardsigmoid": "hard_sigmoid"}


class Normed(NamedTuple):
    """A norm's result, and what it takes to compute it again."""

    result: Tensor
    # x, weight and bias, and the mean and variance that were used.
    tensors: tuple[Any, ...]
    fixed: bool
    groups: int
    eps: float


def _kind(activation: str | None) -> str:
    kind = "none" if activation is None else activation
    if not isinstance(kind, str) or _TORCHS_NAMES.get(kind, kind) not in ACTIVATIONS:
        names = ", ".join(list(ACTIVATIONS)[1:])
        raise ValueError(f"activation must be None or one of {names}, got {activation!r}")
    return _TORCHS_NAMES.get(kind, kind)


def _run(kernels: Kernels | None, x: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Given kernels, it leaves the checks to them. Only the caller can then record a gradient."""
    if kernels and x.dim() > 1 and x.numel() and rest[5] >= 0:
        try:
            return native.norm_act(kernels, x, *rest)
        except ValueError:
            pass  # The operator says better what is wrong.
    return norm_act(x, *rest)


def _is_like(running: Tensor, mean: Tensor) -> bool:
    return type(running) is Tensor and running.dtype is mean.dtype and running.is_contiguous()


def _move(running: Tensor, target: Tensor, momentum: float) -> None:
    # As in torch, this counts as no change in place: an earlier call may have saved the buffer.
    running = running.data if has_values(running) else running.detach()
    running.copy_(running.to(target.dtype) * (1 - momentum) + target * momentum)


def _check_running(x: Tensor, mean: Any, variance: Any, training: bool, count: int) -> None:
    if (mean is None) != (variance is None):
        raise ValueError("running_mean and running_var must both be tensors, or both None")
    if mean is None and not training:
        raise ValueError("running_mean and running_var are needed unless training is true")
    if training and count == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {x.shape}"
        )
    if mean is not None:
        checks.require_tensor("running_mean", mean)
        checks.require_tensor("running_var", variance)
        check_vectors(x, (x.shape[1],), running_mean=mean, running_var=variance)


def batch_normed(
    kernels: Kernels | None,
    kind: str,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Normed:
    count, traced = 0, not kernels and is_tracing()
    if isinstance(input, Tensor) and input.dim() > 1:  # The operator refuses anything else.
        count = input.shape[0] * math.prod(input.shape[2:])
        if not traced:
            _check_running(input, running_mean, running_var, training, count)
    given = (None, None) if training else (running_mean, running_var)
    result, mean, variance = _run(kernels, input, weight, bias, *given, 0, eps, kind)
    if training and running_mean is not None and running_var is not None and (traced or count):
        running, unbiasing = (running_mean, running_var), count / (count - 1)
        kernels = kernels or cpu_kernels(mean, *running)
        if kernels and _is_like(running_mean, mean) and _is_like(running_var, mean):
            kernels.move_running(*running, mean, variance, momentum, unbiasing)
        else:
            _move(running_mean, mean, momentum)
            _move(running_var, variance * unbiasing, momentum)
    return Normed(result, (input, weight, bias, mean, variance), not training, 0, eps)


def group_normed(
    kernels: Kernels | None,
    kind: str,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Normed:
    groups = checks.as_integer("num_groups", num_groups)
    if groups < 1:
        raise ValueError(f"num_groups must be positive, got {groups}")
    result, mean, variance = _run(kernels, input, weight, bias, None, None, groups, eps, kind)
    return Normed(result, (input, weight, bias, mean, variance), False, groups, eps)


@unscriptable
def batch_norm_act(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    """`torch.nn.functional.batch_norm` and an activation, keeping only the input and statistics.

    Args:
        input: (N, C, ...), of any floating-point dtype.
        running_mean: (C,), or None in training. Training moves it in place, as torch does.
        running_var: Likewise. It moves towards the unbiased variance.
        weight: (C,) or None. It and the other vectors may differ from `input` in dtype.
        bias: (C,) or None.
        training: Whether to use the batch's statistics rather than the running ones.
        momentum: The fraction of the batch's statistics in the new running ones.
        eps: Added to the variance.
        activation: None, "relu", "relu6", "gelu", "gelu_tanh", "swish" (or "silu"), "mish",
            "hard_sigmoid", "hard_swish" or "hard_mish".

    Returns:
        A tensor of `input`'s shape and dtype, in channels_last if `input` is.

    Raises:
        ValueError: For a wrong shape, device or activation, or one value a channel in training.
        TypeError: For a tensor that is not floating point.

    Example:
        >>> x, mean, variance = torch.randn(8, 3, 5, 5), torch.zeros(3), torch.ones(3)
        >>> batch_norm_act(x, mean, variance, training=True, activation="silu").shape
        torch.Size([8, 3, 5, 5])
    """
    arguments = running_mean, running_var, weight, bias, training, momentum, eps
    return batch_normed(None, _kind(activation), input, *arguments).result


@unscriptable
def group_norm_act(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str | None = None,
) -> Tensor:
    """`torch.nn.functional.group_norm` and an activation, keeping only the input and statistics.

    Args:
        input: (N, C, ...), of any floating-point dtype.
        num_groups: Must divide C.
        weight: (C,) or None. It and `bias` may differ from `input` in dtype.
        bias: (C,) or None.
        eps: Added to the variance.
        activation: As for `batch_norm_act`.

    Returns:
        A tensor of `input`'s shape and dtype, in channels_last if `input` is.

    Raises:
        ValueError: For a wrong shape, device, number of groups or activation.
        TypeError: For a tensor that is not floating point.

    Example:
        >>> group_norm_act(torch.randn(2, 6, 5, 5), 3, activation="gelu").shape
        torch.Size([2, 6, 5, 5])
    """
    return group_normed(None, _kind(activation), input, num_groups, weight, bias, eps).result
