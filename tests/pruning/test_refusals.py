"""A refusal or failure names its cause and leaves the model as it was."""

import copy

import pytest
import torch
from torch import nn

from mylib import ChannelPruner, prune
from tests.pruning.models import (
    Net,
    around,
    assert_same_outputs,
    fingerprint,
    image,
    mlp,
    outputs,
    small_cnn,
    train_step,
)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"amount": 1}, ValueError, "amount"),
        ({"amount": -0.1}, ValueError, "amount"),
        ({"amount": float("nan")}, ValueError, "amount"),
        ({"amount": "half"}, TypeError, "amount"),
        ({"round_to": 0}, ValueError, "round_to"),
        ({"round_to": 2.5}, TypeError, "round_to"),
        ({"scope": "all"}, ValueError, "scope"),
        ({"importance": "l3"}, ValueError, "importance"),
        ({"importance": "taylor"}, ValueError, "backward"),
        ({"importance": lambda w: w}, ValueError, r"shape \(16,\) for '0.weight'"),
        ({"importance": lambda w: w.flatten(1).sum(1) / 0}, ValueError, "not finite"),
        ({"importance": lambda w: 1 / 0}, ZeroDivisionError, "zero"),
        ({"ignore": ["head"]}, ValueError, "'head' is not a module"),
        ({"ignore": [nn.ReLU()]}, ValueError, "ReLU is not a module"),
        ({"ignore": [3]}, TypeError, "ignore"),
        ({"optimizer": "adam"}, TypeError, "optimizer"),
        ({"example_inputs": iter([image()])}, TypeError, "example_inputs"),
        ({"example_inputs": torch.ones(2, 4, 8, 8)}, ValueError, "fails on example_inputs"),
        ({"example_inputs": image() * torch.nan}, RuntimeError, "NaN"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(options, error, words):
    model = small_cnn()
    before = fingerprint(model)
    with pytest.raises(error, match=words):
        prune(model, **{"example_inputs": image(), "amount": 0.5, "importance": "l2", **options})
    assert fingerprint(model) == before


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: small_cnn, "must be a torch.nn.Module"),
        (lambda: torch.jit.script(small_cnn()), "ScriptModule"),
        (lambda: torch.compile(small_cnn()), "OptimizedModule"),
        (lambda: nn.Sequential(nn.LazyConv2d(4, 1)), "'0.weight' has no values"),
        (torch.inference_mode()(small_cnn), "inference_mode"),
        (lambda: around(lambda m, x: x), "BatchNorm"),
    ],
)
def test_models_that_are_refused(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        prune(build(), image(), 0.5, importance="bn_scale")


def test_data_dependent_control_flow_is_refused(capfd):
    model = around(lambda m, x: x if x.sum() > 0 else -x)
    before = fingerprint(model)
    with pytest.raises(ValueError, match=r"data-dependent control flow.*x\.sum\(\) > 0"):
        prune(model, image(), 0.5, importance="l2")
    assert fingerprint(model) == before
    assert capfd.readouterr().err == ""


def test_a_mismatch_leaves_the_masked_model():
    model = around(lambda m, x: x * (2 if x.size(1) == 8 else 1))
    optimizer = torch.optim.Adam(model.parameters())
    train_step(model, optimizer, image())
    pruner = ChannelPruner(model, image())
    pruner.step(0.5)
    before = fingerprint(model)
    with pytest.raises(RuntimeError, match="does not match the masked one"):
        pruner.shrink(optimizer)
    assert fingerprint(model) == before
    train_step(model, optimizer, image())


def test_amplified_rounding_is_no_mismatch():
    def forward(m, x):
        return m.z(m.a(x)).mul(1e5).sin()

    model, x = Net(forward, a=nn.Linear(8, 1024), z=nn.Linear(1024, 64)), torch.randn(9, 8)
    pruner = ChannelPruner(model, x)
    pruner.step(0.5)
    twin = copy.deepcopy(model)
    pruner.shrink()
    assert (model(x) - twin(x)).abs().max() > 2e-3
    assert_same_outputs(outputs(model.double(), x.double()), outputs(twin.double(), x.double()))


def test_optimizer_state_that_cannot_be_cut_changes_nothing():
    model, x = mlp(8, 16, 2), torch.randn(4, 8)
    optimizer = torch.optim.Adam(model.parameters())
    train_step(model, optimizer, x)
    optimizer.state[model[1].weight]["flat"] = torch.ones(32)
    before = fingerprint(model)
    with pytest.raises(ValueError, match=r"'flat' of '1\.weight'"):
        prune(model, x, 0.5, optimizer=optimizer, importance="l2")
    assert fingerprint(model) == before
    assert optimizer.state[model[0].weight]["exp_avg"].shape == (16, 8)


def test_pruning_without_data_must_be_asked_for():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    with pytest.raises(ValueError, match=r'calibration=.*importance="l2"'):
        prune(model, torch.randn(2, 8), 0.5)
    assert model[0].out_features == 32


def test_a_read_only_dict_keeps_its_entries():
    class Frozen(dict):
        def update(self, *args, **kwargs):
            raise TypeError("this mapping is read-only")

    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    model.settings = Frozen(depth=2)
    prune(model, torch.randn(2, 8), 0.5, importance="l2")
    assert (model.settings, model[0].out_features) == ({"depth": 2}, 16)


class Tasks(nn.Module):
    def __init__(self, other):
        super().__init__()
        self.first, self.second, self.third = nn.Linear(8, 48), nn.Linear(48, 32), nn.Linear(32, 16)
        self.head, self.other = nn.Linear(16, 4), other

    def forward(self, x, path=None):
        h = self.second(self.first(x).relu()).relu()
        y = self.third(h).relu()
        return self.head(y) if path is None else path(self, x, h, y)


@pytest.mark.parametrize(
    ("other", "path"),
    [
        (nn.Linear(16, 2), lambda m, x, h, y: m.other(y)),
        (nn.Linear(8, 32), lambda m, x, h, y: m.head(m.third(m.other(x)))),
        (nn.BatchNorm1d(32), lambda m, x, h, y: m.other(h)),
        (nn.Linear(40, 2), lambda m, x, h, y: m.other(torch.cat([x, h], 1))),
    ],
    ids=["a head", "a stem", "a norm", "after a concatenation"],
)
def test_a_layer_that_the_example_did_not_reach_still_runs(other, path):
    model, x = Tasks(other), torch.randn(64, 8)
    shape = model(x, path).shape
    summary = prune(model, x, 0.5, calibration=[x]).summary
    assert model(x, path).shape == shape and model.first.out_features == 24
    assert any("'other' may use them" in reason for reason in summary.left_whole.values())
