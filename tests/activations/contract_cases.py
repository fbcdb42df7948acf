from mylib.activations import reference
from mylib.activations.norms.reference import statistics
from tests.contract import Case

EMPTY = [(0,), (2, 0, 3)]
LARGE = (3, 70, 1009)


def bad_forward(normal):
    yield (normal(3).long(), "swish"), "x"
    yield (normal(3), "elu"), "kind"


def bad_backward(normal):
    yield (normal(3), normal(4), "swish"), "grad"
    yield (normal(3).half(), normal(3), "swish"), "grad"


def from_output(normal, shape):
    return normal(*shape), *reference.activation_with_bits(normal(*shape), "mish"), [], "mish"


def bad_from_output(normal):
    grad, output, bits, order, kind = from_output(normal, (3, 5))
    yield (grad, output, bits[:1], order, kind), "bits"
    yield (grad, output[:2], bits, order, kind), "output"
    yield (grad, None, bits, order, kind), "output"
    yield (grad, output, bits, [0, 0], kind), "order"


def norm(normal, shape, groups=0):
    return normal(*shape), normal(shape[1]), normal(shape[1]), None, None, groups, 1e-5, "swish"


def norm_backward(normal, shape, groups=0):
    x, weight, bias, _, _, *options = norm(normal, shape, groups)
    return normal(*shape), x, weight, bias, *statistics(x, groups), False, *options


def replaced(args, index, value):
    return (*args[:index], value, *args[index + 1 :])


def bad_norm(normal):
    args = norm(normal, (2, 6, 3))
    yield replaced(args, 0, normal(6)), "x"
    yield replaced(args, 0, normal(2, 6).long()), "x"
    yield replaced(args, 1, normal(5)), "weight"
    yield replaced(args, 2, normal(6).long()), "bias"
    yield replaced(args, 3, normal(6)), "variance"
    yield replaced(args, 5, 4), "groups"
    yield replaced(args, 6, -1.0), "eps"
    yield replaced(args, 7, "elu"), "kind"


def bad_norm_backward(normal):
    args = norm_backward(normal, (2, 6, 3), 3)
    yield replaced(args, 0, normal(2, 6, 4)), "grad"
    yield replaced(args, 4, normal(6)), "mean"


EMPTY_NORMS = [((0, 4, 3), 0), ((2, 4, 0), 0), ((2, 0, 3), 0), ((0, 4, 3), 2), ((2, 4, 0), 2)]

FORWARD = Case(
    empty=lambda normal: [(normal(*shape), "swish") for shape in EMPTY],
    bad=bad_forward,
    large=lambda normal: (normal(*LARGE), "mish"),
)

CASES = {
    "norm_act": Case(
        empty=lambda normal: [norm(normal, *each) for each in EMPTY_NORMS],
        bad=bad_norm,
        large=lambda normal: norm(normal, (3, 6, 9001)),
    ),
    "norm_act_backward": Case(
        empty=lambda normal: [norm_backward(normal, *each) for each in EMPTY_NORMS],
        bad=bad_norm_backward,
        large=lambda normal: norm_backward(normal, (3, 6, 9001), 2),
    ),
    "activation": FORWARD,
    "activation_with_bits": Case(
        FORWARD.empty,
        FORWARD.bad,
        FORWARD.large,
        exempt={"test_double_backward": 'save="output" refuses it, which test_saving.py holds'},
    ),
    "activation_backward": Case(
        empty=lambda normal: [(normal(*shape), normal(*shape), "swish") for shape in EMPTY],
        bad=bad_backward,
        large=lambda normal: (normal(*LARGE), normal(*LARGE), "mish"),
    ),
    "activation_with_bits_backward": Case(
        empty=lambda normal: [from_output(normal, shape) for shape in EMPTY],
        bad=bad_from_output,
        large=lambda normal: from_output(normal, LARGE),
        differentiable=False,
    ),
}
