"""Error-compensating rounding (GPTQ, arXiv 2210.17323), for convolutions and linear layers.

Inputs are correlated, so the weights still to be rounded can make up for the error of each one.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._model.batches import Batches, shuffled
from ..._model.moments import Moments, Window
from ..._model.solving import damped_factor
from .. import groups
from ..integer.choices import ROW
from ..integer.products import Product
from .session import Session

# The numbers in the covariances of one pass over the data: this many, or a fraction of the weights.
_LEAST_ROOM, _ROOM = 2**25, 0.25
_MOST_FEATURES = 2**14
# Neighbouring patches of an image say much the same, so a convolution gets a sample of them.
_PATCHES_PER_FEATURE, _LEAST_PATCHES = 6, 8192
_BLOCK = 64
# An input that was quiet in calibration may be busy later, so each counts partly as the average.
_MIX = 0.5
# The factors that are tried on a scale that just spans its weights.
_GAINS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.73, 0.66, 0.58, 0.5)


class _EnoughError(Exception):
    """Ends a run once it has passed all layers of interest."""


def _shape(layer: Any) -> tuple[int, int]:
    """Its groups, and the inputs of each."""
    return getattr(layer, "groups", 1), layer.matrix().shape[1:].numel()


def _inputs(session: Session, layer: Any, product: Product, y: Tensor, count: int) -> Tensor:
    """As (groups, rows, features). A convolution's are a sample, for one of `count` batches."""
    if layer.matrix().dim() == 2:
        return session.rows(layer, product.input, -1)[None].float()
    x, weight = product.input, layer.matrix()
    x, y = (x, y) if x.dim() == weight.dim() else (x[None], y[None])
    real = session.real(layer, y, 1)
    rows = (
        torch.arange(y[:, 0].numel(), device="cpu") if real is None else real.nonzero()[:, 0].cpu()
    )
    wanted = max(_PATCHES_PER_FEATURE * _shape(layer)[1], _LEAST_PATCHES) // count + 1
    order = shuffled(len(rows), session.batch.number)
    window = Window.of(product.options | {"weight": weight}, layer.transposed)
    patches = window.patches(x, tuple(y.shape[2:]), rows[order[:wanted]].to(x.device))
    return patches.float().unflatten(1, _shape(layer)).transpose(0, 1)


def _gather(
    session: Session, layers: list[Any], batches: Batches, doing: str
) -> dict[Any, Moments]:
    moments: dict[Any, Moments] = {}
    waiting: set[Any] = set()

    def see(layer: Any, product: Product) -> Tensor:
        y: Tensor = layer.compute(product)
        if y.numel():
            x = _inputs(session, layer, product, y, len(batches))
            if layer not in moments:
                moments[layer] = Moments(x.new_zeros(len(x), 1, x.shape[2]))
            moments[layer].add(x, x.new_ones(x.shape[1]))
        waiting.discard(layer)
        if not waiting and session.batch.number:
            raise _EnoughError
        calls.append(layer)
        return y

    calls: list[Any] = []
    with session.in_float(), session.watching(layers, see):
        for number in session.progress.over(doing, range(len(batches))):
            # A layer that runs again later needs the whole run.
            waiting = set(layers) | ({None} if len(calls) != len(set(calls)) else set())
            calls = calls[:0] if None not in waiting else calls
            with contextlib.suppress(_EnoughError):
                session.run(batches[number])
    return moments


def _best_gains(weight: Tensor, scale: Tensor, importance: Tensor, layer: Any) -> Tensor:
    """The factor on each scale with the least error, where `importance` weighs the columns.

    A negative one gives the extra negative integer to a group whose largest weight is positive.
    """
    size, quantizer = layer.precision().group_size, layer.weight_quantizer
    low, high = quantizer.quant_min, quantizer.quant_max
    rows, importance = (
        groups.as_rows(weight, size),
        groups.as_rows(importance.expand_as(weight), size),
    )
    scale = scale.reshape(-1, 1)
    largest = rows.gather(1, rows.abs().argmax(1, keepdim=True))
    start = largest / low if -low > high and size != ROW else largest.abs() / high
    start = torch.where(start == 0, scale, start)
    errors = []
    for gain in _GAINS:
        steps = rows / (start * gain)
        lost = steps.round().clamp_(low, high).sub_(steps).square_()
        errors.append(lost.mul_(importance).sum(1) * gain**2)
    gains = rows.new_tensor(_GAINS)[torch.stack(errors).argmin(0)]
    return (start[:, 0] * gains / scale[:, 0]).view(len(weight), -1)


