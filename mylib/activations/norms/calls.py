"""Recognises the calls that a norm's input and output meet, as `__torch_function__` gets them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import ops
from ..overwrite import activate_in_place
from .functions import Normed, batch_normed, group_normed

Args = tuple[Any, ...]

NORMS: dict[Any, Callable[..., Normed]] = {
    functional.batch_norm: batch_normed,
    functional.group_norm: group_normed,
}

_PROPERTIES = "shape ndim dtype device layout requires_grad is_cpu is_cuda is_meta is_nested"
_METHODS = "size dim numel stride is_contiguous is_floating_point element_size __len__"
# These read no values.
METADATA_OPS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
}

_KINDS = {
    **dict.fromkeys((functional.relu, torch.relu, Tensor.relu), "relu"),
    functional.relu6: "relu6",
    functional.silu: "swish",
    functional.mish: "mish",
    functional.hardsigmoid: "hard_sigmoid",
    functional.hardswish: "hard_swish",
}


def activation_of(func: Any, args: Args, kwargs: dict[str, Any]) -> tuple[str, bool] | None:
    """Which activation a call applies to its first argument, and whether it does so in place."""
    in_place = bool(kwargs.get("inplace"))
    if func in _KINDS:
        return _KINDS[func], in_place
    if func is torch.relu_ or func is Tensor.relu_:
        return "relu", True
    if func is functional.hardtanh and (kwargs.get("min_val"), kwargs.get("max_val")) == (0, 6):
        return "relu6", in_place
    if func is functional.gelu and set(kwargs) <= {"approximate"}:
        kind = {"none": "gelu", "tanh": "gelu_tanh"}.get(kwargs.get("approximate", "none"))
        return None if kind is None else (kind, False)
    if func in (ops.activation.op, ops.with_bits.op, activate_in_place) and not kwargs:
        return args[1], func is activate_in_place
    return None


def returns_its_input(func: Any, x: Tensor, args: Args, kwargs: dict[str, Any]) -> bool:
    """Whether a call, whose first argument stands for x, is a cast or dropout that does nothing."""
    if func is functional.dropout or func is functional.dropout2d:
        return kwargs.get("p") == 0 or kwargs.get("training") is False
    if func is Tensor.contiguous:
        return x.is_contiguous(**kwargs) and len(args) == 1
    if func is Tensor.float:
        return x.dtype is torch.float32 and not kwargs
    is_cast = func is Tensor.to or func is Tensor.type
    return is_cast and len(args) == 2 and args[1] is x.dtype and not kwargs
