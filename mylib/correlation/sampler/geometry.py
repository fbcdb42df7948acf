"""The sampler's six parameters: reading them, checking them, and the sizes that follow."""

import contextlib
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, SupportsIndex

Pair = SupportsIndex | Iterable[SupportsIndex]

NAMES = ("kernel_size", "patch_size", "stride", "padding", "dilation", "dilation_patch")

MAX_VALUE = 1 << 24
MAX_REACH = 1 << 28
MAX_SHIFTS = 1 << 18


class Axis(NamedTuple):
    """The parameters along the height or along the width."""

    kernel: int
    patch: int
    stride: int
    padding: int
    dilation: int
    patch_dilation: int

    @property
    def first_shift(self) -> int:
        return -((self.patch - 1) // 2) * self.patch_dilation

    @property
    def kernel_extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def output_size(self, size: int) -> int:
        return (size + 2 * self.padding - self.kernel_extent) // self.stride + 1


def axes(parameters: Sequence[Sequence[int]]) -> tuple[Axis, Axis]:
    """The height's and the width's parameters, from the six pairs."""
    y, x = zip(*parameters, strict=True)
    return Axis(*y), Axis(*x)


def _integer(name: str, value: Any, whole: Any) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an int or a pair of ints, got {whole!r}")


def _pair(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, (tuple, list)) or getattr(value, "ndim", 0) > 0:
        return tuple([_integer(name, entry, value) for entry in value])
    return (_integer(name, value, value),) * 2


def as_pairs(*values: Pair) -> list[tuple[int, ...]]:
    """The six parameters as tuples of Python ints, for `check` to judge."""
    return [
        (value, value) if type(value) is int else _pair(name, value)
        for name, value in zip(NAMES, values, strict=True)
    ]


def check(parameters: Sequence[Sequence[int]]) -> None:
    for name, pair in zip(NAMES, parameters, strict=True):
        if len(pair) != 2:
            raise ValueError(f"{name} must be an int or a pair of ints, got {tuple(pair)}")
        low = 0 if name == "padding" else 1
        if not (low <= pair[0] <= MAX_VALUE and low <= pair[1] <= MAX_VALUE):
            raise ValueError(f"{name} must be from {low} to {MAX_VALUE}, got {tuple(pair)}")
    patch, dilation = parameters[1], parameters[5]
    if patch[0] * patch[1] > MAX_SHIFTS:
        raise ValueError(
            f"patch_size {tuple(patch)} asks for {patch[0] * patch[1]} shifts, "
            f"and the limit is {MAX_SHIFTS}"
        )
    if patch[0] * dilation[0] > MAX_REACH or patch[1] * dilation[1] > MAX_REACH:
        raise ValueError(
            f"patch_size {tuple(patch)} times dilation_patch {tuple(dilation)} "
            f"must be at most {MAX_REACH}"
        )


def output_shape(shape: Sequence[int], parameters: Sequence[Sequence[int]]) -> tuple[int, ...]:
    y, x = axes(parameters)
    height, width = y.output_size(shape[2]), x.output_size(shape[3])
    return (shape[0], y.patch, x.patch, height, width)


@functools.lru_cache(maxsize=1024)
def _checked_output_shape(shape: Sequence[int], *parameters: Sequence[int]) -> tuple[int, ...]:
    check(parameters)
    y, x = axes(parameters)
    padded = (shape[2] + 2 * y.padding, shape[3] + 2 * x.padding)
    if y.kernel_extent > padded[0] or x.kernel_extent > padded[1]:
        raise ValueError(
            f"kernel_size {(y.kernel, x.kernel)} with dilation {(y.dilation, x.dilation)} spans "
            f"{(y.kernel_extent, x.kernel_extent)}, which is larger than the padded image {padded}"
        )
    return output_shape(shape, parameters)


def checked_output_shape(
    shape: tuple[int, ...], parameters: Sequence[Sequence[int]]
) -> tuple[int, ...]:
    """As `output_shape`, after checking the parameters and that the kernel fits the image."""
    try:
        return _checked_output_shape(shape, *parameters)
    except TypeError:
        pass  # Lists and symbolic sizes have no hash.
    return _checked_output_shape.__wrapped__(shape, *parameters)


def stereo_shape(shape: Sequence[int], disparities: int, groups: int) -> tuple[int, ...]:
    return (shape[0], groups, disparities, *shape[2:])
