"""What a channel rule is given, and how it is registered."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from ..cuts import Shape
from .coupling import Coupling, Labels, Work, is_fixed


@dataclass(eq=False)
class Value:
    """A tensor in the graph, as the labels of each of its axes."""

    axes: list[Labels]
    # The labels are a parameter's own, and masking them there zeroes those slices here.
    maskable: bool = False
    # The name of the parameter or buffer, if this is one.
    name: str | None = None
    # All elements are equal, as in a recurrent layer's default state.
    uniform: bool = False
    # The masked model gives zeros in the pruned positions of axis 1.
    zeroed: bool = False
    # What an operator keeps for its backward pass. Its shape is of no interest.
    scratch: bool = False
    # For stacked recurrent states, each layer's own labels for the last axis, as yet untied.
    layers: list[Labels] | None = None
    made_by: "Call | None" = field(default=None, repr=False)


def layer_of(weight: str) -> str:
    """The name under which a weight's output channels are reported."""
    return weight.removesuffix(".parametrizations.weight.original").removesuffix(".weight")


class NoRule(Exception):
    """Raised by a rule for a form of its operator that it does not cover."""


@dataclass(eq=False)
class Call:
    """One operator call in the graph."""

    operator: str
    # Arguments by their names in the schema, defaults included. Tensors are `Value`s.
    args: dict[str, Any]
    # The shape of each tensor that the call returns.
    shapes: list[Shape]
    # The innermost module that was running, and its name.
    module: nn.Module
    path: str
    channels: Coupling
    # The graph's node, which is the same in every walk.
    node: fx.Node
    # Labels whose count appears as a number among the arguments. The graph cannot tell whether the
    # model's code reads that number from a tensor, so a trial cut has to.
    counted: list[Labels] = field(default_factory=list)
    # The channels that it sums with a weight, those that it makes, and attention's heads.
    read: list[Labels] = field(default_factory=list)
    made: list[Labels] = field(default_factory=list)
    heads: list[Labels] = field(default_factory=list)

    def __getitem__(self, name: str) -> Any:
        if name not in self.args:
            raise NoRule
        return self.args[name]

    @property
    def input(self) -> Value:
        return next(self.tensors())

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def where(self) -> str:
        place = f"'{self.path}'" if self.path else "the model"
        return f"{self.operator} in {place} ({type(self.module).__name__})"

    def tensors(self) -> Iterator[Value]:
        return values_in(list(self.args.values()))

    def dim(self, name: str = "dim", rank: int | None = None) -> int:
        """Return an axis argument, counted from the front of the input or of `rank` axes."""
        rank = len(self.input.axes) if rank is None else rank
        if rank == 0 or not isinstance(self[name], int):
            raise NoRule
        return self[name] % rank

    def fixed(self, sizes: Iterable[int]) -> list[Labels]:
        return [self.channels.fixed(size, f"{self.where} needs all of them") for size in sizes]

    def scratch(self, result: int) -> Value:
        return Value(self.fixed(self.shapes[result]), scratch=True)

    def pin(self, axes: Iterable[Labels]) -> list[Labels]:
        return [self.channels.pin(axis, f"{self.where} needs all of them") for axis in axes]

    def pin_others(self, *handled: Value | None) -> None:
        """Keep whole every tensor argument but these."""
        for value in self.tensors():
            if value not in handled:
                self.pin(value.axes)

    def contract(self, labels: Labels, weight: Value, columns: Labels) -> None:
        """Record a sum over `labels`, weighted by the axis of `weight` labelled `columns`.

        Masking the weight there is what makes a channel removable, whatever its value.
        """
        self.channels.tie(labels, columns)
        if weight.maskable:
            self.channels.columns.append(columns)
            self.read.append(columns)
        else:
            self.channels.pin(labels, f"{self.where} sums over them without a plain weight")

    def produce(self, weight: Value, labels: Labels) -> Labels:
        """Record that these labels of `weight` are a layer's output channels."""
        self.channels.filters.append(labels)
        self.made.append(labels)
        self.channels.outputs.append((self.layer_name(weight), labels))
        return labels

    def attend(self, *axes: Labels) -> None:
        """Record that each position of these axes is an attention of its own."""
        found = [axis for axis in axes if not is_fixed(axis)]
        self.heads += found
        self.channels.heads += found

    def layer_name(self, weight: Value) -> str:
        return self.path if weight.name is None else layer_of(weight.name)

    def count(self, axes: list[Labels], factor: float = 1) -> None:
        self.channels.work.append(Work(axes, factor))

    def sized(self, *axes: Labels) -> None:
        self.counted += [axis for axis in axes if not is_fixed(axis)]


Rule = Callable[[Call], Value | list[Value] | None]
RULES: dict[str, Rule] = {}


def rule(names: str, namespace: str = "aten") -> Callable[[Rule], Rule]:
    """Register a rule for the space-separated operators, in all overloads, in place or not.

    The rule ties or pins the axes of the call's arguments and returns the labels of its results.
    """

    def register(function: Rule) -> Rule:
        RULES.update({f"{namespace}.{name}": function for name in names.split()})
        return function

    return register


def values_in(tree: Any) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from values_in(item)
