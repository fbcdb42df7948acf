"""Operators with weights: matrix products, convolutions and normalisations."""

import math
import string

import numpy as np
from torch import nn

from ...._core.layers import RUNNING_NORMS
from ...._model.state import join
from ..call import Call, NoRule, Value, rule
from ..coupling import Labels
from .elementwise import broadcast


def _per_channel(call: Call, channels: Labels, *names: str) -> Labels:
    """Tie the named (C,) arguments, where given, to the channels."""
    vectors = [call[name].axes for name in names if call[name] is not None]
    if any([axis.size for axis in axes] != [channels.size] for axes in vectors):
        raise NoRule
    return call.channels.tie(channels, *(axes[0] for axes in vectors))


@rule("linear")
def linear(call: Call) -> Value:
    weight = call["weight"]
    if len(weight.axes) != 2:
        raise NoRule
    *batch, features = call.input.axes
    call.contract(features, weight, weight.axes[1])
    outputs = _per_channel(call, call.produce(weight, weight.axes[0]), "bias")
    call.count([*batch, features, outputs])
    return Value([*batch, outputs])


def _product(call: Call, operands: dict[Value, str], result: str) -> Value:
    """A product of two tensors, with axes named as for einsum."""
    named: dict[str, list[tuple[Value, Labels]]] = {}
    for value, letters in operands.items():
        for letter, labels in zip(letters, value.axes, strict=True):
            named.setdefault(letter, []).append((value, labels))
    tied = {}
    for letter, holders in named.items():
        size = max(labels.size for _, labels in holders)
        holders = [(value, labels) for value, labels in holders if labels.size == size]
        tied[letter] = call.channels.tie(*(labels for _, labels in holders))
        weight, columns = max(holders, key=lambda holder: holder[0].maskable)
        if letter not in result:
            call.contract(tied[letter], weight, columns)
        elif len(holders) == 1 and weight.maskable:
            call.produce(weight, columns)
        elif len(holders) == 2 and not weight.maskable:
            call.attend(tied[letter])
    call.count(list(tied.values()))
    return Value([tied[letter] for letter in result])


def _matrix_product(call: Call, left: Value, right: Value) -> Value:
    rows, columns = "M" * (len(left.axes) > 1), "N" * (len(right.axes) > 1)
    batch = string.ascii_lowercase[: len(call.shape) - len(rows + columns)]
    right = Value(right.axes, right.maskable, right.name)  # Distinct even in `x @ x`.
    names = {
        left: (batch + rows + "K")[-len(left.axes) :],
        right: (batch + "K" + columns)[-len(right.axes) :],
    }
    return _product(call, names, batch + rows + columns)


@rule("matmul mm bmm mv")
def matmul(call: Call) -> Value:
    return _matrix_product(call, *call.tensors())


@rule("addmm baddbmm")
def add_matmul(call: Call) -> Value:
    bias, left, right = call.tensors()
    return broadcast(
        call.channels, [_matrix_product(call, left, right).axes, bias.axes], call.shape
    )


@rule("einsum")
def einsum(call: Call) -> Value:
    inputs, arrow, result = call["equation"].replace(" ", "").partition("->")
    if not arrow or len(set(call["tensors"])) != 2 or inputs.count(",") != 1:
        raise NoRule

    def spelled(letters: str, rank: int) -> str:
        hidden = rank - len(letters.replace("...", ""))
        return letters.replace("...", string.digits[:hidden][::-1])

    pairs = zip(call["tensors"], inputs.split(","), strict=True)
    operands = {value: spelled(letters, len(value.axes)) for value, letters in pairs}
    if any(len(set(letters)) != len(value.axes) for value, letters in operands.items()):
        raise NoRule
    return _product(call, operands, spelled(result, len(call.shape)))


@rule("embedding")
def embedding(call: Call) -> Value:
    weight = call["weight"]
    call.pin(weight.axes[:1])
    return Value([*call["indices"].axes, call.produce(weight, weight.axes[1])])


def _grouped_columns(call: Call, weight: Value, groups: int) -> Labels:
    """Return labels for axis 1 of a grouped weight, across all its groups."""
    if groups == 1 or weight.name is None:
        return np.tile(weight.axes[1], groups)
    # A stored weight can keep different columns in each group.
    uses = call.channels.grouped.setdefault(weight.name, [])
    if not uses:
        uses.append(call.channels.fresh(groups * weight.axes[1].size).reshape(groups, -1))
    elif len(uses[0]) == groups:
        uses.append(uses[0])
    else:
        raise NoRule
    return uses[0].ravel()


@rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
def convolution(call: Call) -> Value:
    weight, groups = call["weight"], call["groups"]
    transposed = call.args.get("transposed", "transpose" in call.operator)
    rows, per_group, *kernel = weight.axes
    *batch, inputs = call.input.axes[: -len(kernel)]
    input_space = call.pin(call.input.axes[-len(kernel) :])
    output_space = call.fixed(call.shape[-len(kernel) :])
    call.pin(kernel)
    work = [*batch, *(input_space if transposed else output_space), *kernel, rows]
    if groups > 1 and per_group.size == 1:  # Depthwise: whole groups go.
        shared = call.channels.tie_rows(rows.reshape(groups, -1).T)
        call.channels.tie(inputs, rows if transposed else shared)
        outputs = shared if transposed else rows
        call.channels.outputs.append((call.layer_name(weight), outputs))
        call.count(work)
    else:
        columns = _grouped_columns(call, weight, groups)
        call.channels.balance(np.split(rows, groups))
        call.channels.balance(np.split(columns, groups))
        call.contract(inputs, weight, rows if transposed else columns)
        outputs = call.produce(weight, columns if transposed else rows)
        call.count([*work, columns], 1 / groups)
    return Value([*batch, _per_channel(call, outputs, "bias"), *output_space])


def _normalised(call: Call, *vectors: str) -> Value:
    batch, channels, *space = call.input.axes
    batch, *space = call.pin([batch, *space])
    if call["weight"] is not None:
        call.channels.scales += call["weight"].axes
    return Value([batch, _per_channel(call, channels, *vectors), *space])


@rule("batch_norm instance_norm")
def batch_norm(call: Call) -> Value:
    result = _normalised(call, "weight", "bias", "running_mean", "running_var")
    channels = result.axes[1]
    tensorless = len(list(call.tensors())) == 1 and isinstance(call.module, RUNNING_NORMS)
    if tensorless and call.module.num_features == channels.size:
        call.channels.track(join(call.path, "num_features"), channels)
    return result


@rule("group_norm")
def group_norm(call: Call) -> Value:
    """Whole groups go, which leaves the statistics of the others as they were."""
    result = _normalised(call, "weight", "bias")
    channels, groups, module = result.axes[1], call["num_groups"], call.module
    sizes = (groups, channels.size)
    if not isinstance(module, nn.GroupNorm) or (module.num_groups, module.num_channels) != sizes:
        raise NoRule
    if groups == 1:
        call.pin([channels])
    call.channels.tie_rows(channels.reshape(groups, -1).T)
    call.channels.track(join(call.path, "num_groups"), channels, channels.size // groups)
    call.channels.track(join(call.path, "num_channels"), channels)
    return result


@rule("prelu")
def prelu(call: Call) -> Value:
    axes = list(call.input.axes)
    if math.prod(axis.size for axis in call["weight"].axes) > 1:
        axes[1] = _per_channel(call, axes[1], "weight")
    return Value(axes)
