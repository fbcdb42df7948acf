"""Models that use mylib's own operators."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mylib
from tests.pruning.models import Net, conv, image, prune_and_check, roughen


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
