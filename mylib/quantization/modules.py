"""Estimators and fake quantization as modules."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed, nn

from .._core import checks, compat, state
from .._core.functions import refuse_scripting
from .._core.tracing import is_exporting, is_recording, is_tracing
from . import ranges, replay
from .estimators import GradFn, round_ste, straight_through
from .ops import fake_quantize, finite_range
from .ranges import Range

_FLOAT = torch.finfo(torch.float32)


class StraightThroughEstimator(nn.Module):
    """Returns `target_fn(input)`, and differentiates as the identity followed by `grad_fn`.

    The result's shape must be a broadcast of the input's. `target_fn` sees a detached copy of the
    input and any further arguments; its own parameters still get their gradients.
    """

    def __init__(self, target_fn: Callable[..., Tensor], grad_fn: GradFn | None = None) -> None:
        super().__init__()
        if not callable(target_fn):
            raise TypeError(f"target_fn must be callable, got {type(target_fn).__name__}")
        if not (grad_fn is None or callable(grad_fn)):
            raise TypeError(f"grad_fn must be callable or None, got {type(grad_fn).__name__}")
        self.target_fn = target_fn
        self.grad_fn = grad_fn

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        output = self.target_fn(input.detach().clone(), *args, **kwargs)
        if not isinstance(output, (Tensor, torch.fx.Proxy)):
            raise NotImplementedError(
                f"target_fn must return one tensor, got {type(output).__name__}"
            )
        return straight_through(input, output, self.grad_fn)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting("a StraightThroughEstimator, which holds Python functions")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(target_fn={self.target_fn}, grad_fn={self.grad_fn})"


def _is_exporting() -> bool:
    return is_exporting() or is_tracing()


def _from_first_format(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """mylib 0.1 had no `observed`, and marked an empty range as (inf, -inf)."""
    low, high = ranges.settled((low, high))
    share = ranges.is_real(low, high).any().to(checks.accumulator(low.dtype))
    return low, high, torch.stack([share, -share])


class FakeQuantize(compat.Extensible):
    """Fake-quantizes to a range that it observes while training. The result has the input's shape.

    Args:
        bits: From 1 (2 if symmetric) to 16.
        symmetric: Use signed levels with zero point 0, rather than unsigned ones with an offset.
        axis: The axis whose channels each get their own range, or None for one range.
        learnable: Keep the first range that holds more than zero, and learn corrections to its
            scale and zero point.
        num_channels: The length of `axis`. Without it, per-channel state takes its size from the
            first batch or `load_state_dict`, which is too late for other loaders and for averages.

    Attributes:
        momentum: The share of each training batch's range in the moving average.
        process_group: Under torch.distributed, the ranks that agree on the range; None for all.
    """

    min_value: Tensor
    max_value: Tensor
    frozen: Tensor
    observed: Tensor  # See `ranges.undiluted`.

    __constants__ = ("momentum",)
    __jit_unused_properties__ = ("scale", "zero_point", "num_channels")  # type: ignore[assignment]

    momentum = 0.01
    process_group = None
    _sized = False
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
    ) -> None:
        super().__init__()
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
        wide = checks.accumulator(torch.get_default_dtype())
        self.register_buffer("min_value", torch.zeros(size, dtype=wide))
        self.register_buffer("max_value", torch.zeros(size, dtype=wide))
        self.register_buffer("frozen", torch.tensor([False]))
        self.register_buffer("observed", torch.zeros(2, dtype=wide))
        # As a logarithm, so that no update can make the scale negative.
        self.log_gain = nn.Parameter(torch.zeros(size)) if learnable else None
        self.zero_shift = nn.Parameter(torch.zeros(size)) if learnable and not symmetric else None

    def reset_parameters(self) -> None:
        """Forget the range and what was learned, and start observing. Sizes stay."""
        for tensor in (*self.buffers(), *self.parameters()):
            nn.init.zeros_(tensor)
        self._had_range = False

    def freeze(self, frozen: bool = True) -> "FakeQuantize":
        """Stop observing, or with False start again. Learned corrections go on training."""
        self.frozen.fill_(frozen)
        return self

    @property
    def num_channels(self) -> int:
        """How many ranges the module holds."""
        return len(self.min_value)

    @property
    def scale(self) -> Tensor:
        """The size of a step: (1,), or (channels,) with an axis."""
        return self._grid(self._stored())[0]

    @property
    def zero_point(self) -> Tensor:
        """The level that stands for zero, as floats: (1,), or (channels,) with an axis."""
        return self._grid(self._stored())[1]

    def forward(self, x: Tensor) -> Tensor:
        # torch.jit.script compiles only the branch that it takes.
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            grid = self._grid(self._range_for(x))
            return fake_quantize(x, *grid, self.quant_min, self.quant_max, self.axis)
        else:
            own = torch.ops.mylib.finite_range(x.detach(), self.axis)
            if self.training and not bool(self.frozen):
                self._keep(self._moved(self._stored(), (own[0], own[1])))
            scale, zero_point = self._grid(ranges.otherwise(self._stored(), (own[0], own[1])))
            arguments = scale.to(own.dtype), zero_point.to(own.dtype)
            levels = self.quant_min, self.quant_max
            return torch.ops.mylib.fake_quantize(x, *arguments, *levels, self.axis)[0]

    def _stored(self) -> Range:
        return ranges.undiluted(self.min_value, self.max_value, self.observed)

    def _moved(self, old: Range, new: Range) -> Range:
        return ranges.moved(old, new, 0.0 if self.learnable else float(self.momentum))

    def _keep(self, new: Range) -> None:
        self.min_value.copy_(new[0])
        self.max_value.copy_(new[1])
        self.observed[:1].copy_(ranges.is_real(new[0], new[1]).any())
        self.observed[1:].copy_(-self.observed[:1])

    def _grid(self, span: Range, tiny: float = _FLOAT.tiny, huge: float = _FLOAT.max) -> Range:
        # Zero is always on the grid. Dividing first keeps the widest ranges finite.
        below, above = -ranges.widened(span[0]).clamp(max=0), ranges.widened(span[1]).clamp(min=0)
        if self.symmetric:
            scale = torch.maximum(below / -self.quant_min, above / self.quant_max)
        else:
            scale = below / self.quant_max + above / self.quant_max
        scale = torch.where(scale > 0, scale, 1.0)
        zero_point = torch.zeros_like(scale) if self.symmetric else below / scale
        if self.log_gain is not None:
            scale = scale * ranges.widened(self.log_gain).exp()
        if self.zero_shift is not None:
            zero_point = round_ste(zero_point + self.zero_shift)
        elif not self.symmetric:
            zero_point = zero_point.round()
        return scale.clamp(tiny, huge), zero_point.clamp(self.quant_min, self.quant_max)

    def _range_for(self, x: Tensor) -> Range:
        """Where the buffers can be read at once, this skips the work that they make needless."""
        low, high = self.min_value, self.max_value
        readable = state.is_at_hand(low) and (not self.training or state.is_at_hand(self.frozen))
        whole = self._note_range() if readable else self._had_range and _is_exporting()
        observes = self.training and not (readable and self.frozen.item())
        if whole and not observes:
            return low, high
        if observes and torch.compiler.is_dynamo_compiling() and not is_exporting():
            # A graph that a checkpoint runs again would observe again, so then this runs eagerly.
            if replay.is_under_checkpoint():
                return torch.compiler.disable(self._range_for)(x)  # type: ignore[no-any-return]
            replay.keep_checkpoints_eager(low)
        own = finite_range(x.detach(), self.axis)
        if not is_tracing() and own.shape[1] != low.shape[0]:
            self._fit(x, own.shape[1], observes)
        if not observes:
            return ranges.otherwise(self._stored(), (own[0], own[1]))
        if not is_recording() and (used := replay.recall(self, own)) is not None:
            return used[0], used[1]
        old, new = (low, high) if whole else self._stored(), self._of_all_ranks(own)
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
        if not (distributed.is_available() and distributed.is_initialized()):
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
        if not mode and state.has_values(self.min_value) and not self._note_range():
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
        if not (isinstance(low, Tensor) and isinstance(high, Tensor) and low.shape == high.shape):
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
        if not hasattr(self, "observed"):
            self.register_buffer("observed", None)
            self.min_value, self.max_value, self.observed = _from_first_format(
                self.min_value, self.max_value
            )
            self._had_range = state.has_values(self.min_value) and self._note_range()

    def extra_repr(self) -> str:
        names = ("symmetric", "axis", "learnable")
        return ", ".join([f"bits={self.bits}", *(f"{n}={getattr(self, n)}" for n in names)])
