"""The layers whose weights a least-squares fit may change."""

import collections
from dataclasses import dataclass, field, replace

import numpy as np
from torch import nn

from ..._model.state import join
from .call import Value
from .coupling import Labels
from .walk import Step
from .zeros import QUANTIZERS

_PRODUCTS = ("aten.matmul", "aten.mm", "aten.addmm")
_TRANSPOSES = ("aten.t", "aten.numpy_T", "aten.mT", "aten.transpose")
_QUANTIZING = (*QUANTIZERS, "mylib.finite_range", "aten.detach")


@dataclass(frozen=True)
class Consumer:
    """A stored weight that is used only to take weighted sums of a layer's inputs."""

    weight: str
    inputs: Labels = field(compare=False)
    # The last axes of the layer's output.
    outputs: list[Labels] = field(compare=False)
    # The weight's axis that meets the input channels.
    axis: int
    # The vector that shifts the layer's outputs: a bias, or with sign -1 the next norm's mean.
    offset: str | None
    sign: int = 1
    groups: int = 1
    # How often it ran on the example inputs.
    calls: int = 1
    # Which equal block of the outputs this is, and of how many: queries, keys and values.
    part: int = 0
    parts: int = 1
    # Whether the weight holds all those blocks, as the offset does.
    packed: bool = False


def _stored(value: object) -> tuple[str | None, bool]:
    """The name of the tensor behind a weight, and whether it was transposed on the way."""
    flipped = False
    while isinstance(value, Value) and (source := value.made_by) is not None:
        if source.operator in _TRANSPOSES and len(value.axes) == 2:
            flipped = not flipped
        elif source.operator not in QUANTIZERS:
            break
        value = source.input
    return (value.name if isinstance(value, Value) else None), flipped


def _consumer(step: Step, users: dict[Value, list[Step]]) -> Consumer | None:
    call = step.call
    if not call.read:
        return None
    if call.operator in _PRODUCTS:
        *_, weight = tensors = list(call.tensors())
        bias, axis, rank = tensors[0] if len(tensors) == 3 else None, 0, 2
        if call.args.get("beta", 1) != 1 or call.args.get("alpha", 1) != 1:
            return None
    elif call.operator == "aten.linear" or call.operator[:-2].startswith("aten.conv"):
        weight, bias = call["weight"], call["bias"]
        axis, rank = int("transpose" not in call.operator), len(weight.axes)
    else:
        return None
    name, flipped = _stored(weight)
    if name is None or len(weight.axes) != rank or call.operator == "aten.convolution":
        return None
    (result,), sign = step.results, 1
    if bias is None and len(users[result]) == 1:
        after = users[result][0].call
        on_axis_1 = len(result.axes) == rank
        if after.operator == "aten.batch_norm" and on_axis_1 and not after["training"]:
            bias, sign = after["running_mean"], -1
        elif after.operator == "aten.add" and rank == 2 and after["alpha"] == 1:
            bias = next((each for each in after.tensors() if each is not result), None)
    fits = bias is not None and [each.size for each in bias.axes] == [call.made[0].size]
    offset, groups = bias.name if bias and fits else None, call.args.get("groups", 1)
    return Consumer(name, call.read[0], result.axes, axis ^ flipped, offset, sign, groups)


def _builtin_attention(path: str, stored: dict[str, Value]) -> list[Consumer]:
    """Its layers run inside one function, on slices of its weights."""

    def consumer(weight: str, bias: str, part: int = 0, parts: int = 1) -> list[Consumer]:
        weight, bias = join(path, weight), join(path, bias)
        if weight not in stored:
            return []
        (rows, columns), packed = stored[weight].axes, weight.endswith("in_proj_weight")
        outputs = [np.split(rows, parts)[part] if packed else rows]
        offset = bias if bias in stored else None
        return [
            Consumer(weight, columns, outputs, 1, offset, part=part, parts=parts, packed=packed)
        ]

    consumers = []
    for part, letter in enumerate("qkv"):
        for name in ("in_proj_weight", f"{letter}_proj_weight"):
            consumers += consumer(name, "in_proj_bias", part, 3)
    return consumers + consumer("out_proj.weight", "out_proj.bias")


def find_consumers(steps: list[Step], stored: dict[str, Value]) -> list[Consumer]:
    """List the consumers in the order of their first use."""
    users: dict[Value, list[Step]] = collections.defaultdict(list)
    uses: collections.Counter[str | None] = collections.Counter()
    for step in steps:
        for value in step.call.tensors() if step.results else ():
            users[value].append(step)
            if step.call.operator not in (*_TRANSPOSES, *_QUANTIZING):
                uses[_stored(value)[0]] += 1
    found: collections.Counter[Consumer] = collections.Counter()
    builtin = set()
    for step in steps:
        call = step.call
        if not isinstance(call.module, nn.MultiheadAttention):
            found.update(filter(None, [_consumer(step, users)]))
        elif call.operator in ("aten.softmax", "aten.scaled_dot_product_attention"):
            builtin.update(own := _builtin_attention(call.path, stored))
            found.update(own)
    consumers = []
    for consumer, count in found.items():
        # A tensor with another job, such as a tied embedding, must keep its values.
        if consumer in builtin or uses[consumer.weight] == count:
            free = consumer in builtin or uses[consumer.offset] == count
            consumers.append(
                replace(consumer, calls=count, offset=consumer.offset if free else None)
            )
    return consumers
