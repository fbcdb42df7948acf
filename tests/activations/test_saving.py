"""save="output": what it keeps, how exact its gradient is, and that it never lies."""

import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

import mylib
from tests.activations.exact import ours, value_and_slope
from tests.helpers import assert_same_bits, saved_bytes, value_and_gradient

BOUNDS = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 1e-2}


def test_gradient_error_on_normal_inputs(device, either_backend, dtype, kind):
    x = torch.randn(20000).to(dtype)
    x = x[(x != -3) & (x != -2)]  # Either one-sided slope will do at a kink.
    value, slope = value_and_gradient(ours(kind, "output"), x.to(device))
    exact = value_and_slope(kind, x)[1]
    assert (slope.cpu() - exact).norm() / exact.norm() < BOUNDS[dtype]
    assert_same_bits(value, ours(kind)(x.to(device)))


@pytest.mark.parametrize(
    ("kind", "left"), [("swish", -80), ("mish", -80), ("gelu", -12), ("gelu_tanh", -9)]
)
def test_the_tails_keep_their_relative_accuracy(device, kind, left):
    x = torch.cat([torch.linspace(left, -2, 2000), torch.linspace(-0.5, 80, 2000)])
    slope = value_and_gradient(ours(kind, "output"), x.to(device))[1]
    torch.testing.assert_close(slope.cpu().double(), value_and_slope(kind, x)[1], rtol=1e-4, atol=0)


def test_it_saves_the_output_and_one_bit_an_element(kind):
    x = torch.randn(1001, requires_grad=True)
    output = 0 if kind == "hard_sigmoid" else 4004
    assert saved_bytes(lambda: ours(kind, "output")(x)) == output + 126
    assert saved_bytes(lambda: ours(kind, "output")(x).square()) == 4004 + 126
    assert saved_bytes(lambda: ours(kind, "input")(x).square()) == 2 * 4004


def test_overwriting_the_output_never_gives_a_wrong_gradient(kind):
    x = torch.randn(50, requires_grad=True)
    output = ours(kind, "output")(x)
    output += 1
    if kind == "hard_sigmoid":
        assert_same_bits(torch.autograd.grad(output.sum(), x), value_and_gradient(ours(kind), x)[1])
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()


def under_checkpoint(function, x):
    with set_checkpoint_early_stop(False):
        return checkpoint(function, x, use_reentrant=False)


def saved_on_cpu(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


@pytest.mark.parametrize("hooked", [under_checkpoint, saved_on_cpu])
@pytest.mark.parametrize("in_place", [False, True])
def test_saved_tensor_hooks_hide_no_overwrite(hooked, in_place):
    act = mylib.swap_activations(nn.Sequential(nn.SiLU(in_place)), "output")
    x = torch.randn(50, requires_grad=True)
    expected = value_and_gradient(nn.functional.silu, x)
    actual = value_and_gradient(lambda x: hooked(lambda x: act(x + 0), x), x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hooked(lambda x: act(x + 0).add_(1).sin(), x).sum().backward()


def test_watching_an_output_does_not_keep_it():
    memory = []

    def block(x):
        y = mylib.swish_me(x, save="output")
        memory.append(weakref.ref(y.untyped_storage()))
        return y.sum()

    loss = checkpoint(block, torch.randn(50, requires_grad=True), use_reentrant=False)
    assert loss.grad_fn and memory[0]() is None


def test_hooks_may_change_the_saved_outputs_layout(device, kind):
    x = torch.randn(2, 5, 3, 4, device=device).contiguous(memory_format=torch.channels_last)
    expected = value_and_gradient(ours(kind, "output"), x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.contiguous(), lambda t: t):
        assert_same_bits(value_and_gradient(ours(kind, "output"), x), expected)


def test_double_backward_is_refused():
    x = torch.randn(5, requires_grad=True)
    (slope,) = torch.autograd.grad(mylib.swish_me(x, save="output").sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match='no double backward; use save="input"'):
        slope.sum().backward()


@pytest.mark.parametrize(
    "module", [mylib.SwishMe, mylib.MishMe, mylib.HardSwishMe, mylib.HardMishMe]
)
@pytest.mark.slow
def test_a_network_trains_to_the_same_loss_in_both_modes(module):
    def losses(save):
        torch.manual_seed(0)
        inputs = torch.randn(256, 4)
        targets = (inputs[:, :1] * inputs[:, 1:2]).tanh() + inputs[:, 2:3].sin()
        layers = [nn.Linear(4, 32), module(save=save), nn.Linear(32, 32), module(save=save)]
        model = nn.Sequential(*layers, nn.Linear(32, 1))
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for _ in range(300):
            loss = nn.functional.mse_loss(model(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    (start, *_, expected), (*_, actual) = losses("input"), losses("output")
    assert expected < start / 20
    assert actual == pytest.approx(expected, rel=0.01)
