"""Runs the volume lookup as native kernels."""

from torch import Tensor

from ..._build.loader import Kernels


def with_depth(like: Tensor, depth: int) -> Tensor:
    return like.new_empty(*like.shape[:2], depth, *like.shape[3:])


def _shape(volume: Tensor, window: Tensor) -> list[int]:
    return [*volume.shape[:3], volume.shape[3:].numel(), window.shape[2] // 2]


def volume_lookup(kernels: Kernels, volume: Tensor, position: Tensor, radius: int) -> Tensor:
    window = with_depth(volume, 2 * radius + 1)
    kernels.volume_lookup(
        volume.contiguous(), position.contiguous(), window, _shape(volume, window)
    )
    return window


def volume_lookup_backward(kernels: Kernels, grad: Tensor, position: Tensor, depth: int) -> Tensor:
    result = with_depth(grad, depth)
    kernels.volume_backward(grad.contiguous(), position.contiguous(), result, _shape(result, grad))
    return result


def volume_lookup_position_backward(
    kernels: Kernels, grad: Tensor, volume: Tensor, position: Tensor
) -> Tensor:
    result = position.new_empty(position.shape)
    tensors = grad.contiguous(), volume.contiguous(), position.contiguous()
    kernels.volume_position_backward(*tensors, result, _shape(volume, grad))
    return result
