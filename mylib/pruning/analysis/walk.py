"""Applying the channel rules to exported graphs."""

import collections
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize

from ..._core import compat
from ..._model.state import stored_tensors
from ...quantization import FakeQuantize
from ..cuts import Shape
from .call import RULES, Call, NoRule, Rule, Value, values_in
from .coupling import Coupling, Labels, Reach
from .heads import head_axes
from .rules import elementwise
from .running import Graph
from .zeros import masked_channels_are_zero

# Operators that run a subgraph once, and the position of that subgraph among their arguments.
_REGIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}

OUTPUT = "they are part of the model's output"


class Step(NamedTuple):
    """A call together with the labels of its results."""

    call: Call
    results: list[Value]


class Slot(NamedTuple):
    """An axis of a stored tensor. `labels` is (groups, size): one row unless it is grouped."""

    tensor: str
    axis: int
    labels: Labels


def result_shapes(node: fx.Node) -> list[Shape]:
    result = node.meta.get("val")
    results = result if isinstance(result, list | tuple) else [result]
    return [tuple(each.shape) for each in results if isinstance(each, Tensor)]


def operator_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """List the nodes that `Walker.walk` makes a step of, in the same order."""
    nodes = []
    for node in module.graph.nodes:
        if (region := _region(module, node)) is not None:
            nodes += operator_nodes(region[0])
        elif node.op == "call_function" and node.target is not operator.getitem:
            nodes.append(node)
    return nodes


def _region(module: fx.GraphModule, node: fx.Node) -> tuple[fx.GraphModule, int] | None:
    position = _REGIONS.get(getattr(node.target, "__name__", ""))
    if position is None:
        return None
    return getattr(module, node.args[position].target), position + 1  # type: ignore[union-attr, arg-type]


