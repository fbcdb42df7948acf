"""Models that use mylib's own operators."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mylib
from tests.pruning.models import (
    Net,
    around,
    assert_same_outputs,
    conv,
    image,
    outputs,
    prune_and_check,
    roughen,
)


def flow_net(*encoder, finish=lambda features: features):
    def forward(m, first, second):
        first, second = finish(m.encoder(first)), finish(m.encoder(second))
        return m.z(torch.cat([m.correlate(first, second).flatten(1, 2), first], 1))

    sampler = mylib.SpatialCorrelationSampler(patch_size=3)
    layers = nn.Sequential(conv(3, 16), *encoder)
    return roughen(Net(forward, encoder=layers, correlate=sampler, z=conv(9 + 16, 2)))


def pair(batch):
    return image(batch), image(batch)


@pytest.mark.parametrize(
    "build",
    [
        flow_net,
        lambda: flow_net(nn.BatchNorm2d(16), nn.LeakyReLU(0.1), nn.MaxPool2d(2)),
        lambda: flow_net(nn.InstanceNorm2d(16), nn.ReLU6(), finish=lambda x: x + x * x.sigmoid()),
    ],
)
def test_correlated_features_are_cut_where_they_mask_to_zero(build):
    model = build()
    assert prune_and_check(model, pair).widths["encoder.0"] == (16, 8)
    assert model.z.in_channels == 9 + 8


@pytest.mark.parametrize(
    "build",
    [
        lambda: flow_net(nn.Sigmoid()),
        lambda: flow_net(nn.BatchNorm2d(16, affine=False)),
        lambda: flow_net(nn.Hardtanh(1, 2)),
        lambda: flow_net(finish=lambda x: x + 1),
        lambda: flow_net(finish=lambda x: x * (1 + x.abs()).log()),
        lambda: flow_net(finish=F.normalize),
    ],
)
def test_other_correlated_features_stay_whole(build):
    assert "encoder.0" in prune_and_check(build(), pair).left_whole


def look_up(first, second):
    coords = torch.full((len(first), 2, 8, 8), 3.5)
    return mylib.CorrelationPyramid(first, second, num_levels=2, radius=1)(coords)


@pytest.mark.parametrize(
    "volume", [look_up, lambda a, b: mylib.stereo_cost_volume(a, b, 9, 2).flatten(1, 2)]
)
def test_features_of_a_normalised_correlation_stay_whole(volume):
    encoder, decoder = (nn.Sequential(conv(n, 16), conv(16, 16)) for n in (3, 18))
    model = Net(lambda m, a, b: m.z(volume(m.e(a), m.e(b))), e=encoder, z=decoder)
    summary = prune_and_check(model, pair)
    assert "divides by their number" in summary.left_whole["e.1"]
    assert summary.widths["e.0"] == summary.widths["z.0"] == (16, 8)


ELEMENTWISE = {
    "swish": mylib.swish_me,
    "mish from its output": lambda x: mylib.mish_me(x, save="output"),
    "hard_sigmoid": mylib.hard_sigmoid_me,
    "with a view": lambda x: mylib.hard_swish_me(x, save="output").view(x.shape),
    "round": lambda x: x + 1e-5 * mylib.round_ste(x),
    "clamp": lambda x: mylib.clamp_ste(x, 0.1, 0.5),
    "binarize": mylib.binarize_ste,
    "estimator": mylib.StraightThroughEstimator(torch.sign),
    "per tensor": lambda x: mylib.fake_quantize(x, 1e-6, 3, -(2**20), 2**20),
    "per channel": lambda x: mylib.fake_quantize(x, 1e-6, 3, -(2**20), 2**20, axis=1),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_operators_pass_channels_on(name):
    model = roughen(around(lambda m, x: ELEMENTWISE[name](x)))
    assert prune_and_check(model, image).widths["a"] == (16, 8)


def test_a_learned_scale_is_cut_but_never_masked_to_zero():
    def quantize(m, x):
        return mylib.fake_quantize(x, m.scale, 0, -128, 127, axis=1)

    model = around(quantize, scale=nn.Parameter(torch.rand(16) / 10 + 0.01))
    prune_and_check(model, image)
    assert model.scale.shape == (8,)


def quantized_net(axis, learnable):
    def forward(m, x):
        x = m.activations(x.relu())
        return F.conv2d(x, m.weights(m.b.weight), m.b.bias, padding=1)

    quantizers = {
        "activations": mylib.FakeQuantize(16, axis=axis, learnable=learnable),
        "weights": mylib.FakeQuantize(16, symmetric=True, axis=axis and 0, learnable=learnable),
    }
    return around(forward, b=conv(16, 16), **quantizers)


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.slow
def test_fake_quantize_modules_are_cut_and_restored(axis, learnable):
    model, x = quantized_net(axis, learnable), image()
    for widths in ((16, 8), (8, 4)):
        model.train()(x).sum().backward()
        plan = mylib.prune(model.eval(), x, 0.5, round_to=1, importance="l2")
        assert plan.summary.widths["a"] == widths == (2 * model.b.out_channels, len(model.b.bias))
    assert model.weights.scale.shape == (4 if axis else 1,)
    restored = plan.apply(quantized_net(axis, learnable)).eval()
    restored.load_state_dict(model.state_dict())
    assert_same_outputs(outputs(restored, x), outputs(model, x), 0)


@pytest.mark.parametrize(("activation", "width"), [(nn.ReLU(), 8), (nn.Sigmoid(), 16)])
def test_a_range_taken_from_the_batch_must_not_depend_on_the_cut(activation, width):
    model = nn.Sequential(conv(3, 16), activation, mylib.FakeQuantize(16), conv(16, 2)).eval()
    pruner = mylib.ChannelPruner(model, image())
    pruner.step(0.5)
    assert pruner.shrink().summary.widths["0"] == (16, width)
