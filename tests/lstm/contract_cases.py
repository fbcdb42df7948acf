import torch

from mylib.lstm._ops.samples import as_backward, as_int8, layer_arguments
from tests.contract import Case

INT8 = ("int8", "rounded", "int8")
TORCH_PRODUCTS = {
    "test_same_bits_for_any_thread_count": "torch.mm gives the gradients of inputs and weights; "
    "test_kernels.py holds the forward passes to this"
}


def empty(normal):
    return layer_arguments(normal, (3, 0), (), (4, 5, 0))


def large(normal):
    return layer_arguments(normal, (6, 13), (), (33, 150, 0))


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


def small(normal):
    return layer_arguments(normal, (2, 3), (), (4, 5, 0))


def bad_int8(normal):
    args = as_int8(small(normal), INT8)
    yield from bad_layer(args)
    yield replaced(args, 8, None), "weight_ih"
    yield replaced(args, 8, args[8][1:]), "scale_ih"
    yield replaced(args, 9, args[9].double()), "scale_hh"
    yield replaced(args, 10, torch.ones(5)), "weight_hr"
    yield as_int8(layer_arguments(normal, (1,), (), (32769, 1, 0)), INT8), "32768"


def bad_backward(normal):
    args = as_backward(normal, small(normal))
    yield replaced(args, 0, args[0][..., 1:]), "grad_y"
    yield replaced(args, 1, args[1].half()), "grad_c"
    yield replaced(args, 2, args[2][1:]), "saved"
    yield replaced(args, 3, args[3][:, 1:]), "weight_hh"


CASES = {
    "lstm_layer": Case(
        autocast=("x", "h", "c", "weight_ih", "weight_hh", "weight_hr", "bias_ih", "bias_hh"),
        empty=lambda normal: [empty(normal)],
        bad=lambda normal: bad_layer(small(normal)),
        large=large,
        exempt=TORCH_PRODUCTS,
    ),
    "lstm_layer_int8": Case(
        empty=lambda normal: [as_int8(empty(normal), INT8)],
        bad=bad_int8,
        large=lambda normal: as_int8(large(normal), INT8),
        exempt=TORCH_PRODUCTS,
    ),
    "lstm_layer_backward": Case(
        empty=lambda normal: [as_backward(normal, empty(normal))],
        bad=bad_backward,
        large=lambda normal: as_backward(normal, large(normal)),
        exempt=TORCH_PRODUCTS,
    ),
}
