"""Cross-entropy in chunks of rows, so that the logits exist once.

torch's keeps their log-softmax, and its backward makes two more tensors of that size. Each row here
goes through the same operators as there, so the gradients have the same bits.
"""

import functools
import operator
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._core import compat
from ..norms.calls import Args
from .nodes import Kept
from .storages import StorageTracker, fills_storage, is_large, is_plain

_SMALLEST, _LEAST_CHUNKS = 2**16, 16
# In elements. On the CPU a chunk stays in the cache, and on a GPU it repays its launches.
_CHUNK, _GPU_CHUNK = 2**19, 2**24
_IGNORED = -100


def _row_losses(
    weight: Any, ignore_index: int, smooths: bool, dtype: torch.dtype, x: Tensor, target: Tensor
) -> tuple[Tensor, ...]:
    """The target's, and with smoothing the sum over all classes."""
    logs = x.to(dtype).log_softmax(1)
    own = functional.nll_loss(logs, target, weight, ignore_index=ignore_index, reduction="none")
    return (own, -(logs if weight is None else logs * weight).sum(1)) if smooths else (own,)


def _chunks(x: Tensor) -> list[slice]:
    size = min(_CHUNK if x.is_cpu else _GPU_CHUNK, x.numel() // _LEAST_CHUNKS)
    step = max(size // x.size(1), 2)
    return [slice(start, start + step) for start in range(0, len(x), step)]


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, losses: Any, owner: list[Any]) -> Any:
        ctx.save_for_backward(x, target)
        ctx.losses, ctx.owner = losses, owner
        parts = [losses(x[rows], target[rows]) for rows in _chunks(x)]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        with compat.without_autocast():
            return _gradient(ctx, grads), None, None, None


def _gradient(ctx: Any, grads: tuple[Tensor, ...]) -> Tensor:
    x, target = ctx.saved_tensors
    if torch.is_grad_enabled() or not all(map(compat.has_storage, grads)):  # Or they are batched.
        with torch.enable_grad():
            losses = ctx.losses(x, target)
        return torch.autograd.grad(losses, x, grads, create_graph=torch.is_grad_enabled())[0]
    kept = ctx.owner[0]() if ctx.owner else None
    x = kept.get() if type(kept) is Kept else x.detach()
    is_spare = type(kept) is _Narrowed or (type(kept) is Kept and compat.is_spare(x))
    result = x if is_spare else torch.empty_like(x)
    for rows in _chunks(x):
        with torch.enable_grad():
            losses = ctx.losses(part := x[rows].requires_grad_(), target[rows])
        result[rows] = torch.autograd.grad(losses, part, [each[rows] for each in grads])[0]
    return result


class _Narrowed:
    """Logits that were cast up from half precision lose nothing on the way back."""

    def __init__(self, tensor: Tensor, narrow: torch.dtype) -> None:
        self.tensor, self.dtype = tensor.detach().to(narrow), tensor.dtype

    def get(self) -> Tensor:
        return self.tensor.to(self.dtype)


def _rows(tracker: StorageTracker, x: Tensor, target: Tensor, losses: Any) -> Any:
    node, owner = tracker.node_of(x), list[Any]()
    if tracker.outer or node is None or not fills_storage(x):  # The user's hooks must get them.
        return _InChunks.apply(x, target, losses, owner)
    narrow = node.narrow

    def pack(tensor: Tensor) -> Any:
        # An alias of its own, so that whoever else holds the logits counts as another owner.
        kept = _Narrowed(tensor, narrow) if narrow and not owner else Kept(tensor.detach())
        owner.append(weakref.ref(kept))
        return kept

    with torch.autograd.graph.saved_tensors_hooks(pack, operator.methodcaller("get")):
        return _InChunks.apply(x, target, losses, owner)


def _total(values: Tensor, ignored: Tensor) -> Tensor:
    """Summed in the order in which `nll_loss` sums."""
    target = ignored * _IGNORED
    return functional.nll_loss(-values[:, None], target, ignore_index=_IGNORED, reduction="sum")


def _suits(x: Any, target: Any, options: dict[str, Any]) -> bool:
    if not (is_large(x) and x.dim() == 2 and x.numel() >= _SMALLEST and x.requires_grad):
        return False
    weight, is_indices = options["weight"], is_plain(target) and target.dtype is torch.int64
    return (
        is_indices
        and target.shape == x.shape[:1]
        and (x.element_size() >= 4 or torch.is_autocast_enabled(x.device.type))
        and (weight is None or (is_plain(weight) and not weight.requires_grad))
        and (weight is None or weight.shape == x.shape[1:])
        and options["size_average"] is options["reduce"] is None
        and options["reduction"] in ("none", "sum", "mean")
        and 0 <= options["label_smoothing"] <= 1
    )


def cross_entropy(tracker: StorageTracker, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
    if len(args) != 2 or not _suits(args[0], args[1], kwargs):
        return func(*args, **kwargs)
    (x, target), smoothing, reduction = args, kwargs["label_smoothing"], kwargs["reduction"]
    dtype, weight = torch.promote_types(x.dtype, torch.float32), kwargs["weight"]
    if weight is not None:
        weight = weight.to(dtype if compat.any_autocast() else weight.dtype, copy=True)
    losses = functools.partial(_row_losses, weight, kwargs["ignore_index"], smoothing > 0, dtype)
    tracker.recipes_used += 1
    with compat.without_autocast():
        loss, *others = _rows(tracker, x, target, losses)
        ignored = target == kwargs["ignore_index"]
        counts = (~ignored).to(dtype)
        counts = counts if weight is None else counts * weight[target.masked_fill(ignored, 0)]
        loss = loss if reduction == "none" else _total(loss, ignored)
        loss = loss / _total(counts, ignored) if reduction == "mean" else loss
        if not others:
            return loss
        spread = others[0].masked_fill(ignored, 0)
        spread = spread if reduction == "none" else spread.sum()
        spread = (
            spread / (counts if weight is None else counts[~ignored]).sum()
            if reduction == "mean"
            else spread
        )
        return (1 - smoothing) * loss + spread * (smoothing / x.size(1))
