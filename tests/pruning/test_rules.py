"""Each kind of architecture is cut exactly, or is left whole with the reason."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mylib
from tests.pruning.models import Net, around, conv, image, prune_and_check, roughen


def layer(module, width=16, after=None):
    return around(lambda m, x: m.b(x), width, after, b=module)


def squeeze_excite(m, x):
    batch, channels, _, _ = x.shape
    gate = m.up(m.down(x.mean((2, 3))).relu()).sigmoid()
    return x * gate.view(batch, channels, 1, 1).expand_as(x)


def shuffle(m, x):
    batch, channels, height, width = x.shape
    return x.view(batch, 2, channels // 2, height, width).transpose(1, 2).reshape(x.shape)


def two_branches(m, x):
    left, right = x.chunk(2, 1)
    return torch.cat([m.b(right), left], 1)


def u_net(m, x):
    inner = m.up(m.down(F.max_pool2d(x, 2)).relu())
    return m.merge(torch.cat([x, inner, F.interpolate(x[..., ::2, ::2], scale_factor=2)], 1))


def in_place(m, x):
    out = x.new_zeros(len(x), 2 * x.size(1), *x.shape[2:])
    out[:, : x.size(1)] = x
    out[:, x.size(1) :] += m.b(x).relu_()
    return out


def unpool(m, x):
    pooled, indices = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(m.b(pooled), indices, 2)


def without_gradients(m, x):
    with torch.no_grad():
        side = m.b(x)
    return x + side


def tied_pair():
    model = around(lambda m, x: m.c(m.b(x).relu()), b=conv(16, 16), c=conv(16, 16))
    model.c.weight = model.b.weight
    return model


def parameter(*shape):
    return nn.Parameter(torch.randn(shape))


def shared_memory():
    model = around(lambda m, x: m.b(x) + m.c(x), b=conv(16, 16), c=conv(16, 16))
    model.c.weight.data = model.b.weight.data
    return model


# Each model, with the widths that half of it has.
CUT = {
    "residual": (lambda: around(lambda m, x: x + m.b(x), b=conv(16, 16)), {"a": 8, "b": 8}),
    "concatenation": (
        lambda: around(lambda m, x: torch.cat([x, m.b(x), x], 1), 16, 38, b=conv(16, 6)),
        {"a": 8, "b": 3},
    ),
    "sum of a concatenation": (
        lambda: around(
            lambda m, x: x + torch.cat([m.b(x), m.c(x)], 1), b=conv(16, 10), c=conv(16, 6)
        ),
        {"a": 8, "b": 5, "c": 3},
    ),
    "chunk": (lambda: around(two_branches, 16, 14, b=conv(8, 6)), {"a": 8, "b": 3}),
    "uneven chunk": (lambda: around(lambda m, x: torch.cat(x.chunk(3, 1)[::-1], 1)), {"a": 8}),
    "split": (
        lambda: around(lambda m, x: torch.cat(x.split(x.size(1) // 4, 1)[::-1], 1)),
        {"a": 8},
    ),
    "slice": (lambda: around(lambda m, x: x[:, x.size(1) // 4 :], 16, 12), {"a": 8}),
    "gate": (lambda: around(lambda m, x: torch.mul(*x.chunk(2, 1)), 16, 8), {"a": 8}),
    "glu": (lambda: layer(nn.GLU(1), 16, 8), {"a": 8}),
    "stack": (
        lambda: around(lambda m, x: torch.stack([x, m.b(x)], 1).amax(1), b=conv(16, 16)),
        {"a": 8, "b": 8},
    ),
    "shuffle": (lambda: around(shuffle), {"a": 8}),
    "ChannelShuffle": (lambda: layer(nn.ChannelShuffle(4)), {"a": 8}),
    "squeeze and excite": (
        lambda: around(squeeze_excite, down=nn.Linear(16, 4), up=nn.Linear(4, 16)),
        {"a": 8, "down": 2, "up": 8},
    ),
    "BatchNorm": (lambda: layer(nn.BatchNorm2d(16)), {"a": 8}),
    "bare BatchNorm": (lambda: layer(nn.BatchNorm2d(16, affine=False)), {"a": 8}),
    "InstanceNorm": (lambda: layer(nn.InstanceNorm2d(16)), {"a": 8}),
    "GroupNorm": (lambda: layer(nn.GroupNorm(4, 16)), {"a": 8}),
    "bare GroupNorm": (lambda: layer(nn.GroupNorm(4, 16, affine=False)), {"a": 8}),
    "PReLU": (lambda: layer(nn.Sequential(nn.PReLU(16), nn.PReLU())), {"a": 8}),
    "not zero at zero": (lambda: around(lambda m, x: x.sigmoid() + 1), {"a": 8}),
    "infinite at zero": (
        lambda: around(lambda m, x: x.abs().log() + x / x.std((2, 3), keepdim=True)),
        {"a": 8},
    ),
    "depthwise": (lambda: layer(conv(16, 16, groups=16)), {"a": 8, "b": 8}),
    "depthwise multiplier": (lambda: layer(conv(16, 48, groups=16), 16, 48), {"a": 8, "b": 24}),
    "grouped": (lambda: layer(conv(16, 24, groups=4), 16, 24), {"a": 8, "b": 12}),
    "one output a group": (lambda: layer(conv(16, 4, groups=4), 16, 4), {"a": 8, "b": 4}),
    "one output": (lambda: layer(conv(64, 1), 64, 1), {"a": 32, "b": 1}),
    "transposed": (lambda: layer(nn.ConvTranspose2d(16, 12, 2, 2), 16, 12), {"a": 8, "b": 6}),
    "grouped transposed": (
        lambda: layer(nn.ConvTranspose2d(16, 12, 3, groups=2), 16, 12),
        {"a": 8, "b": 6},
    ),
    "depthwise transposed": (
        lambda: layer(nn.ConvTranspose2d(16, 16, 3, groups=16)),
        {"a": 8, "b": 8},
    ),
    "reflect padding": (lambda: layer(conv(16, 16, padding_mode="reflect")), {"a": 8, "b": 8}),
    "same padding": (lambda: layer(nn.Conv2d(16, 16, 3, padding="same")), {"a": 8, "b": 8}),
    "pixel shuffle": (lambda: layer(nn.PixelShuffle(2), 16, 4), {"a": 8}),
    "pixel unshuffle": (lambda: layer(nn.PixelUnshuffle(2), 16, 64), {"a": 8}),
    "unpool": (lambda: around(unpool, b=conv(16, 16)), {"a": 8, "b": 8}),
    "U-Net": (
        lambda: around(
            u_net, down=conv(16, 32), up=nn.ConvTranspose2d(32, 8, 2, 2), merge=conv(40, 16)
        ),
        {"a": 8, "down": 16, "up": 4, "merge": 8},
    ),
    "in place": (lambda: around(in_place, 16, 32, b=conv(16, 16)), {"a": 8, "b": 8}),
    "no_grad region": (lambda: around(without_gradients, b=conv(16, 16)), {"a": 8, "b": 8}),
    "shared layer": (lambda: around(lambda m, x: m.b(m.b(x).relu()), b=conv(16, 16)), {"b": 8}),
    "shared grouped layer": (
        lambda: around(lambda m, x: m.b(m.b(x).relu()), b=conv(16, 16, groups=2)),
        {"b": 8},
    ),
    "tied weights": (tied_pair, {"a": 8, "b": 8}),
    "functional weights": (
        lambda: around(
            lambda m, x: F.conv_transpose2d(F.conv2d(x, m.b.weight).relu(), m.b.weight),
            b=conv(16, 12, bias=False),
        ),
        {"a": 8, "b": 6},
    ),
    "computed weight": (
        lambda: around(
            lambda m, x: F.conv2d(x, m.gain * m.weight * 0.5, groups=2),
            gain=parameter(16, 1, 1, 1),
            weight=parameter(16, 8, 1, 1),
        ),
        {"a": 8},
    ),
    "bare parameters": (
        lambda: around(
            lambda m, x: (x.movedim(1, -1) @ m.p[0] * m.d["scale"]).permute(0, 3, 1, 2),
            p=nn.ParameterList([parameter(16, 16)]),
            d=nn.ParameterDict({"scale": parameter(16)}),
        ),
        {"a": 8, "p.0": 8},
    ),
    "einsum": (
        lambda: around(lambda m, x: torch.einsum("bc...,dc->bd...", x, m.w), w=parameter(16, 16)),
        {"a": 8, "w": 8},
    ),
    "channels as batch": (
        lambda: around(lambda m, x: m.b(x.reshape(-1, 1, 8, 8)).view_as(x), b=conv(1, 1)),
        {"a": 8},
    ),
    "flatten": (
        lambda: nn.Sequential(conv(3, 6), nn.Flatten(), nn.Linear(384, 12), nn.Linear(12, 3)),
        {"0": 3, "2": 6, "3": 3},
    ),
    "flatten channels last": (
        lambda: Net(
            lambda m, x: m.z(m.a(x).permute(0, 2, 3, 1).reshape(len(x), -1)),
            a=conv(3, 6),
            z=nn.Linear(384, 3),
        ),
        {"a": 3},
    ),
    "unflatten": (
        lambda: Net(
            lambda m, x: m.z(m.a(x.flatten(1)).view(len(x), -1, 2, 2)),
            a=nn.Linear(192, 32),
            z=conv(8, 3),
        ),
        {"a": 16},
    ),
    "dropout in eval mode": (
        lambda: around(lambda m, x: F.dropout(x, 1e-12, training=True)),
        {"a": 8},
    ),
}

# Each model, with a word of the reason that its layer `a` stays whole.
WHOLE = {
    "LayerNorm": (lambda: layer(nn.LayerNorm([16, 8, 8])), "layer_norm"),
    "softmax": (lambda: layer(nn.Softmax(1)), "softmax"),
    "channel mean": (lambda: around(lambda m, x: x - x.mean(1, keepdim=True)), "mean"),
    "one group": (lambda: layer(nn.GroupNorm(1, 16)), "group_norm"),
    "functional group norm": (lambda: around(lambda m, x: F.group_norm(x, 4)), "no rule"),
    "no rule": (lambda: around(lambda m, x: torch.fft.fft(x, dim=1).real), "no rule for aten.fft"),
    "roll": (lambda: around(lambda m, x: x.roll(1, 1)), "roll"),
    "index": (lambda: around(lambda m, x: x[:, [3, 1]], 16, 2), "index"),
    "one channel": (lambda: around(lambda m, x: x * x[:, 0].unsqueeze(1)), "select"),
    "strided slice": (lambda: around(lambda m, x: x[:, ::2], 16, 8), "slice"),
    "channel padding": (lambda: around(lambda m, x: F.pad(x, [0] * 4 + [1, 1]), 16, 18), "pad"),
    "constant": (lambda: around(lambda m, x: x * m.c, c=torch.rand(16, 1, 1)), "constant"),
    "attention": (
        lambda: around(lambda m, x: (x.flatten(2).mT @ x.flatten(2)).unsqueeze(1), 16, 1),
        "matmul",
    ),
    "typed view": (lambda: around(lambda m, x: x.view(-1, 16, 8, 8)), "x.view(-1, 16, 8, 8)"),
    "typed split": (lambda: around(lambda m, x: torch.cat(x.split([4, 12], 1), 1)), "fixes"),
    "typed slice": (lambda: around(lambda m, x: torch.cat([x[:, 4:], x[:, :4]], 1)), "fixes"),
    "typed groups": (
        lambda: around(lambda m, x: F.conv2d(x, m.w, groups=16), w=parameter(16, 1, 3, 3)),
        "fixes",
    ),
    "scale from the width": (lambda: around(lambda m, x: x / math.sqrt(x.size(1))), "computes"),
    "divisor from the width": (lambda: around(lambda m, x: x / x.size(1)), "computes"),
    "branch on the width": (
        lambda: around(lambda m, x: x.relu() if x.size(1) == 16 else x.tanh()),
        "computes",
    ),
    "odd chunk": (lambda: around(lambda m, x: torch.cat(x.chunk(2, 1)[::-1], 1), 7), "evenly"),
    "torch.cond": (
        lambda: around(lambda m, x: torch.cond(m.p > 0, torch.sin, torch.cos, (x,)), p=parameter()),
        "no rule",
    ),
    "weight norm": (
        lambda: layer(nn.utils.parametrizations.weight_norm(conv(16, 16))),
        "parametrization",
    ),
    "spectral norm hook": (
        lambda: layer(nn.utils.spectral_norm(conv(16, 16))),
        "parametrization",
    ),
    "weight not zero at zero": (
        lambda: around(lambda m, x: F.conv2d(x, m.w.sigmoid()), w=parameter(16, 16, 1, 1)),
        "plain weight",
    ),
}


@pytest.mark.parametrize("name", CUT)
def test_is_cut_exactly(name):
    build, expected = CUT[name]
    summary = prune_and_check(roughen(build()), image)
    assert {layer: summary.widths[layer][1] for layer in expected} == expected


@pytest.mark.parametrize("name", WHOLE)
def test_is_left_whole_with_the_reason(name):
    build, word = WHOLE[name]
    inner = roughen(build())
    model = nn.Sequential(conv(3, 10), conv(10, 3), inner)
    summary = prune_and_check(model.eval(), image)
    assert word in summary.left_whole["2.a"]
    assert word in str(summary)
    assert inner.a.out_channels == summary.widths["2.a"][0]
    assert model[0].out_channels == 5, "the rest of the model is still cut"


def test_dead_channels_before_a_grouped_convolution():
    model = nn.Sequential(nn.Conv2d(1, 4, 1, bias=False), nn.Conv2d(4, 4, 1, groups=2, bias=False))
    model[0].weight.data = torch.tensor([0.0, 1, 1, 0]).view(4, 1, 1, 1)
    model[1].weight.data = torch.arange(1.0, 9).view(4, 2, 1, 1)
    ones = torch.ones(1, 1, 1, 1)
    mylib.prune(model, ones, 0.5, round_to=1, importance="l2")
    assert model(ones).flatten().tolist() == [2, 4, 5, 7]
    assert (model[1].in_channels, model[1].groups) == (2, 2)


def test_a_convolution_with_one_output_is_not_depthwise():
    model = nn.Sequential(conv(3, 64), nn.Conv2d(64, 1, 3))
    mylib.prune(model, image(), 0.5, importance="l2")
    assert (model[1].in_channels, model[1].out_channels, model[1].groups) == (32, 1, 1)


def test_tied_weights_stay_tied():
    model = tied_pair()
    mylib.prune(model, image(), 0.5, importance="l2")
    assert model.c.weight is model.b.weight
    assert model.c.weight.shape == (8, 8, 3, 3)


def test_parameters_that_share_memory_keep_sharing_it():
    model = shared_memory()
    summary = mylib.ChannelPruner(model, image()).summary()
    assert "shares its memory" in summary.left_whole["a"]


def test_a_weight_that_is_also_held_in_a_list_stays_whole():
    def forward(m, x):
        return m.z(m.a(x)), F.conv2d(x, m.held[0])

    model = Net(forward, a=conv(3, 16), z=conv(16, 2))
    model.held = [model.a.weight]
    assert "plain attribute" in prune_and_check(model, image).left_whole["a"]


def test_squeeze_keeps_two_channels():
    model = Net(
        lambda m, x: m.z(m.a(x).mean((2, 3), keepdim=True).squeeze()),
        a=conv(3, 8),
        z=nn.Linear(8, 3),
    )
    assert prune_and_check(model, image, 0.99).widths["a"] == (8, 2)


def test_channels_next_to_the_input_are_cut():
    model = Net(lambda m, x: m.z(torch.cat([x, m.a(x)], 1)), a=conv(3, 8), z=conv(11, 2))
    prune_and_check(model, image)
    assert model.z.in_channels == 7


@pytest.mark.parametrize("dims", [1, 3])
@pytest.mark.slow
def test_other_convolutions_and_unbatched_input(dims):
    kind = getattr(nn, f"Conv{dims}d")
    model = nn.Sequential(kind(3, 8, 3), nn.ReLU(), kind(8, 2, 1))
    assert prune_and_check(model, lambda _: torch.randn(3, *[4] * dims)).widths["0"] == (8, 4)
