"""Finds the norms of a model, and the activation that follows each."""

import warnings
from collections import defaultdict
from typing import Any, NamedTuple, TypeVar

from torch import nn

from ..._core import compat
from ..._core.table import listed
from ..._model.flow import Flow, Op
from ..._model.inputs import Arguments, as_arguments, require_model
from ..._model.runs import in_both_modes
from .calls import NORMS, activation_of
from .lazy import ATTRIBUTE, FUSIBLE, HOOKS_BETWEEN, pre_hook

Model = TypeVar("Model", bound=nn.Module)

_OTHER_ACTIVATIONS = "leaky_relu prelu rrelu elu selu celu hardtanh sigmoid tanh softplus glu"


class _Output(NamedTuple):
    """What reads the result of one call of a norm."""

    kinds: list[str]  # Of the activations.
    others: list[str]  # The names of other functions.
    between: list[nn.Module]  # The modules that begin or end on its way to the activation.


def _output_of(norm: Op, flow: Flow) -> _Output:
    assert norm.output
    output = _Output([], [], [])
    for op in norm.output.users:
        args = tuple(value for key, value in op.options.items() if isinstance(key, int))
        kwargs = {key: value for key, value in op.options.items() if isinstance(key, str)}
        is_direct = args and args[0] is norm.output and op.in_function == norm.in_function
        if is_direct and (activation := activation_of(op.function, args, kwargs)):
            output.kinds.append(activation[0])
            span = range(norm.number + 1, op.number + 1)
            for module, calls in flow.calls.items():
                if any(call.first in span or call.end in span for call in calls):
                    output.between.append(module)
        else:
            output.others.append(op.name)
    if norm.output.tensor() is not None:
        output.others.append("an attribute")
    return output


def _outputs(model: nn.Module, arguments: Arguments) -> list[tuple[nn.Module, _Output]]:
    flow = Flow(model, arguments)
    del flow.result  # A tensor that is still alive after this is one that the model keeps.
    return [
        (op.modules[-1], _output_of(op, flow))
        for op in flow.ops
        if op.function in NORMS
        and op.modules
        and any(call.input is op.inputs[0] for call in flow.calls[op.modules[-1]])
    ]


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
        readers = {output.others[0] for output in outputs if output.others}
        unknown = sorted(readers & set(_OTHER_ACTIVATIONS.split()))
        return "none", f"{unknown[0]} has no fused form" if unknown else None
    if len(kinds) > 1 or any(len(output.kinds) != 1 or output.others for output in outputs):
        return "none", "something other than one activation reads the norm's output"
    return kinds.pop(), None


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
    arguments, outputs = as_arguments(model, example_inputs), defaultdict(list)
    for found in in_both_modes(model, lambda: _outputs(model, arguments), model.training):
        for norm, output in found:
            outputs[norm].append(output)
    choices = {norm: _choose(norm, outputs[norm]) for norm in named}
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
            norm.register_forward_pre_hook(pre_hook)
        if kind is not None or ATTRIBUTE in vars(norm):
            between = {m: None for each in outputs[norm] for m in each.between if m is not norm}
            tables = [table for module in between for table in compat.hook_tables(module)]
            vars(norm).update({ATTRIBUTE: kind, HOOKS_BETWEEN: tables})
    return model
