"""fake_quantize, against explicit values and torch's operators."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mylib import fake_quantize
from mylib.quantization import reference
from mylib.quantization.ops import finite_range
from tests.helpers import LAYOUTS, assert_agree, assert_same_bits, saved_bytes, value_and_gradient


def int8(scale=1.0, **options):
    return lambda x: fake_quantize(x, scale, 0, -128, 127, **options)


def grid_for(channels):
    return torch.rand(channels) * 0.3 + 0.05, torch.randint(-2, 3, (channels,)).float()


def learned(function, x, scale, zero_point, grad):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, scale, zero_point)]
    output = function(*leaves)
    return output, *torch.autograd.grad(output, leaves, grad)


SHAPES = st.lists(st.integers(1, 9) | st.sampled_from([31, 32, 33, 70]), min_size=1, max_size=3)


@settings(max_examples=40)
@given(SHAPES, st.integers(0, 2), st.sampled_from([None, *LAYOUTS]))
def test_equals_torchs_operators(device, shape, axis, layout):
    shape = [*shape, 2] if len(shape) == 1 else shape  # torch's learnable operator fails on 1-D.
    axis %= len(shape)
    x, grad = torch.randn(2, *shape)
    scale, zero_point = grid_for(shape[axis])
    here = [
        tensor.to(device)
        for tensor in (LAYOUTS.get(layout, torch.clone)(x), scale, zero_point, grad)
    ]

    def per_channel(x):
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point.int(), axis, -8, 7)

    def ours(x, scale=here[1], zero_point=here[2]):
        return fake_quantize(x, scale, zero_point, -8, 7, axis)

    def learnable(*args):
        return torch._fake_quantize_learnable_per_channel_affine(*args, axis, -8, 7)

    assert_same_bits(
        value_and_gradient(ours, here[0], here[3]), value_and_gradient(per_channel, x, grad)
    )
    assert_same_bits(
        fake_quantize(here[0], 0.1, 3, 0, 15),
        torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15),
    )
    for actual, expected in zip(
        learned(ours, *here), learned(learnable, x, scale, zero_point, grad), strict=True
    ):
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((2, 9000), 0), ((20000,), None), ((300, 2, 33), 1), ((70, 1100), 1), ((9000, 3), 1)],
)
def test_reductions_of_many_parts(device, set_threads, dtype, shape, axis):
    x, grad = torch.randn(2, *shape, device=device).to(dtype)
    grid = [
        t.to(device, torch.promote_types(dtype, torch.float32))
        for t in grid_for(1 if axis is None else shape[axis])
    ]
    set_threads(1)
    actual = learned(lambda *args: fake_quantize(*args, -8, 7, axis), x, *grid, grad)
    expected = learned(lambda *args: reference.fake_quantize(*args, -8, 7, axis)[0], x, *grid, grad)
    assert_agree(actual, expected, slack=10)
    set_threads(3)
    assert_same_bits(
        learned(lambda *args: fake_quantize(*args, -8, 7, axis), x, *grid, grad), actual
    )
    x.view(-1)[::5], x.view(-1)[1::7] = math.nan, -math.inf
    assert_same_bits(finite_range(x, axis), reference.finite_range(x, axis))


def test_the_learned_step_size_gradient(device, either_backend):
    x = torch.tensor([0.6, 100, -math.inf], device=device)
    scale, zero_point = torch.tensor(0.5, device=device), torch.tensor([1.0], device=device)
    grads = learned(
        lambda *args: fake_quantize(*args, -4, 3), x, scale, zero_point, x.new_tensor([1, 10, 100])
    )
    assert grads[1].tolist() == [1, 0, 0]
    assert grads[2].item() == pytest.approx((1 - 1.2) + 10 * (3 - 1) + 100 * (-4 - 1))
    assert grads[3].tolist() == [-0.5 * 110]


def test_the_gradient_follows_the_rounded_value(device, either_backend):
    x = torch.tensor([127.4, 127.6, 127, -128, -128.6], device=device)
    value, gradient = value_and_gradient(int8(), x)
    assert (value.tolist(), gradient.tolist()) == ([127] * 3 + [-128] * 2, [1, 0, 1, 1, 0])
    assert torch.vmap(torch.func.grad(int8()))(x).tolist() == [1, 0, 1, 1, 0]


@pytest.mark.parametrize("axis", [None, 0])
def test_nan_stays_and_extremes_saturate(device, either_backend, axis):
    x = torch.tensor([math.nan, math.inf, 1e20, -math.inf], device=device)
    assert_same_bits(int8(axis=axis)(x), torch.tensor([math.nan, 127, 127, -128]))
    assert int8(1e-7, axis=axis)(x.new_tensor([-3.4e38])).item() == pytest.approx(-128e-7)


def test_doubles_keep_full_precision(device, either_backend):
    scale = 1 + 1e-12
    x = torch.tensor([2.5 + 1e-10], dtype=torch.float64, device=device)
    assert int8(scale)(x).item() == 3 * scale
    grads = learned(
        lambda *args: fake_quantize(*args, -8, 7), x, x.new_tensor(scale), x * 0, x * 0 + 1
    )
    assert grads[2].item() == pytest.approx(3 - x.item() / scale, abs=1e-15)


def test_a_fixed_scale_saves_one_bit_an_element():
    x = torch.randn(8, 125, requires_grad=True)
    assert (
        saved_bytes(lambda: int8()(x)) == saved_bytes(lambda: int8(torch.ones(8), axis=0)(x)) == 125
    )


def test_the_kernels_give_nan_for_a_scale_that_a_gpu_cannot_report(device, monkeypatch):
    from mylib._core.operator import OPERATORS

    monkeypatch.setattr(OPERATORS["fake_quantize"], "check_values", None)
    scale = torch.tensor([1.0, 0, -1], device=device)
    assert int8(scale, axis=0)(torch.ones_like(scale)).isnan().tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0.0, 0, 0, 3), ValueError, "scale must be positive.*0"),
        ((math.nan, 0, 0, 3), ValueError, "scale must be positive.*nan"),
        ((torch.tensor([1.0, -2]), 0, 0, 3, 0), ValueError, "scale must be positive.*-2"),
        ((torch.tensor(math.inf), 0, 0, 3), ValueError, "scale must be positive.*inf"),
        ((1.0, 0, 4, 3), ValueError, "quant_min must be at most quant_max, got 4 and 3"),
        ((1.0, 0, 0.5, 3), TypeError, "quant_min must be an int"),
        ((1.0, 0, 0, 2**70), ValueError, "within"),
        (
            (torch.ones(2), 0, 0, 3, 1),
            ValueError,
            r"scale must hold 3 .*\(2, 3\), got shape \(2,\)",
        ),
        ((torch.ones(2), 0, 0, 3), ValueError, "scale must hold 1 .*no axis"),
        ((1.0, torch.ones(5), 0, 3, 0), ValueError, "zero_point must hold 2"),
        ((1.0, math.nan, 0, 3), ValueError, "zero_point must be finite"),
        ((1.0, 0, 0, 3, 2), ValueError, "axis 2 is out of range"),
        (("1", 0, 0, 3), TypeError, "scale must be a number or a tensor"),
    ],
)
def test_errors(either_backend, arguments, error, message):
    with pytest.raises(error, match=message):
        fake_quantize(torch.ones(2, 3), *arguments)
