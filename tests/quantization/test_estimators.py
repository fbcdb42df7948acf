"""Straight-through estimators, against explicit values: gradcheck cannot judge them."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import mylib
from mylib import STEFunction, StraightThroughEstimator
from tests.helpers import assert_same_bits, saved_bytes, value_and_gradient

FUSED = {
    "round": (mylib.round_ste, torch.round),
    "floor": (mylib.floor_ste, torch.floor),
    "ceil": (mylib.ceil_ste, torch.ceil),
    "sign": (mylib.sign_ste, lambda x: torch.where(x.isnan(), x, x.sign())),
    "clamp": (lambda x: mylib.clamp_ste(x, -1.3, 2), lambda x: x.clamp(-1.3, 2)),
}
SPECIAL = [0.5, 1.5, 2.5, -0.5, -0.0, 0.49999997, 8388607.5, 2**51 + 0.5, 300, 1e8, -1e-30]
SPECIAL += [math.inf, -math.inf, math.nan]


@settings(max_examples=15)
@given(st.lists(st.floats(), max_size=70))
def test_fused_estimators_equal_torchs_values_with_gradient_one(device, dtype, values):
    x = torch.tensor(SPECIAL + values, dtype=torch.float64).to(dtype)
    for ours, theirs in FUSED.values():
        assert_same_bits(value_and_gradient(ours, x.to(device)), (theirs(x), torch.ones_like(x)))


def test_binarize(device, either_backend):
    x = torch.tensor([-math.inf, -1.5, -1, -0.0, 0, 0.3, 1, 1.5, math.nan], device=device)
    value, gradient = value_and_gradient(mylib.binarize_ste, x)
    assert_same_bits(value, torch.tensor([-1, -1, -1, 1, 1, 1, 1, 1, math.nan]))
    assert gradient.tolist() == [0, 0, 1, 1, 1, 1, 1, 0, 0]
    assert saved_bytes(lambda: mylib.binarize_ste(x.requires_grad_())) == 2


def test_clamp_bounds():
    x = torch.tensor([-2.0, 0, 2])
    assert mylib.clamp_ste(x, max=1).tolist() == [-2, 0, 1]
    value, gradient = value_and_gradient(lambda x: mylib.clamp_ste(x, torch.tensor([-1.0]), 1), x)
    assert (value.tolist(), gradient.tolist()) == ([-1, 0, 1], [1, 1, 1])
    with pytest.raises(ValueError, match=r"min must be at most max, got 2\.0 and 1\.0"):
        mylib.clamp_ste(x, 2, 1)


def test_sign_then_mean():
    x = torch.tensor([-2.0, -1, 1, 2], requires_grad=True)
    StraightThroughEstimator(torch.sign)(x).mean().backward()
    assert x.grad.tolist() == [0.25] * 4


@pytest.mark.parametrize(
    "target",
    [
        lambda x: x,
        lambda x: 3 * x,
        lambda x: -x,
        lambda x: x.sqrt().round(),
        lambda x: x // 1,
        lambda x: torch.from_numpy(x.numpy() + 1),
        lambda x: x.to(torch.int8),
        lambda x: x > 0,
        lambda x: x.mul_(2),
    ],
)
def test_any_target_has_gradient_one(either_backend, target):
    x = torch.tensor([0.0, 2.5])
    value, gradient = value_and_gradient(StraightThroughEstimator(target), x)
    assert x.tolist() == [0, 2.5]
    assert_same_bits((value, gradient), (target(x.clone()).float(), torch.ones(2)))


@pytest.mark.parametrize(("value", "dtype"), [(300, torch.bfloat16), (1e8, None), (math.inf, None)])
def test_values_are_exact_where_the_idiom_fails(either_backend, value, dtype):
    x = torch.tensor([float(value)], dtype=dtype)
    for function in (mylib.sign_ste, StraightThroughEstimator(torch.sign)):
        assert [each.item() for each in value_and_gradient(function, x)] == [1, 1]
        assert [each.item() for each in torch.func.jvp(function, (x,), (torch.ones_like(x),))] == [
            1,
            1,
        ]


def test_grad_fn_maps_the_gradient_once():
    x, grad = torch.ones(2), torch.tensor([5.0, 0.5])
    estimator = StraightThroughEstimator(nn.Identity(), functional.hardtanh)
    assert value_and_gradient(estimator, x, grad)[1].tolist() == [1, 0.5]
    input, output = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    STEFunction.apply(input, output, lambda g: g.mul_(2)).backward(grad)
    assert (input.grad.tolist(), output.grad.tolist(), grad.tolist()) == (
        [10, 1],
        [10, 1],
        [5, 0.5],
    )


def test_the_function_sums_to_each_shape_and_keeps_an_attached_output():
    input = torch.ones(3, 1, requires_grad=True)
    STEFunction.apply(input, torch.zeros(2, 3, 4), lambda g: g.clamp(max=6)).sum().backward()
    assert input.grad.tolist() == [[6]] * 3
    assert value_and_gradient(lambda x: STEFunction.apply(x, 3 * x), torch.ones(1))[1].item() == 4


def test_the_result_may_be_changed_in_place():
    for estimator in (mylib.round_ste, StraightThroughEstimator(torch.round, torch.neg)):
        gradient = value_and_gradient(lambda x, f=estimator: f(x).relu_(), torch.tensor([-2.0, 2]))[
            1
        ]
        assert gradient.abs().tolist() == [0, 1]


def test_the_targets_parameters_and_arguments():
    linear = nn.Linear(2, 2)
    estimator = StraightThroughEstimator(linear)
    assert value_and_gradient(estimator, torch.ones(2))[1].tolist() == [1, 1]
    estimator(torch.ones(2)).sum().backward()
    assert linear.bias.grad.tolist() == [1, 1]
    assert list(estimator.state_dict()) == ["target_fn.weight", "target_fn.bias"]
    assert StraightThroughEstimator(torch.add)(torch.ones(1), 2, alpha=3).item() == 7


def test_attributes_and_repr():
    estimator = StraightThroughEstimator(torch.round, functional.hardtanh)
    assert (estimator.target_fn, estimator.grad_fn) == (torch.round, functional.hardtanh)
    assert f"target_fn={torch.round}, grad_fn={functional.hardtanh}" in repr(estimator)


def test_errors_come_in_forward():
    x = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(ValueError, match=r"\(2,\) must be a broadcast of input's shape \(2, 3\)"):
        StraightThroughEstimator(lambda x: x.sum(1))(x)
    with pytest.raises(NotImplementedError, match="tuple"):
        StraightThroughEstimator(lambda x: (x, x))(x)
    with pytest.raises(TypeError, match="grad_fn"):
        STEFunction.apply(x, x, "hardtanh")


class AllEstimators(nn.Module):
    def __init__(self, grad_fn=None):
        super().__init__()
        self.general = StraightThroughEstimator(torch.round, grad_fn)

    def forward(self, x):
        fused = sum(ours(x) for ours, _ in FUSED.values()) + mylib.binarize_ste(x)
        return fused + self.general(x) + mylib.fake_quantize(x, 0.5, 0, -2, 2)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda module, x: torch.compile(module, fullgraph=True),
        lambda module, x: torch.export.export(module, (x,)).module(),
        lambda module, x: torch.export.export(module, (x,), strict=True).module(),
        lambda module, x: torch.export.export(module, (x,)).run_decompositions().module(),
        lambda module, x: torch.vmap(module),
        lambda module, x: torch.fx.symbolic_trace(module),
    ],
    ids=["compile", "export", "strict export", "decomposed", "vmap", "fx"],
)
@pytest.mark.slow
def test_surrogate_gradients_survive(either_backend, wrap):
    torch.compiler.reset()
    module, x = AllEstimators(), torch.tensor([0.3, 1.1, 7.7])
    assert_same_bits(value_and_gradient(wrap(module, x), x), (module(x), torch.tensor([8.0, 7, 6])))


@pytest.mark.slow
def test_grad_fn_in_graphs():
    torch.compiler.reset()
    module, x = AllEstimators(torch.neg), torch.tensor([0.3, 1.1, 7.7])
    assert value_and_gradient(torch.compile(module, fullgraph=True), x)[1].tolist() == [6, 5, 4]
    assert torch.vmap(torch.func.grad(module))(x).tolist() == [6, 5, 4]
    exported = torch.export.export(module, (x,)).module()
    assert_same_bits(exported(x), module(x))
    with pytest.raises(RuntimeError, match="cannot carry a Python grad_fn"):
        value_and_gradient(exported, x)


def test_a_target_of_another_shape_runs_where_no_gradient_is_wanted():
    x = torch.rand(1, 1, 4, 4)
    assert torch.equal(
        StraightThroughEstimator(torch.nn.MaxPool2d(2))(x), functional.max_pool2d(x, 2)
    )
