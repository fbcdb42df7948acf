"""Sets the ranges of a model's quantizers from data."""

import contextlib
import copy
import warnings
from collections import Counter
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from ..._core.calibration import Progress, check_calibration
from ..._core.inputs import as_arguments
from ..modules import FakeQuantize

Model = TypeVar("Model", bound=nn.Module)
_MODES = ("momentum", "quantizing", "_observes_in_eval")


def _put_back(quantizer: FakeQuantize, modes: dict[str, Any], frozen: bool) -> None:
    quantizer.freeze(frozen)
    for name in _MODES:
        vars(quantizer).pop(name, None)
    vars(quantizer).update(modes)


def calibrate(model: Model, batches: Iterable[Any]) -> Model:
    """Take every `FakeQuantize`'s range anew from `batches`, in place, and return `model`.

    The model runs in eval mode with quantization off, and all batches count alike. Modes and
    switches are then as they were. If anything fails, so are the ranges.

    Args:
        model: The result of `prepare_qat`, or any module that holds a `FakeQuantize` or is one.
        batches: Typical inputs of `model`: each a tensor, a tuple of arguments or a dict of
            keyword arguments.

    Raises:
        ValueError: If there is no quantizer or no batch, or the batches give NaN.

    Example:
        >>> quantizer = calibrate(FakeQuantize(observer="minmax"), [torch.tensor([-1.0, 3.0])])
        >>> quantizer.max_value
        tensor([3.])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if batches is None:
        raise TypeError("batches must be an iterable of inputs, got None")
    check_calibration(batches)
    names = {m: path for path, m in model.named_modules() if isinstance(m, FakeQuantize)}
    if not names:
        raise ValueError("the model holds no FakeQuantize. Give it the result of prepare_qat.")
    before = {q: copy.deepcopy(q.state_dict()) for q in names if q.observer != "dynamic"}
    calls, progress, count = Counter[nn.Module](), Progress(), 0

    def weigh(quantizer: Any, args: tuple[Any, ...]) -> None:
        if args[0].isnan().any():
            raise ValueError(f"batch {count} gives NaN at {names[quantizer] or 'the quantizer'}")
        calls[quantizer] += 1
        if calls[quantizer] == 1:
            quantizer.reset_parameters()
        quantizer.momentum = 1 / calls[quantizer]

    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for quantizer in names:
            modes = {name: value for name, value in vars(quantizer).items() if name in _MODES}
            undo.callback(
                _put_back, quantizer, modes, quantizer in before and bool(quantizer.frozen)
            )
            quantizer.enable_observer().disable_fake_quant()
            if quantizer in before:
                undo.enter_context(quantizer.register_forward_pre_hook(weigh))
        try:
            for count, batch in enumerate(batches, 1):
                progress(f"calibrating on batch {count}")
                args, kwargs = as_arguments(model, batch)
                model.eval()(*args, **kwargs)
                if not before:
                    break  # Every range is dynamic.
            if count == 0:
                raise ValueError("batches is empty")
        except BaseException:
            for quantizer, state in before.items():
                quantizer.load_state_dict(state)
            raise
        model.eval()  # Each quantizer then notes its range for an export.
    if missed := [names[quantizer] for quantizer in before if quantizer not in calls]:
        warnings.warn(f"the batches never reach {', '.join(missed)}", stacklevel=2)
    return model
