"""The sampler in plain PyTorch: the definition, the fallback and the route to ONNX."""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._checks import widened
from .geometry import Axis, axes


def _shifts(y: Axis, x: Axis) -> Iterator[tuple[int, int]]:
    for i in range(y.patch):
        for j in range(x.patch):
            yield y.first_shift + i * y.patch_dilation, x.first_shift + j * x.patch_dilation


def _shifted(image: Tensor, down: int, across: int) -> Tensor:
    """image[..., y + down, x + across], with zero outside."""
    # Slice before padding, so that a shift far outside the image costs no memory.
    rows = slice(down, None) if down >= 0 else slice(None, down)
    columns = slice(across, None) if across >= 0 else slice(None, across)
    kept = image[..., rows, columns]
    height, width = image.shape[-2] - kept.shape[-2], image.shape[-1] - kept.shape[-1]
    sides = (0, width) if across >= 0 else (width, 0)
    return pad(kept, (*sides, 0, height) if down >= 0 else (*sides, height, 0))


def _tap(axis: Axis, tap: int, outputs: int) -> slice:
    start = tap * axis.dilation
    return slice(start, start + (outputs - 1) * axis.stride + 1, axis.stride)


def _box_sum(points: Tensor, y: Axis, x: Axis) -> Tensor:
    height, width = y.output_size(points.shape[-2]), x.output_size(points.shape[-1])
    if y.padding or x.padding:
        points = pad(points, (x.padding, x.padding, y.padding, y.padding))
    rows = reduce(torch.add, [points[..., _tap(y, u, height), :] for u in range(y.kernel)])
    return reduce(torch.add, [rows[..., _tap(x, v, width)] for v in range(x.kernel)])


def _spread(sums: Tensor, axis: Axis, size: int) -> Tensor:
    """The adjoint of a box sum along the last axis."""
    spaced = pad(sums.unsqueeze(-1), (0, axis.stride - 1)).flatten(-2)
    spaced = spaced[..., : (sums.shape[-1] - 1) * axis.stride + 1]
    rest = size + 2 * axis.padding - spaced.shape[-1]
    starts = [tap * axis.dilation for tap in range(axis.kernel)]
    padded = reduce(torch.add, [pad(spaced, (start, rest - start)) for start in starts])
    return padded[..., axis.padding : axis.padding + size]


def _box_sum_backward(sums: Tensor, y: Axis, x: Axis, image: Tensor) -> Tensor:
    return _spread(_spread(sums, x, image.shape[-1]).mT, y, image.shape[-2]).mT


def _used(image: Tensor, y: Axis, x: Axis) -> Tensor:
    """Which pixels of input1 some output reads, as an (H, W) mask."""
    ones = image.new_ones(y.output_size(image.shape[-2]), x.output_size(image.shape[-1]))
    return _box_sum_backward(ones, y, x, image) > 0


def sample(input1: Tensor, input2: Tensor, *parameters: Sequence[int]) -> Tensor:
    y, x = axes(parameters)
    first, second = widened(input1), widened(input2)
    inside = first.new_ones(first.shape[-2:])
    planes = []
    for shift in _shifts(y, x):
        products = (first * _shifted(second, *shift)).sum(1)
        # Masked as well as padded, because infinity times zero is NaN.
        planes.append(_box_sum(torch.where(_shifted(inside, *shift) > 0, products, 0.0), y, x))
    volume = torch.stack(planes, 1)
    shape = (volume.shape[0], y.patch, x.patch, volume.shape[2], volume.shape[3])
    return volume.reshape(shape).to(input1.dtype)


def sample_backward(
    grad: Tensor, other: Tensor, second: bool, *parameters: Sequence[int]
) -> Tensor:
    """The gradient of input1, given input2 as `other`; or with `second`, the reverse."""
    y, x = axes(parameters)
    source, result = widened(other), torch.zeros_like(widened(other))
    used = _used(source, y, x)
    inside = source.new_ones(source.shape[-2:])
    for plane, (down, across) in zip(grad.flatten(1, 2).unbind(1), _shifts(y, x), strict=True):
        weights = _box_sum_backward(widened(plane).unsqueeze(1), y, x, source)
        if second:
            term = _shifted(torch.where(used, weights * source, 0.0), -down, -across)
        else:
            paired = used & (_shifted(inside, down, across) > 0)
            term = torch.where(paired, weights * _shifted(source, down, across), 0.0)
        result = result + term
    return result.to(other.dtype)
