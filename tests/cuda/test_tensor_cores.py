"""The kernels on tensor cores: their values, and where they are chosen."""

import math

import pytest
import torch

import mylib
from mylib._core import operator
from mylib.correlation.pyramid import layout
from mylib.correlation.pyramid.reference import lookup
from mylib.correlation.sampler.geometry import as_pairs
from mylib.correlation.sampler.reference import sample
from tests import simulator
from tests.contract.calls import values_and_gradients
from tests.correlation.test_pyramid import dense, inputs, on_demand
from tests.helpers import assert_agree, assert_same_bits, poisoned_allocations

HALVES = [torch.float16, torch.bfloat16]
EACH_KIND = pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
# TF32 has float16's precision.
TF32_SLACK = 100


@pytest.fixture
def tf32(set_precision):
    set_precision("tf32")


@EACH_KIND
@pytest.mark.parametrize(
    ("shape", "parameters"),
    [
        ((2, 19, 9, 18), (1, 9, 1, 0, 1, 1)),
        ((1, 8, 15, 17), (1, (21, 14), 1, 0, 1, 1)),
        ((1, 9, 11, 12), (1, (4, 10), 1, 0, 1, (2, 1))),
        ((1, 9, 11, 12), (1, (6, 7), 2, 0, 1, (1, 2))),
        ((1, 9, 7, 8), (3, 5, 1, 1, 1, 1)),
    ],
    ids=str,
)
def test_the_sampler_is_exact_on_small_integers(device, tf32, dtype, shape, parameters):
    maps = torch.randint(-2, 3, (2, *shape)).double()
    with poisoned_allocations():
        actual = mylib.spatial_correlation_sample(*maps.to(device, dtype), *parameters)
    assert_same_bits(actual, sample(*maps, *as_pairs(*parameters)).to(dtype))


@EACH_KIND
def test_the_sampler_keeps_infinities_to_their_own_pairs(device, tf32, dtype):
    maps = torch.ones(2, 1, 9, 6, 7, dtype=dtype)
    maps[0, 0, 8, 0, 6], maps[1, 0, 0, 5, 1], maps[1, 0, 3, 2, 2] = math.inf, -math.inf, math.nan
    actual = mylib.spatial_correlation_sample(*maps.to(device), patch_size=5)
    assert_same_bits(actual, sample(*maps, *as_pairs(1, 5, 1, 0, 1, 1)))


@EACH_KIND
@pytest.mark.parametrize(
    ("shape", "spread", "sizes"),
    [
        ((2, 20, 6, 11), 0.3, (3, 4, True)),
        ((1, 3, 13, 14), 9, (2, 1, True)),
        ((1, 275, 3, 4), 1, (2, 2, True)),
        ((1, 40, 2, 37), 6, (4, 4, False)),
    ],
    ids=str,
)
def test_the_lookup_equals_the_dense_version(device, tf32, dtype, shape, spread, sizes):
    first, second, coords = inputs(shape, spread, torch.float32)
    maps = first.to(dtype), second.to(dtype)
    with poisoned_allocations():
        actual = on_demand(*(each.to(device) for each in (*maps, coords)), *sizes)
    expected = dense(*(each.double() for each in (*maps, coords)), *sizes)
    # Half maps give float32 results, and keep all of that precision.
    assert_agree(actual, expected.float(), TF32_SLACK if dtype == torch.float32 else 1)


def test_half_maps_get_their_gradients(device):
    first, second, coords = inputs((1, 8, 4, 5), 1, torch.float32)
    args = first.half(), second.half(), coords, 2, 1
    moved = [each.to(device) for each in args[:3]]
    actual = values_and_gradients(on_demand, (*moved, 2, 1))
    expected = values_and_gradients(lambda a, b, *rest: dense(a.float(), b.float(), *rest), args)
    assert_agree(actual, expected)


@EACH_KIND
@pytest.mark.parametrize("planar", [True, False])
def test_the_lookup_keeps_infinities_to_their_own_windows(device, tf32, dtype, planar):
    first, second, coords = inputs((1, 5, 8, 13), 0.3, torch.float32)
    first[0, 1, 7, 0], second[0, 4, 1, 9], coords[0, 0, 5, 5] = math.inf, math.nan, math.nan
    args = first.to(dtype), second.to(dtype), coords
    actual = on_demand(*(each.to(device) for each in args), 2, 1, planar).cpu()
    pyramid = layout.build(args[1].float(), 2, planar)
    expected = lookup(args[0].float(), pyramid, coords, 2, 1, planar)
    finite = expected.isfinite()
    assert torch.equal(actual.isfinite(), finite) and 0.8 < finite.float().mean() < 1
    assert_agree(actual[finite], expected[finite], TF32_SLACK)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "dtype", "precision", "chosen"),
    [
        (90, torch.float32, "ieee", False),
        (90, torch.float32, "tf32", True),
        (90, torch.float64, "tf32", False),
        (80, torch.bfloat16, "ieee", True),
        (75, torch.float16, "ieee", True),
        (75, torch.bfloat16, "ieee", False),
        (75, torch.float32, "tf32", False),
        (61, torch.float16, "ieee", False),
    ],
    ids=str,
)
def test_they_are_chosen_where_the_code_has_them(
    monkeypatch, set_precision, architecture, dtype, precision, chosen
):
    kernels = simulator.CountingKernels("correlation")
    monkeypatch.setattr(operator, "_trusted", {("correlation", "cpu"): kernels})
    set_precision(precision)
    first, second, coords = inputs((1, 16, 4, 4), 1, dtype)
    with simulator.kernels("correlation").built_for(architecture):
        mylib.spatial_correlation_sample(first, second, patch_size=9)
        mylib.local_correlation(first, second, radius=4)
        on_demand(first, second, coords, 4, 4)
    assert ["tensor_" in name for name, _ in kernels.launches] == [chosen] * 3
