"""Chooses the activations that an integer runtime needs on a grid, and the norms that it folds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..modules import FakeQuantize
from .flow import Flow, Op, Value
from .layers import AwareConv, AwareLinear, affine_of
from .sites import Placer, Site, SiteAfterFloat

# A runtime gives these for free with the rounding after them.
_CLAMPS = ("relu", "relu6", "hardtanh")
# These only pick or move values, which so stay on their grid.
_MOVES = ("max_pool1d", "max_pool2d", "max_pool3d", "view", "reshape", "permute", "transpose")
# The starts of the names of those that multiply by weights.
_PRODUCTS = ("conv", "linear", "addmm", "matmul")


def norm_after(flow: Flow, value: Value) -> tuple[nn.Module, Value] | None:
    """The batch norm that alone reads `value`, and its result before any activation of its own.

    A norm is known by its statistics and by what it computes, since libraries have their own.
    """
    norm: Any = value.users[0].modules[-1] if value.users and value.users[0].modules else None
    call = flow.once(norm)
    names = ("running_mean", "running_var", "weight", "bias")
    if not (call and call.input is value and all(hasattr(norm, name) for name in names)):
        return None
    if norm.running_var is None or any(op.modules[-1:] != (norm,) for op in value.users):
        return None
    children: Any = [flow.once(child) for child in norm.children()]
    if None in children:
        return None
    results = [child.input for child in children] + [call.output]
    if any(child.output is not result for child, result in zip(children, results[1:], strict=True)):
        return None
    x = torch.randn_like(value.tensor)
    factor, shift = (t.to(x.dtype).view(-1, *[1] * (x.dim() - 2)) for t in affine_of(norm))
    if factor.shape[0] != x.shape[1]:
        return None
    expected = x * factor + shift
    for child in norm.children():
        expected = child(expected)
    error = (norm(x.clone()) - expected).abs().max()
    is_affine = error <= max(1e-4, 8 * torch.finfo(x.dtype).eps) * expected.abs().max()
    return (norm, results[0]) if is_affine else None


def _after_clamp(value: Value) -> Value:
    op = value.users[0] if len(value.users) == 1 else None
    return op.output if op and op.name in _CLAMPS and op.output else value


def _must_stay_float(op: Op) -> bool:
    """Whether ONNX Runtime's integer form of an operation would give other results."""
    if op.name.startswith("avg_pool"):
        # It divides a window that overhangs the edge by the whole kernel's size.
        overhangs = op.options.get("ceil_mode", op.options.get(4))
        return bool(overhangs and op.options.get("count_include_pad", op.options.get(5, True)))
    # It would round float weights, with one scale for them all.
    return op.name.startswith(_PRODUCTS) and not _runs_in_integers(op.modules[-1])


def _runs_in_integers(layer: nn.Module) -> bool:
    if isinstance(layer, AwareLinear) and layer.input_quantizer:
        return layer.input_quantizer.bits == 8 and not layer.weight_quantizer.group_size
    return isinstance(layer, AwareConv)


class Activations:
    """`outputs` holds each convolution's result, after the norm that will join it."""

    def __init__(
        self,
        flow: Flow,
        placer: Placer,
        outputs: dict[Any, Value],
        make: Callable[[], FakeQuantize],
    ) -> None:
        self._flow, self._placer, self._outputs, self._make = flow, placer, outputs, make
        self._on_grid: dict[Value, nn.Module] = {}
        self._inputs = {flow.calls[layer][0].input for layer in outputs}

    def _source(self, value: Value) -> nn.Module | None:
        """The quantizer on whose grid the value lies."""
        while value not in self._on_grid and value.producer and value.producer.name in _MOVES:
            value = value.producer.inputs[0]
        return self._on_grid.get(value)

    def _follows_float(self, value: Value) -> bool:
        """Whether an operation that must stay in float leads here, with no grid in between."""
        waiting, seen = [value], set(self._on_grid)
        while waiting:
            if (each := waiting.pop()) in seen or (op := each.producer) is None:
                continue
            seen.add(each)
            if _must_stay_float(op):
                return True
            if not op.name.startswith(_PRODUCTS):
                waiting += op.inputs
        return False

    def _site(self, value: Value, holder: Any, name: str) -> Site:
        if source := self._source(value):
            return Site(source, repeats=True)
        kind = SiteAfterFloat if self._follows_float(value) else Site
        return kind(self._new(holder, name))

    def _new(self, holder: Any, name: str) -> FakeQuantize:
        count = sum(each.startswith(name) for each in holder.quantizers)
        holder.quantizers[name + str(count or "")] = quantizer = self._make()
        return quantizer

    def _quantize(self, value: Value, holder: Any, name: str) -> nn.Module:
        if value not in self._on_grid:
            site = self._site(value, holder, name)
            self._on_grid[value] = site.quantizer
            self._placer.place(value, site)
        return self._on_grid[value]

    def _result(self, value: Value) -> Value | None:
        return next(filter(self._placer.reaches, (_after_clamp(value), value)), None)

    def _convolution(self, layer: Any) -> None:
        given: Any = self._flow.calls[layer][0].input
        if given in self._on_grid or self._placer.reaches(given):
            layer.related["input"] = self._quantize(given, layer, "input")
        else:  # Its other readers then get the float values.
            site = self._site(given, layer, "input")
            layer.related["input"] = site.quantizer
            layer.register_forward_pre_hook(site.before)
        if result := self._result(self._outputs[layer]):
            self._quantize(result, layer, "output")

    def _joins(self, op: Op, holder: Any) -> bool:
        """Quantizes a sum or a concatenation, if it lies between convolutions."""
        assert op.output
        result, shapes = self._result(op.output), {value.tensor.shape for value in op.inputs}
        if (
            result is None
            or op.options.get("alpha", 1) != 1
            or (op.name == "add" and len(shapes) > 1)
        ):
            return False
        between = all(map(self._source, op.inputs)) or result in self._inputs
        if not (between and all(v in self._on_grid or self._placer.reaches(v) for v in op.inputs)):
            return False
        for value in op.inputs:
            self._quantize(value, holder, "operand")
        self._quantize(result, holder, "sum" if op.name == "add" else "concatenation")
        return True

    def place(self, ignored: set[nn.Module]) -> tuple[list[Op], list[Op]]:
        """Returns the sums and concatenations by convolutions: those quantized, and the rest."""
        holder, seen = next(iter(self._outputs)), set()
        joined: tuple[list[Op], list[Op]] = [], []
        for op in self._flow.ops:
            layer = op.modules[-1] if op.modules else None
            if layer in self._outputs and layer not in seen:
                seen.add(holder := layer)
                self._convolution(layer)
            elif op.name in ("add", "cat") and op.output and len(op.inputs) > 1:
                if layer in ignored or not op.output.tensor.is_floating_point():
                    continue
                if self._joins(op, holder):
                    joined[0].append(op)
                elif any(map(self._source, op.inputs)) and not hasattr(layer, "running_var"):
                    joined[1].append(op)
        self._placer.finish()
        return joined
