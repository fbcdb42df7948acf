from mylib.correlation.geometry import as_pairs, output_shape
from tests.contract import Case

PATCH = as_pairs(1, 3, 1, 0, 1, 1)
PADDED = as_pairs(3, 3, 1, 2, 1, 1)
EMPTY = [((0, 2, 4, 5), PATCH), ((2, 0, 4, 5), PATCH), ((1, 2, 0, 5), PADDED)]
LARGE = (1, 70, 41, 67)
LARGE_PARAMETERS = as_pairs(1, 9, 1, 0, 1, 1)


def forward(normal, shape, parameters):
    return normal(*shape), normal(*shape), *parameters


def backward(normal, shape, parameters):
    return normal(*output_shape(shape, parameters)), normal(*shape), True, *parameters


def bad_forward(normal):
    image = normal(1, 2, 4, 5)
    yield (image, normal(1, 2, 4, 6), *PATCH), "input2"
    yield (image, image.double(), *PATCH), "input2"
    yield (image[0], image[0], *PATCH), "input1"
    yield (image, image, (0, 1), *PATCH[1:]), "kernel_size"
    yield (image, image, *PATCH[:5], (1,)), "dilation_patch"
    yield (image, image, *PATCH[:5], (1, 2**62)), "dilation_patch"


def bad_backward(normal):
    grad, image, *rest = backward(normal, (1, 2, 4, 5), PATCH)
    yield (grad[..., 1:], image, *rest), "grad"
    yield (grad.half(), image, *rest), "grad"
    yield (grad, image.long(), *rest), "other"


CASES = {
    "spatial_correlation": Case(
        empty=lambda normal: [forward(normal, *each) for each in EMPTY],
        bad=bad_forward,
        large=lambda normal: forward(normal, LARGE, LARGE_PARAMETERS),
    ),
    "spatial_correlation_backward": Case(
        empty=lambda normal: [backward(normal, *each) for each in EMPTY],
        bad=bad_backward,
        large=lambda normal: backward(normal, LARGE, LARGE_PARAMETERS),
    ),
}
