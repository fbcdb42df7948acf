"""`calibrate`, and the order of its steps."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from torch import nn

from ..._model.batches import Batches
from ..._model.inputs import check_calibration, check_max_error, require_model, tensors_in
from ..._model.outputs import Difference
from ..._model.samples import Split, split
from ..fake_quant.modules import FakeQuantize
from ..fake_quant.observers import OBSERVERS
from ..integer.layers import Integer
from ..models import kinds
from . import rounding
from .observing import Statistics, calibrate_own
from .search import Search
from .session import Session

Model = TypeVar("Model", bound=nn.Module)
MAX_ERROR = 0.12
# One wrong token derails a generated text, and fewer than this show too few close calls.
_ENOUGH_TOKENS = 256


class Report(NamedTuple):
    difference: Difference
    parts: Split
    bound: float | None  # None where the user asked for few bits, and for no bound.
    changes: list[str]

    def __str__(self) -> str:
        error, count = self.difference.error, self.parts.held_out_count
        data = (
            f"{count} held-out sample{'s' * (count > 1)}"
            if count
            else "the one input that it fitted"
        )
        line = (
            f"error {error:.3f} and agreement {self.difference.agreement:.1%} with float, on {data}"
        )
        if self.bound is not None and error > self.bound:
            line += f". That is above max_error={self.bound}, and no more precision is on offer"
        return "\n".join([line, *self.changes])


def require_usable(batches: Batches) -> None:
    has_floats = has_values = False
    for number in range(len(batches)):
        for tensor in tensors_in(batches[number].arguments):
            if tensor.isnan().any():
                raise ValueError(f"batch {number + 1} gives NaN to the model")
            has_floats |= tensor.is_floating_point()
            has_values |= bool(tensor.any())
    if has_floats and not has_values:
        raise ValueError("calibration is all zeros, which gives no range. Use real inputs.")


def fit(session: Session, parts: Split, max_error: float | None, agree: bool) -> Report:
    """A prepared model's ranges, rounding and choices. Call it inside `session.entered()`."""
    for layer in session.layers:
        layer.choose(kinds.first_choice(layer))
    for quantizer in session.static:
        quantizer.choose([True])
    statistics = Statistics(session)
    statistics.add(parts.fitted)
    statistics.apply(agree=False)
    for quantizer in session.static:
        quantizer.choose([bool(quantizer.observed.any())])
    search = Search(session, statistics, parts.fitted, parts.checked, parts.fitted_count)
    search.settle(for_speed=max_error != math.inf)
    ran = [each for each in statistics.products if "sharers" not in each.related]  # type: ignore[operator]
    rounding.compensate(
        session, [each for each in ran if hasattr(each, "scale_gain")], parts.fitted
    )

    options = [layer.options for layer in session.layers]
    if max_error is None and any(min(o.weight_bits, o.activation_bits or 8) < 7 for o in options):
        heads = [layer for layer in session.layers if layer.related.get("is_head")]
        bound, difference = None, search.mend_few_bits(MAX_ERROR, heads)
    else:
        difference = search.mend(bound := max_error or MAX_ERROR)
        if max_error is None and difference.error > bound / 2:
            is_thin = 0 < difference.tokens < _ENOUGH_TOKENS
            difference = search.mend(bound / 2) if is_thin else search.take_bargains(difference)
    # The choices stand, and the ranges and means now cover all the data.
    statistics.add(parts.held_out)
    statistics.apply(agree)
    if agree:
        session.follow_first_rank()
    statistics.warn_of_missed()
    return Report(difference, parts, bound, search.changes())


def calibrate(model: Model, calibration: Iterable[Any], *, max_error: float | None = None) -> Model:
    """Fit every quantizer to data, in place, and return `model`.

    A model from `prepare_qat` is then checked against its float form, on a quarter of the samples
    that is held out. While its error exceeds `max_error`, the most harmful activations stay in
    float, and the most harmful weights get more bits. The error and the changes are printed.
    Weights of fewer than 8 bits get error-compensating rounding.

    The model runs in eval mode. Modes and switches are then as they were. If anything fails, so is
    all else.

    Args:
        model: The result of `prepare_qat`, or any module that holds a `FakeQuantize` or is one.
        calibration: Typical inputs of `model`: each a tensor, a tuple of arguments or a dict of
            keyword arguments, of any shapes. A `DataLoader`'s labels are left out.
        max_error: The bound on `compare`'s error. The default is 0.12, except that with 6 bits or
            fewer only the head and the few worst layers get more. `math.inf` changes nothing, and
            keeps every integer operator.

    Raises:
        TypeError: If `calibration` is no iterable of tensors.
        ValueError: If there is no quantizer, or the data is empty, all zeros or gives NaN.

    Example:
        >>> quantizer = calibrate(FakeQuantize(observer="minmax"), [torch.tensor([-1.0, 3.0])])
        >>> quantizer.max_value
        tensor([3.])
    """
    require_model(model)
    check_calibration(calibration, optional=False)
    check_max_error(max_error)
    # Ranks make different numbers of passes, so none may wait for the others in its forward.
    inner = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    session = Session(inner)
    quantizers = [each for each in session.paths if isinstance(each, FakeQuantize)]
    if any(isinstance(module, Integer) for module in session.paths):
        raise ValueError("the model has been converted: calibrate it before convert_qat")
    if not quantizers:
        raise ValueError("the model holds no FakeQuantize. Give it the result of prepare_qat.")
    own = [q for q in quantizers if OBSERVERS[q.observer].holds_range and q not in session.static]
    with contextlib.closing(Batches.of(inner, calibration)) as batches, session.entered():
        require_usable(batches)
        if own:
            calibrate_own(session, own, batches)
        if session.layers:
            with session.in_float():
                parts = split(inner, batches)
            with contextlib.closing(parts):
                print(f"calibrate: {fit(session, parts, max_error, agree=True)}")
    return model
