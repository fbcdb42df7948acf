"""The operators, each of which runs one direction of one layer over a whole sequence.

`x` is (T, B, I), or (N, I) packed by `batch_sizes`, or a single (B, I) step. `h` is (B, P) and `c`
is (B, H), where P is H unless there is a `weight_hr`. They return the outputs, the last c, and
what the backward pass needs; without `keep` that is empty, and a backward pass computes it again.

In the int8 operators a weight that has a scale is used in 8 bits. It is either int8 within +-127,
or float32, and then the operator rounds it and passes its gradient straight through. A weight
without one is float16 or float32.

A GRU is the layer whose c is its h, and which has no projection. Its operators leave those
arguments out, and everything behind them takes the LSTM's.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core import compat, state
from ..._core.autotune.autotuner import Candidate
from ..._core.operator import Operator, kernels_for
from ..._core.tracing import is_exporting, is_tracing
from . import checks, gradients, native, portable, reference, samples, vendor
from .gradients import Gradients

_TENSORS = (
    "Tensor x, Tensor h, Tensor c, Tensor weight_ih, Tensor weight_hh, Tensor? weight_hr, "
    "Tensor? bias_ih, Tensor? bias_hh"
)
_SCALES = "Tensor? scale_ih, Tensor? scale_hh, Tensor? scale_hr"
_REST = "int[] batch_sizes, bool reverse, bool keep) -> (Tensor, Tensor, Tensor)"
_NOT_IN_GRU = ("c", "weight_hr", "scale_hr")


class _Declared:
    """An operator of the LSTM, or the GRU's like it. Either is called with the LSTM's arguments."""

    def __init__(self, gru: bool, schema: str, trains: bool = True, **parts: Any) -> None:
        names = re.findall(r" (\w+)[,)]", schema.partition("->")[0])
        self._gru = gru
        self._places = [n for n, name in enumerate(names) if not (gru and name in _NOT_IN_GRU)]
        self._absent = [(n, name) for n, name in enumerate(names) if n not in self._places]
        for _, name in self._absent:
            schema = re.sub(rf" Tensor\?? {name},", "", schema)
        own = {name: self._adapted(part) for name, part in parts.items()}
        own["native"] = lambda kernels, *args: parts["native"](kernels, *self._full(args), gru=gru)
        own["samples"] = lambda normal: map(self.own, parts["samples"](normal, gru))
        own["variants"] = lambda normal: map(self.own, parts["variants"](normal, gru))
        if trains:
            own |= {"save": _save, "backward": self._backward}
        if trains and "scale_ih" not in names:
            own["autocast"] = names[:8]
            own["candidate"] = Candidate(
                lambda normal: map(self.own, samples.trials(normal, gru)),
                self._adapted(vendor.size),
                vendor.AXES,
                self._adapted(vendor.layer),
                trains=True,
                by_rule=True,
                precision=vendor.precision,
            )
        self.operator = Operator(f"{'gru' if gru else 'lstm'}_{schema}", family="lstm", **own)

    def own(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """The operator's arguments among the LSTM's."""
        return tuple([args[n] for n in self._places if n < len(args)] if self._gru else args)

    def _full(self, args: Sequence[Any]) -> list[Any]:
        full = list(args)
        for place, name in self._absent:
            full.insert(place, args[1] if name == "c" else None)
        return full

    def _adapted(self, part: Callable[..., Any]) -> Any:
        return lambda *args: part(*self._full(args), gru=self._gru)

    def __call__(self, *args: Any) -> Any:
        return self.operator(*self.own(args))

    def _backward(self, ctx: Any, grad_y: Any, grad_c: Any, _: None = None) -> Gradients:
        kept, *own = ctx.saved_tensors
        needs = self._full(ctx.needs_input_grad)[:8]
        call = gradients.Call(self._gru, self._full(own), ctx.batch_sizes, ctx.reverse, needs)

        def saved() -> Tensor:
            return kept if ctx.kept else self.operator(*own, ctx.batch_sizes, ctx.reverse, True)[2]

        found: Any = list(gradients.of_layer(call, _BACKWARD[self._gru], saved, grad_y, grad_c))
        if self._gru and needs[1]:
            found[1] = found[1] + found[2]
        return self.own(found)


def _save(ctx: Any, args: tuple[Any, ...], outputs: tuple[Tensor, ...]) -> None:
    # The outputs are not saved, so callers may change them in place.
    ctx.save_for_backward(outputs[2], *args[:-3])
    ctx.mark_non_differentiable(outputs[2])
    ctx.set_materialize_grads(False)
    ctx.batch_sizes, ctx.reverse, ctx.kept = args[-3:]


def _for_both(schema: str, **parts: Any) -> dict[bool, _Declared]:
    """The LSTM's operator and the GRU's, by `gru`. torch 2.10 compiles no bool as an index."""
    return {gru: _Declared(gru, schema, **parts) for gru in (False, True)}


_LAYER = _for_both(
    f"layer({_TENSORS}, {_REST}",
    check=checks.layer,
    allocate=native.allocate,
    reference=reference.layer,
    portable=portable.layer,
    native=native.layer,
    samples=samples.layer,
    variants=samples.layer_variants,
)

_INT8_LAYER = _for_both(
    f"layer_int8({_TENSORS}, {_SCALES}, {_REST}",
    check=checks.int8_layer,
    allocate=native.allocate,
    reference=reference.int8_layer,
    portable=portable.int8_layer,
    native=native.int8_layer,
    samples=samples.int8_layer,
    variants=samples.int8_variants,
)

# Gives the gradients of the gates' sums, of y with what later steps add, and of the first h and c.
_BACKWARD = _for_both(
    "layer_backward(Tensor grad_y, Tensor grad_c, Tensor saved, Tensor weight_hh, "
    "Tensor? weight_hr, int[] batch_sizes, bool reverse) -> (Tensor, Tensor, Tensor, Tensor)",
    trains=False,
    check=checks.layer_backward,
    allocate=native.allocate_backward,
    reference=reference.layer_backward,
    native=native.layer_backward,
    samples=samples.layer_backward,
    variants=samples.backward_variants,
)


def kernel_wins(gru: bool, x: Tensor, size: tuple[int, ...], training: bool) -> bool:
    """Whether this GPU has kernels, and they beat cuDNN at a float layer of `vendor.AXES`."""
    is_real = state.has_values(x) and not compat.maybe_in_dispatch_mode()
    kernels, tuner = is_real and kernels_for("lstm", x, quietly=True), _LAYER[gru].operator.tuner
    return bool(
        kernels and kernels.entry and tuner and not tuner.torch_wins(kernels, x, size, training)
    )


def _expects_backward(tensors: Sequence[Tensor | None]) -> bool:
    # A recorded graph fixes the answer, and is mostly run for inference.
    if not torch.is_grad_enabled() or is_exporting() or is_tracing():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def run_layer(
    gru: bool,
    x: Tensor,
    h: Tensor,
    c: Tensor,
    weights: Sequence[Any],
    batch_sizes: Sequence[int] = (),
    reverse: bool = False,
) -> tuple[Tensor, Tensor]:
    """The outputs and the last c, for five `Weights`, or for those and three scales."""
    tensors = (x, h, c, *weights)
    rest = batch_sizes, reverse, _expects_backward(tensors)
    if len(tensors) == 8:
        return _LAYER[gru](*tensors, *rest)[:2]
    if x.dtype == h.dtype == c.dtype == torch.float32:
        return _INT8_LAYER[gru](*tensors, *rest)[:2]
    y, c, _ = _INT8_LAYER[gru](x.float(), h.float(), c.float(), *weights, *rest)
    return y.to(x.dtype), c.to(x.dtype)


class _Step(torch.autograd.Function):
    """A float32 step of a cell on the CPU, whose arguments only the kernel checks."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor]:
        tensors, ctx.gru, kernels = args[:8], args[8], args[9]
        h, c, saved = native.step(kernels, tensors, ctx.gru)
        ctx.save_for_backward(saved, *tensors)
        return h, c

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Gradients:
        saved, *tensors = ctx.saved_tensors
        call = gradients.Call(ctx.gru, tensors, (), False, ctx.needs_input_grad[:8])
        return *gradients.of_layer(call, _BACKWARD[ctx.gru], lambda: saved, *grads), None, None


record_step = compat.bare_apply(_Step)
