"""Operators that treat each element alone, and those that make tensors."""

from ..call import Call, Value, rule
from ..coupling import Coupling, Labels, is_fixed


def broadcast(channels: Coupling, operands: list[list[Labels]], shape: tuple[int, ...]) -> Value:
    """Tie the axes that broadcasting lines up. The first operand lends its labels if it can."""
    axes = []
    for back in range(len(shape), 0, -1):
        lined_up = [each[-back] for each in operands if len(each) >= back]
        axes.append(channels.tie(*[axis for axis in lined_up if axis.size == shape[-back]]))
    return Value(axes)


@rule("""
    add sub rsub addcmul lerp where masked_fill maximum minimum clamp clamp_min clamp_max
    clip exp expm1 exp2 sin cos sinh cosh erf erfc square sigmoid hardsigmoid log_sigmoid softplus
    relu6 rrelu hardtanh leaky_relu elu selu celu gelu silu mish hardswish threshold hardshrink
    softshrink nan_to_num copy fill zero eq ne lt le gt ge logical_and logical_or logical_not
    bitwise_not bitwise_and bitwise_or __and__ __or__ alpha_dropout feature_alpha_dropout
""")
def pointwise(call: Call) -> Value:
    return broadcast(call.channels, [value.axes for value in call.tensors()], call.shape)


def scaled(call: Call, source: Value) -> Value:
    """The result of an operator that is zero wherever `source` is."""
    operands = [source.axes, *(value.axes for value in call.tensors() if value is not source)]
    result = broadcast(call.channels, operands, call.shape)
    lengths = [1] * (len(result.axes) - len(source.axes)) + [axis.size for axis in source.axes]
    lent = (n == axis.size or is_fixed(axis) for n, axis in zip(lengths, result.axes, strict=True))
    result.maskable = source.maskable and all(lent)
    return result


@rule("""
    clone contiguous detach alias to _to_copy lift_fresh_copy neg abs sign round floor ceil trunc
    tanh relu dropout feature_dropout
""")
def keeps_zero(call: Call) -> Value:
    return scaled(call, call.input)


@rule("type_as")
def type_as(call: Call) -> Value:
    return Value(call.input.axes, call.input.maskable)


@rule("mul multiply")
def multiply(call: Call) -> Value:
    results = [scaled(call, value) for value in call.tensors()]
    return next((result for result in results if result.maskable), results[0])


@rule("div divide true_divide")
def divide(call: Call) -> Value:
    if isinstance(call["other"], Value):
        call.channels.nonzero += call["other"].axes
    return scaled(call, call.input)


@rule("pow")
def power(call: Call) -> Value | list[Value] | None:
    exponent = call["exponent"]
    return (
        pointwise(call) if isinstance(exponent, int | float) and exponent >= 1 else singular(call)
    )


def singular(call: Call) -> Value | list[Value] | None:
    """Any other operator that torch tags as pointwise. It may be infinite at zero, like `log`."""
    call.channels.nonzero += [axis for value in call.tensors() for axis in value.axes]
    return pointwise(call)


@rule("zeros_like ones_like full_like empty_like")
def like(call: Call) -> Value:
    return Value(call.input.axes)


@rule("zeros ones full empty new_zeros new_ones new_full new_empty")
def filled(call: Call) -> Value:
    axes = [call.channels.fresh(size) for size in call.shape]
    call.sized(*axes)
    return Value(axes, uniform=True)


@rule("_assert_tensor_metadata")
def no_result(call: Call) -> None:
    return None
