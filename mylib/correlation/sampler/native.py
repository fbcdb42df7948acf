"""Runs the sampler as native kernels: pixel products on a lattice, then a box sum over it."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._build.loader import Kernels
from ..._core.autotune.autotuner import allows_tf32
from ..._core.checks import widened
from ..relayout import planar
from .geometry import Axis, axes, stereo_shape
from .reference import grouped

# Products that wait for their box sum may always take this many elements.
_SMALL_VOLUME = 1 << 20
# Fixed, so that results do not depend on the model of GPU.
_BLOCKS_TO_FILL = 128
_FEWEST_CHANNELS = 12


class Lattice(NamedTuple):
    """The pixels of input1 that outputs read, and their shifts, as `Axis` in sampler.h."""

    origin: int
    step: int
    points: int
    first_shift: int
    shift_step: int
    shifts: int
    reversed: int = 0


class Box(NamedTuple):
    """As `BoxAxis` in sampler.h."""

    points: int
    sums: int
    first: int
    stride: int
    dilation: int
    taps: int

    def reads_every_point(self) -> bool:
        """A quick test that errs towards False."""
        if self.stride == 1:
            return self.dilation <= self.sums
        return self.dilation == 1 and self.stride <= self.taps


class Plan(NamedTuple):
    lattice: Lattice
    box: Box
    needs_box: bool
    phased: bool  # Whether a gradient's partial sums pass through its result.


def _plan(axis: Axis, size: int) -> Plan:
    outputs = axis.output_size(size)
    stride = axis.stride if outputs > 1 else 0
    dilation = axis.dilation if axis.kernel > 1 else 0
    step = math.gcd(stride, dilation) or 1
    origin = -axis.padding % step
    last = min(size - 1, (outputs - 1) * stride + axis.kernel_extent - 1 - axis.padding)
    points = max(0, (last - origin) // step + 1)
    first = (-axis.padding - origin) // step
    return Plan(
        Lattice(origin, step, points, axis.first_shift, axis.patch_dilation, axis.patch),
        Box(points, outputs, first, stride // step or 1, dilation // step or 1, axis.kernel),
        needs_box=axis.kernel > 1 or points != outputs,
        phased=axis.patch_dilation % step != 0,
    )


@functools.lru_cache(maxsize=1024)
def _cached_plans(height: int, width: int, *parameters: tuple[int, ...]) -> tuple[Plan, Plan]:
    y, x = axes(parameters)
    return _plan(y, height), _plan(x, width)


def _plans(image: Tensor, parameters: Sequence[Sequence[int]]) -> tuple[Plan, Plan]:
    _, _, height, width = image.shape
    return _cached_plans(height, width, *map(tuple, parameters))


def _pieces(
    image: Tensor, volume: Tensor, y: Lattice, x: Lattice
) -> Iterator[tuple[tuple[slice, ...], Lattice, Lattice]]:
    """Contiguous pieces of `volume` whose products take no more than the inputs and output do."""
    room = max(_SMALL_VOLUME, 2 * image.numel() + volume.numel()) // (y.points * x.points)
    counts = volume.shape[:3]
    sizes = [max(1, room // (y.shifts * x.shifts)), max(1, room // x.shifts), room]

    def part(lattice: Lattice, index: slice) -> Lattice:
        first = lattice.first_shift + index.start * lattice.shift_step
        return lattice._replace(first_shift=first, shifts=index.stop - index.start)

    slices = [
        [slice(start, min(start + size, count)) for start in range(0, count, size)]
        for count, size in zip(counts, sizes, strict=True)
    ]
    for images, rows, columns in itertools.product(*slices):
        yield (images, rows, columns), part(y, rows), part(x, columns)


def _windows_lie_apart(image: Tensor, parameters: Sequence[Sequence[int]]) -> bool:
    """Whether the CPU should multiply window by window, with lanes along the channels."""
    (height, width), _, (down, across) = parameters[:3]
    return image.shape[1] >= 8 and 1 < height * width <= down * across


def _as_laid_out(kernels: Kernels, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The CPU's kernels read channels last as they lie, which pays up to about 200 channels."""
    if first.is_contiguous() and second.is_contiguous():
        return first, second
    last = all(maps.is_contiguous(memory_format=torch.channels_last) for maps in (first, second))
    if last and kernels.device == "cpu" and first.shape[1] <= 200:
        return first, second
    return planar(kernels, first), planar(kernels, second)


def may_use_tf32(kernels: Kernels, image: Tensor) -> bool:
    """It holds widened half types exactly."""
    return kernels.device == "cuda" and (image.element_size() == 2 or allows_tf32())


