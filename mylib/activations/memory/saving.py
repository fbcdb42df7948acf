"""`save_memory`: watches a model's forward pass, and hands autograd recipes in place of tensors."""

import contextlib
import copy
import operator
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from ..._core import compat
from ..._core.tracing import is_tracing
from ..._model.methods import WrappedMethod
from ..norms import stand_ins
from ..norms.calls import Args
from ..norms.stand_ins import NormInput, NormOutput
from . import rules
from .ledger import SMALLEST, Ledger

Model = TypeVar("Model", bound=nn.Module)

NOTHING_SAVED = (
    "save_memory saves nothing here: no tensor that backward needs is a cheap function of others "
    f"that it keeps, and has at least {SMALLEST:,} elements"
)


class _Thread(threading.local):
    is_decided = False  # Whether an enclosing call has already chosen to save memory, or not to.


_thread = _Thread()
_unpack = operator.methodcaller("get")


def _is_checkpoint(hook: Any) -> bool:
    return getattr(hook, "__module__", None) == "torch.utils.checkpoint"


class _Watcher(stand_ins.KnowingMode):
    """Its saved-tensor hooks last for one call each, so the model is free to use its own."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self.ledger.pack, _unpack)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        if NormInput in types or NormOutput in types:
            result = stand_ins.answer(func, args, kwargs, self._fused_norm)
            if result is not NotImplemented:
                return result
            args, kwargs = stand_ins.unwrapped((args, kwargs))
        rule = rules.rule_for(func)
        if rule is None:
            return func(*args, **kwargs)
        return self._follow(rule, func, args, kwargs)

    def _fused_norm(self, function: Any, args: Args) -> Any:
        return self._follow(rules.fused_norm, function, args, {})

    def _follow(self, rule: rules.Rule, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        ledger = self.ledger
        if rule is rules.exposing and not compat.maybe_transformed():
            return rule(ledger, func, args, kwargs)
        # A Function's forward, where gradients are off, may overwrite tensors in any way it likes.
        outer = torch.is_grad_enabled() and compat.saved_tensor_hooks()
        # A checkpoint keeps nothing anyway, and must see the same calls when it runs them again.
        is_idle = outer is False or (outer and _is_checkpoint(outer[0]))
        if is_idle or compat.maybe_transformed() or compat.in_forward_mode(args):
            return func(*args, **kwargs)
        ledger.calls += 1
        # Under autocast, a small call may still copy a large weight.
        if not (ledger.matters(args) or compat.any_autocast()):
            return func(*args, **kwargs)
        ledger.outer = outer
        try:
            with self._hooks:
                return rule(ledger, func, args, kwargs)
        finally:
            if ledger.pending:
                ledger.settle()


@contextlib.contextmanager
def deciding(saves: bool) -> Iterator[Ledger]:
    """Saves memory in this thread, or does not, whatever the modules that run would choose."""
    watcher, before = _Watcher(), _thread.is_decided
    try:
        _thread.is_decided = True
        with compat.below_other_modes(watcher) if saves else contextlib.nullcontext():
            yield watcher.ledger
    finally:
        _thread.is_decided = before
        watcher.ledger.close()


class SavingForward(WrappedMethod):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.is_enabled = self.may_warn = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.run(*args, **kwargs)
        forward = self.__wrapped__
        if is_compiling() or is_tracing() or not (self.is_enabled and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        if _thread.is_decided or not compat.CAN_SAVE or compat.maybe_transformed():
            return forward(*args, **kwargs)
        with deciding(True) as ledger:
            result = forward(*args, **kwargs)
        if self.may_warn and ledger.calls:
            self.may_warn = False
            # A wholly frozen model that saves nothing is being used for inference.
            if not ledger.recipes_used and any(p.requires_grad for p in self.model.parameters()):
                warnings.warn(NOTHING_SAVED, stacklevel=4)
        return result

    def _attributes(self) -> dict[str, Any]:
        return {
            "forward": self,
            "__prepare_scriptable__": self.for_scripting,
            compat.REPLICATE: self.replicate,
        }

    def install(self) -> None:
        vars(self.model).update(self._attributes())

    def remove_from(self, module: nn.Module) -> nn.Module:
        """It stays if something else has wrapped it since."""
        own = vars(module)
        if own.get("forward") is self:
            for name in self._attributes():
                del own[name]
            own.update({"forward": self.replaced} if self.replaced else {})
            for other in [each for each in own.values() if isinstance(each, WrappedMethod)]:
                own[compat.REPLICATE] = other.replicate
        return module

    def for_scripting(self) -> nn.Module:
        prepare = getattr(type(self.model), "__prepare_scriptable__", lambda module: module)
        return prepare(self.remove_from(copy.copy(self.model)))


def save_memory(model: Model, enabled: bool = True) -> Model:
    """Make `model` keep less for backward, in place and with the same gradients, and return it.

    A tensor that autograd would keep, and that is a cheap function of others that it keeps, is made
    again in backward. That covers norms, activations, gates, sums, concatenations and dropout,
    whose masks become bits. Convolutions, matrix products and attention never run twice.

    No module is replaced. It does nothing without gradients, inside a checkpoint, or under
    `torch.compile`, export and `torch.func`. If the first forward pass saves nothing, it warns.
    Backward raises if a tensor that it needs has been changed in place.

    Args:
        model: Any module. Under DDP, either the wrapper or the module inside.
        enabled: False undoes it.

    Raises:
        TypeError: If `model` is no module, or is TorchScript.

    Example:
        >>> block = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Conv2d(8, 8, 3)]
        >>> model = save_memory(nn.Sequential(*block))
        >>> model(torch.randn(4, 3, 32, 32)).sum().backward()
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(f"model must be an nn.Module in Python, got {type(model).__name__}")
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled must be True or False, got {type(enabled).__name__}")
    installed = getattr(vars(model).get(compat.REPLICATE), "__self__", None)
    if enabled:
        compat.require_saving()
    if not isinstance(installed, SavingForward):
        if enabled:
            SavingForward(model).install()
    else:
        installed.is_enabled = enabled
        if not enabled:
            installed.remove_from(model)
    return model
