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
from ..._core.inputs import as_arguments, require_model
from ..modules import FakeQuantize
from .integer import Integer
from .layers import AwareProduct

Model = TypeVar("Model", bound=nn.Module)
_MODES = ("momentum", "quantizing", "_observes_in_eval")


def _put_back(quantizer: FakeQuantize, modes: dict[str, Any], frozen: bool) -> None:
    quantizer.freeze(frozen)
    for name in _MODES:
        vars(quantizer).pop(name, None)
    vars(quantizer).update(modes)


def calibrate(model: Model, calibration: Iterable[Any]) -> Model:
    """Take every `FakeQuantize`'s range anew from data, in place, and return `model`.

    The model runs in eval mode with quantization off, and all batches count alike. Modes and
    switches are then as they were. If anything fails, so are the ranges. Layers from `prepare_qat`
    also note their mean input, with which their biases make up for the rounding of their weights.

    Args:
        model: The result of `prepare_qat`, or any module that holds a `FakeQuantize` or is one.
        calibration: Typical inputs of `model`: each a tensor, a tuple of arguments or a dict of
            keyword arguments.

    Raises:
        ValueError: If there is no quantizer or no batch, or the batches give NaN.

    Example:
        >>> quantizer = calibrate(FakeQuantize(observer="minmax"), [torch.tensor([-1.0, 3.0])])
        >>> quantizer.max_value
        tensor([3.])
    """
    require_model(model)
    if calibration is None:
        raise TypeError("calibration must be an iterable of inputs, got None")
    check_calibration(calibration)
    paths = {module: path or type(module).__name__ for path, module in model.named_modules()}
    quantizers = [module for module in paths if isinstance(module, FakeQuantize)]
    if any(isinstance(module, Integer) for module in paths):
        raise ValueError("the model has been converted: calibrate it before convert_qat")
    if not quantizers:
        raise ValueError("the model holds no FakeQuantize. Give it the result of prepare_qat.")
    before = {q: copy.deepcopy(q.state_dict()) for q in quantizers if q.observer != "dynamic"}
    calls, progress, count = Counter[nn.Module](), Progress(), 0
    sums: dict[Any, Any] = {}

    def weigh(quantizer: Any, args: tuple[Any, ...]) -> None:
        if args[0].isnan().any():
            raise ValueError(f"batch {count} gives NaN at {paths[quantizer]}")
        calls[quantizer] += 1
        if calls[quantizer] == 1:
            quantizer.reset_parameters()
        quantizer.momentum = 1 / calls[quantizer]

    def add_up(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else kwargs["input"]
        rows = x.movedim(1 - layer.weight.dim(), -1).reshape(-1, len(layer.input_mean))
        if not (total := rows.sum(0, dtype=torch.float32)).isfinite().all():
            raise ValueError(f"batch {count} gives NaN or infinity at {paths[layer]}")
        so_far, seen = sums.get(layer, (0, 0))
        sums[layer] = so_far + total, seen + len(rows)

    with contextlib.ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            if isinstance(module, AwareProduct):
                undo.enter_context(module.register_forward_pre_hook(add_up, with_kwargs=True))
        for quantizer in quantizers:
            modes = {name: value for name, value in vars(quantizer).items() if name in _MODES}
            undo.callback(
                _put_back, quantizer, modes, quantizer in before and bool(quantizer.frozen)
            )
            quantizer.enable_observer().disable_fake_quant()
            if quantizer in before:
                undo.enter_context(quantizer.register_forward_pre_hook(weigh))
        try:
            for count, batch in enumerate(calibration, 1):
                progress(f"calibrating on batch {count}")
                args, kwargs = as_arguments(model, batch)
                model.eval()(*args, **kwargs)
            if count == 0:
                raise ValueError("calibration is empty")
        except BaseException:
            for quantizer, state in before.items():
                quantizer.load_state_dict(state)
            raise
        for layer, (total, seen) in sums.items():
            layer.input_mean.copy_(total / max(seen, 1))
        model.eval()  # Each quantizer then notes its range for an export.
    if missed := [paths[quantizer] for quantizer in before if quantizer not in calls]:
        warnings.warn(f"the batches never reach {', '.join(missed)}", stacklevel=2)
    return model
