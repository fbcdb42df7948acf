"""Groups of neighbours along the last axis, as the rows of a matrix. TorchScript compiles this."""

from torch import Tensor
from torch.nn import functional


def as_rows(x: Tensor, size: int) -> Tensor:
    """-1 is the whole axis. A short last group is filled with zeros, which change no range."""
    if x.dim() == 0:
        raise ValueError("group_size needs a tensor with at least one axis")
    if size < 0 or size >= x.shape[-1] > 0:
        return x.flatten(0, -2) if x.dim() > 2 else x if x.dim() == 2 else x[None]
    missing = -x.shape[-1] % size
    return (functional.pad(x, (0, missing)) if missing else x).reshape(-1, size)


def shaped_as(rows: Tensor, x: Tensor, size: int) -> Tensor:
    missing = 0 if size < 0 or size >= x.shape[-1] else -x.shape[-1] % size
    if missing:
        rows = rows.reshape(-1, x.shape[-1] + missing)[:, :-missing].contiguous()
    return rows.reshape(x.shape)


def scaled(x: Tensor, scale: Tensor, size: int) -> Tensor:
    """Each group of `x` times its own entry along the last axis of `scale`."""
    if size < 0 or size >= x.shape[-1]:
        return x * scale
    return shaped_as(as_rows(x, size) * scale.reshape(-1, 1), x, size)
