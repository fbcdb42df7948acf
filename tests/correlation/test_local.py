"""`local_correlation` and `volume_lookup`, against definitions of their own."""

import functools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mylib
from mylib._core.operator import OPERATORS
from mylib.correlation import grids
from mylib.correlation.local import native
from tests.contract.calls import values_and_gradients
from tests.correlation import definition
from tests.helpers import LAYOUTS, assert_agree, assert_same_bits, poisoned_allocations


@st.composite
def calls(draw):
    """(queries, features, coords, offsets) in float64, and the options."""

    def one_of(*choices):
        return draw(st.sampled_from(choices))

    def laid_out(*shape):
        layout = one_of(torch.clone, LAYOUTS["channels_last"], LAYOUTS["gaps"])
        return layout(torch.randn(shape, dtype=torch.float64))

    torch.manual_seed(draw(st.integers(0, 99)))
    axes, batch, groups = one_of(1, 2, 3), one_of(1, 2), one_of(1, 1, 2, 3)
    channels, maps = groups * one_of(1, 3, 8, 17), one_of(None, None, 1, 3)
    extent = [one_of(1, 2, 5) for _ in range(axes - 1)] + [one_of(1, 4, 18)]
    kind = one_of("whole", "whole", "window", "window", "offsets", "own offsets")
    sizes, coords, offsets = one_of(extent, [2] * axes), None, None
    if kind == "window" or (kind != "whole" and one_of(True, True, False)):
        sizes = one_of([], [19], [2, 3], [2, 9], [1, 70])
        shape = [one_of(1, batch), axes, *(one_of(1, size) for size in sizes)]
        coords = laid_out(*shape) * one_of(1, 6) + 1
    options = {
        "groups": groups,
        "index": maps and torch.randint(maps, (batch,)),
        "padding": one_of("zeros", "border"),
        "mode": one_of("linear", "linear", "nearest"),
        "metric": one_of("dot", "dot", "ssd"),
        "scale": one_of(1, -0.3),
    }
    if "offsets" in kind:
        shape = [one_of(1, batch), one_of(1, 3, 53), axes, *(one_of(1, size) for size in sizes)]
        offsets = 2 * (laid_out(*shape) if kind == "own offsets" else laid_out(5, axes))
    else:
        options["radius"] = one_of(0, 1, [one_of(0, 1, 2, 3) for _ in range(axes)])
        options["dilation"] = one_of(1, 1, [one_of(1, 2, 7) for _ in range(axes)])
        options["order"] = one_of(None, "".join(draw(st.permutations("xyz"[:axes]))))
    tensors = laid_out(batch, channels, *sizes), laid_out(maps or batch, channels, *extent)
    return (*tensors, coords, offsets), options


def results(function, tensors, options, device="cpu"):
    def call(queries, features, coords, offsets):
        return function(queries, features, coords, offsets=offsets, **options)

    options = {name: v.to(device) if torch.is_tensor(v) else v for name, v in options.items()}
    return values_and_gradients(call, [t if t is None else t.to(device) for t in tensors])


def assert_is_the_definition(tensors, options, device="cpu"):
    with poisoned_allocations():
        actual = results(mylib.local_correlation, tensors, options, device)
    expected = results(definition.local_correlation, tensors, options)
    torch.testing.assert_close(actual, expected, check_device=False)


@settings(max_examples=150)
@given(calls())
def test_any_call_equals_the_definition(device, call):
    assert_is_the_definition(*call, device)


@settings(max_examples=100)
@given(calls(), st.sampled_from([1, 1 << 30]))
def test_the_fallback_equals_the_definition_in_any_tiles(call, tile_bytes):
    with pytest.MonkeyPatch.context() as patch, mylib.backend("reference"):
        patch.setattr(grids, "TILE_BYTES", tile_bytes * 2000)
        assert_is_the_definition(*call)


@given(calls())
def test_planar_maps_that_are_laid_out_one_at_a_time(call):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "_CACHED_BYTES", 1)
        assert_is_the_definition(*call)


@given(calls())
def test_the_route_of_torch_func_equals_the_definition(call):
    def through_vmap(queries, *rest, **options):
        return torch.vmap(lambda q: mylib.local_correlation(q, *rest, **options))(queries[None])[0]

    torch.testing.assert_close(
        *[results(f, *call) for f in (through_vmap, definition.local_correlation)]
    )


