"""The FakeQuantize module and its observer."""

import copy
import io
import math
import pickle

import pytest
import torch
from torch import distributed, nn

from mylib import FakeQuantize
from tests.helpers import assert_agree, assert_same_bits, value_and_gradient
from tests.ranks import on_two_ranks


def test_the_first_batch_sets_the_range_and_later_ones_move_it(device):
    module = FakeQuantize(2).to(device)
    assert module(torch.tensor([-1.0, 0.4, 2], device=device)).tolist() == [-1, 0, 2]
    assert (module.scale.item(), module.zero_point.item()) == (1, 1)
    module(torch.tensor([-1.0, 102], device=device))
    assert module.max_value.item() == pytest.approx(3)


def test_symmetric_levels_cover_each_channels_range():
    x = torch.tensor([[-4.0, 1], [-1, 3]])
    module = FakeQuantize(3, symmetric=True, axis=0)
    assert module(x).tolist() == x.tolist()
    assert (module.scale.tolist(), module.zero_point.tolist()) == ([1, 1], [0, 0])


@pytest.mark.parametrize("stop", [FakeQuantize.freeze, FakeQuantize.eval])
def test_observation_stops(stop):
    module = FakeQuantize()
    module(torch.tensor([0.0, 1]))
    assert stop(module)(torch.tensor([50.0])).item() == pytest.approx(1)
    module.freeze(False).train()(torch.tensor([50.0]))
    assert module.max_value.item() > 1


def test_before_any_observation_a_batch_uses_its_own_range():
    module, x = FakeQuantize().eval(), torch.randn(100) / 1000
    assert_same_bits(module(x), FakeQuantize()(x))
    assert module.max_value.item() == 0


@pytest.mark.parametrize("values", [[], [0, 0], [5, 5], [math.nan], [-3e38, 3e38], [1e-44]])
@pytest.mark.parametrize("symmetric", [False, True])
def test_the_scale_is_always_finite(values, symmetric):
    module, x = FakeQuantize(symmetric=symmetric), torch.tensor(values, dtype=torch.float32)
    torch.testing.assert_close(module(x), x, rtol=0.02, atol=1e-30, equal_nan=True)
    assert 0 < module.scale.item() < math.inf


def test_values_that_are_not_finite_are_not_observed():
    module = FakeQuantize()
    for batch in ([math.nan], [-1, 2, math.inf, math.nan], [-math.inf], []):
        module(torch.tensor(batch, dtype=torch.float32))
    assert (module.min_value.item(), module.max_value.item()) == (-1, 2)


def test_a_half_precision_module_still_follows_its_range():
    module = FakeQuantize().bfloat16()
    for top in [1] + [1.25] * 100:
        output = module(torch.tensor([top], dtype=torch.bfloat16))
    assert (output.dtype, module.max_value.item() > 1.15) == (torch.bfloat16, True)


