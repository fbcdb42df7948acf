"""The operators of the sampler and of the stereo volume."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..._core import checks
from ..._core.autotune.autotuner import Candidate
from ..._core.functions import PublicFunction, unscriptable
from ..._core.operator import Operator
from ..._core.selfcheck import Normal
from . import bilinear, geometry, native, portable, reference
from .geometry import Pair

_PARAMETERS = ", ".join(f"int[] {name}" for name in geometry.NAMES)

_SAMPLES = (
    ((2, 5, 7, 37), (1, (3, 5), 1, 0, 1, 1)),
    ((1, 67, 9, 19), (1, (4, 3), 1, 0, 1, 2)),
    ((1, 3, 8, 35), (1, 3, 2, 0, 1, (1, 2))),
    ((2, 4, 7, 10), ((3, 2), (2, 3), (2, 1), (1, 2), (1, 2), 1)),
)
# PWC-Net's settings, also with split channels; FlowNetC's; and a row of shifts. Each patch arranges
# a CUDA block's warps anew. The last has channels enough for tensor cores, which take it in TF32.
_VARIANTS = (
    ((1, 37, 10, 35), (1, 9, 1, 0, 1, 1)),
    ((2, 26, 3, 5), (1, 9, 1, 0, 1, 1)),
    ((1, 5, 13, 22), (1, 21, 1, 0, 1, 2)),
    ((1, 5, 3, 45), (1, (1, 81), 1, 0, 1, 1)),
    ((1, 9, 6, 7), (2, (11, 10), 1, 0, 1, 1)),
)


def _check(input1: Tensor, input2: Tensor, *parameters: Sequence[int]) -> None:
    checks.require_alike("input1", input1, "input2", input2)
    checks.require_feature_map("input1 and input2", input1)
    geometry.checked_output_shape(input1.shape, parameters)


def _check_backward(grad: Tensor, other: Tensor, second: bool, *parameters: Sequence[int]) -> None:
    checks.require_feature_map("other", other)
    shape = geometry.checked_output_shape(other.shape, parameters)
    checks.require_same_kind("grad", grad, "other", other)
    checks.require_shape("grad", grad, shape)


def _allocate(input1: Tensor, input2: Tensor, *parameters: Sequence[int]) -> Tensor:
    return input1.new_empty(geometry.output_shape(input1.shape, parameters))


def _samples(normal: Normal, table: Any = _SAMPLES) -> Iterator[tuple[Any, ...]]:
    for shape, values in table:
        yield normal(*shape), normal(*shape), *geometry.as_pairs(*values)


def _backward_samples(normal: Normal, table: Any = _SAMPLES) -> Iterator[tuple[Any, ...]]:
    for image, _, *parameters in _samples(normal, table):
        grad = normal(*geometry.output_shape(image.shape, parameters))
        yield from ((grad, image, second, *parameters) for second in (False, True))


def _trials(normal: Normal) -> Iterator[tuple[Any, ...]]:
    """PWC-Net's coarsest, middle and finest levels, a training batch, and FlowNetC."""
    shapes = (1, 196, 7, 16), (1, 96, 28, 64), (1, 32, 112, 256), (8, 64, 48, 56)
    table = [(shape, (1, 9, 1, 0, 1, 1)) for shape in shapes]
    return _samples(normal, [*table, ((1, 256, 48, 64), (1, 21, 1, 0, 1, 2))])


def _size(input1: Tensor, input2: Tensor, *parameters: Sequence[int]) -> tuple[int, ...] | None:
    _, (down, across), stride, _, _, step = parameters
    if max(stride) > 1 or max(step) > 2:  # torch's route multiplies every pixel between them too.
        return None
    batch, channels, height, width = input1.shape
    return batch * height * width, channels, down * across


