"""Ways to get an operator's result again, where running it again would change state or cost more.

Their bits depend on kernels that torch is free to change. So each device checks them before use,
and where none is exact the tensor is simply kept.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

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


class _Call(NamedTuple):
    """Which of torch's batch norms ran, and how."""

    operator: Any
    eps: float
    uses_cudnn: bool

    def __call__(self, x: Tensor, weight: Any, bias: Any, *running: Any) -> Tensor:
        arguments = x, weight, bias, *running, True, 0.1, self.eps
        if self.operator is torch.batch_norm:
            return torch.batch_norm(*arguments, self.uses_cudnn)
        return self.operator(*arguments)[0]


def _from_scratch(call: _Call, x: Tensor, weight: Any, bias: Any, *_: Tensor) -> Tensor:
    """The same call, without the running statistics that it would move a second time."""
    return call(x, weight, bias, None, None)


def _passing_a_sample(call: _Call, x: Tensor, weight: Any, bias: Any) -> Iterator[Replay]:
    """The call itself is too weak a check: fresh weights of 1 and biases of 0 round nothing."""
    normal, channels = Normal(accumulator(x.dtype), x.device), 19
    sample = (3 * normal(5, channels, *(min(size, 7) for size in x.shape[2:])) + 1).to(x.dtype)
    if not x.is_contiguous() and x.dim() in _LAYOUTS:
        sample = sample.contiguous(memory_format=_LAYOUTS[x.dim()])
    gain, shift = (
        None if each is None else normal(channels).to(each.dtype) for each in (weight, bias)
    )
    like = next(each for each in (gain, shift, sample) if each is not None)
    given = sample, gain, shift
    expected = call(*given, *like.new_ones(2, channels))
    # A GPU picks its kernels by size, so only the very same call can be trusted there.
    if x.is_cpu and _is_usual(x, weight):
        statistics = torch.native_batch_norm(*given, None, None, True, 0.0, call.eps)[1:]
        if torch.equal(_from_statistics(*given, *statistics), expected):
            yield _from_statistics
    if torch.equal(_from_scratch(call, *given), expected):
        yield functools.partial(_from_scratch, call)


def _is_usual(x: Tensor, weight: Any) -> bool:
    """Whether x is dense, and the statistics have the dtype that the kernels compute in."""
    layout = _LAYOUTS.get(x.dim(), torch.contiguous_format)
    is_wide = (x if weight is None else weight).dtype is accumulator(x.dtype)
    return is_wide and (x.is_contiguous() or x.is_contiguous(memory_format=layout))


def batch_norm(operator: Any, eps: float, result: Tensor, *arguments: Any) -> Replay | None:
    """For a batch norm in training. Its `arguments` are x, weight, bias, mean and 1 / deviation."""
    x, weight, bias = arguments[:3]
    call = _Call(operator, eps, not x.is_cpu and torch.backends.cudnn.enabled)
    dtypes = [None if each is None else each.dtype for each in arguments]
    is_flat = x.numel() == x.shape[0] * x.shape[1]
    key = call, x.device, x.dim(), x.is_contiguous(), _is_usual(x, weight), is_flat, *dtypes
    if key not in _verdicts and not _cannot_check(x):
        with torch.no_grad(), compat.without_autocast():
            if result.isnan().any():
                return None
            replays = _passing_a_sample(call, x, weight, bias)
            _verdicts[key] = next((r for r in replays if torch.equal(r(*arguments), result)), None)
    return _verdicts.get(key)


def _masked(scale: float, x: Tensor, mask: Tensor) -> Tensor:
    return torch.ops.aten.native_dropout_backward(x, mask, scale)


def native_dropout(p: float, x: Tensor, result: Tensor, mask: Tensor) -> Replay | None:
    """It takes x and the mask. The check uses the call itself, so as to draw no random numbers."""
    key = "dropout", p, x.device, x.dtype
    if key not in _verdicts and not _cannot_check(x) and result.any() and result.isfinite().all():
        # CUDA rounds the fraction that it keeps before it divides.
        rounded = torch.tensor(1 - p, dtype=accumulator(x.dtype), device="cpu").item()
        replays = [functools.partial(_masked, 1 / fraction) for fraction in (1 - p, rounded)]
        replays = replays if x.is_cpu else replays[::-1]
        _verdicts[key] = next((r for r in replays if torch.equal(r(x, mask), result)), None)
    return _verdicts.get(key)
