"""Chooses the activations that an integer runtime needs quantized."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import nn

from ..._model.flow import Flow, Op, Value
from .layers import ActivationQuantizer
from .sites import Placer, Site, SiteAfterFloat

# A runtime gives these for free with the rounding after them.
_CLAMPS = ("relu", "relu6", "hardtanh")
# These only pick or move values, which so keep their qparams.
_MOVES = ("max_pool1d", "max_pool2d", "max_pool3d", "view", "reshape", "permute", "transpose")
# The starts of the names of those that multiply by weights.
_PRODUCTS = ("conv", "linear", "addmm", "matmul")


class Ends(NamedTuple):
    """A convolution's input, and its result after any norm that will join it.

    Each is None where the layer must quantize it by itself, as when it runs more than once.
    """

    input: Value | None
    output: Value | None


def _after_clamp(value: Value) -> Value:
    op = value.users[0] if len(value.users) == 1 else None
    return op.output if op and op.name in _CLAMPS and op.output else value


class Activations:
    """Places quantizers around `convolutions`, which are all that multiply in integers here."""

    def __init__(
        self,
        flow: Flow,
        placer: Placer,
        convolutions: Collection[nn.Module],
        make: Callable[[], ActivationQuantizer],
    ) -> None:
        self._flow, self._placer, self._convolutions, self._make = flow, placer, convolutions, make
        self._on_grid: dict[Value, nn.Module] = {}
        self._at_readers: dict[Value, Site] = {}
        self._inputs: set[Value | None] = set()
        self.joined: list[Op] = []

    def _must_stay_float(self, op: Op) -> bool:
        """Whether ONNX Runtime's integer form of an operation would give other results."""
        if op.name.startswith("avg_pool"):
            # It divides a window that overhangs the edge by the whole kernel's size.
            overhangs = op.options.get("ceil_mode", op.options.get(4))
            return bool(overhangs and op.options.get("count_include_pad", op.options.get(5, True)))
        # It would round float weights, with one scale for them all.
        return op.name.startswith(_PRODUCTS) and op.modules[-1] not in self._convolutions

    def _source(self, value: Value) -> nn.Module | None:
        """The quantizer that has rounded the value."""
        while value not in self._on_grid and value.producer and value.producer.name in _MOVES:
            value = value.producer.inputs[0]
        return self._on_grid.get(value)

    def _follows_float(self, value: Value) -> bool:
        """Whether an operation that must stay in float leads here, with no quantizer in between."""
        waiting, seen = [value], set(self._on_grid)
        while waiting:
            if (each := waiting.pop()) in seen or (op := each.producer) is None:
                continue
            seen.add(each)
            if self._must_stay_float(op):
                return True
            if not op.name.startswith(_PRODUCTS):
                waiting += op.inputs
        return False

    def _site(self, value: Value, holder: Any, name: str) -> Site:
        if source := self._source(value):
            return Site(source, repeats=True)
        kind = SiteAfterFloat if self._follows_float(value) else Site
        return kind(self._new(holder, name))

    def _new(self, holder: Any, name: str) -> ActivationQuantizer:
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

    def _serves_all_readers(self, value: Value) -> bool:
        """A module's own code may take other paths, so it gets a site only where that gains."""
        names = {op.name for op in [*value.users, value.producer] if op}
        gains = not names.isdisjoint(("add", "cat", *_MOVES))
        return self._placer.reaches(value, in_own_code=gains)

    def _convolution(self, layer: Any, ends: Ends) -> None:
        if ends.input is None:
            layer.related["input"], layer.inner = self._new(layer, "input"), ("input",)
        elif ends.input in self._on_grid or self._serves_all_readers(ends.input):
            layer.related["input"] = self._quantize(ends.input, layer, "input")
        else:  # Its other readers then get the float values.
            if ends.input not in self._at_readers:
                self._at_readers[ends.input] = self._site(ends.input, layer, "input")
            layer.related["input"] = self._at_readers[ends.input].quantizer
            layer.register_forward_pre_hook(self._at_readers[ends.input].before)
        if ends.output is None:
            layer.related["output"] = self._new(layer, "output")
            layer.inner += ("output",)
        elif result := self._result(ends.output):
            layer.related["output"] = self._quantize(result, layer, "output")

    def _joins(self, op: Op, holder: Any) -> bool:
        """Quantizes a sum or a concatenation, if it lies between convolutions."""
        assert op.output
        result, shapes = self._result(op.output), {value.shape for value in op.inputs}
        if (
            result is None
            or op.options.get("alpha", 1) != 1
            or (op.name == "add" and len(shapes) > 1)
        ):
            return False
        between = all(map(self._source, op.inputs)) or result in self._inputs
        if not (between and all(v in self._on_grid or self._placer.reaches(v) for v in op.inputs)):
            return False
        operands = [self._quantize(value, holder, "operand") for value in op.inputs]
        total = self._quantize(result, holder, "sum" if op.name == "add" else "concatenation")
        holder.related.setdefault("joins", []).append([*operands, total])
        return True

    def _is_open_join(self, op: Op, ignored: set[nn.Module]) -> bool:
        is_join = op.name in ("add", "cat") and len(op.inputs) > 1 and op not in self.joined
        return bool(is_join and op.output and op.output.is_float and op.modules[-1] not in ignored)

    def place(self, layers: dict[Any, Ends], ignored: set[nn.Module]) -> None:
        """Around `layers`, and the sums and concatenations that then lie between convolutions."""
        self._inputs |= {ends.input for ends in layers.values()}
        holder, seen = next(iter(layers)), set()
        for op in self._flow.ops:
            layer = op.modules[-1] if op.modules else None
            if layer in layers and layer not in seen:
                seen.add(holder := layer)
                self._convolution(layer, layers[layer])
            elif self._is_open_join(op, ignored) and self._joins(op, holder):
                self.joined.append(op)

    def unjoined(self, ignored: set[nn.Module]) -> list[Op]:
        """The sums and concatenations with both quantized and float operands."""
        return [
            op
            for op in self._flow.ops
            if self._is_open_join(op, ignored)
            and any(map(self._source, op.inputs))
            and not hasattr(op.modules[-1], "running_var")
        ]
