"""Fake quantization as a module, which observes its range."""

import operator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .._core import checks, compat, onnx, state
from .._core.operator import are_plain
from .._core.tracing import is_exporting, is_exporting_to_onnx, is_recording, is_tracing
from . import clipping, groups, qdq, ranges, replay, torch_ao
from .estimators import (
    StraightThroughEstimator as StraightThroughEstimator,
)  # Pickles name it here.
from .estimators import round_ste
from .ops import dynamic_fake_quantize, fake_quantize, finite_range, observe_and_quantize
from .ranges import Range

OBSERVERS = ("average", "minmax", "percentile", "mse", "dynamic")
_ABSENT: Any = {}
_STATE = operator.itemgetter("min_value", "max_value", "observed", "frozen")


def _is_exporting() -> bool:
    return is_exporting() or is_tracing()


def _has_ranks() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _from_first_format(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """mylib 0.1 had no `observed`, and marked an empty range as (inf, -inf)."""
    low, high = ranges.settled((low, high))
    share = ranges.is_real(low, high).any().to(checks.accumulator(low.dtype))
    return low, high, torch.stack([share, -share])


class FakeQuantize(torch_ao.InQConfig, compat.Extensible):
    """Fake-quantizes to a range that it observes while training. The result has the input's shape.

    Args:
        bits: From 1 (2 if symmetric) to 16.
        symmetric: Use signed levels with zero point 0, rather than unsigned ones with an offset.
        axis: The axis whose channels each get their own range, or None for one range.
        learnable: Keep the first range that holds more than zero, and learn corrections to its
            scale and zero point.
        num_channels: The length of `axis`. Without it, per-channel state takes its size from the
            first batch or `load_state_dict`, which is too late for other loaders and for averages.
        observer: Where the range comes from. "average" is a moving average of the batches' minima
            and maxima, or an `nn.Parameter`'s present ones, and "minmax" the most extreme ones.
            "percentile" and "mse" average ranges that leave outliers out: a fixed share, or as many
            as give the least squared error.
            "dynamic" takes the range of each call and holds no state, which suits weights.
        group_size: Give every so many neighbours along the last axis a range of their own. -1 is
            the whole axis, so one range for each token. The groups then count as the channels.
        factory_kwargs: A `device`, as torch.ao passes it.

    Attributes:
        momentum: The share of each training batch's range in the moving average.
        percentile: What "percentile" keeps: 99.99 leaves 0.01% of the values out at each end.
        process_group: Under torch.distributed, the ranks that agree on the range; None for all.

    Raises:
        ValueError: For an option out of its range, or an input with another number of channels.

    Example:
        >>> FakeQuantize(bits=2)(torch.tensor([0.0, 0.9, 2.2, 3.0]))
        tensor([0., 1., 2., 3.])
    """

    min_value: Tensor
    max_value: Tensor
    frozen: Tensor
    observed: Tensor  # See `ranges.undiluted`.

    batches: Tensor  # How many the range averages. Only for the observers that clip.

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
    _sized = False
    # It stays so when a mask, a replica or `functional_call` later hands over a plain tensor.
    _is_on_parameter = False
    # Whether the buffers were last seen to hold a whole range. It only lets an export, which cannot
    # read them, leave out the search for one.
    _had_range = False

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
        if observer not in OBSERVERS:
            raise ValueError(f"observer must be one of {', '.join(OBSERVERS)}, got {observer!r}")
        if observer == "dynamic" and learnable:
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
        if observer == "dynamic":
            self._keeps_latest = factory_kwargs is not _ABSENT
        else:
            self._add_state(size)
        if factory_kwargs and factory_kwargs.get("device") is not None:
            self.to(factory_kwargs["device"])

    def _add_state(self, size: int) -> None:
        wide = checks.accumulator(torch.get_default_dtype())
        self.register_buffer("min_value", torch.zeros(size, dtype=wide))
        self.register_buffer("max_value", torch.zeros(size, dtype=wide))
        self.register_buffer("frozen", torch.tensor([False]))
        self.register_buffer("observed", torch.zeros(2, dtype=wide))
        if self.observer in ("percentile", "mse"):
            self.register_buffer("batches", torch.zeros(1, dtype=wide))
        if self.learnable:
            # As a logarithm, so that no update can make the scale negative.
            self.log_gain = nn.Parameter(torch.zeros(size))
            self.zero_shift = None if self.symmetric else nn.Parameter(torch.zeros(size))

    def reset_parameters(self) -> None:
        """Forget the range and what was learned, and start observing. Sizes stay."""
        for tensor in (*self.buffers(), *self.parameters()):
            nn.init.zeros_(tensor)
        self._had_range = False

    def freeze(self, frozen: bool = True) -> "FakeQuantize":
        """Stop observing, or with False start again. Learned corrections go on training."""
        if self.observer != "dynamic":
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
        return self._grid(self._present())[0]

    @property
    def zero_point(self) -> Tensor:
        """The level that stands for zero, as floats: (1,), or (channels,) with an axis."""
        return self._grid(self._present())[1]

    def _present(self) -> Range:
        if self.observer != "dynamic":
            return self._stored()
        if self._latest is None:
            raise AttributeError  # Any other error would escape `hasattr`, which tracing calls.
        return self._latest

    def __getattr__(self, name: str) -> Any:
        if name in self.__jit_ignored_attributes__ and self.observer == "dynamic":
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

    def _scripted(self, x: Tensor) -> Tensor:
        levels = self.quant_min, self.quant_max
        if hasattr(self, "min_value"):
            own = torch.ops.mylib.finite_range(x.detach(), self.axis)
            if self.training and not bool(self.frozen):
                assert not hasattr(self, "batches"), "scripted, this observer must be frozen"
                self._keep(ranges.moved(self._stored(), (own[0], own[1]), self._share(False)))
            scale, zero_point = self._grid(ranges.otherwise(self._stored(), (own[0], own[1])))
            arguments = scale.to(own.dtype), zero_point.to(own.dtype)
            y = torch.ops.mylib.fake_quantize(x, *arguments, *levels, self.axis)[0]
        else:
            y = torch.ops.mylib.dynamic_fake_quantize(x, *levels, self.axis)[0]
        return y if self.quantizing else x

    def _in_groups(self, x: Tensor, size: int) -> Tensor:
        if not isinstance(x, Tensor):
            raise TypeError(f"x must be a tensor, got {type(x).__name__}")
        rows, levels = groups.as_rows(x, size), (self.quant_min, self.quant_max)
        blocked = self.quantizing and size > 0 and is_exporting_to_onnx() and onnx.has_opset(21)
        if blocked and qdq.can_express(x, *levels):
            scale, zero_point = (
                g.reshape(*x.shape[:-1], -1) for g in self._grid(self._range_for(rows))
            )
            return qdq.round_trip(x, scale, zero_point, *levels, None, size)
        return groups.shaped_as(self._quantized(rows), x, size)

    def _quantized(self, x: Tensor) -> Tensor:
        levels = self.quant_min, self.quant_max
        follows = self._is_on_parameter and self.observer == "average" and not self.learnable
        if not follows and (result := self._fused(x, levels)) is not None:
            return result
        as_nodes = is_exporting_to_onnx() and qdq.can_express(x, *levels)
        if self.observer == "dynamic" and not (self._keeps_latest and not is_recording()):
            if not self.quantizing:
                return x
            if not as_nodes:
                return dynamic_fake_quantize(x, *levels, self.axis)[0]
            if self.axis is None and levels == (0, 255):
                return qdq.dequantize(*qdq.dynamic_levels(x.float()), None).to(x.dtype)
        span = self._range_of_parameter(x) if follows else self._range_for(x)
        if not self.quantizing:
            return x
        return (qdq.round_trip if as_nodes else fake_quantize)(
            x, *self._grid(span), *levels, self.axis
        )

    def _fused(self, x: Tensor, levels: tuple[int, int]) -> Tensor | None:
        """The whole call as one kernel that changes the buffers, or None if that cannot be."""
        if self.observer == "dynamic" or self.learnable or not self.quantizing:
            return None
        kernels = dynamic_fake_quantize.eager_kernels(x)
        observes = self.training or self._observes_in_eval
        if kernels is None or (observes and self.observer not in ("average", "minmax")):
            return None
        buffers = _STATE(compat.buffers_of(self))
        if not are_plain(buffers) or (observes and (_has_ranks() or replay.may_be_repeated())):
            return None
        try:
            result, whole = observe_and_quantize(
                kernels,
                x,
                levels,
                self.axis,
                buffers,
                observes,
                self._share(self._observes_in_eval),
            )
        except (ValueError, IndexError, NotImplementedError):
            return None  # The long way sizes or moves the buffers, or explains the fault.
        if whole >= 0 and whole != self._had_range:
            self._had_range = bool(whole)
        return result

    def _stored(self) -> Range:
        return ranges.undiluted(self.min_value, self.max_value, self.observed)

    def _share(self, calibrating: bool) -> float:
        """A batch's, as `ranges.moved` takes it."""
        if self.learnable and not calibrating:
            return 0.0
        return -1.0 if self.observer == "minmax" else float(self.momentum)

    def _moved(self, old: Range, new: Range) -> Range:
        share = self._share(self._observes_in_eval)
        if self.observer not in ("percentile", "mse") or share == 0:
            return ranges.moved(old, new, share)
        # A plain mean at first, or the first batch would outweigh the next hundred.
        self.batches.add_(~self.frozen)
        return ranges.averaged(old, new, self.batches.clamp(min=1).reciprocal().clamp(min=share))

    def _clipped(self, x: Tensor, axis: int | None, own: Tensor) -> Tensor:
        if self.observer == "percentile" and x.numel():
            return clipping.by_percentile(x, axis, own, self.percentile)
        if self.observer == "mse" and x.numel():
            return clipping.by_least_error(x, axis, own, (self.quant_min, self.quant_max))
        return own

    def _keep(self, new: Range) -> None:
        self.min_value.copy_(new[0])
        self.max_value.copy_(new[1])
        self.observed[:1].copy_(ranges.is_real(new[0], new[1]).any())
        self.observed[1:].copy_(-self.observed[:1])

    def _grid(self, span: Range) -> Range:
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
        if self.observer == "dynamic":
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
        own = finite_range(x.detach(), self.axis)
        if not is_tracing() and own.shape[1] != low.shape[0]:
            self._fit(x, own.shape[1], observes)
        if not observes:
            return ranges.otherwise(self._stored(), (own[0], own[1]))
        if not is_recording() and (used := replay.recall(self, own)) is not None:
            return used[0], used[1]
        old, new = (
            (low, high) if whole else self._stored(),
            self._of_all_ranks(self._clipped(x, self.axis, own)),
        )
        self._widen_for(own)
        old = old[0].to(own.device), old[1].to(own.device)
        low, high = self._moved(old, new)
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
            replay.remember(self, own, low, high)
        return low, high

    def _range_of_parameter(self, x: Tensor) -> Range:
        """Its own, unless the module is frozen. An average would lag behind training or a load."""
        own = finite_range(x.detach(), self.axis)
        keeps = not (_is_exporting() or compat.maybe_transformed())
        if not is_tracing() and own.shape[1] != self.min_value.shape[0]:
            self._fit(x, own.shape[1], keeps)
        stored = torch.stack(self._stored()).to(own.device)
        low, high = torch.where(self.frozen.to(own.device), stored, own)
        low, high = ranges.settled((low, high))
        if keeps and (is_recording() or not self.min_value.is_inference()):
            self._widen_for(own)
            self._keep((low, high))
        return ranges.otherwise((low, high), (own[0], own[1]))

    def channels_of(self, x: Tensor) -> Tensor:
        """`x` with the module's channels along its `axis`."""
        return x if self.group_size is None else groups.as_rows(x, self.group_size)

    def range_in(self, rows: Tensor) -> Tensor:
        """The (2, channels) range that the observer finds in (channels, values)."""
        axis = None if self.axis is None else 0
        return self._clipped(rows, axis, finite_range(rows, axis))

    def set_range(self, ends: Tensor, of_all_ranks: bool) -> None:
        """Forget the range and what was learned, and take these (2, channels) ends."""
        self.reset_parameters()
        if ends.shape[1] != len(self.min_value):
            self._fit(ends.T, ends.shape[1], True)
        self._widen_for(ends)
        self._keep(ranges.settled(self._of_all_ranks(ends) if of_all_ranks else (ends[0], ends[1])))
        if hasattr(self, "batches"):  # Training then moves it slowly.
            self.batches.fill_(1 / max(self.momentum, 1e-6))
        self._note_range()

    def _note_range(self) -> bool:
        low, high, whole = self.min_value, self.max_value, self.observed.tolist() == [1, -1]
        if whole and low.shape == (1,):  # As numbers, which saves a tenth of a small call.
            whole = min(low.item(), 0) < max(high.item(), 0)
        elif whole:
            whole = bool(ranges.is_real(low, high).all())
        if whole != self._had_range:
            self._had_range = whole
        return whole

    def _of_all_ranks(self, own: Tensor) -> Range:
        low, high = own.unbind()
        if not _has_ranks():
            return low, high
        both = torch.stack([-low, high])
        distributed.all_reduce(both, distributed.ReduceOp.MAX, self.process_group)
        return -both[0], both[1]

    def _widen_for(self, own: Tensor) -> None:
        """The buffers follow the input's device. In half precision an average would stall."""
        low = self.min_value
        if low.device != own.device or low.element_size() < own.element_size():
            with torch.inference_mode(False):
                for name, buffer in list(self.named_buffers()):
                    dtype = own.dtype if buffer.is_floating_point() else buffer.dtype
                    setattr(self, name, buffer.to(own.device, dtype, copy=True))

    def _fit(self, x: Tensor, channels: int, observes: bool) -> None:
        known = state.has_values(self.min_value) and ranges.is_real(*self._stored()).any()
        if self._sized or self.num_channels != 1 or known:
            raise ValueError(
                f"x of shape {tuple(x.shape)} has {channels} channels on axis {self.axis}, but "
                f"this module {'was made for' if self._sized else 'has observed'} "
                f"{self.num_channels}"
            )
        if observes:
            self._resize(channels)

    def _resize(self, channels: int) -> None:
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

    def train(self, mode: bool = True) -> "FakeQuantize":
        # Loaders and averagers end with `eval()`, and an export or a further average may follow.
        holds = self.observer != "dynamic"
        if not mode and holds and state.has_values(self.min_value) and not self._note_range():
            with torch.inference_mode(self.min_value.is_inference()):
                self._keep(ranges.settled(self._stored()))
            self._note_range()
        return super().train(mode)

    def _cast(self, tensor: Tensor, result: Tensor) -> Tensor:
        narrowed = result.is_floating_point() and result.element_size() < 4
        is_range = any(tensor is buffer for buffer in self.buffers())
        return tensor.to(result.device) if narrowed and is_range else result

    def _adapt_checkpoint(self, state_dict: dict[str, Any], prefix: str) -> None:
        names = [prefix + name for name in ("min_value", "max_value", "observed")]
        low, high, observed = map(state_dict.get, names)
        if self.observer == "dynamic" or not (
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

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        if self.observer != "dynamic" and not hasattr(self, "observed"):
            self.register_buffer("observed", None)
            self.min_value, self.max_value, self.observed = _from_first_format(
                self.min_value, self.max_value
            )
            self._had_range = state.has_values(self.min_value) and self._note_range()

    def extra_repr(self) -> str:
        names = ["symmetric", "axis" if self.group_size is None else "group_size", "learnable"]
        names += ["observer"] * (self.observer != "average")
        return ", ".join([f"bits={self.bits}", *(f"{n}={getattr(self, n)!r}" for n in names)])


torch_ao.register(FakeQuantize)