def _channel_parts(image: Tensor, shape: tuple[int, ...]) -> int:
    """Into how many images to split the channels, where a small map would leave a GPU idle."""
    batch, down, across, height, width = shape
    channels = image.shape[1]
    if image.element_size() < 4:  # Its partial sums would be rounded.
        return 1
    # As products_forward.cu cuts the work.
    blocks = batch * math.ceil(height / 8) * math.ceil(width / 32) * math.ceil(down * across / 81)
    most = min(_BLOCKS_TO_FILL // blocks, channels // _FEWEST_CHANNELS)
    return next((parts for parts in range(most, 1, -1) if channels % parts == 0), 1)


def sample(kernels: Kernels, input1: Tensor, input2: Tensor, *parameters: Sequence[int]) -> Tensor:
    y, x = _plans(input1, parameters)
    shape = (input1.shape[0], y.lattice.shifts, x.lattice.shifts, y.box.sums, x.box.sums)
    if 0 in (input1.numel(), y.lattice.points, x.lattice.points):
        return input1.new_zeros(shape)
    if kernels.device == "cpu" and _windows_lie_apart(input1, parameters):
        volume, (down, across) = input1.new_empty(shape), axes(parameters)
        maps = _as_laid_out(kernels, input1, input2)
        kernels.windows(*maps, volume, (shape[3], *down), (shape[4], *across))
        return volume
    tf32 = may_use_tf32(kernels, input1)
    if not (y.needs_box or x.needs_box):
        if kernels.device == "cuda" and (parts := _channel_parts(input1, shape)) > 1:
            partial = input1.new_empty(shape[0], parts, *shape[1:])
            split = as_images(kernels, input1, parts), as_images(kernels, input2, parts)
            kernels.products(*split, partial, y.lattice, x.lattice, 1.0, tf32)
            return partial.sum(1)
        volume = input1.new_empty(*shape)
        maps = _as_laid_out(kernels, input1, input2)
        kernels.products(*maps, volume, y.lattice, x.lattice, 1.0, tf32)
        return volume
    first, second = _as_laid_out(kernels, widened(input1), widened(input2))
    volume = first.new_empty(shape)
    for index, rows, columns in _pieces(first, volume, y.lattice, x.lattice):
        sums, images = volume[index], index[0]
        planes = math.prod(sums.shape[:3])
        products = first.new_empty(planes, rows.points, columns.points)
        kernels.products(first[images], second[images], products, rows, columns, 1.0, tf32)
        kernels.box_sum(products, sums, planes, False, y.box, x.box)
    return volume.to(input1.dtype)


def sample_backward(
    kernels: Kernels, grad: Tensor, other: Tensor, second: bool, *parameters: Sequence[int]
) -> Tensor:
    y, x = _plans(other, parameters)
    if 0 in (other.numel(), y.lattice.points, x.lattice.points):
        return other.new_zeros(other.shape)

    def gather(weights: Tensor, source: Tensor, rows: Lattice, columns: Lattice) -> Tensor:
        result = torch.empty_like(source, memory_format=torch.contiguous_format)
        kernels.products_backward(weights, source, result, second, rows, columns, 1.0)
        return result

    if not (y.needs_box or x.needs_box):
        grad, other = grad.contiguous(), planar(kernels, other)
        if y.phased or x.phased:
            return gather(widened(grad), widened(other), y.lattice, x.lattice).to(other.dtype)
        return gather(grad, other, y.lattice, x.lattice)

    grad, source = widened(grad).contiguous(), planar(kernels, widened(other))
    # A point that no output reads has weight zero, which must not meet an infinity.
    unread = _unread_pixels(kernels, source, y, x)
    if second and unread is not None:
        source = source.masked_fill(unread, 0)
    parts: dict[int, Tensor] = {}
    for index, rows, columns in _pieces(source, grad, y.lattice, x.lattice):
        sums, images = grad[index], index[0]
        planes = math.prod(sums.shape[:3])
        weights = grad.new_empty(planes, rows.points, columns.points)
        kernels.box_sum(sums, weights, planes, True, y.box, x.box)
        part = gather(weights, source[images], rows, columns)
        parts[images.start] = part.add_(parts[images.start]) if images.start in parts else part
    result = torch.cat(list(parts.values())) if len(parts) > 1 else parts[0]
    if not second and unread is not None:
        result.masked_fill_(unread, 0)
    return result.to(other.dtype)


def _unread_pixels(kernels: Kernels, image: Tensor, y: Plan, x: Plan) -> Tensor | None:
    """An (H, W) mask of the lattice's points that lie between windows, if there can be any."""
    if y.box.reads_every_point() and x.box.reads_every_point():
        return None
    reads = image.new_empty(y.box.points, x.box.points)
    kernels.box_sum(image.new_ones(y.box.sums, x.box.sums), reads, 1, True, y.box, x.box)
    unread = image.new_zeros(image.shape[2:], dtype=torch.bool)
    lattice = unread[y.lattice.origin :: y.lattice.step, x.lattice.origin :: x.lattice.step]
    lattice[: y.box.points, : x.box.points] = reads == 0
    return unread


def as_images(kernels: Kernels, features: Tensor, groups: int) -> Tensor:
    """The stereo volume is the sampler's products, with each group as an image of its own."""
    return grouped(planar(kernels, features), groups).flatten(0, 1)


def _stereo_lattice(
    features: Tensor, disparities: int, groups: int
) -> tuple[Lattice, Lattice, float]:
    _, channels, height, width = features.shape
    columns = Lattice(0, 1, width, 1 - disparities, 1, disparities, reversed=1)
    return Lattice(0, 1, height, 0, 1, 1), columns, groups / channels


def stereo(kernels: Kernels, left: Tensor, right: Tensor, disparities: int, groups: int) -> Tensor:
    volume = left.new_empty(stereo_shape(left.shape, disparities, groups))
    if left.numel():
        images = as_images(kernels, left, groups), as_images(kernels, right, groups)
        kernels.products(*images, volume, *_stereo_lattice(left, disparities, groups), False)
    return volume


def stereo_backward(
    kernels: Kernels, grad: Tensor, other: Tensor, second: bool, disparities: int, groups: int
) -> Tensor:
    result = other.new_empty(other.shape)
    if other.numel():
        tensors = grad.contiguous(), as_images(kernels, other, groups), result
        kernels.products_backward(*tensors, second, *_stereo_lattice(other, disparities, groups))
    return result
