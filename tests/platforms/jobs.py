"""One of each job on native kernels, for platforms where the whole suite does not run."""

import copy

import pytest
import torch
from torch import nn

import mylib
from mylib._build.loader import Kernels
from tests.quantization.networks import distance


def network():
    features = nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.SiLU(), nn.Conv2d(32, 16, 3)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 144, 10))


def test_training_in_less_memory():
    model, x = network(), torch.randn(16, 3, 16, 16)
    saving = mylib.save_memory(mylib.fuse_norm_activations(copy.deepcopy(model), x))
    for each in (model, saving):
        each(x).square().sum().backward()
    assert distance(saving[0].weight.grad, model[0].weight.grad) < 1e-4
    report = mylib.memory_report(model, x)
    assert report.saving.kept < report.plain.kept < report.plain.peak


def test_pruning_quantizing_and_loading():
    model, data = network().eval(), list(torch.randn(4, 16, 3, 16, 16))
    plan = mylib.prune(model, data[0], {"0": 0.5}, calibration=data)
    small = mylib.quantize(model, data)
    assert model[0].out_channels == 16 and distance(small(data[0]), model(data[0])) < 0.05
    loaded = mylib.load_quantized(plan.apply(network()), small.state_dict())
    assert torch.equal(loaded(data[0]), small(data[0]))


def test_streaming():
    layer, x = nn.LSTM(16, 32), torch.randn(50, 2, 16)
    assert distance(mylib.quantize_rnn(layer, [x])(x)[0], layer(x)[0]) < 0.05


def test_correlation():
    first, second = torch.randn(2, 1, 8, 6, 7)
    found = mylib.spatial_correlation_sample(first, second, patch_size=3)
    torch.testing.assert_close(found[:, 1, 1], (first * second).sum(1))


def test_a_kernel_s_errors_keep_their_types():
    weight, scale = torch.zeros(2, 4, dtype=torch.int8), torch.ones(2, 1)
    with pytest.raises(ValueError, match=r"^\w+ has the wrong number of elements"):
        Kernels("cpu").dequantize(weight, scale, torch.empty(3), 4, -1)
