"""The widening kernels against indexing, on shapes that the contract's samples do not reach."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mylib._core.checks import FLOAT_DTYPES
from mylib.pruning.layer_masks.ops import widen_channels
from tests.helpers import assert_agree, assert_same_bits, poisoned_allocations


def check(flags, outer, inner, device, dtype, channels_last=False, packed=True, prune_bias=True):
    def laid_out(*shape):
        tensor = torch.randn(shape, device=device).to(dtype)
        return tensor.mT.contiguous().mT if channels_last else tensor

    mask = torch.as_tensor(flags, device=device)
    x = laid_out(outer, int(mask.sum()) if packed else len(mask), inner).requires_grad_()
    bias = torch.randn(len(mask), device=device).to(dtype).requires_grad_()
    grad = laid_out(outer, len(mask), inner)
    with poisoned_allocations():
        actual = widen_channels(x, mask, bias, 1, prune_bias)
        grad_input, grad_bias = torch.autograd.grad(actual, (x, bias), grad)
    biased = mask | (not prune_bias)
    expected = torch.zeros_like(grad)
    expected[:, mask] = x if packed else x[:, mask]
    assert_same_bits(actual, expected + (bias * biased)[:, None])
    assert_same_bits(grad_input, grad[:, mask] if packed else grad * mask[:, None])
    assert_agree(grad_bias, (grad.double().sum((0, 2)) * biased).to(dtype), slack=10)


@settings(max_examples=40)
@given(
    flags=st.lists(st.booleans(), min_size=1, max_size=40),
    outer=st.integers(1, 5),
    inner=st.sampled_from([1, 2, 7, 8, 16, 33]),
    dtype=st.sampled_from(FLOAT_DTYPES),
    options=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_any_mask_and_layout(device, flags, outer, inner, dtype, options):
    check(flags, outer, inner, device, dtype, *options)


@pytest.mark.parametrize("shape", [(2, 3, 4100), (70, 300, 1)], ids=str)
def test_sums_in_several_parts(device, shape):
    outer, channels, inner = shape
    check(torch.arange(channels) % 3 != 1, outer, inner, device, torch.float32)


@pytest.mark.parametrize("threads", [2, 5])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("share", [0.02, 0.6])
def test_threads_do_not_spill_into_each_other(set_threads, threads, channels_last, packed, share):
    set_threads(threads)
    check(torch.rand(101) < share, 700, 3, "cpu", torch.float32, channels_last, packed)


@pytest.mark.parametrize("inner", [1, 9])
def test_pruned_channels_hide_nan(device, inner):
    mask = torch.arange(10, device=device) % 2 == 0
    poisoned = torch.where(mask, 1.0, torch.nan)
    x, bias = poisoned[:, None].repeat(3, 1, inner).requires_grad_(), poisoned.requires_grad_()
    output = widen_channels(x, mask, bias, 1, True)
    grad_input, grad_bias = torch.autograd.grad(output, (x, bias), x.detach())
    assert torch.equal(output, 2.0 * mask[:, None].expand_as(x))
    assert torch.equal(grad_input, 1.0 * mask[:, None].expand_as(x))
    assert torch.equal(grad_bias, 3.0 * inner * mask)
