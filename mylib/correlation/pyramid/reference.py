"""The pyramid lookup in plain PyTorch. It gathers one row of taps at a time, in linear memory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.checks import widened
from ..grids import clamped
from . import layout
from .layout import BLOCK, Level


class _Windows:
    """Where every pixel's window lies at one level."""

    def __init__(self, coords: Tensor, index: int, level: Level, radius: int, planar: bool) -> None:
        self.level, self.radius, self.planar = level, radius, planar
        x, y = (widened(coords).flatten(2) / 2**index).unbind(1)
        self.left, self.fx = self._span(x, level.width)
        if planar:
            self.top, self.fy = self._span(y, level.height)
        else:
            pixels = torch.arange(x.shape[1], device=x.device)
            self.top = torch.div(pixels, coords.shape[3], rounding_mode="floor").expand_as(x)

    def _span(self, centre: Tensor, size: int) -> tuple[Tensor, Tensor]:
        # Beyond these bounds every tap is outside. NaN lands outside too, with a NaN fraction.
        centre, lost = clamped(centre, -self.radius - 2.0, size + self.radius + 1)
        whole = centre.detach().floor()
        return whole.long() - self.radius, (centre - whole + lost)[..., None, None]

    def rows(self, pyramid: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each row of taps: their index into `pyramid`, and (B, HW, taps) for being inside."""
        x = self.left.unsqueeze(2) + torch.arange(2 * self.radius + 2, device=pyramid.device)
        for row in range(2 * self.radius + 2 if self.planar else 1):
            y = self.top.unsqueeze(2) + row
            inside = (x >= 0) & (x < self.level.width) & (y >= 0) & (y < self.level.height)
            points = torch.where(inside, self.level.offset + y * self.level.width + x, 0).flatten(1)
            yield points[:, None, :, None].expand(-1, pyramid.shape[1], -1, BLOCK), inside

    def dots(self, first: Tensor, pyramid: Tensor) -> Tensor:
        """(B, HW, columns, rows)"""
        rows = [
            torch.where(inside, (first * _gather(pyramid, index, inside)).sum((1, 4)), 0.0)
            for index, inside in self.rows(pyramid)
        ]
        return torch.stack(rows, 3)

    def down(self, dots: Tensor) -> Tensor:
        return dots[..., :-1] * (1 - self.fy) + dots[..., 1:] * self.fy if self.planar else dots

    def across(self, dots: Tensor) -> Tensor:
        return dots[:, :, :-1] * (1 - self.fx) + dots[:, :, 1:] * self.fx

    def tap_gradients(self, grad: Tensor) -> Tensor:
        if self.planar:
            grad = pad(grad, (0, 1)) * (1 - self.fy) + pad(grad, (1, 0)) * self.fy
        return pad(grad, (0, 0, 0, 1)) * (1 - self.fx) + pad(grad, (0, 0, 1, 0)) * self.fx


def _gather(pyramid: Tensor, index: Tensor, inside: Tensor) -> Tensor:
    """(B, blocks, HW, taps, 16)"""
    shape = (pyramid.shape[0], pyramid.shape[1], inside.shape[1], inside.shape[2], BLOCK)
    return pyramid.gather(2, index).reshape(shape)


def _all_windows(coords: Tensor, num_levels: int, radius: int, planar: bool) -> Iterator[_Windows]:
    for index, level in enumerate(layout.levels(coords, num_levels, planar)):
        yield _Windows(coords, index, level, radius, planar)


def scale_of(first: Tensor) -> float:
    return max(int(first.shape[1]), 1) ** -0.5


def _features(first: Tensor) -> Tensor:
    return layout.blocked(widened(first)).unsqueeze(3)


def _by_level(grad: Tensor, num_levels: int, radius: int, planar: bool) -> tuple[Tensor, ...]:
    """(B, HW, x, y) for each level."""
    side = 2 * radius + 1
    by_pixel = widened(grad).flatten(2).transpose(1, 2)
    return by_pixel.unflatten(2, (num_levels, side, side if planar else 1)).unbind(2)


def lookup(first: Tensor, pyramid: Tensor, coords: Tensor, *sizes: Any) -> Tensor:
    features, points = _features(first), widened(pyramid)
    outputs = [
        each.down(each.across(each.dots(features, points))).flatten(2)
        for each in _all_windows(coords, *sizes)
    ]
    volume = torch.cat(outputs, 2).transpose(1, 2) * scale_of(first)
    return volume.reshape(layout.volume_shape(first, *sizes)).to(first.dtype)


def lookup_backward(
    grad: Tensor, first: Tensor, pyramid: Tensor, coords: Tensor, *sizes: Any
) -> tuple[Tensor, Tensor]:
    features, points = _features(first), widened(pyramid)
    grad_first, grad_pyramid = torch.zeros_like(features.squeeze(3)), torch.zeros_like(points)
    for each, own in zip(_all_windows(coords, *sizes), _by_level(grad, *sizes), strict=True):
        taps = (each.tap_gradients(own) * scale_of(first)).unbind(3)
        for weights, (index, inside) in zip(taps, each.rows(points), strict=True):
            weights, kept = weights[:, None, :, :, None], inside[:, None, :, :, None]
            terms = torch.where(kept, weights * _gather(points, index, inside), 0.0)
            grad_first = grad_first + terms.sum(3)
            terms = torch.where(kept, weights * features, 0.0).flatten(2, 3)
            grad_pyramid = grad_pyramid.scatter_add(2, index, terms)
    return layout.unblocked(grad_first, first).to(first.dtype), grad_pyramid.to(first.dtype)


def lookup_coords_backward(
    grad: Tensor, first: Tensor, pyramid: Tensor, coords: Tensor, *sizes: Any
) -> Tensor:
    features, points, slopes = _features(first), widened(pyramid), []
    pairs = zip(_all_windows(coords, *sizes), _by_level(grad, *sizes), strict=True)
    for index, (each, own) in enumerate(pairs):
        dots = each.dots(features, points)
        by_x = (own * each.down(dots.diff(dim=2))).sum((2, 3))
        by_y = (
            (own * each.across(dots.diff(dim=3))).sum((2, 3)) if each.planar else by_x.new_zeros(())
        )
        slopes.append(torch.stack([by_x, by_y.expand_as(by_x)], 1) / 2**index)
    return (torch.stack(slopes).sum(0) * scale_of(first)).reshape(coords.shape).to(coords.dtype)
