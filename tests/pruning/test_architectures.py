"""Whole models: training-only code, transformers, and random graphs."""

import dataclasses

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import mylib
from tests.pruning.models import Net, around, conv, image, prune_and_check, roughen

pytestmark = pytest.mark.slow


def test_a_head_that_only_training_uses_is_cut_too():
    def forward(m, x):
        features = m.a(x)
        return (m.z(m.b(features)), m.aux(features)) if m.training else m.z(m.b(features))

    model = Net(forward, a=conv(3, 16), b=conv(16, 16), z=conv(16, 2), aux=conv(16, 2))
    prune_and_check(model.eval(), image)
    assert (model.aux.in_channels, model.aux.out_channels) == (8, 2)


def test_a_feature_that_only_training_returns_stays_whole():
    def forward(m, x):
        features = m.a(x)
        result = m.z(features)
        return features if m.training else result

    model = Net(forward, a=conv(3, 16), z=conv(16, 16))
    assert "output" in mylib.ChannelPruner(model, image()).summary().left_whole["a"]


def test_training_that_cannot_be_exported_is_still_protected():
    def forward(m, x):
        features = m.a(x)
        extra = m.aux(features) if m.training and features.isfinite().all() else 0
        return m.z(m.b(features)) + extra

    model = Net(forward, a=conv(3, 16), b=conv(16, 16), z=conv(16, 2), aux=conv(16, 2))
    widths = prune_and_check(model.eval(), image).widths
    assert (widths["a"], widths["b"]) == ((16, 16), (16, 8))


def test_training_that_the_example_cannot_run_still_works():
    def forward(m, x, target=None):
        features = m.a(x)
        return m.aux(features) - target if m.training else m.z(features)

    model = Net(forward, a=conv(3, 16), z=conv(16, 2), aux=conv(16, 2))
    with pytest.warns(UserWarning, match="'aux' may use them"):
        mylib.prune(model, image(), 0.5, importance="l2")
    assert model.train()(image(), 0).shape[1] == 2


def test_a_layer_that_never_runs_is_reported():
    model = around(lambda m, x: x, spare=conv(16, 16))
    assert "does not run" in prune_and_check(model, image).left_whole["spare"]
    assert model.spare.weight.shape == (16, 16, 3, 3)


def test_inputs_and_outputs_of_any_kind():
    @dataclasses.dataclass
    class Result:
        logits: torch.Tensor
        extras: dict

    def forward(m, batch, scale, nothing):
        features = m.b(m.a(batch["image"]))
        return Result(m.z(features) * scale, {"features": [features], "name": "x"})

    model = Net(forward, a=conv(3, 16), b=conv(16, 16), z=conv(16, 2))
    widths = prune_and_check(model, lambda n: ({"image": image(n)}, 2.0, None)).widths
    assert (widths["a"], widths["b"]) == ((16, 8), (16, 16))


def test_sizes_that_depend_on_the_data():
    model = Net(lambda m, x: (y := m.z(m.a(x)))[y > -1e9] * 2, a=conv(3, 16), z=conv(16, 2))
    assert prune_and_check(model, image).widths["a"] == (16, 8)


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_mlp_width(norm_first):
    model = nn.Transformer(16, 2, 2, 1, 64, batch_first=True, norm_first=norm_first)
    summary = prune_and_check(
        roughen(model), lambda n: (torch.randn(n, 5, 16), torch.randn(n, 4, 16))
    )
    for block in (*model.encoder.layers, *model.decoder.layers):
        assert (block.linear1.weight.shape, block.linear2.weight.shape) == ((32, 16), (16, 32))
    assert "encoder.layers.0.self_attn.in_proj_weight" in summary.left_whole


def test_gated_mlp_and_tied_embedding():
    def forward(m, tokens):
        x = m.embed(tokens)
        x = x + m.down(F.silu(m.gate(x)) * m.up(x))
        return F.linear(x, m.embed.weight)

    parts = {"gate": nn.Linear(12, 32), "up": nn.Linear(12, 32), "down": nn.Linear(32, 12)}
    model = Net(forward, embed=nn.Embedding(50, 12), **parts)
    prune_and_check(model, lambda n: torch.randint(50, (n, 7)))
    assert (model.embed.embedding_dim, model.embed.weight.shape) == (6, (50, 6))
    assert model.down.weight.shape == (6, 16)


# Each takes the widths of two earlier tensors, and gives a layer, its use and the new width.
BLOCKS = [
    lambda a, b: (conv(a, 12), lambda f, x, y: f(x).relu(), 12),
    lambda a, b: (conv(b, a, 1), lambda f, x, y: x + f(y), a),
    lambda a, b: (conv(b, a, 1), lambda f, x, y: x * f(y.mean((2, 3), True)).sigmoid(), a),
    lambda a, b: (nn.BatchNorm2d(a + b), lambda f, x, y: f(torch.cat([x, y], 1)), a + b),
    lambda a, b: (conv(a, 2 * a, groups=a), lambda f, x, y: f(x), 2 * a),
    lambda a, b: (conv(a, 8, groups=2), lambda f, x, y: f(x), 8),
    lambda a, b: (nn.ConvTranspose2d(a, 6, 1, groups=2), lambda f, x, y: f(x), 6),
    lambda a, b: (conv(a // 2, a), lambda f, x, y: f(x.chunk(2, 1)[1]) - x, a),
    lambda a, b: (nn.GroupNorm(a // 2, a), lambda f, x, y: f(x), a),
    lambda a, b: (nn.ChannelShuffle(2), lambda f, x, y: f(torch.cat([y, x], 1)), a + b),
    lambda a, b: (nn.Softmax(1), lambda f, x, y: f(x), a),
]


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(range(len(BLOCKS))), st.integers(0, 5)), max_size=6),
    st.floats(0, 0.95),
    st.sampled_from([1, 2, 3]),
)
def test_random_architectures_are_never_broken(choices, amount, round_to):
    widths, layers, uses = [8], nn.ModuleList(), []
    for block, other in choices:
        layer, use, width = BLOCKS[block](widths[-1], widths[other % len(widths)])
        uses.append((use, other % len(widths)))
        layers.append(layer)
        widths.append(width)

    def forward(m, x):
        tensors = [m.a(x)]
        for layer, (use, other) in zip(m.layers, uses, strict=True):
            tensors.append(use(layer, tensors[-1], tensors[other]))
        return m.z(tensors[-1])

    model = Net(forward, a=conv(3, 8), layers=layers, z=conv(widths[-1], 2))
    summary = prune_and_check(roughen(model), image, amount, round_to=round_to)
    for old, new in summary.widths.values():
        assert new >= old * (1 - amount) - 1e-6
    assert not any("code fixes" in reason for reason in summary.left_whole.values())
