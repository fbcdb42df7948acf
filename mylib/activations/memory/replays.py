"""Ways to get an operator's result again, where running it again would change state or cost more.

Their bits depend on kernels that torch is free to change. So each device checks them before use,
and where none is exact the tensor is simply kept.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import compat
from ..._core.checks import accumulator
from ..._core.selfcheck import Normal

Replay = Callable[..., Tensor]

# Multiplying eight bytes of 0 or 1 by this gathers them in the highest byte.
_GATHER = 0x0102040810204080
_LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}

_verdicts: dict[tuple[Any, ...], Replay | None] = {}


def as_bits(mask: Tensor) -> Tensor:
    """A tensor of zeros and ones that fills its storage, at eight elements a byte."""
    count = mask.numel()
    flags = mask.new_empty(-(-count // 8) * 8, dtype=torch.uint8)
    flags[:count].copy_(mask.as_strided((count,), (1,)))
    flags[count:].zero_()
    return flags.view(torch.int64).mul_(_GATHER).bitwise_right_shift_(56).to(torch.uint8)


def from_bits(bits: Tensor, dtype: torch.dtype, shape: torch.Size, strides: Any) -> Tensor:
    numbers = torch.arange(256, device=bits.device)
    table = (numbers[:, None] >> numbers[:8] & 1).to(dtype)
    return table.index_select(0, bits.int()).as_strided(shape, strides)


def _cannot_check(tensor: Tensor) -> bool:
    return tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _from_statistics(x: Tensor, weight: Any, bias: Any, mean: Tensor, inverse: Tensor) -> Tensor:
    """One pass of the kernel for evaluation, which a variance of 1 makes round as training did."""
    scale = inverse if weight is None else inverse * weight
    return torch.native_batch_norm(x, scale, bias, mean, torch.ones_like(mean), False, 0.0, 0.0)[0]


def _normalised(operator: Any, eps: float, x: Tensor, weight: Any, bias: Any) -> Any:
    if operator is torch.batch_norm:
        return operator(x, weight, bias, None, None, True, 0.0, eps, torch.backends.cudnn.enabled)
    return operator(x, weight, bias, None, None, True, 0.0, eps)[0]


def _from_scratch(operator: Any, eps: float, x: Tensor, weight: Any, bias: Any, *_: Any) -> Tensor:
    return _normalised(operator, eps, x, weight, bias)


def _check_batch_norm(operator: Any, eps: float, *like: Any) -> Replay | None:
    x, weight, bias = like
    normal, channels = Normal(torch.float64, x.device), 19
    sample = (3 * normal(5, channels, *(min(size, 7) for size in x.shape[2:])) + 1).to(x.dtype)
    if not x.is_contiguous():
        sample = sample.contiguous(memory_format=_LAYOUTS[x.dim()])
    affine: Any = [
        None if each is None else normal(channels).to(each.dtype) for each in (weight, bias)
    ]
    again = functools.partial(_from_scratch, operator, eps)
    expected = again(sample, *affine)
    # A GPU picks its kernels by size, so only the very same call can be trusted there.
    if x.is_cpu:
        statistics = torch.native_batch_norm(sample, *affine, None, None, True, 0.0, eps)[1:]
        if torch.equal(_from_statistics(sample, *affine, *statistics), expected):
            return _from_statistics
    return again if torch.equal(again(sample, *affine), expected) else None


def batch_norm(operator: Any, eps: float, x: Tensor, weight: Any, bias: Any) -> Replay | None:
    """For a batch norm in training. It takes x, weight, bias, the mean and 1 / deviation."""
    layout = _LAYOUTS.get(x.dim(), torch.contiguous_format)
    has_parameters = weight is not None and weight.dtype is accumulator(x.dtype)
    is_usual = x.is_contiguous() or x.is_contiguous(memory_format=layout)
    if not is_usual or not (has_parameters or x.dtype is accumulator(x.dtype)):
        return functools.partial(_from_scratch, operator, eps)
    dtypes = [None if each is None else each.dtype for each in (x, weight, bias)]
    is_flat = x.numel() == x.shape[0] * x.shape[1]
    key = operator, eps, x.device, x.dim(), x.is_contiguous(), is_flat, *dtypes
    if key not in _verdicts and not _cannot_check(x):
        with torch.no_grad(), compat.without_autocast():
            _verdicts[key] = _check_batch_norm(operator, eps, x, weight, bias)
    return _verdicts.get(key)


def _masked(scale: float, x: Tensor, mask: Tensor) -> Tensor:
    return torch.ops.aten.native_dropout_backward(x, mask, scale)


def native_dropout(p: float, x: Tensor, result: Tensor, mask: Tensor) -> Replay | None:
    """It takes x and the mask. The check uses the call itself, so as to draw no random numbers."""
    key = "dropout", p, x.device, x.dtype
    if key not in _verdicts and not _cannot_check(x) and result.any() and result.isfinite().all():
        # CUDA rounds the share that it keeps before it divides.
        rounded = torch.tensor(1 - p, dtype=accumulator(x.dtype), device="cpu").item()
        replays = [functools.partial(_masked, 1 / share) for share in (1 - p, rounded)]
        replays = replays if x.is_cpu else replays[::-1]
        _verdicts[key] = next((r for r in replays if torch.equal(r(x, mask), result)), None)
    return _verdicts.get(key)