def _rounded_in_turn(weight: Tensor, steps: Tensor, factor: Tensor, low: int, high: int) -> Tensor:
    """All are (groups, features, ...). From the last feature to the first, given x'x = L L'."""
    feedback = factor.div_(factor.diagonal(dim1=1, dim2=2)[:, None].clone()).mT
    wanted, values, lost = weight.clone(), torch.empty_like(weight), torch.empty_like(weight)
    for end in range(weight.shape[1], 0, -_BLOCK):
        start = max(end - _BLOCK, 0)
        for k in range(end - 1, start - 1, -1):
            value = (
                torch.div(wanted[:, k], steps[:, k], out=values[:, k]).round_().clamp_(low, high)
            )
            torch.addcmul(weight[:, k], value, steps[:, k], value=-1, out=lost[:, k])
            wanted[:, start:k].addcmul_(feedback[:, start:k, k, None], lost[:, None, k])
        wanted[:, :start].baddbmm_(feedback[:, :start, start:end], lost[:, start:end])
    return values


def _compensate(layer: Any, moments: Moments) -> None:
    choice, quantizer, (count, features) = layer.precision(), layer.weight_quantizer, _shape(layer)
    xx, weight = moments.products(), layer.matrix().detach().float().flatten(1)
    if not xx.isfinite().all():
        return
    energy = xx.diagonal(dim1=1, dim2=2)
    scale = layer.scales(weight)
    layer.scale_gain.fill_(1)
    if choice.weight_bits < 7:  # With more, clipping a weight costs more than it gains.
        importance = torch.lerp(energy, energy.mean(1, keepdim=True), _MIX / 5)
        importance = importance.repeat_interleave(len(weight) // count if count > 1 else 1, 0)
        layer.scale_gain.copy_(_best_gains(weight, scale, importance, layer))
    scale = scale * layer.scale_gain
    # The busiest inputs go first, while many others can still make up for them.
    order = energy.sum(0).argsort(stable=True)
    factor = damped_factor(xx[:, order[:, None], order], moments.rows, _MIX)
    steps = groups.scaled(torch.ones_like(weight), scale, choice.group_size)
    given, sizes = (t.view(count, -1, features).mT[:, order].contiguous() for t in (weight, steps))
    values = _rounded_in_turn(given, sizes, factor, quantizer.quant_min, quantizer.quant_max)
    values = values[:, order.argsort()].mT.reshape(weight.shape)
    nearest = groups.scaled(weight, 1 / scale, choice.group_size).round_()
    layer.rounding_shift.copy_((values - nearest).clamp_(-128, 127))
    layer.choose(choice._replace(is_compensated=True))


def _passes(layers: list[Any], room: float) -> Iterator[list[Any]]:
    some: list[Any] = []
    used = 0
    for layer in layers:
        count, features = _shape(layer)
        if some and used + count * features**2 > room:
            yield some
            some, used = [], 0
        some, used = [*some, layer], used + count * features**2
    yield from [some] * bool(some)


def compensate(session: Session, layers: list[Any], batches: Batches) -> None:
    """`layers` are in the order in which they run."""
    layers = [layer for layer in layers if _shape(layer)[1] <= _MOST_FEATURES]
    room = max(_ROOM * sum(layer.weight.numel() for layer in layers), _LEAST_ROOM)
    passes = list(_passes(layers, room))
    for number, some in enumerate(passes, 1):
        part = f"(pass {number} of {len(passes)})"
        moments = _gather(session, some, batches, f"measuring the layers' inputs {part}")
        for layer in session.progress.over(f"rounding weights {part}", list(moments)):
            _compensate(layer, moments.pop(layer))
