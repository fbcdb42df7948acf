"""Hands a plain float layer to torch's own LSTM operator, where that is the better route."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _backend
from .._tracing import is_exporting_to_onnx
from .sequences import Result, State, batch_of, zero_state
from .weights import Weights


def is_preferred(x: Tensor, projects: bool) -> bool:
    """ONNX has a node for it that takes any length, and on a GPU it is cuDNN."""
    if x.dim() == 3 and not projects and is_exporting_to_onnx():
        return True
    return (
        x.is_cuda
        and not torch.compiler.is_compiling()
        and _backend.current() == "auto"
        and torch.backends.cudnn.is_acceptable(x)
        and x.numel() > 0
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def _in_one_buffer(directions: Sequence[Weights]) -> list[Weights]:
    """As cuDNN keeps them: matrices, then biases. Given any other layout, it warns at each call."""
    matrices = [matrix for each in directions for matrix in each.matrices]
    gates = matrices[0].shape[0]
    biases = [
        b if b is not None else matrices[0].new_zeros(gates) for d in directions for b in d[3:]
    ]
    pieces = [tensor.flatten() for tensor in matrices + biases]
    flat = torch.cat(pieces).split([piece.numel() for piece in pieces])
    views = [piece.view_as(like) for piece, like in zip(flat, matrices + biases, strict=True)]
    matrix, bias = iter(views), iter(views[len(matrices) :])
    return [
        Weights._make(
            [*(m if m is None else next(matrix) for m in each[:3]), next(bias), next(bias)]
        )
        for each in directions
    ]


def layer(
    directions: Sequence[Weights], x: Tensor, state: State | None, batch_sizes: Sequence[int]
) -> Result:
    both, exporting = len(directions) == 2, is_exporting_to_onnx()
    if state is None:
        h, c = zero_state(x, batch_of(x, batch_sizes), directions[0])
        hidden = [torch.stack([part] * len(directions)) for part in (h, c)]
    else:
        hidden = [(part if both else part[None]).contiguous() for part in state]
    directions = directions if exporting else _in_one_buffer(directions)
    tensors = [t for d in directions for t in (*d[:2], *d[3:], d.weight_hr) if t is not None]
    # cuDNN keeps what its backward pass needs only when told to train.
    train = torch.is_grad_enabled() and not exporting
    options = (directions[0].bias_ih is not None, 1, 0.0, train, both)
    if batch_sizes:
        y, h, c = torch.lstm(x, torch.tensor(batch_sizes, device="cpu"), hidden, tensors, *options)
    else:
        y, h, c = torch.lstm(x, hidden, tensors, *options, False)
    return y, (h, c) if both else (h[0], c[0])
