"""A prepared model stays right when it is not run as its example was."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mylib
from tests.quantization.networks import Flat, Residual, distance, prepared, with_statistics


class Branching(nn.Module):
    """Its sum has two readers, so no module's boundary serves for it."""

    wrap, interrupted = None, False

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 4, 1)

    def block(self, x):
        y = self.b(x)
        if self.interrupted:
            raise KeyboardInterrupt
        y = x + y
        return self.c(y) * y.mean(1, keepdim=True)

    def forward(self, x):
        x = self.a(x).relu()
        if self.wrap is None:
            return self.block(x)
        return checkpoint(self.block, x, use_reentrant=self.wrap)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_method_trains_as_without(reentrant):
    _, plain, x = prepared(Branching)
    wrapped = copy.deepcopy(plain)
    wrapped.wrap = reentrant
    for each in (plain, wrapped):
        each.train()(2 * x).square().sum().backward()
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict())
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (wrapped, plain)))


def test_a_checkpointed_closure_trains():
    class Closure(Branching):
        def forward(self, x):
            def block(x):
                y = x + self.b(x)
                return self.c(y) * y.mean(1, keepdim=True)

            return (
                checkpoint(block, self.a(x), use_reentrant=False) if self.wrap else block(self.a(x))
            )

    _, plain, x = prepared(Closure)
    wrapped = copy.deepcopy(plain)
    wrapped.wrap = True
    for each in (plain, wrapped):
        each.train()(x).square().sum().backward()
    assert distance(wrapped.a.weight.grad, plain.a.weight.grad) < 0.02


@pytest.mark.parametrize("call", [lambda m, x: m(x), lambda m, x: mylib.calibrate(m, [9 * x])])
def test_ctrl_c_leaves_the_process_and_the_model_alone(call):
    _, aware, x = prepared(Branching)
    before, aware.interrupted = copy.deepcopy(aware.state_dict()), True
    with pytest.raises(KeyboardInterrupt):
        call(aware, x)
    assert (torch.tensor(100.0) + torch.tensor(200.0)).item() == 300
    assert not torch.overrides.has_torch_function((x,))
    torch.testing.assert_close(aware.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("network", [Branching, Flat])
def test_training_through_forward_reaches_every_quantizer(network):
    x = torch.randn(8, 3, 12, 12)
    direct = mylib.prepare_qat(network(), x).train()
    called = copy.deepcopy(direct)
    for run in (direct.forward, called):
        torch.manual_seed(0)
        run(x)
    torch.testing.assert_close(direct.state_dict(), called.state_dict())


def test_a_quantizer_that_saw_no_data_is_left_out():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)), torch.randn(8, 3, 4, 4) / 20
    aware = mylib.prepare_qat(model, x)
    aware[0](x)
    assert distance(mylib.convert_qat(aware)(x), model(x)) < 0.02


class Domains(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1)
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(2))
        self.path = 0

    def forward(self, x):
        y = self.conv(x)
        if self.path == "changed":
            return self.head(self.norms[0](y.mul_(0.5)).relu())
        if self.path == "read":
            return self.head(self.norms[0](y).relu()) + y[:, :4] * self.norms[0].running_var[1]
        return self.head(self.norms[self.path](y).relu())


@pytest.mark.parametrize("path", [1, "changed", "read"])
@pytest.mark.parametrize("exported", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore")
def test_a_norm_is_folded_only_where_it_follows_its_convolution(path, exported, tmp_path):
    _, aware, x = prepared(Domains)
    aware.path = path
    small = mylib.convert_qat(aware)
    if exported:
        from tests.quantization.runtime import Exported

        for dynamo in (False, True):
            assert distance(Exported(small, x, tmp_path, dynamo)(x), aware(x)) < 0.01
    assert distance(small(x), aware(x)) < 0.005


def test_hooks_on_a_convolution_and_its_norm_go_on_working():
    _, aware, x = prepared(Domains)
    aware.conv.register_forward_hook(lambda module, args, y: y.flip(1))
    aware.norms[0].register_forward_pre_hook(lambda module, args: args[0] / 2)
    assert distance(mylib.convert_qat(aware)(x), aware(x)) < 0.005


def test_sync_batch_norm_conversion_keeps_norms_and_quantizers():
    x = 4 * torch.randn(8, 3, 12, 12) + 1
    plain = mylib.prepare_qat(Residual(), x)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain))
    for _ in range(5):
        plain(x), synced(x)
    torch.testing.assert_close(*(mylib.convert_qat(each).state_dict() for each in (synced, plain)))
    assert distance(mylib.convert_qat(synced)(x), synced.eval()(x)) < 0.005


def test_a_layer_whose_integer_form_would_differ_is_refused():
    _, aware, _ = prepared(Residual)
    aware.head.weight_quantizer = mylib.FakeQuantize(2, observer="dynamic")
    with pytest.raises(ValueError, match="'head' would give other results"):
        mylib.convert_qat(aware)


def test_a_replica_runs_its_own_layers():
    _, aware, x = prepared(Flat)
    replica = aware._replicate_for_data_parallel()
    replica.head = nn.Identity()
    assert replica(x).shape == (16, 8) and aware(x).shape == (16, 10)


@pytest.mark.parametrize("bits", [8, 4])
def test_choices_follow_tensors_that_are_filled_by_name(bits):
    model, x = with_statistics(Residual()), torch.randn(16, 3, 12, 12)
    source, target = (mylib.prepare_qat(model, x, bits) for _ in range(2))
    mylib.calibrate(source, [x], max_error=0.003)
    mylib.calibrate(target, [x[:2]], max_error=math.inf)
    small, other = mylib.convert_qat(source), mylib.convert_qat(target)
    assert not torch.equal(other(x), small(x))
    other.load_state_dict(small.state_dict())
    assert torch.equal(other(x), small(x))
    for name, tensor in target.state_dict().items():
        tensor.copy_(source.state_dict()[name])
    assert torch.equal(target(x), source(x))
