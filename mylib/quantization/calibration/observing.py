"""Gathers ranges and means from calibration data. None depends on how the data was batched."""

import contextlib
import warnings
from collections import Counter, defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.table import listed
from ..._model.batches import Batches
from ..fake_quant.modules import FakeQuantize
from ..fake_quant.observers import OBSERVERS
from ..integer.products import Product
from ..models.layers import AwareConv, AwareEmbedding
from ..ops import finite_range
from .session import Session

# A histogram's bin is a float32's sign, exponent and first five digits, so it needs no range.
_DROPPED_BITS, _BINS = 18, 2**14
# The fractions of each extreme that are tried as an end of a range.
_FRACTIONS = [0.93**n for n in range(48)]
# The most values that an observer which clips gets to see.
_MOST_VALUES = 2**23


class _Histogram:
    def __init__(self) -> None:
        self.counts: Any = 0
        self.low = self.high = 0.0

    def add(self, x: Tensor) -> None:
        low, high = finite_range(x, None).flatten().tolist()
        self.low, self.high = min(self.low, low), max(self.high, high)
        bins = (x.float().flatten().view(torch.int32) >> _DROPPED_BITS).add_(_BINS // 2)
        self.counts = self.counts + torch.bincount(bins, minlength=_BINS).cpu()

    def best_range(self, steps: int) -> Tensor:
        """The two ends with the least squared error."""
        bins = self.counts.nonzero()[:, 0]
        middles = ((bins - _BINS // 2) << _DROPPED_BITS) + 2 ** (_DROPPED_BITS - 1)
        values = middles.int().view(torch.float32).double()
        counts, values = self.counts[bins][values.isfinite()].double(), values[values.isfinite()]
        values, fractions = values.clamp(self.low, self.high), values.new_tensor(_FRACTIONS)
        lows, highs = (
            self.low * fractions[: len(fractions) if self.low else 1],
            self.high * fractions,
        )
        below = (lows[:, None] - values).clamp(min=0).square() @ counts
        above = (values - highs[:, None]).clamp(min=0).square() @ counts
        # What is nearer to zero than a step's typical error loses only itself.
        typical = ((highs - lows[:, None]) / steps).square() / 12
        errors = (
            below[:, None] + above + torch.minimum(typical[..., None], values.square()) @ counts
        )
        low, high = divmod(int(errors.argmin()), len(highs))
        return torch.stack([lows[low], highs[high]]).float()


class Statistics:
    """Of a prepared model's activations in float. More batches may be added at any time."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._histograms: dict[Any, _Histogram] = defaultdict(_Histogram)
        self._sums: dict[Any, tuple[Any, int]] = {}
        # The multiply-adds of each layer, and the values that each layer and quantizer reads.
        self.products, self.values = Counter[nn.Module](), Counter[nn.Module]()

    def _see_activation(self, quantizer: nn.Module, args: tuple[Tensor, ...]) -> None:
        session, x = self._session, args[0]
        self.values[quantizer] += x.numel()
        if x.dim() == 3 and session.batch.real:
            axis = next((n for n in (1, 2) if session.real(quantizer, x, n) is not None), 1)
            x = session.rows(quantizer, x, axis)
        if x.numel() and x.is_floating_point():
            self._histograms[quantizer].add(x)

    def _see_product(self, layer: Any, product: Product) -> Tensor:
        y: Tensor = layer.compute(product)
        if isinstance(layer, AwareEmbedding):
            return y
        x, shape = product.input, layer.matrix().shape
        axis = 1 - len(shape)
        self.products[layer] += y.numel() * shape[1:].numel()
        self.values[layer] += x.numel() + y.numel()
        if self._session.batch.real or x.dim() <= -axis:
            x, axis = self._session.rows(layer, x, axis), -1
        others = [n for n in range(x.dim()) if n != axis % x.dim()]
        if not (total := x.sum(others, dtype=torch.float32).cpu().double()).isfinite().all():
            raise ValueError(f"calibration gives NaN or infinity at {self._session.paths[layer]}")
        # An output of a transposed convolution meets only some of its weights.
        if not (isinstance(layer, AwareConv) and layer.transposed):
            so_far, count = self._sums.get(layer, (0, 0))
            self._sums[layer] = so_far + total, count + x.numel() // len(total)
        return y

    def add(self, batches: Batches) -> None:
        session = self._session
        with contextlib.ExitStack() as undo:
            undo.enter_context(session.in_float())
            undo.enter_context(session.watching(session.layers, self._see_product))
            for quantizer in session.static:
                undo.enter_context(quantizer.register_forward_pre_hook(self._see_activation))
            session.run_all("observing ranges", batches)

    def apply(self, agree: bool) -> None:
        """With `agree`, all ranks take the widest range of any."""
        for layer, (total, count) in self._sums.items():
            layer.input_mean.copy_((total / max(count, 1)).to(layer.input_mean.dtype))
        for quantizer, histogram in self._histograms.items():
            ends = histogram.best_range(quantizer.quant_max)[:, None]
            _set_range(quantizer, ends.to(quantizer.min_value.device), agree)

    def warn_of_missed(self) -> None:
        _warn_of_missed(self._session, [q for q in self._session.static if q not in self.values])


def _set_range(quantizer: FakeQuantize, ends: Tensor, agree: bool) -> None:
    frozen = bool(quantizer.frozen)
    quantizer.set_range(ends, agree)
    quantizer.freeze(frozen)


def _warn_of_missed(session: Session, quantizers: list[Any]) -> None:
    if quantizers:
        names = listed([session.paths[each] for each in quantizers])
        warnings.warn(f"the batches never reach {names}", stacklevel=5)


class _Values:
    """What one of the user's own quantizers needs of its inputs, as (channels, values)."""

    def __init__(self) -> None:
        self.parts: list[Tensor] = []
        self.stride = 1

    def add(self, quantizer: FakeQuantize, x: Tensor) -> None:
        x, axis = quantizer.channels_of(x), quantizer.axis
        if not OBSERVERS[quantizer.observer].clips:
            self.parts.append(finite_range(x, axis).T)
            return
        rows = x.reshape(1, -1) if axis is None else x.movedim(axis, 0).unsqueeze(-1).flatten(1)
        self.parts.append(rows[:, :: self.stride].clone())
        if sum(part.numel() for part in self.parts) > _MOST_VALUES:
            # An odd stride does not fall into step with the channels of an image.
            self.parts, self.stride = [torch.cat(self.parts, 1)[:, ::3].clone()], 3 * self.stride


def calibrate_own(session: Session, quantizers: list[Any], batches: Batches) -> None:
    """The user's own quantizers take the range that they would find in all data at once."""
    seen: dict[Any, _Values] = defaultdict(_Values)

    def see(quantizer: Any, args: tuple[Tensor, ...]) -> None:
        if args[0].isnan().any():
            number, path = session.batch.number + 1, session.paths[quantizer]
            raise ValueError(f"batch {number} gives NaN at {path}")
        if args[0].numel():
            seen[quantizer].add(quantizer, args[0])

    with contextlib.ExitStack() as undo:
        undo.enter_context(session.without(session.paths))
        for quantizer in quantizers:
            undo.enter_context(quantizer.register_forward_pre_hook(see))
        session.run_all("observing ranges", batches)
    for quantizer, values in seen.items():
        if len({len(part) for part in values.parts}) > 1:
            raise ValueError(f"the batches give {session.paths[quantizer]} unequal channels")
        rows = torch.cat(values.parts, 1)
        if not rows.nan_to_num(0, 0, 0).any():
            raise ValueError(
                f"calibration gives {session.paths[quantizer]} only zeros, so no range"
            )
        _set_range(quantizer, quantizer.range_in(rows), agree=True)
    _warn_of_missed(session, [each for each in quantizers if each not in seen])
