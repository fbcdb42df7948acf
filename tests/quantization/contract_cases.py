import math

import torch

from mylib._core.layouts import pack_bits
from mylib.quantization.integer import ops as integer_ops
from tests.contract import Case

EMPTY = [(0, 3), (2, 0), (2, 3, 0)]
LARGE = (3, 70, 1009)


def case(arguments, *spoilers, **options):
    """`arguments(normal, shape)` makes a call, and each spoiler is (index, change, name)."""

    def bad(normal):
        for index, change, name in spoilers:
            args = list(arguments(normal, (4, 3)))
            args[index] = change(args[index])
            yield tuple(args), name

    return Case(
        empty=lambda normal: [arguments(normal, shape) for shape in EMPTY],
        bad=bad,
        large=lambda normal: arguments(normal, LARGE),
        **options,
    )


def on_a_grid(normal, shape):
    return normal(*shape), normal(shape[1]).abs() + 0.1, normal(shape[1]).round(), -4, 3, 1


def masked(normal, shape):
    grad = normal(*shape)
    return grad, pack_bits(normal(*shape) > 0, grad), []


def shortened(tensor):
    return tensor[:-1]


INTEGERS = (0, lambda x: x.long(), "x")

CASES = {
    "straight_through": case(
        lambda n, shape: (n(*shape), n(*shape), False), (1, shortened, "output")
    ),
    "round_ste": case(lambda n, shape: (n(*shape), "ceil"), INTEGERS, (1, str.upper, "rounding")),
    "clamp_ste": case(lambda n, shape: (n(*shape), -1.0, 0.5), INTEGERS, (1, abs, "min")),
    "binarize_ste": case(lambda n, shape: (n(*shape),), INTEGERS),
    "mask_backward": case(masked, (1, shortened, "bits"), (2, lambda _: [1, 2], "order")),
    "fake_quantize": case(
        on_a_grid,
        INTEGERS,
        (1, shortened, "scale"),
        (1, lambda scale: -scale, "scale"),
        (2, lambda zero_point: zero_point.half(), "zero_point"),
        (3, abs, "quant_min"),
        (5, lambda _: 2, "axis"),
    ),
    "fake_quantize_backward": case(
        lambda n, shape: (n(*shape), *on_a_grid(n, shape)),
        (0, shortened, "grad"),
        (3, shortened, "zero_point"),
    ),
    "dynamic_fake_quantize": case(
        lambda n, shape: (n(*shape), -8, 7, 0),
        INTEGERS,
        (1, abs, "quant_min"),
        (3, lambda _: 2, "axis"),
    ),
    "finite_range": case(
        lambda n, shape: (n(*shape), 1), INTEGERS, (1, lambda _: -3, "axis"), differentiable=False
    ),
}


def through_linear(normal, shape):
    return integer_ops.arguments(normal, math.prod(shape) % 50, 192, 70, 4, 32, 32)


def linear_gradient(normal, shape):
    x, weight, scale, _, size, _ = through_linear(normal, shape)
    return normal(len(x), len(weight)), weight, scale, x.shape[1], size


FOR_LINEAR = (1, torch.Tensor.float, "weight"), (2, shortened, "scale")
CASES["integer_linear"] = case(
    through_linear, INTEGERS, *FOR_LINEAR, (4, lambda _: 0, "group_size"), autocast=("x",)
)
CASES["integer_linear_backward"] = case(
    linear_gradient,
    (*INTEGERS[:2], "grad"),
    *FOR_LINEAR,
    exempt={"test_same_bits_for_any_thread_count": "it is torch's product"},
)