_sample = Operator(
    f"spatial_correlation(Tensor input1, Tensor input2, {_PARAMETERS}) -> Tensor",
    family="correlation",
    check=_check,
    allocate=_allocate,
    reference=reference.sample,
    portable=portable.sample,
    candidate=Candidate(_trials, _size, ("pixels", "channels", "shifts")),
    native=native.sample,
    samples=_samples,
    variants=partial(_samples, table=_VARIANTS),
    save=bilinear.save_inputs,
    backward=lambda ctx, grad: bilinear.backward(ctx, grad, _sample_backward),
    autocast=("input1", "input2"),
)

_sample_backward: Operator = Operator(
    f"spatial_correlation_backward(Tensor grad, Tensor other, bool second, {_PARAMETERS})"
    " -> Tensor",
    family="correlation",
    check=_check_backward,
    allocate=bilinear.allocate_gradient,
    reference=reference.sample_backward,
    native=native.sample_backward,
    samples=_backward_samples,
    variants=partial(_backward_samples, table=_VARIANTS),
    save=bilinear.save_backward_inputs,
    backward=lambda ctx, grad: bilinear.double_backward(ctx, grad, _sample, _sample_backward),
)


def _check_features(name: str, features: Tensor, disparities: int, groups: int) -> None:
    checks.require_feature_map(name, features)
    if not 1 <= disparities <= geometry.MAX_SHIFTS:
        raise ValueError(
            f"max_disparity must be from 1 to {geometry.MAX_SHIFTS}, got {disparities}"
        )
    if features.shape[1] == 0:
        raise ValueError(f"{name} must have channels to take a mean over, got 0")
    if groups < 1 or features.shape[1] % groups:
        raise ValueError(
            f"groups must divide the {features.shape[1]} channels evenly, got {groups}"
        )


def _check_stereo(left: Tensor, right: Tensor, disparities: int, groups: int) -> None:
    checks.require_alike("left", left, "right", right)
    _check_features("left and right", left, disparities, groups)


def _check_stereo_backward(grad: Tensor, other: Tensor, second: bool, *sizes: int) -> None:
    _check_features("other", other, *sizes)
    checks.require_same_kind("grad", grad, "other", other)
    checks.require_shape("grad", grad, geometry.stereo_shape(other.shape, *sizes))


_STEREO_SAMPLES = (((2, 6, 4, 37), (5, 2)), ((1, 5, 2, 9), (12, 1)))
_STEREO_VARIANTS = (((1, 16, 2, 53), (48, 2)),)  # GwcNet's disparities.


def _stereo_samples(normal: Normal, table: Any = _STEREO_SAMPLES) -> Iterator[tuple[Any, ...]]:
    for shape, sizes in table:
        yield normal(*shape), normal(*shape), *sizes


def _stereo_backward_samples(
    normal: Normal, table: Any = _STEREO_SAMPLES
) -> Iterator[tuple[Any, ...]]:
    for features, _, *sizes in _stereo_samples(normal, table):
        grad = normal(*geometry.stereo_shape(features.shape, *sizes))
        yield from ((grad, features, second, *sizes) for second in (False, True))


_STEREO_TRIALS = (((1, 32, 32, 64), (24, 1)), ((1, 96, 64, 128), (48, 8)))


def _stereo_size(left: Tensor, right: Tensor, disparities: int, groups: int) -> tuple[int, ...]:
    batch, channels, height, width = left.shape
    return batch * height * width, channels, disparities


stereo_volume = Operator(
    "stereo_cost_volume(Tensor left, Tensor right, int max_disparity, int groups) -> Tensor",
    family="correlation",
    check=_check_stereo,
    allocate=lambda left, right, *sizes: left.new_empty(geometry.stereo_shape(left.shape, *sizes)),
    reference=reference.stereo,
    portable=portable.stereo,
    candidate=Candidate(
        partial(_stereo_samples, table=_STEREO_TRIALS),
        _stereo_size,
        ("pixels", "channels", "shifts"),
    ),
    native=native.stereo,
    samples=_stereo_samples,
    variants=partial(_stereo_samples, table=_STEREO_VARIANTS),
    save=bilinear.save_inputs,
    backward=lambda ctx, grad: bilinear.backward(ctx, grad, _stereo_backward),
    autocast=("left", "right"),
)

