"""An activation in place, for the sites where `swap_activations` replaces one that worked so."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function_unary

from .._core import backend, layouts
from .._core.operator import is_eager
from .._core.tracing import is_exporting, is_recording
from . import native, ops

_TORCHS = {
    "swish": functional.silu,
    "mish": functional.mish,
    "hard_sigmoid": functional.hardsigmoid,
    "hard_swish": functional.hardswish,
}


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or x.permute(layouts.memory_order(x)).is_contiguous()


def _write(x: Tensor, source: Tensor, kind: str, keeps_bits: bool) -> Tensor | None:
    """Sets x to the activation of `source`, which is x or a copy of it. Returns any bits."""
    kernels = ops.cpu_kernels(x)
    if kernels and _is_dense(x):
        return native.overwrite(kernels, x, source, kind, keeps_bits)
    result, bits = ops.with_bits(x, kind) if keeps_bits else (ops.activation(x, kind), None)
    x.copy_(result)
    return bits


class _Overwrite(torch.autograd.Function):
    """Backward keeps `before`, a copy of x, or without one the output and its bits."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, before: Tensor | None, kind: str, made: list[Any]) -> Tensor:
        ctx.mark_dirty(x)
        ctx.mylib_backend, ctx.from_output = backend.current(), before is None
        bits = _write(x, x if before is None else before, kind, ctx.from_output)
        if bits is None:
            ops.save_input(ctx, (before, kind), x)
        else:
            ops.save_output(ctx, (x, kind), (x, bits))
            made.append(ctx.watch)
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with backend.overridden(ctx.mylib_backend):
            if ctx.from_output:
                return *ops.backward_from_output(ctx, grad, None), None, None, None
            return *ops.backward_from_input(ctx, grad), None, None, None


def activate_in_place(x: Tensor, kind: str, save: ops.Save) -> Tensor:
    # Fused norms and `save_memory` would otherwise see a copy on either side of the operator.
    if not is_recording() and isinstance(x, Tensor) and has_torch_function_unary(x):
        return handle_torch_function(activate_in_place, (x,), x, kind, save)
    if not is_eager(x):
        # A compiler would keep more for backward after `copy_` than after torch's own function.
        if torch.compiler.is_dynamo_compiling() and not is_exporting() and kind in _TORCHS:
            return _TORCHS[kind](x, inplace=True)
        return x.copy_(ops.activate(x.clone(), kind))
    ops.activation.check(x, kind)
    if not (x.requires_grad and torch.is_grad_enabled()):
        torch.autograd.graph.increment_version(x)  # The kernel writes behind torch's back.
        _write(x, x, kind, False)
        return x
    watches: list[Any] = []
    # The bits follow the order of a dense tensor's memory.
    before = None if save == "output" and _is_dense(x) else x.clone()
    result = _Overwrite.apply(x, before, kind, watches)
    for watch in filter(None, watches):
        watch.restart()  # autograd counts this very change once forward has returned.
    return result
