"""Between planar and channels_last maps. On the CPU, several times quicker than torch's copy."""

from torch import Tensor

from .._build.loader import Kernels


def planar(kernels: Kernels, maps: Tensor) -> Tensor:
    """(B, C, *S), contiguous."""
    if maps.is_contiguous():
        return maps
    last = maps.movedim(1, -1)
    if kernels.device != "cpu" or not last.is_contiguous():
        return maps.contiguous()
    result = maps.new_empty(maps.shape)
    kernels.swap_axes(last, result, len(maps), maps.shape[2:].numel(), maps.shape[1])
    return result


def channels_last(kernels: Kernels, maps: Tensor) -> Tensor:
    """(B, C, *S) as a contiguous (B, *S, C)."""
    last = maps.movedim(1, -1)
    if kernels.device != "cpu" or last.is_contiguous() or not maps.is_contiguous():
        return last.contiguous()
    result = maps.new_empty(last.shape)
    kernels.swap_axes(maps, result, len(maps), maps.shape[1], maps.shape[2:].numel())
    return result
