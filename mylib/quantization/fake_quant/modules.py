"""Fake quantization as a module, which observes its range."""

import operator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..._core import checks, compat, onnx, state
from ..._core.operator import PLAIN_TYPES, eager_kernels
from ..._core.tracing import is_exporting, is_exporting_to_onnx, is_recording, is_tracing
from .. import groups, ranges
from ..estimators import round_ste
from ..ops import dynamic_fake_quantize, fake_quantize, finite_range, observe_and_quantize
from ..ranges import Range
from . import qdq, replay, torch_ao
from .buffers import RangeBuffers
from .observers import OBSERVERS, Observer

_ABSENT: Any = {}
_STATE = operator.itemgetter("min_value", "max_value", "observed", "frozen")


def _is_exporting() -> bool:
    return is_exporting() or is_tracing()


def _has_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized()


class FakeQuantize(torch_ao.InQConfig, RangeBuffers):
    """Fake-quantizes to a range that it observes while training. The result has the input's shape.

    Args:
        bits: From 1 (2 if symmetric) to 16.
        symmetric: Use signed integers with zero point 0, rather than unsigned ones with an offset.
        axis: The axis whose channels each get their own range, or None for one range.
        learnable: Keep the first range that holds more than zero, and learn corrections to its
            scale and zero point.
        num_channels: The length of `axis`. Without it, per-channel state takes its size from the
            first batch or `load_state_dict`, which is too late for other loaders and for averages.
        observer: Where the range comes from. "average" is a moving average of the batches' minima
            and maxima, or an `nn.Parameter`'s present ones, and "minmax" the most extreme ones.
            "percentile" and "mse" average ranges that leave outliers out: a fixed fraction, or as
            many as give the least squared error.
            "dynamic" takes the range of each call and holds no state, which suits weights.
        group_size: Give every so many neighbours along the last axis a range of their own. -1 is
            the whole axis, so one range for each token. The groups then count as the channels.
        factory_kwargs: A `device`, as torch.ao passes it.

    Attributes:
        momentum: The fraction of each training batch's range in the moving average.
        percentile: What "percentile" keeps: 99.99 leaves 0.01% of the values out at each end.
        process_group: Under torch.distributed, the ranks that agree on the range; None for all.

    Raises:
        ValueError: For an option out of its range, or an input with another number of channels.

    Example:
        >>> FakeQuantize(bits=2)(torch.tensor([0.0, 0.9, 2.2, 3.0]))
        tensor([0., 1., 2., 3.])
    """

    __constants__ = ("momentum", "percentile", "observer", "group_size", "quantizing")
    __jit_ignored_attributes__ = ("scale", "zero_point", "num_channels")
    __jit_unused_properties__ = (
        __jit_ignored_attributes__ + torch_ao.InQConfig.__jit_unused_properties__
    )

    momentum = 0.01
    percentile = 99.99
    process_group = None
    observer = "average"
    group_size: int | None = None
    # Modes, as `training` is, so no checkpoint holds them.
    quantizing = True
    _observes_in_eval = False
    # A dynamic module's latest range, kept only where torch.ao will ask for it.
    _keeps_latest = False
    _latest: Range | None = None
    # It stays so when a mask, a replica or `functional_call` later hands over a plain tensor.
    _is_on_parameter = False

    def __init__(
        self,
        bits: int = 8,
        *,
        symmetric: bool = False,
        axis: int | None = None,
        learnable: bool = False,
        num_channels: int | None = None,
        observer: str = "average",
        group_size: int | None = None,
        factory_kwargs: dict[str, Any] | None = _ABSENT,
    ) -> None:
        super().__init__()
        if not isinstance(observer, str) or observer not in OBSERVERS:
            raise ValueError(f"observer must be one of {', '.join(OBSERVERS)}, got {observer!r}")
        if learnable and not OBSERVERS[observer].holds_range:
            raise ValueError('observer="dynamic" holds no range, so it cannot be learnable')
        if group_size is not None:
            self.group_size = checks.as_integer("group_size", group_size)
            if group_size < 1 and group_size != -1:
                raise ValueError(f"group_size must be at least 1, or -1, got {group_size}")
            axis = 0  # Of the matrix whose rows are the groups. They part every other axis anyway.
        self.observer = observer
        self.bits = checks.as_integer("bits", bits)
        if not 1 + symmetric <= bits <= 16:
            raise ValueError(f"bits must be from {1 + symmetric} to 16, got {bits}")
        self.symmetric = symmetric
        self.axis = None if axis is None else checks.as_integer("axis", axis)
        self.learnable = learnable
        self.quant_min = -(1 << (self.bits - 1)) if symmetric else 0
        self.quant_max = self.quant_min + (1 << self.bits) - 1
        size = 1 if num_channels is None else checks.as_integer("num_channels", num_channels)
        if size < 1 or (axis is None and size != 1):
            raise ValueError(f"num_channels must be at least 1 and needs an axis, got {size}")
        self._sized = num_channels is not None
        self.log_gain: nn.Parameter | None = None
        self.zero_shift: nn.Parameter | None = None
        if OBSERVERS[observer].holds_range:
            self._add_state(size)
        else:
            self._keeps_latest = factory_kwargs is not _ABSENT
        if factory_kwargs and factory_kwargs.get("device") is not None:
            self.to(factory_kwargs["device"])

    def freeze(self, frozen: bool = True) -> "FakeQuantize":
        """Stop observing, or with False start again. Learned corrections go on training."""
        if OBSERVERS[self.observer].holds_range:
            self.frozen.fill_(frozen)
        self._observes_in_eval = False
        return self

    def enable_observer(self, enabled: bool = True) -> "FakeQuantize":
        """Observe in eval mode too, and on past a learnable module's first batch. False freezes."""
        self.freeze(not enabled)._observes_in_eval = bool(enabled)
        return self

    def disable_observer(self) -> "FakeQuantize":
        return self.freeze()

    def enable_fake_quant(self, enabled: bool = True) -> "FakeQuantize":
        """With False, the module returns its input as it is, and may still observe it."""
        self.quantizing = bool(enabled)
        return self

    def disable_fake_quant(self) -> "FakeQuantize":
        return self.enable_fake_quant(False)

    @property
    def num_channels(self) -> int:
        """How many ranges the module holds."""
        return len(self._present()[0])

    @property
    def scale(self) -> Tensor:
        """The size of a step: (1,), or (channels,) with an axis."""
        return self._qparams(self._present())[0]

    @property
    def zero_point(self) -> Tensor:
        """The integer that stands for zero, as floats: (1,), or (channels,) with an axis."""
        return self._qparams(self._present())[1]

    def _present(self) -> Range:
        if OBSERVERS[self.observer].holds_range:
            return self._stored()
        if self._latest is None:
            raise AttributeError  # Any other error would escape `hasattr`, which tracing calls.
        return self._latest

    def __getattr__(self, name: str) -> Any:
        if name in self.__jit_ignored_attributes__ and not OBSERVERS[self.observer].holds_range:
            raise AttributeError(f'observer="dynamic" has no {name}: each call takes its own range')
        return super().__getattr__(name)

    def forward(self, x: Tensor) -> Tensor:
        # torch.jit.script compiles only the branch that it takes.
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if isinstance(x, nn.Parameter) and not self._is_on_parameter:
                self._is_on_parameter = True
            if self.group_size is None:
                return self._quantized(x)
            return self._in_groups(x, self.group_size)
        elif self.group_size is None:
            return self._scripted(x)
        else:
            rows = groups.as_rows(x, self.group_size)
            return groups.shaped_as(self._scripted(rows), x, self.group_size)

    def __prepare_scriptable__(self) -> "FakeQuantize":
        self._scripted_momentum = OBSERVERS[self.observer].momentum(self)
        return self

    def _scripted(self, x: Tensor) -> Tensor:
        quant_range = self.quant_min, self.quant_max
        if hasattr(self, "min_value"):
            extremes = torch.ops.mylib.finite_range(x.detach(), self.axis)
            if self.training and not bool(self.frozen):
                assert not hasattr(self, "batches"), "scripted, this observer must be frozen"
                self._keep(
                    ranges.moved(
                        self._stored(), (extremes[0], extremes[1]), self._scripted_momentum
                    )
                )
            scale, zero_point = self._qparams(
                ranges.otherwise(self._stored(), (extremes[0], extremes[1]))
            )
            arguments = scale.to(extremes.dtype), zero_point.to(extremes.dtype)
            y = torch.ops.mylib.fake_quantize(x, *arguments, *quant_range, self.axis)[0]
        else:
            y = torch.ops.mylib.dynamic_fake_quantize(x, *quant_range, self.axis)[0]
        return y if self.quantizing else x

    def _in_groups(self, x: Tensor, size: int) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        rows, quant_range = groups.as_rows(x, size), (self.quant_min, self.quant_max)
        blocked = self.quantizing and size > 0 and is_exporting_to_onnx() and onnx.has_opset(21)
        if blocked and qdq.can_express(x, *quant_range):
            scale, zero_point = (
                g.reshape(*x.shape[:-1], -1) for g in self._qparams(self._range_for(rows))
            )
            return qdq.round_trip(x, scale, zero_point, *quant_range, None, size)
        return groups.shaped_as(self._quantized(rows), x, size)

    def _quantized(self, x: Tensor) -> Tensor:
        quant_range, observer = (self.quant_min, self.quant_max), OBSERVERS[self.observer]
        follows = self._is_on_parameter and observer.follows_parameters and not self.learnable
        result = (
            self._fused(x, quant_range, observer) if observer.holds_range and not follows else None
        )
        if result is not None:
            return result
        as_nodes = is_exporting_to_onnx() and qdq.can_express(x, *quant_range)
        if not (observer.holds_range or (self._keeps_latest and not is_recording())):
            if not self.quantizing:
                return x
            if not as_nodes:
                return dynamic_fake_quantize(x, *quant_range, self.axis)[0]
            if self.axis is None and quant_range == (0, 255):
                return qdq.dequantize(*qdq.dynamic_quantize(x.float()), None).to(x.dtype)
        span = self._range_of_parameter(x) if follows else self._range_for(x)
        if not self.quantizing:
            return x
        run = qdq.round_trip if as_nodes else fake_quantize
        return run(x, *self._qparams(span), *quant_range, self.axis)

    def _fused(self, x: Tensor, quant_range: tuple[int, int], observer: Observer) -> Tensor | None:
        """The whole call as one kernel that changes the buffers, or None if that cannot be."""
        observes = self.training or self._observes_in_eval
        if self.learnable or not self.quantizing or (observes and observer.clips):
            return None
        if not (kernels := eager_kernels("quantization", x)):
            return None
        buffers = _STATE(compat.buffers_of(self))
        if not PLAIN_TYPES.issuperset(map(type, buffers)):
            return None
        if observes and (_has_ranks() or replay.may_be_repeated()):
            return None
        try:
            result, whole = observe_and_quantize(
                kernels,
                x,
                quant_range,
                self.axis,
                buffers,
                observes,
                observer.momentum(self),
            )
        except (ValueError, IndexError, NotImplementedError):
            return None  # The long way sizes or moves the buffers, or explains the fault.
        if whole >= 0 and whole != self._had_range:
            self._had_range = bool(whole)
        return result

    def _qparams(self, span: Range) -> Range:
        scale, zero_point = ranges.steps(span, self.quant_min, self.quant_max)
        if self.log_gain is not None:
            scale = scale * ranges.widened(self.log_gain).exp()
        if self.zero_shift is not None:
            zero_point = round_ste(zero_point + self.zero_shift)
        elif not self.symmetric:
            zero_point = zero_point.round()
        return ranges.bounded(scale, zero_point, self.quant_min, self.quant_max)

    def _range_for(self, x: Tensor) -> Range:
        """Where the buffers can be read at once, this skips the work that they make needless."""
        observer = OBSERVERS[self.observer]
        if not observer.holds_range:
            low, high = finite_range(x.detach(), self.axis)
            if self._keeps_latest and not is_recording():
                self._latest = low, high
            return low, high
        low, high = self.min_value, self.max_value
        watching = self.training or self._observes_in_eval
        readable = state.is_at_hand(low) and (not watching or state.is_at_hand(self.frozen))
        whole = self._note_range() if readable else self._had_range and _is_exporting()
        observes = watching and not (readable and self.frozen.item())
        if whole and self.learnable and not (self._observes_in_eval or _has_ranks()):
            observes = False  # Its range no longer moves.
        if whole and not observes:
            return low, high
        if observes and torch.compiler.is_dynamo_compiling() and not is_exporting():
            # A graph that a checkpoint runs again would observe again, so then this runs eagerly.
            if replay.is_under_checkpoint:
                return torch.compiler.disable(self._range_for)(x)  # type: ignore[no-any-return]
            replay.keep_checkpoints_eager(low)
        extremes = finite_range(x.detach(), self.axis)
        if not is_tracing() and extremes.shape[1] != low.shape[0]:
            self._fit(x, extremes.shape[1], observes)
        if not observes:
            return ranges.otherwise(self._stored(), (extremes[0], extremes[1]))
        if not is_recording() and (used := replay.recall(self, extremes)) is not None:
            return used[0], used[1]
        old, new = (
            (low, high) if whole else self._stored(),
            self._of_all_ranks(observer.batch_range(self, x, self.axis, extremes)),
        )
        self._widen_for(extremes)
        old = old[0].to(extremes.device), old[1].to(extremes.device)
        low, high = observer.updated(self, old, new)
        if not readable:
            low, high = (
                torch.where(self.frozen, *pair) for pair in ((old[0], low), (old[1], high))
            )
        if whole:
            self.min_value.copy_(low), self.max_value.copy_(high)
        else:
            self._keep((low, high))
            low, high = ranges.otherwise((low, high), new)
        if not is_recording():
            replay.remember(self, extremes, low, high)
        return low, high

    def _range_of_parameter(self, x: Tensor) -> Range:
        """Its own, unless the module is frozen. An average would lag behind training or a load."""
        extremes = finite_range(x.detach(), self.axis)
        keeps = not (_is_exporting() or compat.maybe_transformed())
        if not is_tracing() and extremes.shape[1] != self.min_value.shape[0]:
            self._fit(x, extremes.shape[1], keeps)
        stored = torch.stack(self._stored()).to(extremes.device)
        low, high = torch.where(self.frozen.to(extremes.device), stored, extremes)
        low, high = ranges.zero_if_empty((low, high))
        if keeps and (is_recording() or not self.min_value.is_inference()):
            self._widen_for(extremes)
            self._keep((low, high))
        return ranges.otherwise((low, high), (extremes[0], extremes[1]))

    def channels_of(self, x: Tensor) -> Tensor:
        """`x` with the module's channels along its `axis`."""
        return x if self.group_size is None else groups.as_rows(x, self.group_size)

    def range_in(self, rows: Tensor) -> Tensor:
        """The (2, channels) range that the observer finds in (channels, values)."""
        axis = None if self.axis is None else 0
        return OBSERVERS[self.observer].batch_range(self, rows, axis, finite_range(rows, axis))

    def set_range(self, ends: Tensor, of_all_ranks: bool) -> None:
        """Forget the range and what was learned, and take these (2, channels) ends."""
        self.reset_parameters()
        if ends.shape[1] != len(self.min_value):
            self._fit(ends.T, ends.shape[1], True)
        self._widen_for(ends)
        self._keep(
            ranges.zero_if_empty(self._of_all_ranks(ends) if of_all_ranks else (ends[0], ends[1]))
        )
        if hasattr(self, "batches"):  # Training then moves it slowly.
            self.batches.fill_(1 / max(self.momentum, 1e-6))
        self._note_range()

    def _of_all_ranks(self, extremes: Tensor) -> Range:
        low, high = extremes.unbind()
        if not _has_ranks():
            return low, high
        both = torch.stack([-low, high])
        distributed.all_reduce(both, distributed.ReduceOp.MAX, self.process_group)
        return -both[0], both[1]

    def extra_repr(self) -> str:
        names = ["symmetric", "axis" if self.group_size is None else "group_size", "learnable"]
        names += ["observer"] * (self.observer != "average")
        return ", ".join([f"bits={self.bits}", *(f"{n}={getattr(self, n)!r}" for n in names)])


torch_ao.register(FakeQuantize)
