"""The buffers in which a FakeQuantize keeps its range: their sizes, dtypes and older forms."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._core import checks, compat, state
from .. import ranges
from ..ranges import Range
from .observers import OBSERVERS


def _from_first_format(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """mylib 0.1 had no `observed`, and marked an empty range as (inf, -inf)."""
    low, high = ranges.zero_if_empty((low, high))
    fraction = ranges.is_real(low, high).any().to(checks.accumulator(low.dtype))
    return low, high, torch.stack([fraction, -fraction])


class RangeBuffers(compat.Extensible):
    min_value: Tensor
    max_value: Tensor
    frozen: Tensor
    observed: Tensor  # See `ranges.debiased`.

    batches: Tensor  # How many the range averages. Only for the observers that clip.

    _sized = False
    # Whether the buffers were last seen to hold a whole range. It only lets an export, which cannot
    # read them, leave out the search for one.
    _had_range = False

    def _add_state(self: Any, size: int) -> None:
        wide = checks.accumulator(torch.get_default_dtype())
        self.register_buffer("min_value", torch.zeros(size, dtype=wide))
        self.register_buffer("max_value", torch.zeros(size, dtype=wide))
        self.register_buffer("frozen", torch.tensor([False]))
        self.register_buffer("observed", torch.zeros(2, dtype=wide))
        if OBSERVERS[self.observer].clips:
            self.register_buffer("batches", torch.zeros(1, dtype=wide))
        if self.learnable:
            # As a logarithm, so that no update can make the scale negative.
            self.log_gain: nn.Parameter | None = nn.Parameter(torch.zeros(size))
            self.zero_shift = None if self.symmetric else nn.Parameter(torch.zeros(size))

    def reset_parameters(self) -> None:
        """Forget the range and what was learned, and start observing. Sizes stay."""
        for tensor in (*self.buffers(), *self.parameters()):
            nn.init.zeros_(tensor)
        self._had_range = False

    def _stored(self) -> Range:
        return ranges.debiased(self.min_value, self.max_value, self.observed)

    def _keep(self, new: Range) -> None:
        self.min_value.copy_(new[0])
        self.max_value.copy_(new[1])
        self.observed[:1].copy_(ranges.is_real(new[0], new[1]).any())
        self.observed[1:].copy_(-self.observed[:1])

    def _note_range(self) -> bool:
        low, high, whole = self.min_value, self.max_value, self.observed.tolist() == [1, -1]
        if whole and low.shape == (1,):  # As numbers, which saves a tenth of a small call.
            whole = min(low.item(), 0) < max(high.item(), 0)
        elif whole:
            whole = bool(ranges.is_real(low, high).all())
        if whole != self._had_range:
            self._had_range = whole
        return whole

    def _widen_for(self, extremes: Tensor) -> None:
        """The buffers follow the input's device. In half precision an average would stall."""
        low = self.min_value
        if low.device != extremes.device or low.element_size() < extremes.element_size():
            with torch.inference_mode(False):
                for name, buffer in list(self.named_buffers()):
                    dtype = extremes.dtype if buffer.is_floating_point() else buffer.dtype
                    setattr(self, name, buffer.to(extremes.device, dtype, copy=True))

    def _fit(self: Any, x: Tensor, channels: int, observes: bool) -> None:
        known = state.has_values(self.min_value) and ranges.is_real(*self._stored()).any()
        if self._sized or self.num_channels != 1 or known:
            raise ValueError(
                f"x of shape {tuple(x.shape)} has {channels} channels on axis {self.axis}, but "
                f"this module {'was made for' if self._sized else 'has observed'} "
                f"{self.num_channels}"
            )
        if observes:
            self._resize(channels)

    def _resize(self: Any, channels: int) -> None:
        if self.learnable and compat.maybe_in_ddp_forward():
            raise RuntimeError(
                "a learnable per-channel FakeQuantize sizes its parameters on its first batch, "
                "which is too late for DistributedDataParallel. Give it num_channels."
            )
        with torch.inference_mode(False):
            self.min_value = self.min_value.new_zeros(channels)
            self.max_value = self.max_value.new_zeros(channels)
            for parameter in self.parameters():
                # In place, so that an optimizer made earlier still holds it.
                parameter.data, parameter.grad = parameter.new_zeros(channels), None

    def train(self: Any, mode: bool = True) -> Any:
        # Loaders and averagers end with `eval()`, and an export or a further average may follow.
        holds = OBSERVERS[self.observer].holds_range
        if not mode and holds and state.has_values(self.min_value) and not self._note_range():
            with torch.inference_mode(self.min_value.is_inference()):
                self._keep(ranges.zero_if_empty(self._stored()))
            self._note_range()
        return super().train(mode)

    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        narrowed = result.is_floating_point() and result.element_size() < 4
        is_range = any(tensor is buffer for buffer in self.buffers())
        return tensor.to(result.device) if narrowed and is_range else result

    def _adapt_checkpoint(self: Any, state_dict: dict[str, Any], prefix: str) -> None:
        names = [prefix + name for name in ("min_value", "max_value", "observed")]
        low, high, observed = map(state_dict.get, names)
        if not OBSERVERS[self.observer].holds_range or not (
            isinstance(low, Tensor) and isinstance(high, Tensor) and low.shape == high.shape
        ):
            return
        unsized = self.axis is not None and not self._sized
        if unsized and low.dim() == 1 and low.shape != self.min_value.shape:
            self._resize(len(low))
        self._had_range = False
        if observed is None or (state.has_values(observed) and not observed.any()):
            state_dict.update(zip(names, _from_first_format(low, high), strict=True))
        if all(state.has_values(state_dict[name]) for name in names):
            whole = state_dict[names[2]].tolist() == [1, -1] and ranges.is_real(low, high).all()
            self._had_range = bool(whole)

    def __setstate__(self: Any, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        if OBSERVERS[self.observer].holds_range and not hasattr(self, "observed"):
            self.register_buffer("observed", None)
            self.min_value, self.max_value, self.observed = _from_first_format(
                self.min_value, self.max_value
            )
            self._had_range = state.has_values(self.min_value) and self._note_range()
