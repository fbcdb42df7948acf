"""stereo_cost_volume, against the loop that stereo networks use."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mylib import stereo_cost_volume
from tests.contract.calls import values_and_gradients
from tests.helpers import assert_agree, poisoned_allocations


def loop(left, right, disparities, groups):
    batch, _, height, width = left.shape
    volume = left.new_zeros(batch, groups, disparities, height, width)
    for d in range(min(disparities, width)):
        products = left[..., d:] * right[..., : width - d]
        volume[:, :, d, :, d:] = products.unflatten(1, (groups, -1)).mean(2)
    return volume


@settings(max_examples=25)
@given(*[st.integers(1, most) for most in (2, 3, 13, 7, 70, 50)])
def test_equals_the_loop(device, batch, groups, per_group, height, width, disparities):
    pair = torch.randn(2, batch, groups * per_group, height, width, device=device)
    with poisoned_allocations():
        actual = values_and_gradients(stereo_cost_volume, (*pair, disparities, groups))
    assert_agree(actual, values_and_gradients(loop, (*pair, disparities, groups)))


def test_a_volume_large_enough_to_be_streamed(real_device):
    args = (*torch.randn(2, 1, 32, 32, 128, device=real_device), 48, 4)
    assert_agree(values_and_gradients(stereo_cost_volume, args), values_and_gradients(loop, args))


def test_it_is_exactly_zero_left_of_the_disparity(device, either_backend):
    left = torch.full((1, 3, 1, 3), torch.inf, device=device)
    volume = stereo_cost_volume(left, torch.ones_like(left), 2)
    assert volume.flatten().tolist() == [torch.inf] * 3 + [0, torch.inf, torch.inf]


@pytest.mark.parametrize(
    ("right", "sizes", "error", "message"),
    [
        ((1, 6, 2, 4), (2, 1), ValueError, r"\(1, 6, 2, 5\) and \(1, 6, 2, 4\)"),
        ((1, 6, 2, 5), (2, 4), ValueError, "groups must divide the 6 channels evenly, got 4"),
        ((1, 6, 2, 5), (2, 0), ValueError, "groups"),
        ((1, 6, 2, 5), (-1, 1), ValueError, "max_disparity"),
        ((1, 6, 2, 5), (10**9, 1), ValueError, "max_disparity"),
        ((1, 6, 2, 5), (2.0, 1), TypeError, "max_disparity"),
    ],
)
def test_errors(right, sizes, error, message):
    with pytest.raises(error, match=message):
        stereo_cost_volume(torch.ones(1, 6, 2, 5), torch.ones(right), *sizes)
