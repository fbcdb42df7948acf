"""FakeQuantize under activation checkpointing, against the same steps without it."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

import mylib
from mylib.quantization.fake_quant import replay


class Twice(nn.Module):
    """Runs one quantizer on two tensors, and another twice on one weight."""

    def __init__(self):
        super().__init__()
        self.linear, self.quantize = nn.Linear(8, 8), mylib.FakeQuantize(3)
        weights = mylib.FakeQuantize(3, symmetric=True, axis=0)
        register_parametrization(self.linear, "weight", weights)
        self.quantize.momentum = weights.momentum = 0.3
        self(torch.randn(4, 8))
        self.linear.parametrizations.weight.original.data *= 3  # So that its range is on the move.

    def forward(self, x):
        return self.linear(self.quantize(self.linear(self.quantize(x)))).sin()


def one_step(call, model, x):
    call(model, 3 * x).sum().backward()


def several_segments(call, model, x):
    call(model, call(model, 2 * call(model, x))).sum().backward()


def micro_batches_in_order(call, model, x):
    for loss in [call(model, factor * x).sum() for factor in (1, 3, 3)]:
        loss.backward()


def retained_graph(call, model, x):
    loss = call(model, 3 * x).sum()
    loss.backward(retain_graph=True)
    one_step(call, model, 2 * x)
    loss.backward()


def many_steps(call, model, x):
    for step in range(12):
        one_step(call, model, x * step)


def nested(call, model, x):
    call(
        lambda y: call(model.quantize, 2 * call(model.quantize, y).exp()).sin(), x
    ).sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "steps",
    [one_step, several_segments, micro_batches_in_order, retained_graph, many_steps, nested],
)
def test_gradients_and_ranges_are_those_of_a_plain_run(real_device, steps, reentrant):
    first, x, results = Twice().to(real_device), torch.randn(4, 8, device=real_device), []
    for call in (lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=reentrant)):
        model, leaf = copy.deepcopy(first), x.clone().requires_grad_()
        steps(call, model, leaf)
        results.append([leaf.grad, [p.grad for p in model.parameters()], model.state_dict()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("order", ["checkpoint inside", "checkpoint outside", "no checkpoint"])
@pytest.mark.slow
def test_compiled_steps(order, reentrant):
    torch.compiler.reset()
    plain = nn.Sequential(nn.Linear(8, 8), mylib.FakeQuantize(3), nn.Linear(8, 8))
    twin = copy.deepcopy(plain)
    compiled = functools.partial(torch.compile, backend="aot_eager_decomp_partition")
    saving = functools.partial(checkpoint, use_reentrant=reentrant)
    call = {
        "checkpoint inside": compiled(lambda x: saving(twin, x)),
        "checkpoint outside": functools.partial(saving, compiled(twin)),
        "no checkpoint": compiled(twin, fullgraph=True),
    }[order]
    for growth in (1, 3, 9):
        x = growth * torch.randn(4, 8, requires_grad=True)
        for run in (plain, call):
            run(x.detach().requires_grad_()).square().sum().backward()
    results = [[m[0].weight.grad, m[2].weight.grad, m.state_dict()] for m in (plain, twin)]
    torch.testing.assert_close(*results)


def test_a_quantizer_of_gradients_still_observes_in_backward():
    quantizer, x = mylib.FakeQuantize(), torch.ones(2, requires_grad=True)
    estimator = mylib.StraightThroughEstimator(torch.round, quantizer)
    checkpoint(estimator, x, use_reentrant=False).backward(torch.tensor([-1.0, 4]))
    assert (quantizer.min_value.item(), quantizer.max_value.item()) == (-1, 4)


def test_a_call_that_was_forgotten_is_refused(monkeypatch):
    monkeypatch.setattr(replay, "MOST_WAITING", 2)
    quantizer, x = mylib.FakeQuantize(), torch.randn(4, requires_grad=True)
    first, *_, last = [checkpoint(quantizer, n * x, use_reentrant=False).sum() for n in (1, 2, 3)]
    last.backward()
    with pytest.raises(RuntimeError, match="range for that call is gone"):
        first.backward()


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("own_thread", [False, True])
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_nested_checkpoints_over_many_steps(outer, inner, own_thread):
    def gradients(wrap):
        torch.manual_seed(0)
        block = nn.Sequential(nn.Linear(8, 8), mylib.FakeQuantize(), nn.Linear(8, 8))
        for _ in range(40):
            x = torch.randn(4, 8, requires_grad=True)
            loss = wrap(lambda y: wrap(block, inner)(y.tanh()).tanh(), outer)(x).sum()
            pool.submit(loss.backward).result() if own_thread else loss.backward()
            yield block[2].weight.grad.clone()

    with ThreadPoolExecutor(1) as pool:
        expected = list(gradients(lambda f, _: f))
        actual = list(gradients(lambda f, r: functools.partial(checkpoint, f, use_reentrant=r)))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.slow
def test_a_module_that_was_compiled_before_its_first_checkpoint_observes_once(reentrant):
    torch.compiler.reset()
    plain = nn.Sequential(nn.Linear(8, 8), mylib.FakeQuantize(3), nn.Linear(8, 8))
    twin = copy.deepcopy(plain)
    compiled = torch.compile(twin, backend="aot_eager")
    saving = functools.partial(checkpoint, compiled, use_reentrant=reentrant)
    for growth, call in enumerate((compiled, compiled, saving, saving), 1):
        x = growth * torch.randn(4, 8)
        for run in (plain, call):
            run(x.clone().requires_grad_()).square().sum().backward()
    torch.testing.assert_close(*[[m[2].weight.grad, m.state_dict()] for m in (plain, twin)])
