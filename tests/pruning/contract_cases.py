import torch

from tests.contract import Case

# The wide shape, its channel axis, and how many channels are kept.
EMPTY = [((0, 4, 3), 1, 2), ((2, 4, 0), 1, 2), ((2, 4, 3), 1, 0), ((3, 4), 1, 0), ((2, 0), 1, 0)]
LARGE = ((4100, 67), 1, 31)


def backward(normal, shape, dim, kept):
    mask = torch.arange(shape[dim], device=normal.device).flip(0) < kept
    return normal(*shape), mask, dim, kept, False


def forward(normal, shape, dim, kept):
    wide, mask, *_ = backward(normal, shape, dim, kept)
    return wide.narrow(dim, 0, kept).clone(), mask, normal(shape[dim]), dim, False


def bad_forward(normal):
    input, mask, bias, dim, prune_bias = forward(normal, (2, 5, 3), 1, 3)
    yield (input.long(), mask, bias, dim, prune_bias), "input"
    yield (input, mask.float(), bias, dim, prune_bias), "mask"
    yield (input, mask[:2], None, dim, prune_bias), "mask"
    yield (input, ~mask, bias, dim, prune_bias), "mask"
    yield (input, mask, bias[1:], dim, prune_bias), "bias"
    yield (input, mask, bias.double(), dim, prune_bias), "bias"
    yield (input, mask, bias, 3, prune_bias), "dim"


def bad_backward(normal):
    grad, mask, dim, kept, prune_bias = backward(normal, (2, 5, 3), 1, 3)
    yield (grad.long(), mask, dim, kept, prune_bias), "grad"
    yield (grad, mask[1:], dim, kept, prune_bias), "mask"
    yield (grad, mask, -1, kept, prune_bias), "dim"
    yield (grad, mask, dim, 6, prune_bias), "kept"


CASES = {
    name: Case(
        empty=lambda normal, make=make: [make(normal, *each) for each in EMPTY],
        bad=bad,
        large=lambda normal, make=make: make(normal, *LARGE),
    )
    for name, make, bad in (
        ("widen_channels", forward, bad_forward),
        ("narrow_channels", backward, bad_backward),
    )
}
