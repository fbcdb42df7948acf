"""Gives more precision where it helps most for its cost, until the model's error is in bounds."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ..._core.table import listed
from ..._model.batches import Batches
from ..._model.outputs import Difference
from ..integer.choices import FLOAT, ROW, UNQUANTIZED
from ..models.layers import AwareConv, AwareLinear
from . import harm, speed
from .observing import Statistics
from .session import Session

_ROUNDS = 6
# The search aims this far under the bound, since its estimates are rough.
_AIM = 0.93
# The fraction of all weights that may stay in float, and that "a few layers" have.
_MOST_FLOAT, _FEW = 0.01, 0.12
# A bargain removes a fraction of the error that is this many times its cost plus a slight one.
_BARGAIN, _SLIGHT = 4, 0.004
# What a layer's time grows by, where its activations become float and where it gets the eighth bit.
_FLOAT_COST, _UNSIGNED_COST = 1.0, 0.4
FOR_ERROR, FOR_SPEED = "for accuracy", "since integers would be slower"


class _Remedy(NamedTuple):
    key: harm.Key
    removes: float  # The fraction of its harm.
    cost: float  # A fraction of the model's time or size.
    apply: Callable[[], None]
    is_unasked: bool  # It undoes the few bits that the user asked for.


class Search:
    def __init__(
        self,
        session: Session,
        statistics: Statistics,
        fitted: Batches,
        checked: Batches,
        samples: int,
    ) -> None:
        self._session, self._statistics, self._samples = session, statistics, samples
        self._fitted, self._checked = fitted, checked
        self._harm: dict[harm.Key, float] | None = None
        self._changes: dict[str, list[Any]] = defaultdict(list)
        owners = [each for each in session.layers if _sharers(each)[0] is each]
        self._weights = {layer: layer.weight.numel() for layer in owners}
        self._size, self._float_size = sum(self._weights.values()), 0
        self._time = sum(statistics.products.values()) or 1

    def _note(self, what: str, module: Any) -> None:
        self._changes[what].append(module)

    def _set_bits(self, layer: Any, bits: int) -> None:
        before = layer.precision().weight_bits
        for each in _sharers(layer):
            choice = each.precision()
            size = each.options.linear_group_size(8) if bits <= 8 else ROW
            size = ROW if isinstance(each, AwareConv) else size
            choice = choice._replace(weight_bits=bits, group_size=size, is_compensated=False)
            if bits > 8 or (
                choice.input_group_size != UNQUANTIZED and size != each.precision().group_size
            ):
                # A range for each token is coarser than the groups that it had.
                choice = choice._replace(input_group_size=UNQUANTIZED)
                self._forget((each, "input"), 0)
            each.choose(choice)
            self._forget((each, "weight"), 4.0 ** (before - bits))

    def _forget(self, key: harm.Key, left: float) -> None:
        if self._harm and key in self._harm:
            self._harm[key] *= left

    def _raise(self, layer: Any) -> None:
        choice = layer.precision()
        if choice.weight_bits < 8 - choice.is_compensated:
            self._set_bits(layer, 8)
            self._note("8-bit weights, for accuracy", layer)
        elif self._float_size + self._weights[layer] <= _MOST_FLOAT * self._size:
            self._set_bits(layer, FLOAT)
            self._float_size += self._weights[layer]
            self._note("float weights, for accuracy", layer)

    def _unquantize(self, module: Any, why: str = FOR_ERROR) -> None:
        """A linear layer's input, or a static quantizer."""
        if isinstance(module, AwareLinear):
            module.choose(module.precision()._replace(input_group_size=UNQUANTIZED))
        else:
            module.choose([False])
        self._forget((module, "input" if isinstance(module, AwareLinear) else "output"), 0)
        if why:
            self._note(f"float activations, {why}", module)

    def settle(self, for_speed: bool = True) -> None:
        """Drops the roundings that buy no speed."""
        session, arguments = self._session, (self._session, self._statistics, self._samples)
        for layer in speed.slow_linear_layers(*arguments) if for_speed else ():
            self._unquantize(layer, FOR_SPEED)
        slow = speed.slow_islands(*arguments) if for_speed else []
        for layer in (each.layer for island in slow for each in island if each.layer is not None):
            self._note(f"float activations, {FOR_SPEED}", layer)
        kept = [island for island in speed.islands(session) if island not in slow]
        for quantizer in speed.needless_quantizers(session, kept):
            self._unquantize(quantizer, "")
        integer = {each.layer for island in speed.islands(session) for each in island}
        integer |= {each for each in session.layers if each.precision().input_group_size == ROW}
        for layer in self._weights:  # The eighth bit is free where no product can saturate.
            choice = layer.precision()
            is_reduced = choice.weight_bits == 7 < layer.options.weight_bits
            if is_reduced and not choice.is_compensated and integer.isdisjoint(_sharers(layer)):
                self._set_bits(layer, 8)

    def _remedies(self) -> Iterator[_Remedy]:
        """Seven compensated bits are as good as eight plain ones, so their next step is float."""
        session, products = self._session, self._statistics.products
        touched: dict[Any, float] = defaultdict(float)
        for layer, quantizers in speed.operators(session):
            for quantizer in quantizers:
                touched[quantizer] += products[layer] / self._time
        for each in session.static:
            if each.is_on():
                converting = speed.BETWEEN_LAYOUTS * self._statistics.values[each] / self._time
                cost, apply = (
                    _FLOAT_COST * touched[each] + converting,
                    _bound(self._unquantize, each),
                )
                yield _Remedy((each, "output"), 1, cost, apply, each.bits < 8)
        for layer in session.layers:
            choice, time = layer.precision(), products[layer] / self._time
            if choice.input_group_size != UNQUANTIZED:
                apply, is_unasked = (
                    _bound(self._unquantize, layer),
                    layer.options.activation_bits < 8,
                )
                yield _Remedy((layer, "input"), 1, _FLOAT_COST * time, apply, is_unasked)
            if layer not in self._weights or choice.weight_bits > 8:
                continue
            size, apply = self._weights[layer] / self._size, _bound(self._raise, layer)
            if choice.weight_bits < layer.options.weight_bits and not choice.is_compensated:
                yield _Remedy((layer, "weight"), 0.75, _UNSIGNED_COST * time, apply, False)
            elif choice.weight_bits < 8 - choice.is_compensated:
                yield _Remedy(
                    (layer, "weight"), 1 - 4.0 ** (choice.weight_bits - 8), size, apply, True
                )
            elif size + self._float_size / self._size <= _MOST_FLOAT:
                yield _Remedy((layer, "weight"), 1, size / _MOST_FLOAT + time, apply, False)

    def _gain(self, remedy: _Remedy) -> float:
        assert self._harm is not None
        module, part = remedy.key
        members = _sharers(module) if part == "weight" else [module]
        return remedy.removes * sum(self._harm.get((each, part), 0) for each in members)

    def _ranked(self, is_wanted: Callable[[_Remedy], bool]) -> list[_Remedy]:
        remedies = list(filter(is_wanted, self._remedies()))
        if remedies and self._harm is None:
            self._harm = harm.measure(self._session, self._fitted)
        # No change is free, however small its layer.
        least = 0.1 / len(self._session.layers)
        return sorted(
            remedies, key=lambda each: self._gain(each) / (each.cost + least), reverse=True
        )

    def mend(
        self, bound: float, is_wanted: Callable[[_Remedy], bool] = lambda _: True
    ) -> Difference:
        """Returns the difference that remains."""
        for turn in range(_ROUNDS + 3):  # The last ones take all steps from few bits to float.
            difference = self._session.difference(self._checked)
            if difference.error <= bound or not (remedies := self._ranked(is_wanted)):
                return difference
            total, aim = sum((self._harm or {}).values()), _AIM * bound
            # The estimates may be right as they are, or only in proportion. Start with less.
            in_proportion = total * (1 - (aim / difference.error) ** 2)
            needed = (
                min(in_proportion, max(total - aim**2, in_proportion / 3))
                if turn < 2
                else in_proportion
            )
            for remedy in remedies:
                needed -= self._gain(remedy)
                remedy.apply()
                if needed <= 0 < total and turn < _ROUNDS:
                    break
            self.settle()
        return self._session.difference(self._checked)

    def take_bargains(self, before: Difference) -> Difference:
        """Makes the changes that remove far more of the error than they cost. A few held-out
        samples can miss what harms others, and this is cheap insurance."""
        remedies = self._ranked(lambda each: not each.is_unasked)
        least = sum((self._harm or {}).values()) * _BARGAIN
        bargains = [each for each in remedies if self._gain(each) > least * (each.cost + _SLIGHT)]
        for remedy in bargains:
            remedy.apply()
        self.settle()
        return self._session.difference(self._checked) if bargains else before

    @contextlib.contextmanager
    def _without_few_bits(self) -> Iterator[None]:
        few = [
            quantizer
            for layer in self._session.layers
            for quantizer in layer.modules()
            if getattr(quantizer, "bits", 8) < 8
            and (layer.options.weight_bits < 8 or quantizer is not layer.weight_quantizer)
        ]
        with self._session.without(few):
            yield

    def mend_few_bits(self, bound: float, heads: list[Any]) -> Difference:
        """The user asked for few bits, so only the heads and the few worst layers get more."""
        with self._without_few_bits():
            self.mend(bound, lambda each: not each.is_unasked)
        difference = self._session.difference(self._checked)
        if difference.error <= bound:
            return difference
        self._harm, spent = None, 0.0
        heads = [_sharers(each)[0] for each in heads if each.precision().weight_bits < 8]
        if 2 * sum(self._weights[each] for each in set(heads)) < self._size:
            for layer in dict.fromkeys(heads):
                self._raise(layer)
        for remedy in self._ranked(lambda each: each.is_unasked):
            worth = self._gain(remedy) > remedy.cost * sum((self._harm or {}).values())
            if worth and spent + remedy.cost <= _FEW:
                spent += remedy.cost
                remedy.apply()
        self.settle()
        return self._session.difference(self._checked)

    def changes(self) -> list[str]:
        paths = self._session.paths
        return [
            f"  {what}: {listed([paths[each] for each in dict.fromkeys(modules)])}"
            for what, modules in self._changes.items()
        ]


def _sharers(layer: Any) -> list[Any]:
    """The layers with its weight. They are quantized alike, so that it is stored once."""
    return layer.related.get("sharers", [layer])  # type: ignore[no-any-return]


def _bound(method: Callable[[Any], None], module: Any) -> Callable[[], None]:
    return lambda: method(module)
