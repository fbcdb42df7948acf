"""The sampler and the stereo volume in plain PyTorch."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import widened
from .geometry import Axis, axes


def _shifts(axis: Axis) -> list[int]:
    return [axis.first_shift + i * axis.patch_dilation for i in range(axis.patch)]


def shifted(image: Tensor, dim: int, shifts: Sequence[int]) -> list[Tensor]:
    """For each shift, image[n + shift] along `dim` (-1 or -2), with zero outside."""
    size = image.shape[dim]
    if type(size) is int:  # A shift far outside the image need cost no memory.
        shifts = [max(-size, min(shift, size)) for shift in shifts]
    before, after = max(0, -min(shifts)), max(0, max(shifts))
    padded = pad(image, (before, after) if dim == -1 else (0, 0, before, after))
    windows = [slice(before + shift, shift - after or None) for shift in shifts]
    return [padded[..., each] if dim == -1 else padded[..., each, :] for each in windows]


def _tap(axis: Axis, tap: int, outputs: int) -> slice:
    start = tap * axis.dilation
    return slice(start, start + (outputs - 1) * axis.stride + 1, axis.stride)


def box_sum(points: Tensor, y: Axis, x: Axis) -> Tensor:
    height, width = y.output_size(points.shape[-2]), x.output_size(points.shape[-1])
    if y.padding or x.padding:
        points = pad(points, (x.padding, x.padding, y.padding, y.padding))
    rows = reduce(torch.add, [points[..., _tap(y, u, height), :] for u in range(y.kernel)])
    return reduce(torch.add, [rows[..., _tap(x, v, width)] for v in range(x.kernel)])


def _spread(sums: Tensor, axis: Axis, size: int) -> Tensor:
    """The adjoint of a box sum along the last axis."""
    spaced = sums
    if sums.shape[-1] > 1 and axis.stride > 1:
        spaced = pad(sums.unsqueeze(-1), (0, axis.stride - 1)).flatten(-2)[..., : 1 - axis.stride]
    rest = size + 2 * axis.padding - spaced.shape[-1]
    starts = [tap * axis.dilation for tap in range(axis.kernel)]
    padded = reduce(torch.add, [pad(spaced, (start, rest - start)) for start in starts])
    return padded[..., axis.padding : axis.padding + size]


def _box_sum_backward(sums: Tensor, y: Axis, x: Axis, image: Tensor) -> Tensor:
    return _spread(_spread(sums, x, image.shape[-1]).mT, y, image.shape[-2]).mT


def _paired(image: Tensor, y: Axis, x: Axis) -> tuple[Tensor, Tensor]:
    """Whether each shifted position is inside the image: (Ph, H, 1) and (Pw, 1, W)."""
    rows = shifted(image.new_ones(image.shape[-2], 1), -2, _shifts(y))
    columns = shifted(image.new_ones(1, image.shape[-1]), -1, _shifts(x))
    return torch.stack(rows) > 0, torch.stack(columns) > 0


def sample(input1: Tensor, input2: Tensor, *parameters: Sequence[int]) -> Tensor:
    y, x = axes(parameters)
    first, second = widened(input1), widened(input2)
    paired_rows, paired_columns = _paired(first, y, x)
    volume = []
    for i, rows in enumerate(shifted(second, -2, _shifts(y))):
        products = [(first * pixels).sum(1) for pixels in shifted(rows, -1, _shifts(x))]
        # Masked as well as padded, because infinity times zero is NaN.
        kept = torch.where(paired_rows[i] & paired_columns, torch.stack(products, 1), 0.0)
        volume.append(box_sum(kept, y, x))
    return torch.stack(volume, 1).to(input1.dtype)


def sample_backward(
    grad: Tensor, other: Tensor, second: bool, *parameters: Sequence[int]
) -> Tensor:
    """The gradient of input1, given input2 as `other`; or with `second`, the reverse."""
    y, x = axes(parameters)
    source = widened(other)
    paired_rows, paired_columns = _paired(source, y, x)
    read = _box_sum_backward(source.new_ones(grad.shape[-2:]), y, x, source) > 0
    result = torch.zeros_like(source)
    for i, down in enumerate(_shifts(y)):
        weights = _box_sum_backward(widened(grad[:, i]), y, x, source).unsqueeze(2).unbind(1)
        kept = read & paired_rows[i] & paired_columns
        if second:
            for j, across in enumerate(_shifts(x)):
                (term,) = shifted(torch.where(kept[j], weights[j] * source, 0.0), -1, [-across])
                result = result + shifted(term, -2, [-down])[0]
        else:
            (rows,) = shifted(source, -2, [down])
            for j, pixels in enumerate(shifted(rows, -1, _shifts(x))):
                result = result + torch.where(kept[j], weights[j] * pixels, 0.0)
    return result.to(other.dtype)


def grouped(features: Tensor, groups: int) -> Tensor:
    batch, channels, height, width = features.shape
    return features.reshape(batch, groups, channels // groups, height, width)


def _in_view(features: Tensor, disparities: int) -> Tensor:
    """(D, 1, W): where x >= d."""
    columns = torch.arange(features.shape[-1], device=features.device)
    return columns >= torch.arange(disparities, device=features.device).view(-1, 1, 1)


def stereo(left: Tensor, right: Tensor, disparities: int, groups: int) -> Tensor:
    first, second = (grouped(widened(each), groups) for each in (left, right))
    planes = [(first * moved).mean(2) for moved in shifted(second, -1, range(0, -disparities, -1))]
    return torch.where(_in_view(left, disparities), torch.stack(planes, 2), 0.0).to(left.dtype)


def stereo_backward(
    grad: Tensor, other: Tensor, second: bool, disparities: int, groups: int
) -> Tensor:
    source, paired = grouped(widened(other), groups), _in_view(other, disparities)
    total = torch.zeros_like(source)
    for d, weights in enumerate(widened(grad).unsqueeze(3).unbind(2)):
        if second:
            total = total + shifted(weights * source, -1, [d])[0]
        else:
            total = total + torch.where(paired[d], weights * shifted(source, -1, [-d])[0], 0.0)
    return (total / source.shape[2]).reshape(other.shape).to(other.dtype)
