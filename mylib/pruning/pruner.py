"""Pruning whole models: the public entry points and their argument checks."""

import contextlib
import numbers
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._build.process import process_wide
from .._core import compat
from .._model.inputs import (
    as_arguments,
    check_calibration,
    check_max_error,
    paths_of,
    require_model,
)
from .._model.state import restored_on_error
from ..lstm import GRU, LSTM, GRUCell, LSTMCell
from .layer_masks.channel_set import as_integer
from .plans.plan import Plan
from .plans.summary import Summary

if TYPE_CHECKING:
    from .engine import Engine

ExampleInputs = Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]
Amount = float | Mapping[Any, float]
Importance = str | Callable[[Tensor], Tensor]
Optimizers = torch.optim.Optimizer | Iterable[torch.optim.Optimizer] | None

_IMPORTANCES = ("l1", "l2", "bn_scale", "taylor")
_SCOPES = ("layer", "global")
_lock = process_wide("pruning", threading.RLock)


@contextlib.contextmanager
def _alone() -> Iterator[None]:
    """One thread at a time: torch.export, random state and warning filters are process-wide."""
    with _lock, torch.inference_mode(False):
        yield


class ChannelPruner:
    """Masks a model's least important channels, and then cuts them out.

    Creating one analyses the model and does not change it.

    Args:
        model: the model, which `step` and `shrink` change in place.
        example_inputs: a tensor, a tuple of the positional arguments of `model`, or a dict of its
            keyword arguments.
        ignore: modules, or their names, that keep all their output channels. A container covers
            every layer in it.
        round_to: kept widths round up to a multiple of this, at most the original width.
        heads: also cut attention heads, and whole key-value groups.
        embedding: also cut widths that pass through LayerNorm or RMSNorm.
        calibration: the default for `step`.

    Raises:
        TypeError, ValueError: for a bad argument, or a model that fails or does not export.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        >>> pruner = ChannelPruner(model, torch.randn(2, 8))
        >>> for amount in (0.25, 0.5):  # Train between the steps.
        ...     pruner.step(amount)
        >>> model[0].out_features, pruner.summary().widths["0"]
        (32, (32, 16))
        >>> plan = pruner.shrink()
        >>> model[0].out_features
        16
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: ExampleInputs,
        *,
        ignore: Iterable[nn.Module | type | str] = (),
        round_to: int = 8,
        heads: bool = False,
        embedding: bool = False,
        calibration: Iterable[Any] | None = None,
    ) -> None:
        _check_model(model)
        if not isinstance(example_inputs, Tensor | tuple | list | Mapping):
            kind = type(example_inputs).__name__
            raise TypeError(f"example_inputs must be a tensor, tuple, list or dict, got {kind}")
        self._round_to = as_integer(round_to, "round_to")
        if self._round_to < 1:
            raise ValueError(f"round_to must be at least 1, got {round_to}")
        for name, flag in (("heads", heads), ("embedding", embedding)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, got {flag!r}")
        check_calibration(calibration)
        self._model, self._reach, self._calibration = model, (heads, embedding), calibration
        self._inputs = as_arguments(model, example_inputs)
        self._ignore = _resolve(model, ignore, "ignore")
        self._shrunk: Summary | None = None
        self._engine = self._analyse()

    def step(
        self,
        amount: Amount | None = None,
        importance: Importance | None = None,
        scope: str = "layer",
        *,
        macs: float | None = None,
        max_error: float | None = None,
        calibration: Iterable[Any] | None = None,
    ) -> None:
        """Mask channels. Shapes stay, and the model goes on training.

        Args:
            amount: the fraction of channels to remove in all, at least 0 and below 1, or a
                dict from modules or their names to such fractions. Channels that are already masked
                go first, so a larger amount adds to them and a smaller one gives some back.
            importance: "l1" or "l2" (norm of the filters), "bn_scale" (BatchNorm's weight),
                "taylor" (weight times the gradient from the last `backward`), or a function from
                a weight, (channels, ...), to scores, (channels,). Low scores go first. If it is
                not given, `calibration` chooses, and without that "l2".
            scope: "layer" removes the same fraction of every layer; "global" ranks all channels
                together.
            macs: instead of `amount`, the fraction of the unmasked model's multiply-adds to keep.
                The result is at most 0.05 below it.
            max_error: instead of either, cut as much as keeps `compare`'s error within this.
            calibration: typical inputs, each like `example_inputs`, with no labels. The layers
                that lose inputs are refitted on them, which changes their stored weights. A step
                with the same object, on a model that has not changed since, replaces the last one
                and uses its measurements.

        Raises:
            TypeError, ValueError: for a bad argument, a `macs` that is out of reach, or
                calibration inputs that fail or give NaN. The model is then as it was.
        """
        fractions = _check_step(self._model, amount, macs, max_error, importance, scope)
        check_calibration(calibration)
        data = self._calibration if calibration is None else calibration
        if max_error is not None and data is None:
            raise ValueError("max_error is measured on data: pass calibration=")
        with _alone():
            self._current().step(
                (fractions, macs, max_error, scope), importance, self._round_to, data
            )
        self._shrunk = None

    def shrink(self, optimizer: Optimizers = None) -> Plan:
        """Cut the masked channels out, leaving plain modules, and return the plan.

        Args:
            optimizer: an optimizer, or several, whose state is cut too so that training can go on.

        Raises:
            RuntimeError: if the cut model differs from the masked one on the example inputs.
            ValueError: for an optimizer whose state cannot be cut. After either, nothing changes.
        """
        optimizers = _as_optimizers(optimizer)
        with _alone():
            plan = self._current().shrink(optimizers)
        self._shrunk = plan.summary
        return plan

    def summary(self) -> Summary:
        """Return widths, parameters and MACs before and after, and what is left whole and why.

        "After" is what `shrink` would leave now or, straight after `shrink`, what it left.
        """
        with _alone():
            return self._shrunk or self._current().summary()

    def _analyse(self) -> "Engine":
        from .engine import Engine  # Deferred, to keep `import mylib` quick.

        with _alone():
            return Engine(self._model, self._inputs, self._ignore, self._reach)

    def _current(self) -> "Engine":
        if not self._engine.is_current():
            self._engine = self._analyse()
        return self._engine


def prune(
    model: nn.Module,
    example_inputs: ExampleInputs,
    amount: Amount | None = None,
    *,
    macs: float | None = None,
    max_error: float | None = None,
    calibration: Iterable[Any] | None = None,
    heads: bool = False,
    embedding: bool = False,
    importance: Importance | None = None,
    scope: str = "layer",
    ignore: Iterable[nn.Module | type | str] = (),
    round_to: int = 8,
    optimizer: Optimizers = None,
) -> Plan:
    """Remove some of a model's channels, in place, and return the plan.

    This is `ChannelPruner`, `step` and `shrink` in one call. The plan's `summary` says what was
    cut and what was left whole. The model's inputs and outputs keep their shapes, except that
    a generation cache, attention maps and `encoder_last_hidden_state` lose what is cut.

    Args:
        model: any module. It is cut as far as `torch.export` can trace it.
        example_inputs: a tensor, a tuple of positional arguments or a dict of keyword arguments.
        amount: the fraction of channels to remove, or a dict from modules or names to fractions.
        macs: instead of `amount`, the fraction of the multiply-adds to keep.
        max_error: instead of either, cut as much as keeps `compare`'s error within this, on
            held-out samples of `calibration`.
        calibration: typical inputs, on which channels are chosen and layers are refitted. Without
            them, `importance` must be given, and the model needs training afterwards.
        heads: also cut attention heads.
        embedding: also cut widths that pass through LayerNorm or RMSNorm.
        importance, scope: how channels are ranked; see `ChannelPruner.step`.
        ignore: modules that keep all their output channels, or their classes, names or patterns.
        round_to: kept widths round up to a multiple of this.
        optimizer: an optimizer, or several, whose state is cut too.

    Raises:
        TypeError, ValueError: for a bad argument, or a model that fails or does not export.
        RuntimeError: if the cut model would differ from the masked one. After any error the model
            is as it was.

    Example:
        >>> model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        >>> batches = [torch.randn(64, 8) for _ in range(4)]
        >>> plan = prune(model, batches[0], 0.5, calibration=batches)
        >>> plan.summary.parameters, model[2].weight.shape
        ((420, 212), torch.Size([4, 16]))
    """
    _check_model(model)
    fractions = _check_step(model, amount, macs, max_error, importance, scope)
    check_calibration(calibration)
    if calibration is None and importance is None:
        raise ValueError(
            "pruning without data destroys a trained model. Pass calibration=, a few batches of "
            'typical inputs, or importance="l2" if you will train the model again.'
        )
    optimizers = _as_optimizers(optimizer)
    with _alone(), restored_on_error(model):
        pruner = ChannelPruner(
            model,
            example_inputs,
            ignore=ignore,
            round_to=round_to,
            heads=heads,
            embedding=embedding,
        )
        pruner.step(
            amount, importance, scope, macs=macs, max_error=max_error, calibration=calibration
        )
        before, after = (summary := pruner.summary()).parameters
        if before == after and (
            any(fractions.values()) if isinstance(fractions, dict) else fractions
        ):
            reasons = [f"'{name}': {reason}" for name, reason in summary.left_whole.items()]
            causes = "; ".join([*reasons[:3], f"widths round up to a multiple of {round_to}"])
            warnings.warn(f"prune() removed no channels ({causes})", stacklevel=2)
        return pruner.shrink(optimizers)


def _check_model(model: nn.Module) -> None:
    require_model(model)
    compat.require_graph_surgery()
    wrappers = (torch.jit.ScriptModule, nn.DataParallel, nn.parallel.DistributedDataParallel)
    for path, module in model.named_modules():
        label = repr(path) if path else "model"
        if isinstance(module, wrappers) or compat.is_compiled_wrapper(module):
            raise TypeError(
                f"{label} is a {type(module).__name__}: prune the plain "
                "module, and script, compile or distribute it afterwards"
            )
        if isinstance(module, LSTM | LSTMCell | GRU | GRUCell) and module.is_observed:
            kind = "GRU" if isinstance(module, GRU | GRUCell) else "LSTM"
            raise ValueError(
                f"{label} is an observed {kind}, whose recorded inputs "
                "would not fit after a cut: prune before from_float, or use to_float()"
            )
        if getattr(module, "mylib_is_quantized", False):
            raise ValueError(
                f"{label} comes from prepare_qat or convert_qat, whose ranges and folded norms "
                "would not follow a cut: prune first, and give the pruned model to prepare_qat"
            )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(f"the model's parameter '{name}' has no values yet")
        if parameter.is_inference():
            raise ValueError(f"'{name}' was made under inference_mode: build the model outside it")


def _number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def _fraction(value: Any, name: str) -> float:
    if not 0 <= _number(value, name) < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value}")
    return float(value)


def _check_step(
    model: nn.Module,
    amount: Amount | None,
    macs: float | None,
    max_error: float | None,
    importance: Importance | None,
    scope: str,
) -> float | dict[nn.Module, float] | None:
    """Check the arguments of a step, and return `amount` with modules in place of names."""
    if not (importance is None or callable(importance) or importance in _IMPORTANCES):
        raise ValueError(f"importance must be a callable or in {_IMPORTANCES}, got {importance!r}")
    if scope not in _SCOPES:
        raise ValueError(f"scope must be one of {_SCOPES}, got {scope!r}")
    if sum(each is not None for each in (amount, macs, max_error)) > 1:
        raise ValueError("give one of amount, macs and max_error")
    if max_error is not None:
        check_max_error(max_error)
        return None
    if macs is not None:
        if not 0 < _number(macs, "macs") <= 1:
            raise ValueError(f"macs is the fraction to keep, above 0 and at most 1, got {macs}")
        return None
    if amount is None:
        raise TypeError("give amount, the fraction of channels to remove, or macs or max_error")
    if not isinstance(amount, Mapping):
        return _fraction(amount, "amount")
    if scope == "global":
        raise ValueError('scope="global" needs one amount, not a dict')
    fractions: dict[nn.Module, float] = {}
    for key, module in zip(amount, _resolve(model, amount, "amount"), strict=True):
        label = f"amount[{key!r}]" if isinstance(key, str) else f"amount of a {type(key).__name__}"
        if fractions.setdefault(module, fraction := _fraction(amount[key], label)) != fraction:
            raise ValueError(f"{label} differs from an earlier fraction for the same module")
    return fractions


def _resolve(model: nn.Module, entries: Any, argument: str) -> list[nn.Module]:
    return [model.get_submodule(path) for path in paths_of(model, entries, argument)]


def _as_optimizers(optimizer: Optimizers) -> list[torch.optim.Optimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for each in optimizers:
        if not isinstance(each, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(each).__name__}")
    return optimizers
