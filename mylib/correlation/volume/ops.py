"""The volume lookup's operators and public function."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ..._core import checks
from ..._core.functions import unscriptable
from ..._core.operator import Operator
from ..._core.selfcheck import Normal
from ..local.geometry import MAX_LENGTH, MAX_RADIUS
from . import native, reference


def _check_rows(name: str, rows: Tensor, position: Tensor, depth: int, radius: int) -> None:
    checks.require_shape("position", position, (rows.shape[0], 1, *rows.shape[3:]))
    if position.dtype != checks.accumulator(rows.dtype):
        raise TypeError(f"position must be {checks.accumulator(rows.dtype)}, got {position.dtype}")
    checks.require_same_device(name, rows, "position", position)
    if not 0 < depth <= MAX_LENGTH:
        raise ValueError(f"the volume's depth must be from 1 to {MAX_LENGTH}, got {depth}")
    if not 0 <= radius <= MAX_RADIUS:
        raise ValueError(f"radius must be from 0 to {MAX_RADIUS}, got {radius}")


def _require_volume(name: str, volume: Tensor) -> None:
    checks.require_float(name, volume)
    if volume.dim() != 5:
        raise ValueError(f"{name} must be 5-D (B, G, D, H, W), got shape {tuple(volume.shape)}")


def _check(volume: Tensor, position: Tensor, radius: int) -> None:
    _require_volume("volume", volume)
    _check_rows("volume", volume, position, volume.shape[2], radius)


def _check_backward(grad: Tensor, position: Tensor, depth: int) -> None:
    _require_volume("grad", grad)
    if grad.shape[2] % 2 == 0:
        raise ValueError(f"grad must hold an odd number of rows, got shape {tuple(grad.shape)}")
    _check_rows("grad", grad, position, depth, grad.shape[2] // 2)


def _check_position_backward(grad: Tensor, volume: Tensor, position: Tensor) -> None:
    _require_volume("volume", volume)
    _check_backward(grad, position, volume.shape[2])
    checks.require_shape("grad", grad, (*volume.shape[:2], grad.shape[2], *volume.shape[3:]))
    checks.require_same_kind("volume", volume, "grad", grad)


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for shape, spread, radius in (((2, 3, 7, 2, 19), 4, 2), ((1, 2, 5, 3, 6), 0.3, 4)):
        # Never whole, where the gradient jumps.
        position = (checks.widened(normal(shape[0], 1, *shape[3:])) * spread).floor() + 3.3125
        yield normal(*shape), position, radius


def _with_grad(normal: Normal) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    for volume, position, radius in _samples(normal):
        yield normal(*native.with_depth(volume, 2 * radius + 1).shape), volume, position


def _save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(args[0] if ctx.needs_input_grad[1] else None, args[1])
    ctx.depth = args[0].shape[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    volume, position = ctx.saved_tensors
    return (
        _volume_backward(grad, position, ctx.depth) if ctx.needs_input_grad[0] else None,
        None if volume is None else _position_backward(grad, volume, position),
    )


_lookup = Operator(
    "volume_lookup(Tensor volume, Tensor position, int radius) -> Tensor",
    family="correlation",
    check=_check,
    allocate=lambda volume, position, radius: native.with_depth(volume, 2 * radius + 1),
    reference=reference.volume_lookup,
    native=native.volume_lookup,
    samples=_samples,
    save=_save,
    backward=_backward,
)

_volume_backward = Operator(
    "volume_lookup_backward(Tensor grad, Tensor position, SymInt depth) -> Tensor",
    family="correlation",
    check=_check_backward,
    allocate=lambda grad, position, depth: native.with_depth(grad, depth),
    reference=reference.volume_lookup_backward,
    native=native.volume_lookup_backward,
    samples=lambda normal: [(g, p, v.shape[2]) for g, v, p in _with_grad(normal)],
)

_position_backward = Operator(
    "volume_lookup_position_backward(Tensor grad, Tensor volume, Tensor position) -> Tensor",
    family="correlation",
    check=_check_position_backward,
    allocate=lambda grad, volume, position: position.new_empty(position.shape),
    reference=reference.volume_lookup_position_backward,
    native=native.volume_lookup_position_backward,
    samples=_with_grad,
)


@unscriptable
def volume_lookup(volume: Tensor, position: Tensor, radius: int) -> Tensor:
    """Read each pixel's window along the depth of a stored volume, as IGEV does.

    It interpolates linearly, with zeros outside. Gradients go to both tensors.

    Args:
        volume: (B, G, D, H, W).
        position: (B, 1, H, W), the window's centre along D.
        radius: The window runs from `position - radius` to `position + radius`.

    Returns:
        (B, G, 2 * radius + 1, H, W), in the volume's dtype.

    Raises:
        TypeError: If `volume` is no floating-point tensor, `position` no tensor or `radius` no int.
        ValueError: For other shapes, two devices, or a radius outside 0 to 128.

    Example:
        >>> volume = torch.tensor([10.0, 20.0, 30.0]).view(1, 1, 3, 1, 1)
        >>> volume_lookup(volume, torch.full((1, 1, 1, 1), 1.5), radius=1).flatten()
        tensor([15., 25., 15.])
    """
    checks.require_tensor("volume", volume)
    checks.require_tensor("position", position)
    position = position.to(checks.accumulator(volume.dtype))
    return _lookup(volume, position, checks.as_integer("radius", radius))