@settings(max_examples=40)
@given(calls())
def test_narrower_dtypes_sum_in_fp32(device, call):
    (queries, features, *positions), options = call
    positions = [
        each if each is None else (each * 64).round().float() / 64 + 1 / 256 for each in positions
    ]
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        maps = queries.to(dtype), features.to(dtype)
        actual = results(mylib.local_correlation, (*maps, *positions), options, device)[0]
        wide = [each.double() for each in maps]
        expected = results(definition.local_correlation, (*wide, *positions), options)[0]
        assert_agree(actual, expected.to(dtype))


def test_nearest_rounds_each_tap_to_even(device, either_backend):
    features, one = (
        torch.arange(6.0, device=device).view(1, 1, 6),
        torch.ones(1, 1, 1, device=device),
    )
    found = mylib.local_correlation(one, features, one * 2.5, radius=1, mode="nearest")
    assert found.flatten().tolist() == [2, 2, 4]


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("work", [{"radius": 1}, {"radius": 1, "metric": "ssd"}])
@pytest.mark.parametrize("sharing", [1, 9])
def test_wild_coordinates_touch_only_their_own_query(
    device, either_backend, padding, work, sharing
):
    queries, features = torch.randn(1, 4, 6, sharing), torch.randn(1, 4, 5, 5)
    coords, options = torch.full((1, 2, 6, 1), 1.5), {"padding": padding, **work}
    coords[0, 0, :5, 0] = torch.tensor([1e30, -1e30, math.inf, -math.inf, math.nan])
    expected = definition.local_correlation(
        queries, features, coords.nan_to_num().clamp(-99, 99), **options
    )
    expected[:, :, :, 4] = math.nan
    output, *grads = results(
        mylib.local_correlation, (queries, features, coords, None), options, device
    )
    torch.testing.assert_close(output.cpu(), expected, equal_nan=True)
    assert grads[0].isfinite().all() and grads[1].isfinite().all()
    assert grads[2][0, 0, :4].count_nonzero() == 0


def test_an_index_out_of_range_that_is_not_read_back_gives_nan(device, monkeypatch):
    monkeypatch.setattr(OPERATORS["local_correlation"], "check_values", None)
    ones = torch.ones(3, 2, 4, device=device)
    for coords in (None, ones[:, :1]):
        found = mylib.local_correlation(
            ones, ones[:1], coords, index=torch.tensor([1, 0, -1], device=device)
        )
        assert found.isnan().flatten(1).all(1).tolist() == [True, False, True]


def test_channels_last_features_and_an_index_copy_no_map():
    features = LAYOUTS["channels_last"](torch.randn(2, 32, 64, 64))
    queries, coords, index = torch.randn(9, 32, 3), 60 * torch.rand(9, 2, 3), torch.arange(9) % 2
    with torch.profiler.profile(profile_memory=True) as profile:
        mylib.local_correlation(queries, features, coords, radius=2, index=index)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < features[0].nbytes / 10


def test_it_gives_the_sampler_and_the_pyramid():
    first, second, coords = (
        torch.randn(1, 8, 6, 7),
        torch.randn(1, 8, 6, 7),
        6 * torch.rand(1, 2, 6, 7),
    )
    assert_same_bits(
        mylib.local_correlation(first, second, radius=(1, 2), dilation=2)[:, 0],
        mylib.spatial_correlation_sample(
            first, second, patch_size=(3, 5), dilation_patch=2
        ).flatten(1, 2),
    )
    assert_agree(
        mylib.local_correlation(first, second, coords, radius=2, order="xy", scale=8**-0.5)[:, 0],
        mylib.CorrelationPyramid(first, second, 1, 2)(coords),
    )


