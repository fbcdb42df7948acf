"""save_memory: what it saves, and that the gradients keep every bit."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import mylib
from mylib.activations.memory import replays
from tests.activations.steps import Wired, chain, images, kept, step
from tests.helpers import assert_same_bits

MAP = 4 * 8 * 12 * 12 * 4  # The bytes of one of Wired's feature maps.


def saving(model):
    return mylib.save_memory(copy.deepcopy(model))


def assert_same_step(model, *inputs, **options):
    twin = saving(model)
    for _ in range(2):
        assert_same_bits(step(twin, *inputs, **options), step(model, *inputs, **options))
    return twin


def squeezed_and_excited(y):
    return y * y.mean((2, 3), keepdim=True).sigmoid()


def gated(y):
    first, second = y.chunk(2, 1)
    return functional.silu(first) * second


# What follows the norm. Each leaves nothing to keep but the norm's input, and any bits.
CHEAP = {
    "relu": functional.relu,
    "silu in place": lambda y: functional.silu(y, inplace=True),
    "hardswish in place": lambda y: functional.hardswish(y, True),
    "gelu": functional.gelu,
    "written out": lambda y: 0.5 * y * (1 + torch.tanh(0.8 * (y + 0.04 * y**3))),
    "squeeze and excite": lambda y: squeezed_and_excited(y.relu()),
    "gate": gated,
    "sum": lambda y: y.sigmoid().clone().add_(y).relu_(),
    "product in place": lambda y: (y + 1).mul_(y),
    "concatenation": lambda y: torch.cat([y, y.tanh()], 1),
    "upsampling": lambda y: functional.interpolate(y, scale_factor=2),
    "padding": lambda y: functional.pad(y, (0, 1, 0, 1)),
    "transposition": lambda y: y.transpose(2, 3).contiguous(),
    "dropout": lambda y: functional.dropout(y, 0.3),
    "native dropout": lambda y: torch.native_dropout(y, 0.3, True)[0],
    "channel dropout": lambda y: functional.dropout2d(y, 0.3),
    "layer norm": lambda y: functional.layer_norm(y, (12, 12)),
    "instance norm": functional.instance_norm,
    "own activation": mylib.mish_me,
    "own from the output": lambda y: mylib.gelu_me(y, save="output"),
    "own in place": mylib.swap_activations(nn.Sequential(nn.SiLU(True))),
    "own norm": lambda y: mylib.group_norm_act(y, 2, activation="gelu"),
    "own quantizer": lambda y: mylib.fake_quantize(y, 0.1, 0, -8, 7),
    "own dynamic quantizer": mylib.FakeQuantize(observer="dynamic"),
    "own observing quantizer": lambda y: mylib.FakeQuantize().to(y.device)(y),
    "own estimator": lambda y: mylib.round_ste(4 * y),
}


@pytest.mark.parametrize("name", CHEAP)
def test_a_cheap_function_is_not_kept(name, real_device):
    model = Wired(lambda self, x: CHEAP[name](self.norm(x))).to(real_device)
    x = images().to(real_device)
    twin = assert_same_step(model, x)
    assert kept(twin, x) - x.nbytes < 1.2 * MAP < kept(model, x) - x.nbytes


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.sampled_from(list(CHEAP)), st.integers(0, 9), st.booleans()), max_size=7)
)
@pytest.mark.filterwarnings("ignore:save_memory")
@pytest.mark.slow
def test_any_program_gives_the_same_gradients_or_fails_as_it_did(program):
    def wiring(self, x):
        values = [x, self.norm(x)]
        for name, source, mixes in program:
            y = CHEAP[name](values[-1 - source % (len(values) - 1)])
            y = y if y.shape == x.shape else x * y.square().mean()
            values.append(self.mix(y) if mixes else y)
        return sum(values)

    torch.manual_seed(0)
    model, x = Wired(wiring, mix=nn.Conv2d(8, 8, 1)), images()
    twin = saving(model)
    try:
        expected = step(model, x)
    except RuntimeError as error:
        assert "modified by an inplace" in str(error)
    else:
        assert_same_bits(step(twin, x), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("fuse", [False, True])
def test_layouts_dtypes_and_modes(real_device, dtype, layout, training, fuse):
    model, x = (each.to(real_device, dtype, memory_format=layout) for each in (chain(), images()))
    model = mylib.fuse_norm_activations(model, x) if fuse else model
    twin = assert_same_step(model.train(training), x)
    assert kept(twin, x) < 0.6 * kept(model, x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(32, 2, 128, activation="gelu", norm_first=True)
        self.norm, self.head = nn.RMSNorm(32), nn.Linear(32, 4)

    def forward(self, x):
        return self.head(self.norm(self.layer(x)))


def tokens():
    return torch.randn(24, 4, 32)


MODELS = pytest.mark.parametrize(("build", "make"), [(chain, images), (Transformer, tokens)])


@MODELS
@pytest.mark.parametrize("backward_too", [False, True])
def test_autocast(build, make, real_device, backward_too):
    def finish(loss):
        with torch.autocast(real_device.type, torch.bfloat16, enabled=backward_too):
            loss.backward()

    model, x = build().to(real_device), make().to(real_device)
    with torch.autocast(real_device.type, torch.bfloat16):
        twin = assert_same_step(model, x, finish=finish)
        sizes = [kept(each, x) + sum(p.nbytes for p in each.parameters()) for each in (twin, model)]
    assert sizes[0] < 0.7 * sizes[1]


@MODELS
def test_products_never_run_twice(build, make):
    def products(model):
        with FlopCounterMode(display=False) as counter:
            step(model, make())
        return counter.get_flop_counts()["Global"]

    assert products(saving(build())) == products(build()) != {}


@MODELS
def test_double_backward_and_retain_graph(build, make):
    x = make().requires_grad_()

    def finish(loss):
        loss.backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()

    assert_same_step(build(), x, finish=finish)


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base.requires_grad_(False), nn.Linear(base.in_features, 2)
        self.up = nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(functional.dropout(x, 0.1)))


def test_frozen_weights_and_lora():
    model, x = Transformer().requires_grad_(False), tokens()
    model.layer.linear1, model.layer.linear2 = map(
        LowRank, (model.layer.linear1, model.layer.linear2)
    )
    assert kept(assert_same_step(model, x), x) < 0.5 * kept(model, x)


@pytest.mark.parametrize("overwrites", [False, True])
@pytest.mark.parametrize("hooks", [torch.enable_grad, torch.autograd.graph.save_on_cpu])
def test_concatenations_that_grow_keep_each_piece_once(overwrites, hooks):
    def wiring(self, x):
        pieces = [x]
        for layer in self.layers:
            pieces.append(layer(torch.cat(pieces, 1)))
        return pieces[1].add_(pieces[-1]) if overwrites else pieces[-1]

    layers = nn.ModuleList(nn.Conv2d(8 * count, 8, 1) for count in range(1, 7))
    model, x = Wired(wiring, layers=layers), images()
    with hooks():
        twin = assert_same_step(model, x)
    # Seven pieces and the first concatenation, in place of 1 + 2 + ... + 6 and the last piece.
    assert kept(twin, x) - x.nbytes < 8.1 * MAP < 21.9 * MAP < kept(model, x) - x.nbytes


def test_pooling_indices_and_widened_copies_are_kept_narrow():
    model = Wired(lambda self, x: functional.max_pool2d(self.norm(x), 3, 1, 1))
    x = images()
    assert kept(assert_same_step(model, x), x) - x.nbytes < 2.6 * MAP
    model = Wired(lambda self, x: x.bfloat16().float().sin() + self.norm.bias.sum())
    assert kept(model, x) - kept(assert_same_step(model, x), x) >= 0.49 * MAP


def test_a_batch_norm_whose_replay_fails_its_check_is_run_again_or_kept(monkeypatch):
    model, x = Wired(lambda self, x: self.norm(x)), images()
    monkeypatch.setattr(replays, "_verdicts", {})
    monkeypatch.setattr(replays, "_from_statistics", lambda x, *_: x)
    assert kept(assert_same_step(model, x), x) < kept(model, x)
    monkeypatch.setattr(replays, "_verdicts", {})
    monkeypatch.setattr(
        replays, "_from_scratch", lambda *args: torch.empty(0).new_full((1,), torch.nan)
    )
    with pytest.warns(UserWarning, match="saves nothing"):
        assert kept(assert_same_step(model, x), x) == kept(model, x)


@given(st.integers(1, 70))
def test_bits_come_back(count):
    mask = torch.rand(count, 3).round().T
    bits = replays.as_bits(mask)
    assert len(bits) == -(-3 * count // 8)
    assert_same_bits(replays.from_bits(bits, mask.dtype, mask.shape, mask.stride()), mask)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "scale", "floor"),
    [
        ("efficientnet_b0", 0.3, 0.65),
        ("resnet50", 0.3, 0.43),
        ("yolo", 0.3, 0.64),
        ("llama", 1, 0.42),
    ],
)
def test_published_models(name, scale, floor):
    pytest.importorskip("transformers" if name == "llama" else "torchvision")
    from benchmarks.networks import NETWORKS

    model, inputs = NETWORKS[name].build(), NETWORKS[name].inputs(4 if scale < 1 else 1, scale)
    twin = saving(model)
    assert_same_bits(step(twin, *inputs), step(model, *inputs))
    unsaved = sum(p.nbytes for n, p in model.named_parameters() if "embed" in n)
    assert kept(twin, *inputs) + unsaved < (1 - floor) * (kept(model, *inputs) + unsaved)
