"""Tracks which activations are exactly zero in their masked channels, on axis 1.

A sum over channels usually loses them through its masked weight. Correlation has no weight, so it
can lose a channel only where one of its inputs is known to be zero.
"""

from .call import Call, Value


def aten(names: str) -> set[str]:
    return {f"aten.{name}" for name in names.split()}


QUANTIZERS = {"mylib.fake_quantize", "mylib.dynamic_fake_quantize", "mylib_analysis.in_groups"}
_LAYERS = aten("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d")
_NORMS = aten("batch_norm instance_norm group_norm")
# Zero where all their tensor arguments are.
_KEEP_ZERO = aten("""
    relu relu6 leaky_relu elu selu celu gelu silu mish hardswish tanh neg abs clone contiguous to
    detach alias dropout feature_dropout cat chunk split split_with_sizes slice max_pool2d
    avg_pool2d adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d upsample_bicubic2d
""")
# Zero where the first is, whatever the others.
_FOLLOW_FIRST = aten("mul prelu grid_sampler") | {"mylib.round_ste"} | QUANTIZERS


def masked_channels_are_zero(call: Call) -> bool:
    tensors = list(call.tensors())
    if call.operator in _LAYERS and len(call.shape) != len(call["weight"].axes):
        return False  # Its channels are on another axis.
    if call.operator in _LAYERS | _NORMS:
        weight, bias = call["weight"], call["bias"]
        if weight is None:  # Only statistics of the input itself keep zeros at zero.
            centred = call.args.get("running_mean") is None
            return centred and bias is None and call.input.zeroed
        return weight.maskable and (bias is None or bias.maskable)
    if call.operator in aten("add sub"):
        return isinstance(call["other"], Value) and all(_fills(each, call) for each in tensors)
    if call.operator == "aten.hardtanh":
        return call.input.zeroed and call["min_val"] <= 0 <= call["max_val"]
    if call.operator in ("mylib.activation", "mylib.activation_with_bits"):
        return call.input.zeroed and call["kind"] != "hard_sigmoid"
    if call.operator in _FOLLOW_FIRST:
        return _fills(call.input, call)
    return call.operator in _KEEP_ZERO and bool(tensors) and all(each.zeroed for each in tensors)


def _fills(value: Value, call: Call) -> bool:
    same_rank = len(value.axes) == len(call.shape)
    return value.zeroed and same_rank and value.axes[1].size == call.shape[1]