QUERIES, FEATURES, COORDS = torch.ones(2, 4, 5), torch.ones(2, 4, 3, 3), torch.ones(2, 2, 5)


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"features": FEATURES[:, :3]}, ValueError, r"\(2, 4, 5\) and \(2, 3, 3, 3\)"),
        ({"features": FEATURES[:1]}, ValueError, "without index"),
        ({"features": FEATURES[..., :0]}, ValueError, "each spatial axis"),
        ({"features": FEATURES.half()}, TypeError, "one dtype"),
        ({"coords": COORDS.mT}, ValueError, r"coords must have shape \(2, 2, 5\)"),
        ({"coords": COORDS[:, :1]}, ValueError, "coords must have shape"),
        ({"coords": None}, ValueError, "without coords"),
        ({"coords": [1, 2]}, TypeError, "coords must be a real tensor"),
        ({"offsets": torch.ones(4, 3)}, ValueError, "offsets must have shape"),
        ({"offsets": torch.ones(4, 2), "radius": 1}, ValueError, "replace the window"),
        ({"index": torch.tensor([0, 2])}, ValueError, "index holds 2, .* for 2 maps"),
        ({"index": torch.tensor([0, -1])}, ValueError, "index holds -1"),
        ({"index": torch.ones(2)}, TypeError, "index must hold integers"),
        ({"radius": 129}, ValueError, "radius must be from 0 to 128"),
        ({"radius": (1, 1, 1)}, ValueError, "2 spatial axes"),
        ({"radius": 1.5}, TypeError, "radius"),
        ({"dilation": 0}, ValueError, "dilation"),
        ({"groups": 3}, ValueError, "groups must divide"),
        ({"order": "xz"}, ValueError, "order"),
        ({"padding": "wrap"}, ValueError, "padding"),
        ({"mode": "bilinear"}, ValueError, "mode must be one of"),
        ({"metric": None}, TypeError, "metric"),
    ],
)
def test_bad_arguments_are_named(changes, error, text):
    with pytest.raises(error, match=text):
        mylib.local_correlation(
            **{"queries": QUERIES, "features": FEATURES, "coords": COORDS} | changes
        )


@pytest.mark.parametrize("groups", [1, 2])
def test_threads_that_share_one_maps_channels(set_threads, groups):
    set_threads(3)
    shapes = (1, 42, 7), (1, 42, 5, 6), (1, 2, 7)
    tensors = [4 * torch.rand(shape, dtype=torch.float64) for shape in shapes]
    assert_is_the_definition((*tensors, None), {"radius": 2, "groups": groups})


def test_too_many_taps_are_refused():
    with pytest.raises(ValueError, match="531441 taps, and the limit is 262144"):
        mylib.local_correlation(*torch.ones(2, 1, 1, 1, 1, 1), radius=40)


@given(
    st.tuples(*[st.integers(1, most) for most in (2, 3, 40, 3, 21)]),
    st.sampled_from([0.3, 3, 30]),
    st.integers(0, 5),
)
def test_the_volume_lookup_equals_the_definition(device, shape, spread, radius):
    volume = torch.randn(shape, dtype=torch.float64, device=device)
    args = volume, shape[2] / 2 + spread * torch.randn_like(volume[:, :1, 0]), radius
    with poisoned_allocations():
        actual = values_and_gradients(mylib.volume_lookup, args)
    torch.testing.assert_close(actual, values_and_gradients(definition.volume_lookup, args))


def test_wild_positions_touch_only_their_own_pixel(device, either_backend):
    volume = torch.randn(1, 2, 5, 1, 6, device=device)
    position = volume.new_tensor([1e30, -1e30, math.inf, -math.inf, math.nan, 1.5]).view(1, 1, 1, 6)
    expected = definition.volume_lookup(volume, position.nan_to_num(), 1)
    expected[..., 4] = math.nan
    output, grad, _ = values_and_gradients(
        functools.partial(mylib.volume_lookup, radius=1), (volume, position)
    )
    torch.testing.assert_close(output, expected, equal_nan=True)
    assert grad.isfinite().all()


def test_the_pruner_keeps_the_channels_that_are_correlated():
    class Matcher(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.features = torch.nn.Conv2d(3, 8, 1), torch.nn.Conv2d(8, 8, 1)

        def forward(self, x):
            maps = self.features(self.stem(x).relu())
            return mylib.local_correlation(maps, maps, radius=1, metric="ssd")

    model = Matcher()
    mylib.prune(model, torch.randn(1, 3, 4, 4), 0.5, round_to=1, importance="l2")
    assert (model.stem.out_channels, model.features.out_channels) == (4, 8)
