"""Pruning whole models: the public entry points and their argument checks."""

import contextlib
import numbers
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._build.process import process_wide
from .._core import compat
from ..lstm import LSTM, LSTMCell
from .channel_set import as_integer
from .plan import Plan
from .sandbox import restored_on_error

if TYPE_CHECKING:
    from .engine import Engine
    from .summary import Summary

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
        example_inputs: a tensor, or a tuple of the positional arguments of `model`.
        ignore: modules, or their names, that keep all their output channels. A container covers
            every layer in it.
        round_to: kept widths round up to a multiple of this, at most the original width.
    """

    def __init__(
        self,
        model: nn.Module,
        example_inputs: Tensor | tuple[Any, ...],
        *,
        ignore: Iterable[nn.Module | str] = (),
        round_to: int = 8,
    ) -> None:
        _check_model(model)
        if not isinstance(example_inputs, Tensor | tuple):
            kind = type(example_inputs).__name__
            raise TypeError(f"example_inputs must be a tensor or a tuple, got {kind}")
        self._round_to = as_integer(round_to, "round_to")
        if self._round_to < 1:
            raise ValueError(f"round_to must be at least 1, got {round_to}")
        self._model = model
        self._inputs = (example_inputs,) if isinstance(example_inputs, Tensor) else example_inputs
        self._ignore = _resolve_ignored(model, ignore)
        self._shrunk: Summary | None = None
        self._engine = self._analyse()

    def step(self, amount: float, importance: Importance = "l2", scope: str = "layer") -> None:
        """Mask channels. Shapes and stored weights stay, and the model goes on training.

        Args:
            amount: the share of channels to remove in all, from 0 up to but not including 1.
                Channels that are already masked go first, so a larger amount adds to them and a
                smaller one gives some back.
            importance: "l1" or "l2" (norm of the filters), "bn_scale" (BatchNorm's weight),
                "taylor" (weight times the gradient from the last `backward`), or a function from
                a weight, (channels, ...), to scores, (channels,). Low scores go first.
            scope: "layer" removes `amount` of every layer; "global" ranks all channels together.
        """
        _check_step(amount, importance, scope)
        with _alone():
            self._current().step(float(amount), importance, scope, self._round_to)
        self._shrunk = None

    def shrink(self, optimizer: Optimizers = None) -> Plan:
        """Cut the masked channels out, leaving plain modules, and return the plan.

        The cut model is first checked against the masked one on the example inputs. If they differ
        this raises `RuntimeError` and nothing changes.

        Args:
            optimizer: an optimizer, or several, whose state is cut too so that training can go on.
        """
        optimizers = _as_optimizers(optimizer)
        with _alone():
            plan = self._current().shrink(optimizers)
        self._shrunk = plan.summary
        return plan

    def summary(self) -> "Summary":
        """Return widths, parameters and MACs before and after, and what is left whole and why.

        "After" is what `shrink` would leave now or, straight after `shrink`, what it left.
        """
        with _alone():
            return self._shrunk or self._current().summary()

    def _analyse(self) -> "Engine":
        from .engine import Engine  # Deferred, to keep `import mylib` quick.

        with _alone():
            return Engine(self._model, self._inputs, self._ignore)

    def _current(self) -> "Engine":
        if not self._engine.is_current():
            self._engine = self._analyse()
        return self._engine


def prune(
    model: nn.Module,
    example_inputs: Tensor | tuple[Any, ...],
    amount: float,
    *,
    importance: Importance = "l2",
    scope: str = "layer",
    ignore: Iterable[nn.Module | str] = (),
    round_to: int = 8,
    optimizer: Optimizers = None,
) -> Plan:
    """Remove the share `amount` of a model's channels, in place, and return the plan.

    This is `ChannelPruner`, `step` and `shrink` in one call, with their arguments. After any error
    the model is as it was. The shapes of its inputs and outputs never change. The plan's `summary`
    says what was cut and what was left whole.
    """
    _check_step(amount, importance, scope)
    optimizers = _as_optimizers(optimizer)
    _check_model(model)
    with _alone(), restored_on_error(model):
        pruner = ChannelPruner(model, example_inputs, ignore=ignore, round_to=round_to)
        pruner.step(amount, importance, scope)
        before, after = (summary := pruner.summary()).parameters
        if amount > 0 and before == after:
            reasons = [f"'{name}': {reason}" for name, reason in summary.left_whole.items()]
            causes = "; ".join([*reasons[:3], f"widths round up to a multiple of {round_to}"])
            warnings.warn(f"prune() removed no channels ({causes})", stacklevel=2)
        return pruner.shrink(optimizers)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    compat.require_graph_surgery()
    wrappers = (torch.jit.ScriptModule, nn.DataParallel, nn.parallel.DistributedDataParallel)
    for path, module in model.named_modules():
        if isinstance(module, wrappers) or compat.is_compiled_wrapper(module):
            raise TypeError(
                f"{repr(path) if path else 'model'} is a {type(module).__name__}: prune the plain "
                "module, and script, compile or distribute it afterwards"
            )
        if isinstance(module, LSTM | LSTMCell) and module.is_observed:
            raise ValueError(
                f"{repr(path) if path else 'model'} is an observed LSTM, whose recorded inputs "
                "would not fit after a cut: prune before from_float, or use to_float()"
            )
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(f"the model's parameter '{name}' has no values yet")
        if parameter.is_inference():
            raise ValueError(f"'{name}' was made under inference_mode: build the model outside it")


def _check_step(amount: float, importance: Importance, scope: str) -> None:
    if isinstance(amount, bool) or not isinstance(amount, numbers.Real):
        raise TypeError(f"amount must be a number, got {amount!r}")
    if not 0 <= amount < 1:
        raise ValueError(f"amount must be at least 0 and below 1, got {amount}")
    if not callable(importance) and importance not in _IMPORTANCES:
        raise ValueError(f"importance must be a callable or in {_IMPORTANCES}, got {importance!r}")
    if scope not in _SCOPES:
        raise ValueError(f"scope must be one of {_SCOPES}, got {scope!r}")


def _resolve_ignored(model: nn.Module, ignore: Iterable[nn.Module | str]) -> list[nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    single = isinstance(ignore, nn.Module | str) or not isinstance(ignore, Iterable)
    resolved = []
    for entry in [ignore] if single else ignore:
        if not isinstance(entry, nn.Module | str):
            raise TypeError(f"ignore takes modules or their names, got {type(entry).__name__}")
        module = modules.get(entry) if isinstance(entry, str) else entry
        if module is None or module not in modules.values():
            what = repr(entry) if isinstance(entry, str) else f"this {type(entry).__name__}"
            raise ValueError(f"ignore: {what} is not a module of the model")
        resolved.append(module)
    return resolved


def _as_optimizers(optimizer: Optimizers) -> list[torch.optim.Optimizer]:
    if optimizer is None:
        return []
    optimizers = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
    for each in optimizers:
        if not isinstance(each, torch.optim.Optimizer):
            raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(each).__name__}")
    return optimizers
