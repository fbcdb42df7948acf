"""Finds the integer operators that would make a model slower, and the quantizers that none needs.

An integer operator saves time on each multiply-add, and loses some on each value that goes from
float to integers or back. The prices are ONNX Runtime's on AVX2, where integers gain the least.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ..integer.choices import ROW
from ..models.layers import AwareConv, AwareLinear
from .observing import Statistics
from .session import Session

# In multiply-adds that run in integers: the price of converting one value at a linear layer, at a
# convolution, and between integer and float convolutions, whose layouts differ too.
_AT_LINEAR, _AT_CONVOLUTION, BETWEEN_LAYOUTS = 90, 110, 400
# A loss of fewer for each sample, which is some microseconds, does not count.
_NOTHING = 5e6


class Operator(NamedTuple):
    """A convolution, sum or concatenation. It runs in integers if all its quantizers are on."""

    layer: Any
    quantizers: list[Any]  # The result's is last.


def operators(session: Session) -> list[Operator]:
    found = []
    for layer in session.layers:
        if isinstance(layer, AwareConv) and "input" in layer.related:
            ends = [layer.related.get(name) for name in ("input", "output")]
            found.append(Operator(layer, [each for each in ends if each is not None]))
            found += [Operator(None, each) for each in layer.related.get("joins", ())]
    return found


def _is_integer(operator: Operator) -> bool:
    layer = operator.layer
    has_integers = layer is None or layer.precision().weight_bits <= 8
    return has_integers and all(each.is_on() for each in operator.quantizers)


def islands(session: Session) -> list[list[Operator]]:
    """The integer operators, grouped so that no float lies within a group."""
    groups: list[tuple[set[Any], list[Operator]]] = []
    for operator in filter(_is_integer, operators(session)):
        own, members = set(operator.quantizers), [operator]
        for quantizers, others in [group for group in groups if group[0] & own]:
            groups.remove((quantizers, others))
            own, members = own | quantizers, others + members
        groups.append((own, members))
    return [members for _, members in groups]


def _gain(island: list[Operator], statistics: Statistics, price: int) -> float:
    made = {each.quantizers[-1] for each in island}
    read = {quantizer for each in island for quantizer in each.quantizers[:-1]}
    gain: float = -price * sum(statistics.values[each] for each in made ^ read)
    for layer in (each.layer for each in island if each.layer is not None):
        # Depthwise convolutions gain nothing, and other grouped ones lose.
        factor = 1 if layer.groups == 1 else 0 if layer.matrix().shape[1] == 1 else -0.5
        gain += factor * statistics.products[layer]
    return gain


def slow_islands(session: Session, statistics: Statistics, samples: int) -> list[list[Operator]]:
    found = islands(session)
    count = sum(each.layer is not None for island in found for each in island)
    is_mixed = count < sum(each.layer is not None for each in operators(session))
    price = BETWEEN_LAYOUTS if is_mixed else _AT_CONVOLUTION
    if sum(_gain(island, statistics, price) for island in found) > -_NOTHING * samples:
        return []
    return [island for island in found if _gain(island, statistics, BETWEEN_LAYOUTS) < 0]


def slow_linear_layers(session: Session, statistics: Statistics, samples: int) -> list[Any]:
    """Those that are too narrow to pay for a range for each token."""
    losses = {
        layer: _AT_LINEAR * statistics.values[layer] - statistics.products[layer]
        for layer in session.layers
        if isinstance(layer, AwareLinear) and layer.precision().input_group_size == ROW
    }
    slow = [layer for layer, loss in losses.items() if loss > 0]
    return slow if sum(map(losses.__getitem__, slow)) > _NOTHING * samples else []


def needless_quantizers(session: Session, kept: Iterable[list[Operator]]) -> list[Any]:
    """Those that are on, and serve no integer convolution in these islands."""
    useful = [island for island in kept if any(each.layer is not None for each in island)]
    needed = {quantizer for island in useful for each in island for quantizer in each.quantizers}
    known = {quantizer for each in operators(session) for quantizer in each.quantizers}
    return [q for q in session.static if q in known and q not in needed and q.is_on()]
