"""Estimators and fake quantization as modules."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from .._core import checks
from .estimators import GradFn, round_ste, straight_through
from .ops import fake_quantize, finite_range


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

    def __repr__(self) -> str:
        return f"{type(self).__name__}(target_fn={self.target_fn}, grad_fn={self.grad_fn})"


class FakeQuantize(nn.Module):
    """Fake-quantizes to a range that it observes while training. The result has the input's shape.

    Args:
        bits: From 1 (2 if symmetric) to 16.
        symmetric: Use signed levels with zero point 0, rather than unsigned ones with an offset.
        axis: The axis whose channels each get their own range, or None for one range.
        learnable: Keep the first range observed, and learn corrections to its scale and zero point.

    Attributes:
        momentum: The share of each training batch's range in the moving average.
        process_group: Under torch.distributed, the ranks that agree on the range; None for all.
    """

    min_value: Tensor
    max_value: Tensor
    frozen: Tensor

    momentum = 0.01
    process_group = None

    def __init__(
        self,
        bits: int = 8,
        *,
        symmetric: bool = False,
        axis: int | None = None,
        learnable: bool = False,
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
        # Per-channel state takes its size from the first batch or checkpoint.
        self.register_buffer("min_value", torch.full((1,), math.inf))
        self.register_buffer("max_value", torch.full((1,), -math.inf))
        self.register_buffer("frozen", torch.tensor([False]))
        # As a logarithm, so that no update can make the scale negative.
        self.log_gain = nn.Parameter(torch.zeros(1)) if learnable else None
        self.zero_shift = nn.Parameter(torch.zeros(1)) if learnable and not symmetric else None
        # Mirrors of the buffers, so that forward never reads from a GPU.
        self._frozen = self._observed = False

    def freeze(self, frozen: bool = True) -> "FakeQuantize":
        """Stop observing, or with False start again. Learned corrections go on training."""
        self._frozen = frozen
        self.frozen.fill_(frozen)
        return self

    @property
    def scale(self) -> Tensor:
        """The size of a step: (1,), or (channels,) with an axis."""
        return self._grid(self.min_value, self.max_value)[0]

    @property
    def zero_point(self) -> Tensor:
        """The level that stands for zero, as floats: (1,), or (channels,) with an axis."""
        return self._grid(self.min_value, self.max_value)[1]

    def forward(self, x: Tensor) -> Tensor:
        low, high = self.min_value, self.max_value
        if self.training and not self._frozen:
            low, high = self._observe(x)
        elif not self._observed:
            low, high = finite_range(x.detach(), self.axis).unbind()
        return fake_quantize(x, *self._grid(low, high), self.quant_min, self.quant_max, self.axis)

    def _grid(self, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        # Zero is always on the grid. Dividing first keeps the widest ranges finite.
        below, above = -checks.widened(low).clamp(max=0), checks.widened(high).clamp(min=0)
        if self.symmetric:
            scale = torch.maximum(below / -self.quant_min, above / self.quant_max)
        else:
            scale = below / self.quant_max + above / self.quant_max
        scale = torch.where(scale > 0, scale, 1.0)
        zero_point = torch.zeros_like(scale) if self.symmetric else below / scale
        if self.log_gain is not None:
            scale = scale * checks.widened(self.log_gain).exp()
        if self.zero_shift is not None:
            zero_point = round_ste(zero_point + self.zero_shift)
        elif not self.symmetric:
            zero_point = zero_point.round()
        limits = torch.finfo(torch.float32)
        return scale.clamp(limits.tiny, limits.max), zero_point.clamp(
            self.quant_min, self.quant_max
        )

    def _observe(self, x: Tensor) -> tuple[Tensor, Tensor]:
        low, high = finite_range(x.detach(), self.axis).unbind()
        if low.shape != self.min_value.shape:
            if self._observed:
                raise ValueError(
                    f"x of shape {tuple(x.shape)} has {len(low)} channels on axis {self.axis}, "
                    f"but this module has observed {len(self.min_value)}"
                )
            self._resize(len(low))
        if distributed.is_available() and distributed.is_initialized():
            both = torch.stack([-low, high])
            distributed.all_reduce(both, distributed.ReduceOp.MAX, self.process_group)
            low, high = -both[0], both[1]
        for name, new in (("min_value", low), ("max_value", high)):
            old = getattr(self, name).to(new)
            share = 0 if self.learnable else self.momentum
            moved = torch.where(new.isfinite(), old * (1 - share) + new * share, old)
            value = torch.where(old.isfinite(), moved, new)
            if old is getattr(self, name):
                old.copy_(value)
            else:  # A half-precision average would stall, so the buffer takes the wider dtype.
                setattr(self, name, value)
        self._observed = True
        return self.min_value, self.max_value

    def _resize(self, channels: int) -> None:
        if self.learnable and nn.parallel.DistributedDataParallel._get_active_ddp_module():
            raise RuntimeError(
                "a learnable per-channel FakeQuantize sizes its parameters on its first batch. "
                "Run one training batch before wrapping the model in DistributedDataParallel."
            )
        with torch.inference_mode(False):
            self.min_value = self.min_value.new_full((channels,), math.inf)
            self.max_value = self.max_value.new_full((channels,), -math.inf)
            for parameter in self.parameters():
                # In place, so that an optimizer made earlier still holds it.
                parameter.data, parameter.grad = parameter.new_zeros(channels), None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored = state_dict.get(f"{prefix}min_value")
        resizable = self.axis is not None and isinstance(stored, Tensor) and stored.dim() == 1
        if resizable and stored.shape != self.min_value.shape:  # type: ignore[union-attr]
            self._resize(len(stored))  # type: ignore[arg-type]
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if not self.frozen.is_meta:
            self._frozen, self._observed = bool(self.frozen), bool(self.min_value.isfinite().any())

    def extra_repr(self) -> str:
        names = ("symmetric", "axis", "learnable")
        return ", ".join([f"bits={self.bits}", *(f"{n}={getattr(self, n)}" for n in names)])
