"""`quantize`: prepares, calibrates and converts a model, with its recurrent layers."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .. import lstm
from .._model.batches import Batches
from .._model.compare import difference
from .._model.inputs import check_calibration, check_max_error, paths_of, require_model
from .._model.outputs import Difference
from .._model.runs import left_as_found
from .._model.samples import Split, split
from .calibration.fitting import MAX_ERROR, Report, fit, require_usable
from .calibration.session import Session
from .models.convert import convert, own_memory, require_finite, with_fixed_ranges
from .models.prepare import NothingToQuantizeError, checked_options, prepare

_RECURRENT = (nn.LSTM, nn.GRU, nn.LSTMCell, nn.GRUCell)
_RECURRENT += (lstm.LSTM, lstm.GRU, lstm.LSTMCell, lstm.GRUCell)  # type: ignore[assignment]
# In dB, for each recurrent layer. The next is tried while the model's error is out of bounds.
_RECURRENT_TARGETS = (30.0, 36.0, 45.0, 60.0)


def _recurrent_layers(model: nn.Module, ignore: list[str]) -> list[str]:
    ignored = {module for path in ignore for module in model.get_submodule(path).modules()}
    found = model.named_modules()
    return [path for path, each in found if isinstance(each, _RECURRENT) and each not in ignored]


def _with_recurrent_layers(
    model: nn.Module, small: nn.Module, ignore: list[str], parts: Split, before: Report
) -> tuple[nn.Module, Report]:
    """`small` with those in integers too, as far as the bound allows."""
    bound = math.hypot(before.difference.error, MAX_ERROR) if before.bound is None else before.bound
    for target in _RECURRENT_TARGETS:
        whole = lstm.quantize_rnn(small, parts.fitted, lstm.QConfig(target), ignore)
        if (found := difference(model, whole, parts.checked)[0]).error <= bound:
            break
    change = f"  recurrent layers: each within {target:.0f} dB of float"
    return whole, before._replace(difference=found, changes=[*before.changes, change])


def quantize(
    model: nn.Module,
    calibration: Iterable[Any],
    weight_bits: int = 8,
    activation_bits: int | None = 8,
    group_size: int | None = None,
    ignore: Iterable[nn.Module | type | str] = (),
    *,
    max_error: float | None = None,
    reduce_range: bool = True,
) -> Any:
    """A copy of `model` with integer weights, which is checked to give nearly the same results.

    This is `prepare_qat`, `calibrate` and `convert_qat` with no copy of the float weights, and
    `quantize_rnn` for LSTMs and GRUs. It prints the error on held-out samples, and where it kept
    more precision. The copy takes and returns the same shapes. `model` is left as it is.

    Args:
        model: Any module.
        calibration: Typical inputs of `model`: each a tensor, a tuple of arguments or a dict of
            keyword arguments. A `DataLoader`'s labels are left out. About 128 images or 4,000
            tokens are enough.
        weight_bits: From 2 to 8.
        activation_bits: From 2 to 8, or None to quantize the weights alone.
        group_size: Gives every so many inputs of a linear layer or embedding a scale of their own.
            -1 is a whole row. The default is that at 8 bits, and 32 below.
        ignore: Modules that stay in float with all they hold, or their classes, names or patterns.
        max_error: As for `calibrate`: the bound on `compare`'s error.
        reduce_range: As for `prepare_qat`.

    Raises:
        TypeError: If `calibration` is no iterable of tensors.
        ValueError: If the model holds nothing to quantize, or the data is empty, all zeros or NaN.

    Example:
        >>> small = quantize(nn.Linear(64, 4), [torch.randn(32, 64)])  # doctest: +ELLIPSIS
        quantize, with 7-bit weights and 8-bit activations. Linear layers: 1
          error 0.0... with float, on 8 held-out samples
    """
    require_model(model)
    options = checked_options(weight_bits, activation_bits, group_size, reduce_range)
    check_calibration(calibration, optional=False)
    check_max_error(max_error)
    paths = paths_of(model, ignore, "ignore")
    recurrent = _recurrent_layers(model, paths)
    require_finite(model)
    with contextlib.ExitStack() as undo, torch.inference_mode(False):
        batches = undo.enter_context(contextlib.closing(Batches.of(model, calibration)))
        require_usable(batches)
        with left_as_found(model), torch.no_grad():
            parts = undo.enter_context(contextlib.closing(split(model.eval(), batches)))
        try:
            aware, summary = prepare(model, parts.fitted[0].arguments, options, paths, recurrent)
        except NothingToQuantizeError:
            if not recurrent:
                raise
            small, summary = model, "with 8-bit recurrent layers"
            report = Report(Difference(), parts, max_error or MAX_ERROR, [])
        else:
            with (session := Session(aware)).entered():
                report = fit(session, parts, max_error, agree=False)
            small = own_memory(convert(with_fixed_ranges(aware)), model)
        if recurrent:
            small, report = _with_recurrent_layers(model, small, paths, parts, report)
    print(f"quantize, {summary}\n  {report}")
    return small.eval()
