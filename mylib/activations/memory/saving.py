"""`save_memory`: watches a model's forward pass, and hands autograd recipes in place of tensors."""

import contextlib
import copy
import inspect
import operator
import threading
import warnings
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from ..._core import compat
from ..._core.tracing import is_tracing
from ..._model.methods import WrappedMethod
from ..norms import lazy
from ..norms.calls import Args
from ..norms.lazy import NormInput, NormOutput
from . import rules
from .storages import SMALLEST, StorageTracker, stores_plainly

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


# Has a `__torch_function__` unless the present call is inside that of a subclass.
_SUBCLASS = type("Subclass", (), {"__torch_function__": classmethod(lambda *_: None)})()


def _adds_only_python(kind: type) -> bool:
    return kind is not torch.Tensor and stores_plainly(kind)


def _current_stream() -> Any:
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None


class _Watcher(lazy.LazyAwareMode):
    """Its saved-tensor hooks last for one call each, so the model is free to use its own."""

    def __init__(self) -> None:
        self.tracker, self._streams = StorageTracker(), dict[Any, Any]()
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self.tracker.pack, _unpack)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        if NormInput in types or NormOutput in types:
            result = lazy.dispatch(func, args, kwargs, self._fused_norm)
            if result is not NotImplemented:
                return result
            args, kwargs = lazy.unwrapped((args, kwargs))
        rule = rules.rule_for(func)
        if rule is None:
            return func(*args, **kwargs)
        if types and any(map(_adds_only_python, types)) and has_torch_function_unary(_SUBCLASS):
            return NotImplemented  # The subclass has its turn, and then makes the call again.
        return self._follow(rule, func, args, kwargs)

    def _fused_norm(self, function: Any, args: Args) -> Any:
        return self._follow(rules.fused_norm, function, args, {})

    def _follow(self, rule: rules.Rule, func: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        tracker = self.tracker
        if rule is rules.exposing and not compat.maybe_transformed():
            return rule(tracker, func, args, kwargs)
        # A Function's forward, where gradients are off, may overwrite tensors in any way it likes.
        outer = torch.is_grad_enabled() and compat.saved_tensor_hooks()
        # A checkpoint keeps nothing anyway, and must see the same calls when it runs them again.
        is_idle = outer is False or (outer and _is_checkpoint(outer[0]))
        if is_idle or compat.maybe_transformed() or compat.in_forward_mode(args):
            return func(*args, **kwargs)
        # Backward would share a recomputed tensor between streams that do not wait for each other.
        stream = _current_stream()
        if stream is not None and self._streams.setdefault(stream.device, stream) != stream:
            return func(*args, **kwargs)
        tracker.calls += 1
        # Under autocast, a small call may still copy a large weight.
        if not (tracker.matters(args) or compat.any_autocast()):
            return func(*args, **kwargs)
        tracker.outer = outer
        try:
            with self._hooks:
                return rule(tracker, func, args, kwargs)
        finally:
            if tracker.pending:
                tracker.settle()


@contextlib.contextmanager
def deciding(saves: bool) -> Iterator[StorageTracker]:
    """Saves memory in this thread, or does not, whatever the modules that run would choose."""
    watcher, before = _Watcher(), _thread.is_decided
    try:
        _thread.is_decided = True
        with compat.below_other_modes(watcher) if saves else contextlib.nullcontext():
            yield watcher.tracker
    finally:
        _thread.is_decided = before
        watcher.tracker.close()


class SavingForward(WrappedMethod):
    """A method that training may enter the model through."""

    def __init__(self, model: nn.Module, name: str, may_warn: bool) -> None:
        super().__init__(model, name)
        self.is_enabled, self.may_warn = True, may_warn

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.run(*args, **kwargs)
        forward = self.__wrapped__
        if is_compiling() or is_tracing() or not (self.is_enabled and torch.is_grad_enabled()):
            return forward(*args, **kwargs)
        if _thread.is_decided or not compat.HAS_MODE_STACKS or compat.maybe_transformed():
            return forward(*args, **kwargs)
        with deciding(True) as tracker:
            result = forward(*args, **kwargs)
        if self.may_warn and tracker.calls:
            self.may_warn = False
            # A wholly frozen model that saves nothing is being used for inference.
            if not tracker.recipes_used and any(p.requires_grad for p in self.model.parameters()):
                warnings.warn(NOTHING_SAVED, stacklevel=4)
        return result

    def install(self) -> None:
        super().install()
        vars(self.model).setdefault("__prepare_scriptable__", self.for_scripting)

    def for_scripting(self) -> nn.Module:
        module = copy.copy(self.model)
        compat.own_children(module)  # Scripting replaces them too.
        for wrapper in _wrappers(module):
            wrapper.remove_from(module)
        return getattr(type(module), "__prepare_scriptable__", lambda module: module)(module)


def _wrappers(module: nn.Module) -> set[SavingForward]:
    return {each for each in vars(module).values() if isinstance(each, SavingForward)}


def _methods_that_call_children(model: nn.Module) -> Iterator[str]:
    """Such as `training_step` and `forward_features`."""
    children = compat.children_of(model).keys()
    for name in dir(type(model)):
        method = inspect.getattr_static(type(model), name, None)
        if inspect.isfunction(method) and not (name.startswith("__") or hasattr(nn.Module, name)):
            code = getattr(inspect.unwrap(method), "__code__", method.__code__)
            if not (children.isdisjoint(code.co_names) or name.startswith(("get_", "set_"))):
                yield name


def _networks_in(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost parts that a training loop may call by themselves, such as an encoder."""
    for child in model.children():
        if isinstance(child, torch.jit.ScriptModule | compat.Extensible):
            continue
        is_layer = any(p.dim() > 1 for p in child.parameters(recurse=False))
        if type(child).forward is nn.Module.forward:
            yield from _networks_in(child)
        elif len(compat.children_of(child)) > 1 and not is_layer:
            yield child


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
    parts = list(_networks_in(model))
    if enabled:
        compat.require_mode_stacks("save_memory")
        names = ["forward", *_methods_that_call_children(model)]
        entries: list[tuple[nn.Module, str]] = [(model, name) for name in names]
        for module, name in entries + [(part, "forward") for part in parts]:
            if not SavingForward.on(module, name):
                may_warn = module is model and name in ("forward", "training_step")
                SavingForward(module, name, may_warn).install()
    modules: list[nn.Module] = [model, *parts]
    for each in modules:
        for wrapper in _wrappers(each):
            wrapper.is_enabled = enabled
            if not enabled:
                wrapper.remove_from(each)
    return model
