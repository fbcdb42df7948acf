"""Values and gradients, at ordinary and at special inputs."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import mylib
from mylib.activations.reference import KINDS
from tests.activations.exact import assert_relative, magnifier, ours, value_and_slope
from tests.helpers import LAYOUTS, assert_agree, assert_same_bits, value_and_gradient

INF = math.inf


def test_infinities(device, either_backend, dtype, kind, save):
    x = torch.tensor([-INF, INF], dtype=dtype, device=device)
    value, slope = value_and_gradient(ours(kind, save), x)
    assert value.tolist() == [0, 1 if kind == "hard_sigmoid" else INF]
    assert slope.tolist() == [0, 0 if kind == "hard_sigmoid" else 1]


def test_nan_at_every_position_and_length(device, either_backend, kind, save):
    for length in (1, 7, 16, 33, 100):
        value, slope = value_and_gradient(
            ours(kind, save), torch.full((length,), math.nan).to(device)
        )
        assert value.isnan().all()
        assert (slope == 0 if kind == "hard_sigmoid" else slope.isnan()).all()


def test_large_values(device, either_backend):
    big = torch.tensor([3e38], device=device)
    assert_same_bits(mylib.hard_swish_me(big), big)
    low, high = mylib.mish_me(torch.tensor([-100.0, 100.0], device=device)).tolist()
    assert (-1e-40 < low <= 0, high) == (True, 100)
    assert mylib.swish_me(torch.tensor(6, dtype=torch.bfloat16, device=device)).item() == 6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_half_value_within_one_unit(device, dtype, kind):
    x = torch.arange(-(2**15), 2**15).short().view(dtype)
    x = x[x.isfinite()]

    def ordinal(values):
        bits = values.cpu().view(torch.int16).int()
        return torch.where(bits < 0, -(bits & 0x7FFF), bits)

    actual = value_and_gradient(ours(kind), x.to(device))
    for computed, exact in zip(actual, value_and_slope(kind, x), strict=True):
        assert (ordinal(computed) - ordinal(exact.to(dtype))).abs().max() <= 1


def test_fp32_is_within_a_millionth(device, either_backend, kind):
    x = torch.cat([torch.linspace(-80, 80, 20001), torch.randn(5000), torch.randn(500) * 1e-20])
    value, slope = value_and_gradient(ours(kind), x.to(device))
    exact_value, exact_slope = value_and_slope(kind, x)
    assert_relative(value, exact_value, 1e-6 * magnifier(kind, x))
    # Only an absolute bound can hold where the slope crosses zero.
    allowed = 1e-6 * magnifier(kind, x) * exact_slope.abs() + 2e-7 * ((x + 1.3).abs() < 1) + 1e-39
    assert ((slope.cpu() - exact_slope).abs() <= allowed).all()


def test_fp64_has_full_precision(device, kind):
    x = torch.linspace(-700, 700, 3001, dtype=torch.float64) * torch.rand(3001) ** 4
    value, slope = value_and_gradient(ours(kind), x.to(device))
    exact_value, exact_slope = value_and_slope(kind, x)
    assert_relative(value, exact_value, 1e-14 * magnifier(kind, x))
    torch.testing.assert_close(slope.cpu(), exact_slope, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize(
    ("kind", "kinks", "slopes"),
    [
        ("hard_sigmoid", [-3, 3], [1 / 6] * 2),
        ("hard_swish", [-3, 3], [-0.5, 1.5]),
        ("hard_mish", [-2, 0], [-1, 1]),
    ],
)
def test_kinks_belong_to_the_ramp(device, either_backend, kind, kinks, slopes):
    x = torch.tensor(kinks, dtype=torch.float64, device=device)
    assert value_and_gradient(ours(kind), x)[1].tolist() == pytest.approx(slopes)
    assert torch.vmap(torch.func.grad(ours(kind)))(x).tolist() == pytest.approx(slopes)


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 9), max_size=4),
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(list(KINDS)),
)
def test_results_depend_on_neither_position_nor_layout(device, save, shape, layout, kind):
    x, grad = torch.randn(2, *shape, device=device) * 3
    actual = value_and_gradient(ours(kind, save), LAYOUTS[layout](x), grad)
    backwards = value_and_gradient(ours(kind, save), x.flatten().flip(0), grad.flatten().flip(0))
    assert_same_bits(actual, [each.flip(0).view(shape) for each in backwards])


def test_second_derivatives(kind):
    x = torch.tensor([-4.5, -2.5, -0.7, 0.3, 2.0, 5.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(ours(kind), x)


def test_the_second_derivative_of_hard_sigmoid_is_zero():
    x = torch.tensor([-4.0, 0, 4], requires_grad=True)
    (slope,) = torch.autograd.grad(mylib.hard_sigmoid_me(x).sum(), x, create_graph=True)
    assert torch.autograd.grad(slope.sum(), x)[0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(("kind", "approximate"), [("gelu", "none"), ("gelu_tanh", "tanh")])
def test_gelu_equals_torchs(device, either_backend, kind, approximate):
    x = torch.randn(1000, device=device) * 4
    theirs = value_and_gradient(torch.nn.GELU(approximate), x)
    assert_agree(value_and_gradient(ours(kind), x), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "gelu" not in kind])
def test_equals_timm(kind):
    timm_layers = pytest.importorskip("timm.layers.activations_me")
    x = torch.cat([torch.randn(1000) * 4, torch.tensor([-3.0, -2, 0, 3])])
    theirs = value_and_gradient(getattr(timm_layers, f"{kind}_me"), x)
    assert_agree(value_and_gradient(ours(kind), x), theirs)


@pytest.mark.slow
def test_the_compiled_formulas_agree_at_special_values(kind, dtype):
    torch.compiler.reset()
    x = torch.tensor([-INF, -100, -3, -2, -1, 0, 3, 30, 3e38, INF, math.nan]).to(dtype)
    compiled = torch.compile(ours(kind), fullgraph=True, backend="aot_eager")
    expected = value_and_gradient(ours(kind), x)
    torch.testing.assert_close(value_and_gradient(compiled, x), expected, equal_nan=True)


@pytest.mark.slow
def test_the_compiled_formulas_keep_fp32_accuracy(kind):
    torch.compiler.reset()
    x = torch.cat([torch.linspace(-80, 80, 20001), torch.randn(500) * 1e-20])
    compiled = torch.compile(ours(kind), fullgraph=True, backend="aot_eager")
    value, slope = value_and_gradient(compiled, x)
    exact_value, exact_slope = value_and_slope(kind, x)
    assert_relative(value, exact_value, 1e-6 * magnifier(kind, x))
    torch.testing.assert_close(slope.double(), exact_slope, rtol=0, atol=2e-6)


@pytest.mark.slow
def test_compiled_forward_mode_is_right_without_gradients(kind):
    def slope(x):
        return torch.func.jvp(ours(kind), (x,), (torch.ones_like(x),))[1]

    torch.compiler.reset()
    x = torch.tensor([-INF, -100, -90, -3, -2, -1, 0, 3, 30, INF])
    with torch.no_grad():
        actual = torch.compile(slope, fullgraph=True, backend="aot_eager")(x)
    torch.testing.assert_close(actual, value_and_gradient(ours(kind), x)[1])