class Walker:
    """Walks one or more graphs of a model, all sharing the labels of its stored tensors."""

    def __init__(self, model: nn.Module, reach: Reach) -> None:
        self.model = model
        self.channels = Coupling(reach)
        # The attributes that the model's code counts with, and the axes whose sizes they give.
        self.used: set[str] = set()
        self.sizes: list[tuple[list[str], Labels]] = []
        # The outputs of the first graph.
        self.results: list[Value] = []
        self.uses: collections.Counter[str] = collections.Counter()
        self.stored: dict[str, Value] = {}
        self._by_path = dict(model.named_modules(remove_duplicate=False))
        self._paths = {module: path for path, module in model.named_modules()}
        reasons = _untouchable(model)
        for name, (tensor, _) in stored_tensors(model).items():
            axes = [
                self.channels.fixed(size, reasons[name])
                if name in reasons
                else self.channels.fresh(size)
                for size in tensor.shape
            ]
            plain = name not in reasons
            maskable = plain and isinstance(tensor, nn.Parameter)
            self.stored[name] = Value(axes, maskable or not plain, name if plain else None)

    def walk(self, graph: Graph) -> list[Step]:
        channels = self.channels
        if channels.reach.heads and channels.splits is None:
            scout = Walker(self.model, channels.reach)
            scout.channels.splits = []
            scout.walk(graph)
            channels.head_axes |= head_axes(scout.channels)
        self.used |= graph.used
        inputs = [
            self.stored[graph.stored[node.name]]
            if node.name in graph.stored
            else self._fixed_like(node, "they are tied to an input or a constant of the model")
            for node in graph.module.graph.find_nodes(op="placeholder")
        ]
        for name in graph.aliased:
            for labels in self.stored[name].axes:
                self.channels.pin(labels, f"'{name}' is also used through a plain attribute")
        steps: list[Step] = []
        results = list(values_in(self._walk(graph.module, inputs, steps)))
        self.results = self.results or ([] if graph.stop else results)
        for position, value in enumerate(results):
            self._prepare(value, None)
            if channels.reach.embedding and position in graph.encoded:
                continue
            if graph.stop:
                for labels in value.axes:
                    channels.pin(labels, "code that does not export may read them")
            elif channels.reach.heads and len(value.axes) >= 4:
                channels.returned += value.axes
            else:
                for labels in value.axes:
                    channels.pin(labels, OUTPUT)
        return steps

    def unused_weights(self) -> list[str]:
        weights = (value for value in self.stored.values() if value.maskable and value.axes[1:])
        return [value.name for value in weights if value.name and not self.uses[value.name]]

    def slots(self) -> list[Slot]:
        """List the axes of the stored tensors. Call it once, after the last walk."""
        slots = []
        for name, value in self.stored.items():
            rows = [labels[None] for labels in value.axes]
            if uses := self.channels.grouped.get(name):
                if len(uses) != self.uses[name]:  # Other operators need one set of columns.
                    self.channels.tie(value.axes[1], *uses[0])
                rows[1] = uses[0]
            slots += [Slot(name, axis, labels) for axis, labels in enumerate(rows)]
        return slots

    def _walk(self, module: fx.GraphModule, inputs: list[Any], steps: list[Step]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            args: Any = fx.map_arg(node.args, lambda each: values.get(each, each))
            if node.op == "output":
                return args[0]
            if node.op != "call_function":
                continue
            if (region := _region(module, node)) is not None:
                values[node] = self._walk(region[0], list(args[region[1] :]), steps)
            elif node.target is torch.ops.mylib_analysis.note.default:
                self.sizes.append((args[2].split("\n"), args[0].axes[args[1]]))
            elif node.target is operator.getitem:
                values[node] = args[0][args[1]] if isinstance(args[0], list | tuple) else node
            else:
                kwargs: Any = fx.map_arg(node.kwargs, lambda each: values.get(each, each))
                steps.append(self._step(node, args, kwargs))
                values[node] = _in_places(node, steps[-1].results)

    def _step(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step:
        name, named, rule = _identify(node.target, args, kwargs)
        stack = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
        paths = [path.removeprefix("model").removeprefix(".") for path in stack]
        module = next((self._by_path[p] for p in paths[::-1] if p in self._by_path), self.model)
        path = self._paths[module]
        call = Call(name, named, result_shapes(node), module, path, self.channels, node)
        for value in call.tensors():
            self._prepare(value, call)
        if rule is not None and _is_static(node):
            try:
                results = list(values_in(rule(call)))
                if [tuple(axis.size for axis in each.axes) for each in results] == call.shapes:
                    for result in results:
                        result.zeroed = not result.scratch and masked_channels_are_zero(call)
                        if result not in call.tensors():
                            result.made_by = call
                    return Step(call, results)
            except NoRule:
                pass
        reason = f"there is no rule for {call.where}"
        for value in call.tensors():
            self._prepare(value, None)
            for labels in value.axes:
                self.channels.pin(labels, reason)
        results = [self._fixed(shape, reason) for shape in call.shapes]
        for result in results:
            result.made_by = call
        return Step(call, results)

    def _prepare(self, value: Value, call: Call | None) -> None:
        """Count a use of a value, and drop the refinements that this use cannot honour."""
        name = "" if call is None else call.operator
        if value.name is not None:
            self.uses[value.name] += 1
        if name != "mylib_analysis.recurrent":
            value.uniform = False
        if value.layers is not None and not (call and _keeps_layers_apart(call)):
            self.channels.tie(*value.layers)
            value.layers = None

    def _fixed(self, shape: Shape, reason: str) -> Value:
        # A size that depends on the data is symbolic. No rule sees such a tensor.
        return Value([self.channels.fixed(n if isinstance(n, int) else 1, reason) for n in shape])

    def _fixed_like(self, node: fx.Node, reason: str) -> Any:
        return _in_places(node, [self._fixed(shape, reason) for shape in result_shapes(node)])


def _keeps_layers_apart(call: Call) -> bool:
    by_layer = call.operator in ("aten.select", "aten.unbind", "aten.cat") and call["dim"] == 0
    return by_layer and all(value.layers for value in call.tensors())


def _in_places(node: fx.Node, results: list[Value]) -> Any:
    """Arrange labelled results as the node returns them. A result that is no tensor is the node."""
    result, remaining = node.meta.get("val"), iter(results)
    if isinstance(result, list | tuple):
        return [next(remaining) if isinstance(each, Tensor) else node for each in result]
    return next(remaining, node)


def _identify(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[str, dict[str, Any], Rule | None]:
    """Return an operator's name, its arguments by name, and its rule."""
    if not isinstance(target, type(torch.ops.aten.add.Tensor)):
        return getattr(target, "__name__", str(target)), {"args": args, **kwargs}, None
    schema = compat.schema_of(target)
    name = schema.name.replace("::", ".")
    name = name if name.endswith("__") else name.removesuffix("_")
    named = {
        argument.name: args[position]
        if position < len(args)
        else kwargs.get(argument.name, argument.default_value)
        for position, argument in enumerate(schema.arguments)
    }
    if any(argument.is_out for argument in schema.arguments):
        return name, named, None
    tags = target.tags
    pointwise = torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
    return name, named, RULES.get(name, elementwise.singular if pointwise else None)


def _is_static(node: fx.Node) -> bool:
    """Whether every size and number that the node takes or gives is known."""
    shapes = [shape for each in (node, *node.all_input_nodes) for shape in result_shapes(each)]
    sizes_known = all(isinstance(size, int) for shape in shapes for size in shape)
    return sizes_known and all(map(result_shapes, node.all_input_nodes))


def _untouchable(model: nn.Module) -> dict[str, str]:
    """Find the stored tensors that cannot be masked or cut, with the reason for each."""
    derived: dict[nn.Module, str] = {}
    for path, module in model.named_modules():
        # The older weight_norm, spectral_norm and prune keep the weight as a plain attribute.
        hooked = any(
            f"{name}_{suffix}" in compat.parameters_of(module)
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
            for suffix in ("orig", "v")
        )
        chains: Any = module.parametrizations if parametrize.is_parametrized(module) else {}
        links = [link for chain in chains.values() for link in chain]
        if hooked or not all(isinstance(link, FakeQuantize) for link in links):
            parts = [module, *getattr(module, "parametrizations", nn.Module()).modules()]
            derived.update(dict.fromkeys(parts, f"'{path}' has a parametrization of its own"))
    stored = stored_tensors(model)
    plain = {
        name: tensor.data_ptr()
        for name, (tensor, _) in stored.items()
        if type(tensor.data) is Tensor
        and tensor.layout == torch.strided
        and not tensor.is_quantized
    }
    sharers = collections.Counter(plain.values())
    reasons = {}
    for name, (_, owners) in stored.items():
        if name not in plain:
            reasons[name] = f"'{name}' is not a plain dense tensor"
        elif sharers[plain[name]] > 1:
            reasons[name] = f"'{name}' shares its memory with another tensor"
        elif reason := next((derived[module] for module, _ in owners if module in derived), None):
            reasons[name] = reason
    return reasons
