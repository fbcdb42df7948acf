"""Quantizes every recurrent layer and cell of a model."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .._model.batches import Batches, run
from .._model.copies import copy_with
from .._model.inputs import check_calibration, paths_of, require_model
from .._model.pretrained import make_savable
from .._model.progress import Progress
from .._model.runs import keeping_random_state
from . import weights
from .cell import LSTMCell
from .gru import GRU, GRUCell
from .int8.calibration import QConfig, choose, float_weights, recordings_of
from .int8.modules import converted
from .modules import LSTM
from .recorder import Recorder, Recording


def _outermost(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Each float recurrent layer, and each cell that is not part of one."""
    if weights.kind_of(module):
        yield path, module
    else:
        for name, child in module.named_children():
            yield from _outermost(child, f"{path}.{name}" if path else name)


def _observer_copy(source: Any) -> Any:
    kind = (LSTM, LSTMCell, GRU, GRUCell)[weights.KINDS.index(weights.kind_of(source))]
    observer = weights.made_like(kind, source, device="meta")
    layers = weights.read(source)
    observer._adopt(layers, [None] * len(layers))
    observer._recorder = Recorder()
    return observer


def _replaced(model: nn.Module, replacements: dict[nn.Module, Any]) -> Any:
    """A copy of `model`, in which each replacement has a copy of its source's hooks."""
    both: Any = nn.ModuleList([model])
    both.hooks = [(source, hook) for source in replacements for hook in weights.own_hooks(source)]
    both = copy_with(both, replacements)
    for layer, hook in both.hooks:
        hook.register_on(layer)
    return both[0]


def _record(
    model: nn.Module, sources: Iterable[nn.Module], calibration: Iterable[Any], progress: Progress
) -> dict[nn.Module, list[Recording]]:
    """What each source gets when a copy of the model runs in eval mode."""
    observers = {source: _observer_copy(source) for source in sources}
    observed = _replaced(model, observers).eval()
    batches = Batches.of(model, calibration)
    with contextlib.closing(batches), keeping_random_state(model), torch.no_grad():
        for number in progress.over("running the calibration inputs", range(len(batches))):
            run(observed, batches[number])
    return {source: recordings_of(observer) for source, observer in observers.items()}


def quantize_rnn(
    model: nn.Module,
    calibration: Iterable[Any] | None = None,
    qconfig: QConfig | None = None,
    ignore: Iterable[nn.Module | type | str] = (),
) -> Any:
    """A copy of `model` in which every LSTM, GRU and cell, torch's or mylib's, multiplies in int8.

    The copy takes and returns the same float shapes. `model` is left as it is.

    Args:
        model: Any module that holds such a layer or cell, or is one.
        calibration: Typical inputs of `model`: each a tensor, a tuple of arguments or a dict of
            keyword arguments. With them, each layer gets the smallest mix of int8, float16 and
            float32 matrices that reaches `qconfig.target_sqnr`. Without them, or with frames that
            form no stream, matrices are at least float16, since int8 can ruin a trained model.
            Observed and quantization-aware modules follow what they have seen or learnt.
        qconfig: The default is each module's own `qconfig`, if it is mylib's, or else `QConfig()`.
        ignore: Modules that stay in float with all they hold, or their classes, names or patterns.

    Raises:
        TypeError: If a layer computes more than its weights say, as with a `forward` of its own.
        ValueError: If there is nothing to quantize, or weights or calibration data are not finite.

    Example:
        >>> speech, state = torch.randn(20, 1, 8), None
        >>> int8 = quantize_rnn(nn.GRU(8, 16), calibration=[speech])
        >>> for frame in speech.split(1):
        ...     y, state = int8(frame, state)
        >>> torch.equal(state, int8(speech)[1])
        True
    """
    require_model(model)
    if not (qconfig is None or isinstance(qconfig, QConfig)):
        raise TypeError(f"qconfig must be mylib's QConfig, got {type(qconfig).__name__}")
    check_calibration(calibration)
    paths = paths_of(model, ignore, "ignore")
    ignored = {module for path in paths for module in model.get_submodule(path).modules()}
    labels = {
        module: f"'{path}'" if path else weights.label_of(module)
        for path, module in _outermost(model)
        if module not in ignored
    }
    if not labels and any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        raise TypeError("TorchScript hides a model's layers: quantize it before torch.jit.script")
    if not labels:
        name = type(model).__name__
        raise ValueError(f"the {name} holds no float LSTM, GRU or cell to quantize")
    for source, label in labels.items():  # Before the slow part.
        weights.require_standard_forward(source, label)
        weights.require_no_patches(source, label)
        float_weights(source, label)
    progress, replacements = Progress(), {}
    recorded = {} if calibration is None else _record(model, labels, calibration, progress)
    for source, label in labels.items():
        recordings = recorded.get(source) or recordings_of(source)
        if recorded and not recordings:
            message = f"the calibration inputs never reach {label}, so its accuracy is unmeasured"
            warnings.warn(message, stacklevel=2)
        choice = choose(source, recordings, qconfig, label, progress, halves=True)
        replacements[source] = converted(source, choice, label)
    make_savable(result := _replaced(model, replacements))
    return result
