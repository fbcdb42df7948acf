"""Layouts and packed bits, for the operators that walk their tensors in the order of memory."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad


def laid_out_as(tensor: Tensor, result: Tensor) -> Tensor:
    """`tensor` with the dense layout of `result`, copied only if it has another."""
    if (tensor.is_contiguous() and result.is_contiguous()) or tensor.stride() == result.stride():
        return tensor
    return torch.empty_like(result).copy_(tensor)


def gradient_for(grad: Tensor, result: Tensor) -> Tensor:
    """As `laid_out_as`, but the expanded gradient of a sum or a mean stays one value."""
    if grad.is_contiguous() and result.is_contiguous():
        return grad
    if grad.numel() and not any(grad.stride()):
        return grad.as_strided((1,), (1,))
    return laid_out_as(grad, result)


def memory_order(dense: Tensor) -> list[int]:
    """The axes of a dense tensor from the slowest to the fastest, or [] if it is contiguous."""
    if dense.is_contiguous():
        return []
    return sorted(range(dense.dim()), key=dense.stride, reverse=True)


def empty_in_order(like: Tensor, order: Sequence[int]) -> Tensor:
    if not order:
        return torch.empty_like(like, memory_format=torch.contiguous_format)
    return torch.empty_permuted(like.shape, list(order), dtype=like.dtype, device=like.device)


def empty_bits(x: Tensor) -> Tensor:
    return x.new_empty((x.numel() + 7) // 8, dtype=torch.uint8)


def with_bits(x: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    """An uninitialised result like `x`, and a bit for each element."""
    return torch.empty_like(x), empty_bits(x)


def check_bits(bits: Tensor, order: Sequence[int], grad: Tensor) -> None:
    expected = ((grad.numel() + 7) // 8,)
    if (bits.shape, bits.dtype, bits.device) != (expected, torch.uint8, grad.device):
        raise ValueError(
            f"bits must be uint8 of shape {expected} on {grad.device}, "
            f"got {bits.dtype} of shape {tuple(bits.shape)} on {bits.device}"
        )
    if order and sorted(order) != list(range(grad.dim())):
        raise ValueError(f"order must be empty or a permutation of the axes, got {list(order)}")


def _bit_values(device: torch.device) -> Tensor:
    return 2 ** torch.arange(8, dtype=torch.int32, device=device)


def pack_bits(mask: Tensor, like: Tensor) -> Tensor:
    """Eight elements of `mask` a byte, in the memory order that a result like `like` has."""
    order = [] if torch.onnx.is_in_onnx_export() else memory_order(torch.empty_like(like))
    flat = (mask.permute(order) if order else mask).reshape(-1).to(torch.int32)
    size = (flat.shape[0] + 7) // 8
    eights = pad(flat, (0, size * 8 - flat.shape[0])).reshape(size, 8)
    return (eights * _bit_values(mask.device)).sum(1).to(torch.uint8)


def unpack_bits(bits: Tensor, order: Sequence[int], like: Tensor) -> Tensor:
    order = order or range(like.dim())
    flat = (bits.unsqueeze(1) & _bit_values(bits.device) != 0).reshape(-1)[: like.numel()]
    permuted = flat.reshape([like.shape[axis] for axis in order])
    return permuted.permute([list(order).index(axis) for axis in range(like.dim())])
