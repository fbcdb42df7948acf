"""Finds the norms of a model, and the activation that follows each."""

import contextlib
import dataclasses
import warnings
from collections import defaultdict
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core import compat
from ..._core.table import listed
from ..._model.inputs import require_model
from .. import trials
from .calls import NORMS, QUESTIONS, Args, activation_of, returns_its_input
from .stand_ins import ATTRIBUTE, FUSIBLE, offer

Model = TypeVar("Model", bound=nn.Module)

_OTHER_ACTIVATIONS = "leaky_relu prelu rrelu elu selu celu hardtanh sigmoid tanh softplus glu"


@dataclasses.dataclass
class _Output:
    """What one call of a norm returned, and what read it: an activation's kind, or a name."""

    tensor: Tensor
    in_function: bool
    kinds: list[str] = dataclasses.field(default_factory=list)
    others: list[str] = dataclasses.field(default_factory=list)


class _Readers(TorchFunctionMode):
    def __init__(self) -> None:
        self.outputs: dict[nn.Module, list[_Output]] = defaultdict(list)
        self._followed: dict[int, _Output] = {}
        self._entered: tuple[nn.Module, Args] | None = None

    def enter(self, module: nn.Module, args: Args) -> None:
        self._entered = module, args

    def read(self, value: Any, name: str) -> None:
        def note(tensor: Tensor) -> None:
            if output := self._followed.get(id(tensor)):
                output.others.append(name)

        compat.map_tensors(note, value)

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        output = self._followed.get(id(args[0])) if args else None
        if func in QUESTIONS or (output and returns_its_input(func, args[0], args, kwargs)):
            return result
        activation = activation_of(func, args, kwargs) if output else None
        if output and activation and output.in_function == compat.in_function():
            output.kinds.append(activation[0])
            if activation[1]:
                del self._followed[id(args[0])]  # From here on it holds the activation's output.
        else:
            self.read((args, kwargs), getattr(func, "__name__", ""))
            if output and result is args[0] and output.others[-1].endswith("_"):
                del self._followed[id(args[0])]
        if func in NORMS and self._entered and any(args[0] is a for a in self._entered[1][:1]):
            self._followed[id(result)] = _Output(result, compat.in_function())
            self.outputs[self._entered[0]].append(self._followed[id(result)])
            self._entered = None
        return result


def _is_fusible(module: nn.Module) -> bool:
    return isinstance(module, FUSIBLE) and not isinstance(module, nn.SyncBatchNorm)


def _looks_like_one(module: nn.Module) -> bool:
    name = type(module).__name__
    is_named = any(word in name for word in ("BatchNorm", "GroupNorm", "InstanceNorm"))
    return is_named and not any(map(_is_fusible, module.children()))


def _choose(module: nn.Module, outputs: list[_Output]) -> tuple[str | None, str | None]:
    """The norm's activation, or None to leave it to torch, and why it has none if it might."""
    if not _is_fusible(module):
        return None, f"{type(module).__name__} has no fused form"
    if compat.output_is_hooked(module):
        return None, "a hook reads the norm's output"
    if not outputs:
        return None, "the example did not take its input straight to torch's norm function"
    kinds = {kind for output in outputs for kind in output.kinds}
    if not kinds:
        readers = {output.others[0].rstrip("_") for output in outputs if output.others}
        unknown = sorted(readers & set(_OTHER_ACTIVATIONS.split()))
        return "none", f"{unknown[0]} has no fused form" if unknown else None
    if len(kinds) > 1 or any(len(output.kinds) != 1 or output.others for output in outputs):
        return "none", "something other than one activation reads the norm's output"
    return kinds.pop(), None


def _examine(model: nn.Module, norms: list[nn.Module], example_inputs: Any) -> _Readers:
    readers = _Readers()
    with contextlib.ExitStack() as undo:
        for norm in filter(_is_fusible, norms):
            undo.enter_context(norm.register_forward_pre_hook(readers.enter))
        with readers:
            outputs = trials.in_both_modes(model, example_inputs)
    readers.read(outputs, "the model's output")
    return readers


def fuse_norm_activations(model: Model, example_inputs: Any) -> Model:
    """Run each batch or group norm and its activation as one kernel, in place, and return `model`.

    The pairs are found by running the model, so the activation may be a module, a shared module or
    a function. No module is replaced: each norm gets a forward pre-hook, and the attribute
    `mylib_activation`. On the CPU, norms without an activation take mylib's kernel too. A warning
    names the norms that were left, with the reasons. If anything fails, the model is as it was.

    Args:
        model: Any module. Its statistics and the random state are the same afterwards.
        example_inputs: A tensor, a tuple of the model's arguments or a dict of keyword arguments.

    Raises:
        TypeError: If `model` is no module, or `example_inputs` is None.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.SiLU())
        >>> fuse_norm_activations(model, torch.randn(2, 3, 8, 8))[1].mylib_activation
        'swish'
    """
    require_model(model)
    if example_inputs is None:
        raise TypeError("example_inputs must be a tensor, a tuple or a dict, got None")
    named = {m: name for name, m in model.named_modules() if _is_fusible(m) or _looks_like_one(m)}
    readers = _examine(model, list(named), example_inputs)
    choices = {norm: _choose(norm, readers.outputs[norm]) for norm in named}
    left: dict[str, list[str]] = defaultdict(list)
    for norm, (_, reason) in choices.items():
        if reason:
            left[reason].append(named[norm])
    pairs = sum(kind not in (None, "none") for kind, _ in choices.values())
    if left or not pairs:
        lines = "".join(f"\n  left {listed(names)}: {reason}" for reason, names in left.items())
        summary = f"fused {pairs} of {len(named)} batch and group norms with an activation"
        warnings.warn(f"fuse_norm_activations {summary}{lines}", stacklevel=2)
    for norm, (kind, _) in choices.items():
        if kind is not None and ATTRIBUTE not in vars(norm):
            norm.register_forward_pre_hook(offer)
        if kind is not None or ATTRIBUTE in vars(norm):
            setattr(norm, ATTRIBUTE, kind)
    return model
