from mylib._core.checks import widened
from mylib.correlation.pyramid import layout
from mylib.correlation.sampler.geometry import as_pairs, output_shape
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


def stereo(normal, shape, backward):
    volume = (shape[0], 2, 3, *shape[2:])
    return (
        (normal(*volume), normal(*shape), True, 3, 2)
        if backward
        else (normal(*shape), normal(*shape), 3, 2)
    )


def stereo_case(backward):
    def bad(normal):
        first, *rest, disparities, groups = stereo(normal, (1, 4, 2, 5), backward)
        yield (first[..., 1:], *rest, disparities, groups), "grad" if backward else "left"
        yield (first, *rest, 0, groups), "max_disparity"
        yield (first, *rest, disparities, 3), "groups"

    return Case(
        empty=lambda normal: [stereo(normal, s, backward) for s in ((0, 4, 2, 5), (1, 4, 2, 0))],
        bad=bad,
        large=lambda normal: stereo(normal, LARGE, backward),
        autocast=() if backward else ("left", "right"),
    )


def lookup(normal, shape, backward):
    first, sizes = normal(*shape), (2, 2, True)
    args = first, layout.build(normal(*shape), 2, True), normal(shape[0], 2, *shape[2:]) * 4 + 9
    return *[normal(*layout.volume_shape(first, *sizes))] * backward, *args, *sizes


def lookup_case(backward):
    def bad(normal):
        *head, pyramid, coords, levels, radius, planar = lookup(normal, (1, 3, 4, 5), backward)
        yield (*head, pyramid[:, :, 1:], coords, levels, radius, planar), "pyramid"
        yield (*head, pyramid, coords[:, :1], levels, radius, planar), "coords"
        yield (*head, pyramid, coords, 0, radius, planar), "num_levels"
        yield (*head, pyramid, coords, levels, -1, planar), "radius"

    return Case(
        empty=lambda normal: [lookup(normal, s, backward) for s in ((0, 3, 4, 5), (1, 3, 0, 5))],
        bad=bad,
        large=lambda normal: lookup(normal, (1, 70, 13, 35), backward),
    )


def local(normal, batch=2, sites=3, channels=4, size=5, backward=False):
    coords = (widened(normal(batch, 2, sites)) * size / 3).floor() + size // 2 + 0.25
    tensors = normal(batch, channels, sites), normal(batch, channels, size, size), coords
    args = *tensors, None, None, [2, 2], [1, 1], "yx", 1, "zeros", "linear", "dot", 1.0
    return (normal(batch, 1, 25, sites), *args) if backward else args


def local_case(backward):
    def bad(normal):
        first, *rest = local(normal, backward=backward)
        yield (first[..., 1:], *rest), "grad" if backward else "coords"
        yield (first, *rest[:-2], "cosine", 1.0), "metric"

    return Case(
        empty=lambda normal: [
            local(normal, **{size: 0}, backward=backward) for size in ("batch", "sites", "channels")
        ],
        bad=bad,
        large=lambda normal: local(normal, 1, 500, 64, 30, backward),
        autocast=() if backward else ("queries", "features"),
    )


def volume_case(arrange):
    def made(normal, batch, groups, width):
        position = (4 * normal(batch, 1, 9, width)).floor() + 4.25
        return arrange(*(normal(batch, groups, rows, 9, width) for rows in (3, 8)), position)

    def bad(normal):
        first, *rest = made(normal, 1, 2, 4)
        yield (first[..., 1:], *rest), "position"
        yield (first[0], *rest), "5-D"

    return Case(
        empty=lambda normal: [made(normal, *sizes) for sizes in ((0, 2, 4), (1, 0, 4), (1, 2, 0))],
        bad=bad,
        large=lambda normal: made(normal, 2, 4, 300),
    )


CASES = {
    "local_correlation": local_case(backward=False),
    "local_correlation_backward": local_case(backward=True),
    "local_correlation_positions_backward": local_case(backward=True),
    "volume_lookup": volume_case(lambda grad, volume, position: (volume, position, 1)),
    "volume_lookup_backward": volume_case(lambda grad, volume, position: (grad, position, 8)),
    "volume_lookup_position_backward": volume_case(lambda *tensors: tensors),
    "stereo_cost_volume": stereo_case(backward=False),
    "stereo_cost_volume_backward": stereo_case(backward=True),
    "pyramid_lookup": lookup_case(backward=False),
    "pyramid_lookup_backward": lookup_case(backward=True),
    "pyramid_lookup_coords_backward": lookup_case(backward=True),
    "spatial_correlation": Case(
        autocast=("input1", "input2"),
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
