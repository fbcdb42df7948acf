from mylib.activations import reference
from tests.contract import Case

EMPTY = [(0,), (2, 0, 3)]
LARGE = (3, 70, 1009)


def bad_forward(normal):
    yield (normal(3).long(), "swish"), "x"
    yield (normal(3), "gelu"), "kind"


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


FORWARD = Case(
    empty=lambda normal: [(normal(*shape), "swish") for shape in EMPTY],
    bad=bad_forward,
    large=lambda normal: (normal(*LARGE), "mish"),
)

CASES = {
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
