"""LayerNorm and RMSNorm, as one operator or written out with means.

Their channels can be cut if the masked model can take its statistics over the kept ones alone. It
does that by refilling the other channels of the module's input, which preserves the first two
moments. So a statistic must be such a moment of that input.
"""

import numpy as np

from ..call import Call, Value, rule
from ..coupling import Labels, Norm, is_fixed
from ..zeros import aten
from .axes import along_dim, mix, named_axes, root_along_dim

_MOVES = aten("to _to_copy type_as clone contiguous alias detach permute transpose movedim")
_TOO_HIGH = 3


def _degree(value: object, call: Call, labels: Labels, inputs: set[Value]) -> float:
    """The degree of `value` as a polynomial in the module's inputs, which are added to `inputs`."""
    if not isinstance(value, Value):
        return 0
    if not any(np.array_equal(axis, labels) for axis in value.axes):
        return (
            0
            if all(axis.size != labels.size or is_fixed(axis) for axis in value.axes)
            else _TOO_HIGH
        )
    source = value.made_by
    if value.name is not None:
        return _TOO_HIGH
    if source is None or source.module not in call.module.modules():
        inputs.add(value)
        return 1

    def degree(operand: object) -> float:
        return _degree(operand, call, labels, inputs)

    if source.module is not call.module:
        return _TOO_HIGH
    if source.operator in _MOVES:
        return degree(source.input)
    if source.operator in ("aten.add", "aten.sub"):
        return max(degree(source.input), degree(source["other"]))
    if source.operator == "aten.mul":
        return degree(source.input) + degree(source["other"])
    if source.operator == "aten.square" or source.args.get("exponent") == 2:
        return 2 * degree(source.input)
    return _TOO_HIGH


def _refilled(call: Call, labels: Labels, order: int, correction: float = 0) -> bool:
    """Arrange to refill the module's input, if that preserves this moment of the call's input."""
    inputs: set[Value] = set()
    if is_fixed(labels) or order * _degree(call.input, call, labels, inputs) > 2:
        return False
    if len(inputs) != 1:
        return False
    axes = inputs.pop().axes
    axis = next(i for i in range(-1, -len(axes) - 1, -1) if np.array_equal(axes[i], labels))
    known = call.channels.norms.setdefault(call.path, Norm(labels, axis, correction))
    if known.axis != axis or known.labels.size != labels.size:
        return False
    call.channels.tie(known.labels, labels)
    call.channels.norms[call.path] = known._replace(correction=correction or known.correction)
    return True


def _pin_without_option(call: Call, labels: Labels) -> Labels:
    return call.channels.pin(labels, f"{call.where} needs all of them, unless embedding=True")


@rule("layer_norm rms_norm")
def layer_norm(call: Call) -> list[Value]:
    *batch, labels = call.input.axes
    count = len(call["normalized_shape"])
    if count > 1:
        return mix(call, range(-count, 0))
    if not call.channels.reach.embedding:
        whole = _pin_without_option(call, labels)
        call.pin_others(call.input)
        return [Value([*batch, whole])]
    if not _refilled(call, labels, 2):
        call.channels.pin(labels, f"{call.where} needs all of them: it is no module of its own")
        return mix(call, [-1])
    vectors = [each.axes[0] for each in call.tensors() if each is not call.input]
    return [Value([*batch, call.channels.tie(labels, *vectors)])]


@rule("mean var var_mean std std_mean")
def moment(call: Call) -> list[Value]:
    axes, mixed = list(call.input.axes), list(named_axes(call))
    is_root = "std" in call.operator
    if axes and len(mixed) == 1 and not call.channels.reach.embedding:
        if "norm" in type(call.module).__name__.lower():
            _pin_without_option(call, axes[mixed[0]])
    elif axes and len(mixed) == 1:
        order = 1 if call.operator == "aten.mean" else 2
        correction = call.args.get("unbiased", call.args.get("correction", 0))
        if _refilled(call, axes[mixed[0]], order, 1 if correction is None else float(correction)):
            if is_root:
                call.channels.nonzero += [a for a in axes if a is not axes[mixed[0]]]
            axes[mixed[0]] = call.fixed([1])[0]
            if len(call.shape) < len(axes):
                del axes[mixed[0]]
            return [Value(list(axes)) for _ in call.shapes]
    return list(root_along_dim(call) if is_root else along_dim(call))  # type: ignore[arg-type]