@pytest.mark.parametrize("learnable", [False, True])
def test_a_per_channel_checkpoint_loads_into_a_fresh_module(learnable):
    module, x, saved = FakeQuantize(4, axis=1, learnable=learnable), torch.randn(6, 5), io.BytesIO()
    module(x)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    torch.save(module.freeze().state_dict(), saved)
    fresh = FakeQuantize(4, axis=1, learnable=learnable)
    fresh.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    for twin in (fresh, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same_bits(twin(3 * x), module(3 * x))
        assert f"bits=4, symmetric=False, axis=1, learnable={learnable}" in repr(twin)


def test_learning_lowers_the_error_and_keeps_the_scale_positive():
    module, x = FakeQuantize(3, axis=0, learnable=True), torch.randn(2, 4000)
    optimizer, errors = torch.optim.Adam(module.parameters(), 0.03), []
    for _ in range(80):
        errors.append((module(x) - x).square().mean())
        optimizer.zero_grad()
        errors[-1].backward()
        optimizer.step()
    assert errors[-1] < 0.6 * errors[0]
    nn.init.constant_(module.log_gain, -1e4)
    assert (module.scale > 0).all() and module(x).isfinite().all()


@pytest.mark.parametrize("learnable", [False, True])
def test_a_channel_waits_for_a_real_range(learnable):
    module, x = FakeQuantize(axis=0, learnable=learnable), torch.randn(2, 100) / 100
    module(x * torch.tensor([[0], [1]]))
    for training in (False, True):
        torch.testing.assert_close(module.train(training)(x), x, rtol=0, atol=2e-4)
    assert_agree(module.max_value, x.amax(1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_calibration_under_inference_mode_can_be_followed_by_training(dtype):
    module, x = FakeQuantize(axis=0, learnable=True).bfloat16(), torch.randn(3, 8).to(dtype)
    with torch.inference_mode():
        module(x)
    module(x).sum().backward()
    assert module.log_gain.grad.any()


def test_an_average_that_began_before_the_first_batch_has_the_mean_of_the_ranges():
    module = FakeQuantize(2)
    average = copy.deepcopy(module).eval()
    for top in (3.0, 9.0):
        module.reset_parameters()
        module(torch.tensor([top]))
        for old, new in zip(average.buffers(), module.buffers(), strict=True):
            old.lerp_(new, 1e-4) if old.is_floating_point() else old.copy_(new)
    x = torch.tensor([2.2, 50])
    for twin in (average, torch.export.export(average.eval(), (x,)).module()):
        assert twin(x).tolist() == pytest.approx([2, 6], rel=1e-3)


def test_num_channels_sizes_the_module_at_once():
    module = FakeQuantize(axis=0, num_channels=3, learnable=True)
    assert module.scale.shape == module.log_gain.shape == (3,)
    for training in (True, False):
        with pytest.raises(ValueError, match=r"4 channels on axis 0, but .* made for 3"):
            module.train(training)(torch.ones(4))
    for options in ({"num_channels": 3}, {"num_channels": 0, "axis": 0}):
        with pytest.raises(ValueError, match="num_channels"):
            FakeQuantize(**options)


def test_an_export_of_a_calibrated_module_searches_for_no_range():
    module, x = FakeQuantize(), torch.randn(8)
    module(x)
    assert "finite_range" not in torch.export.export(module.eval(), (x,)).graph_module.code


def test_errors():
    for bits, symmetric in ((0, False), (1, True), (17, False)):
        with pytest.raises(ValueError, match=f"bits must be from .* got {bits}"):
            FakeQuantize(bits, symmetric=symmetric)
    module = FakeQuantize(axis=0)
    module(torch.ones(3))
    with pytest.raises(ValueError, match=r"4 channels on axis 0, but .* observed 3"):
        module(torch.ones(4))
    assert module.max_value.tolist() == [1, 1, 1]


@pytest.mark.slow
def test_compiled_training_and_exported_evaluation():
    torch.compiler.reset()
    module, twin = FakeQuantize(4, axis=1), FakeQuantize(4, axis=1)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    for x in torch.randn(3, 8, 5):
        assert_agree(value_and_gradient(compiled, x), value_and_gradient(module, x))
    assert_agree(twin.scale, module.scale)
    exported = torch.export.export(module.eval(), (x,)).module()
    assert_same_bits(value_and_gradient(exported, 2 * x), value_and_gradient(module, 2 * x))


def train_one_rank(rank):
    model = nn.Sequential(FakeQuantize(axis=1), nn.Linear(2, 2), FakeQuantize(learnable=True))
    wrapped = nn.parallel.DistributedDataParallel(model)
    for _ in range(2):
        wrapped(torch.tensor([[1.0 + rank, -3.0 + rank]])).sum().backward()
    assert_agree(
        (model[0].max_value, model[0].min_value), torch.tensor([[2.0, -2], [1, -3]]).unbind()
    )
    scales = [None, None]
    distributed.all_gather_object(scales, model[2].scale.item())
    assert scales[0] == scales[1]


@pytest.mark.slow
def test_ranks_agree_on_the_range(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    on_two_ranks(train_one_rank, tmp_path)


def test_a_learnable_module_keeps_its_first_range():
    module = FakeQuantize(learnable=True)
    module(torch.tensor([-1.0, 2])), module(torch.tensor([-100.0, 200]))
    assert (module.min_value.item(), module.max_value.item()) == (-1, 2)


def test_a_compiled_module_stops_observing_once_frozen():
    module = FakeQuantize()
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    compiled(torch.tensor([-1.0, 2]))
    module.freeze()
    compiled(torch.tensor([-100.0, 200]))
    assert (module.min_value.item(), module.max_value.item()) == (-1, 2)


def test_half_leaves_the_range_as_it_was():
    module, x = FakeQuantize(), torch.tensor([-1e-9, 1e6])
    module(x)
    assert torch.cat([module.half().min_value, module.max_value]).equal(x)
