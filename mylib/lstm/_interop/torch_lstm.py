"""Hands a plain float layer to torch's own operator: for oneDNN's bfloat16, and in traces."""

import contextlib
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import backend, compat
from ..._core.tracing import is_exporting_to_onnx, is_tracing
from .._ops.sequences import Result, State, zero_state
from ..weights import Weights


def may_hand_over(x: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and not is_exporting_to_onnx()
        and backend.current() == "auto"
        and x.numel() > 0
        and not compat.maybe_transformed()
        and not compat.in_forward_mode((x,))
    )


@functools.cache
def _multiplies_bfloat16() -> bool:
    """Whether the processor has instructions for that, and torch has oneDNN to use them."""
    with contextlib.suppress(OSError):
        flags = Path("/proc/cpuinfo").read_text().split()
        return torch.backends.mkldnn.is_available() and "avx512_bf16" in flags
    return False


def _casts_to_bfloat16(x: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype != torch.float64
        and torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.bfloat16
    )


def has_faster_bfloat16(x: Tensor, cell: nn.Module) -> bool:
    """Whether oneDNN would multiply in bf16, where the kernels widen to float32."""
    if not (x.is_cpu and x.dim() == 3 and (x.dtype == torch.bfloat16 or _casts_to_bfloat16(x))):
        return False
    return (
        may_hand_over(x)
        and not is_tracing()
        and _multiplies_bfloat16()
        and bool(torch.backends.mkldnn.enabled)
        and (_casts_to_bfloat16(x) or all(p.dtype == x.dtype for p in cell.parameters()))
    )


def _in_torch_order(cells: Sequence[Weights]) -> list[Tensor]:
    return [t for d in cells for t in (*d[:2], *d[3:], d.weight_hr) if t is not None]


def _hidden(directions: Sequence[Weights], x: Tensor, state: State | None, batch: Any) -> State:
    """One layer's state with an axis for its directions."""
    if state is None:
        h, c = zero_state(False, x, batch, directions[0])
        return torch.stack([h] * len(directions)), torch.stack([c] * len(directions))
    h, c = state if len(directions) == 2 else (state[0][None], state[1][None])
    return h.contiguous(), c.contiguous()


def layer(directions: Sequence[Weights], x: Tensor, state: State | None) -> Result:
    both = len(directions) == 2
    hidden, tensors = _hidden(directions, x, state, x.shape[1]), _in_torch_order(directions)
    if _casts_to_bfloat16(x):
        x, hidden, tensors = compat.map_tensors(Tensor.bfloat16, (x, hidden, tensors))
    # oneDNN keeps what its backward pass needs only when told to train.
    train = torch.is_grad_enabled()
    options = (len(tensors) >= 4 * len(directions), 1, 0.0, train, both)
    y, h, c = torch.lstm(x, hidden, tensors, *options, False)
    return y, (h, c) if both else (h[0], c[0])
