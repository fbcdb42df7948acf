import torch

from mylib._core.operator import OPERATORS
from mylib.lstm._ops.samples import as_backward, as_int8, layer_arguments
from tests.contract import Case

INT8 = ("int8", "rounded", "int8")
TORCH_PRODUCTS = {
    "test_same_bits_for_any_thread_count": "torch.mm gives the gradients of inputs and weights; "
    "test_kernels.py holds the forward passes to this"
}


def empty(normal, gru):
    return layer_arguments(normal, (3, 0), (), (4, 5, 0), gru=gru)


def large(normal, gru):
    return layer_arguments(normal, (6, 13), (), (33, 150, 0), gru=gru)


def replaced(args, index, value):
    return (*args[:index], value, *args[index + 1 :])


def bad_layer(args):
    x, h, c, weight_ih, weight_hh = args[:5]
    yield replaced(args, 0, x[None]), "x"
    yield replaced(args, 0, x[:0]), "step"
    yield replaced(args, 0, x.long()), "x"
    yield replaced(args, 1, h[:1]), "h"
    yield replaced(args, 2, c.double()), "c"
    yield replaced(args, 3, weight_ih[:, 1:]), "weight_ih"
    yield replaced(args, 4, weight_hh[1:]), "weight_hh"
    yield replaced(args, 6, x.new_zeros(3)), "bias_ih"
    yield replaced(args, len(args) - 3, [1, 2]), "batch_sizes"
    yield replaced(args, len(args) - 3, [3, 3]), "batch_sizes"


def small(normal, gru):
    return layer_arguments(normal, (2, 3), (), (4, 5, 0), gru=gru)


def bad_int8(normal, gru):
    args = as_int8(small(normal, gru), INT8)
    yield from bad_layer(args)
    yield replaced(args, 8, None), "weight_ih"
    yield replaced(args, 8, args[8][1:]), "scale_ih"
    yield replaced(args, 9, args[9].double()), "scale_hh"
    yield replaced(args, 10, torch.ones(5)), "weight_hr"
    yield as_int8(layer_arguments(normal, (1,), (), (32769, 1, 0), gru=gru), INT8), "32768"


def bad_backward(normal, gru):
    args = as_backward(normal, small(normal, gru))
    yield replaced(args, 0, args[0][..., 1:]), "grad_y"
    yield replaced(args, 1, args[1].half()), "grad_c"
    yield replaced(args, 2, args[2][1:]), "saved"
    yield replaced(args, 3, args[3][:, 1:]), "weight_hh"


def for_gru(args):
    """The GRU's operator takes the LSTM's arguments without c and the projection."""
    absent = {7: (4,), 11: (2, 5), 14: (2, 5, 10)}[len(args)]
    return tuple(value for index, value in enumerate(args) if index not in absent)


def on_rounded_weights(name, matrices):
    """ONNX's nodes take float weights, and round no activations."""

    def run(*args):
        *tensors, batch_sizes, reverse, keep = args
        scales, tensors = tensors[-matrices:], tensors[:-matrices]
        for index, scale in enumerate(scales, len(tensors) - 2 - matrices):
            if scale is not None:
                weight, steps = tensors[index], scale[:, None]
                tensors[index] = (
                    (weight / steps).round() if weight.is_floating_point() else weight
                ) * steps
        return OPERATORS[name](*tensors, batch_sizes, reverse, keep)

    return run


def cases(kind):
    gru = kind == "gru"
    own = for_gru if gru else tuple
    absent = ("c", "weight_hr") if gru else ()
    floats = ("x", "h", "c", "weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh")

    def case(prepare, bad, **more):
        return Case(
            empty=lambda normal: [own(prepare(normal, empty(normal, gru)))],
            bad=lambda normal: [
                (own(a), name) for a, name in bad(normal, gru) if name not in absent
            ],
            large=lambda normal: own(prepare(normal, large(normal, gru))),
            exempt=TORCH_PRODUCTS,
            **more,
        )

    return {
        f"{kind}_layer": case(
            lambda _, args: args,
            lambda normal, gru: bad_layer(small(normal, gru)),
            autocast=tuple(name for name in floats if name not in absent),
        ),
        f"{kind}_layer_int8": case(
            lambda _, args: as_int8(args, INT8),
            bad_int8,
            in_onnx=on_rounded_weights(f"{kind}_layer", 3 - gru),
        ),
        f"{kind}_layer_backward": case(as_backward, bad_backward),
    }


CASES = cases("lstm") | cases("gru")