_stereo_backward: Operator = Operator(
    "stereo_cost_volume_backward(Tensor grad, Tensor other, bool second, int max_disparity,"
    " int groups) -> Tensor",
    family="correlation",
    check=_check_stereo_backward,
    allocate=bilinear.allocate_gradient,
    reference=reference.stereo_backward,
    native=native.stereo_backward,
    samples=_stereo_backward_samples,
    variants=partial(_stereo_backward_samples, table=_STEREO_VARIANTS),
    save=bilinear.save_backward_inputs,
    backward=lambda ctx, grad: bilinear.double_backward(ctx, grad, stereo_volume, _stereo_backward),
)


@unscriptable
def spatial_correlation_sample(
    input1: Tensor,
    input2: Tensor,
    kernel_size: Pair = 1,
    patch_size: Pair = 1,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    dilation_patch: Pair = 1,
) -> Tensor:
    """Correlate each window of `input1` with shifted windows of `input2`, without normalising.

    Each parameter is an int or an (h, w) pair.

    Args:
        input1: (B, C, H, W) features.
        input2: (B, C, H, W) features, of the same dtype and device.
        kernel_size: The window that is summed over.
        patch_size: How many shifts are tried. Shift i is `(i - (patch_size - 1) // 2)` steps.
        stride: The distance between windows of `input1`.
        padding: How far windows may start outside the image. Terms outside it are left out.
        dilation: The distance between a window's pixels.
        dilation_patch: The length of one step of shift.

    Returns:
        (B, Ph, Pw, Oh, Ow), where Oh and Ow are what a convolution would give.

    Raises:
        TypeError: If the inputs are not floating-point tensors of one dtype, or a parameter holds
            anything but ints.
        ValueError: If the inputs differ in shape or device or are not 4-D, a parameter is out of
            range, or the window is larger than the padded image.

    Example:
        >>> first, second = torch.randn(2, 1, 16, 24, 32)
        >>> spatial_correlation_sample(first, second, patch_size=9).shape
        torch.Size([1, 9, 9, 24, 32])
    """
    pairs = geometry.as_pairs(kernel_size, patch_size, stride, padding, dilation, dilation_patch)
    return _sample(input1, input2, *pairs)


class SpatialCorrelationSamplerFunction(PublicFunction):
    """`apply` is `spatial_correlation_sample`: two (B, C, H, W) in, (B, Ph, Pw, Oh, Ow) out.

    It has that function's arguments and errors. A subclass may override either pass. `forward`
    saves both inputs, and keeps each parameter as a pair under its name.

    Example:
        >>> first, second = torch.randn(2, 1, 16, 24, 32)
        >>> SpatialCorrelationSamplerFunction.apply(first, second, 1, 5).shape
        torch.Size([1, 5, 5, 24, 32])
    """

    _plain = staticmethod(spatial_correlation_sample)

    @staticmethod
    def forward(
        ctx: Any,
        input1: Tensor,
        input2: Tensor,
        kernel_size: Pair = 1,
        patch_size: Pair = 1,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        dilation_patch: Pair = 1,
    ) -> Tensor:
        pairs = geometry.as_pairs(
            kernel_size, patch_size, stride, padding, dilation, dilation_patch
        )
        ctx.save_for_backward(input1, input2)
        for name, pair in zip(geometry.NAMES, pairs, strict=True):
            setattr(ctx, name, pair)
        return _sample(input1, input2, *pairs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        pairs = geometry.as_pairs(*[getattr(ctx, name) for name in geometry.NAMES])
        first, second = (each.to(grad_output.dtype) for each in ctx.saved_tensors)
        return (
            _sample_backward(grad_output, second, False, *pairs),
            _sample_backward(grad_output, first, True, *pairs),
            *[None] * (len(ctx.needs_input_grad) - 2),
        )
