"""The interface of `prune` and `ChannelPruner`."""

import contextlib
import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import mylib
from mylib import ChannelPruner, prune
from tests.pruning.models import (
    around,
    assert_same_outputs,
    conv,
    image,
    mlp,
    outputs,
    roughen,
    small_cnn,
    train_step,
)


def live_rows(layer):
    return layer.weight.flatten(1).any(1).nonzero().flatten().tolist()


@pytest.mark.parametrize(
    ("width", "amount", "round_to", "kept"),
    [
        (64, 0.3, 8, 48),
        (10, 0.3, 1, 7),
        (5, 0.5, 1, 3),
        (64, 0.999, 8, 8),
        (64, 0.999, 1, 1),
        (12, 0.1, 8, 12),
        (4, 0.5, 8, 4),
        (20, 0.5, 8, 16),
        (16, 0, 1, 16),
    ],
)
def test_widths_round_up(width, amount, round_to, kept):
    pruner = ChannelPruner(model := mlp(3, width, 10), torch.randn(2, 3), round_to=round_to)
    pruner.step(amount)
    pruner.shrink()
    assert [layer.weight.shape for layer in model] == [(kept, 3), (10, kept)]


def test_rounding_respects_groups():
    model = around(lambda m, x: m.b(x), 48, b=conv(48, 48, groups=3))
    prune(model, image(), 0.4, round_to=8, importance="l2")
    assert model.a.out_channels == 48, "32 is no multiple of 3 groups"
    prune(model, image(), 0.6, round_to=8, importance="l2")
    assert model.a.out_channels == 24


@pytest.mark.parametrize(
    ("importance", "kept"),
    [
        ("l1", [0, 1]),
        ("l2", [1, 2]),
        ("bn_scale", [0, 3]),
        ("taylor", [2, 3]),
        (lambda weight: -weight[:, 1], [2, 3]),
        (lambda weight: weight.grad[:, 0] % 9, [1, 2]),
    ],
)
def test_importance(importance, kept):
    model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model[0].weight.data = torch.tensor([[2.0, 2], [4, 4], [3, 0], [1, 0]])
    model[0].weight.grad = torch.tensor([[0.0, 0], [0.5, 0], [-5, 0], [9, 0]])
    model[1].weight.data = torch.tensor([-3.0, 1, 0, 2])
    ChannelPruner(model, torch.randn(3, 2), round_to=1).step(0.5, importance)
    assert live_rows(model[0]) == kept


@pytest.mark.parametrize("importance", ["l1", "l2", "bn_scale", "taylor"])
def test_every_importance_serves_a_mixed_model(importance):
    model = nn.Sequential(small_cnn(), nn.Linear(10, 16), nn.Linear(16, 2))
    model[0][0].requires_grad_(False)
    roughen(model)(image()).sum().backward()
    plan = prune(model, image(), 0.4, importance=importance, scope="global", round_to=1)
    widths = [plan.summary.widths[name] for name in ("0.0", "0.3", "0.8", "1")]
    assert sum(old - new for old, new in widths) in (28, 29)


def test_global_scope_takes_more_where_channels_are_weak():
    model = mlp(8, 16, 16, 2)
    model[1].weight.data[4:] *= 1e-3
    prune(model, torch.randn(2, 8), 0.375, scope="global", round_to=1, importance="l2")
    assert (model[0].out_features, model[1].out_features) == (16, 4)
    prune(model, torch.randn(2, 8), 0.99, scope="global", round_to=1, importance="l2")
    assert (model[0].out_features, model[1].out_features) == (1, 1)


def test_global_scope_ignores_the_scale_of_a_whole_layer():
    model = mlp(8, 16, 16, 2)
    model[1].weight.data *= 1e-3
    prune(model, torch.randn(2, 8), 0.5, scope="global", round_to=1, importance="l2")
    assert 4 < model[1].out_features < 12


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_steps_add_up_and_can_be_taken_back(scope):
    model, x = mlp(8, 16, 2), torch.randn(4, 8)
    dense, pruner = outputs(model, x), ChannelPruner(model, x, round_to=1)
    pruner.step(0.25, scope=scope)
    first = live_rows(model[0])
    pruner.step(0.5, lambda weight: -weight.norm(dim=1), scope)
    assert (len(first), len(live_rows(model[0]))) == (12, 8)
    assert set(live_rows(model[0])) < set(first)
    pruner.step(0, scope=scope)
    assert_same_outputs(outputs(model, x), dense, 0)


def test_masked_channels_stay_zero_through_training():
    model, x = roughen(small_cnn()).train(), image()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    ChannelPruner(model, x).step(0.5)
    rows = live_rows(model[0])
    losses = [train_step(model, optimizer, x).item() for _ in range(5)]
    assert losses[-1] < losses[0]
    assert model[:2](x).any(0).flatten(1).any(1).nonzero().flatten().tolist() == rows


def test_a_masked_checkpoint_resumes():
    model, fresh, x = roughen(small_cnn()), small_cnn().eval(), image()
    ChannelPruner(model, x).step(0.5)
    pruner = ChannelPruner(fresh, x)
    pruner.step(0)
    fresh.load_state_dict(model.state_dict())
    pruner.shrink()
    assert fresh[0].out_channels == 8
    assert_same_outputs(outputs(fresh, x), outputs(model, x))


def test_a_copy_of_the_masked_model_is_independent():
    model, x = roughen(small_cnn()), image()
    pruner = ChannelPruner(model, x)
    pruner.step(0.5)
    twin = copy.deepcopy(model)
    plan = pruner.shrink()
    assert_same_outputs(outputs(twin, x), outputs(model, x))
    with pytest.raises(ValueError, match="not made by this pruner"):
        ChannelPruner(twin, x, ignore=["0"]).shrink()
    assert ChannelPruner(twin, x).shrink() == plan


def test_steps_do_not_recompile():
    torch.compiler.reset()
    model, x, graphs = mlp(8, 16, 2), torch.randn(4, 8), []
    pruner = ChannelPruner(model, x, round_to=1)
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for amount in (0.1, 0.3, 0.5):
        pruner.step(amount)
        torch.testing.assert_close(compiled(x), model(x))
    assert len(graphs) == 1


def test_the_result_is_plain_torch():
    model, x = roughen(small_cnn()), image()
    prune(model, x, 0.5, importance="l2")
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    pickled = pickle.dumps(model)
    assert all(type(module).__module__.startswith("torch.nn.modules") for module in model.modules())
    for other in (pickle.loads(pickled), torch.jit.script(model)):
        assert_same_outputs(outputs(other, x), outputs(model, x))


OPTIMIZERS = {
    "Adam": lambda p: torch.optim.Adam(p, 0.01, amsgrad=True),
    "fused": lambda p: torch.optim.AdamW(p, 0.01, fused=True),
    "SGD": lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
    "RMSprop": lambda p: torch.optim.RMSprop(p, 0.001, centered=True, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_goes_on_as_if_the_masks_had_stayed(name):
    model, x = roughen(small_cnn()).double(), image().double()
    optimizer = OPTIMIZERS[name](model.parameters())
    train_step(model, optimizer, x)
    pruner = ChannelPruner(model, x)
    pruner.step(0.5)
    last_loss = train_step(model, optimizer, x)  # Its graph stays alive, as in a training loop.
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    pruner.shrink(optimizer)
    for _ in range(3):
        loss, expected = train_step(model, optimizer, x), train_step(twin, twin_optimizer, x)
        torch.testing.assert_close(loss, expected)
    assert loss != last_loss
    assert list(map(id, model.parameters())) == list(map(id, optimizer.param_groups[0]["params"]))


def test_factored_state_and_several_optimizers():
    model, x = mlp(8, 16, 2), torch.randn(4, 8)
    both = [torch.optim.Adafactor(model[0].parameters()), torch.optim.Adam(model[1].parameters())]
    for optimizer in both:
        train_step(model, optimizer, x)
    prune(model, x, 0.5, optimizer=both, importance="l2")
    assert model[0].weight.grad.shape == (8, 8)
    for optimizer in both:
        train_step(model, optimizer, x)
    assert both[0].state[model[0].weight]["row_var"].shape == (8, 1)


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("frozen", [False, True])
def test_flags_statistics_and_random_state_are_kept(context, frozen):
    model, x = roughen(small_cnn()).train().requires_grad_(not frozen), image()
    model[4].eval()
    model[0].bias.requires_grad_(False)
    flags = [m.training for m in model.modules()], [p.requires_grad for p in model.parameters()]
    means, random_state = model[1].running_mean.tolist(), torch.get_rng_state()
    with context():
        prune(model, x, 0.5, importance="l2")
    assert flags == (
        [m.training for m in model.modules()],
        [p.requires_grad for p in model.parameters()],
    )
    assert len(model[1].running_mean) == 8
    assert set(model[1].running_mean.tolist()) < set(means)
    assert model[1].num_batches_tracked == 0
    assert torch.equal(torch.get_rng_state(), random_state)
    model(x.requires_grad_()).sum().backward()


@pytest.mark.slow
def test_dtype_layout_and_device_are_kept(dtype, real_device):
    model = roughen(small_cnn()).to(real_device, dtype, memory_format=torch.channels_last)
    prune(model, image().to(real_device, dtype), 0.5, importance="l2")
    weight = model[3].weight
    assert (weight.shape, weight.dtype, weight.device.type) == (
        (16, 4, 3, 3),
        dtype,
        real_device.type,
    )
    assert weight.is_contiguous(memory_format=torch.channels_last)


def test_example_inputs_are_not_overwritten():
    x = image()
    before = x.clone()
    prune(nn.Sequential(nn.ReLU(inplace=True), small_cnn()), x, 0.5, importance="l2")
    assert torch.equal(x, before)


@pytest.mark.parametrize(
    ("ignore", "widths"),
    [
        (lambda m: [m[0][0]], (16, 16, 5, 8)),
        (lambda m: ["0.4"], (8, 32, 5, 8)),
        (lambda m: m[0][2], (16, 16, 5, 8)),
        (lambda m: iter([m[0]]), (16, 32, 10, 8)),
        (lambda m: [m[1]], (8, 16, 5, 16)),
    ],
)
def test_ignore(ignore, widths):
    model = nn.Sequential(small_cnn(), nn.Sequential(nn.Dropout(), *mlp(10, 16, 2)))
    summary = prune(model, image(), 0.5, ignore=ignore(model), round_to=1, importance="l2").summary
    expected = dict(zip(("0.0", "0.3", "0.8", "1.1"), widths, strict=True))
    assert {name: summary.widths[name][1] for name in expected} == expected
    assert "listed in ignore" in summary.left_whole.values()


def test_summary_counts_what_torch_counts():
    def macs():
        with FlopCounterMode(display=False) as counter:
            model(x)
        return counter.get_total_flops() // 2

    model = nn.Sequential(nn.ConvTranspose2d(3, 16, 2, 2), conv(16, 16, groups=16), conv(16, 3))
    model, x = nn.Sequential(model, small_cnn()), image()
    pruner, before = ChannelPruner(model, x), macs()
    assert pruner.summary().macs == (before, before)
    pruner.step(0.5)
    promised = pruner.summary()
    pruner.shrink()
    assert promised == pruner.summary()
    assert promised.macs == (before, macs())
    assert promised.left_whole == {"1.8": "they are part of the model's output"}
    assert f"{before:,}" in str(promised)


def test_a_pruner_goes_on_to_a_second_round():
    pruner = ChannelPruner(model := mlp(4, 64, 2), torch.randn(2, 4))
    for width in (32, 16):
        pruner.step(0.5)
        pruner.shrink()
        assert model[0].out_features == width


def test_removing_nothing_warns_why():
    with pytest.warns(UserWarning, match="removed no channels.*softmax"):
        prune(around(lambda m, x: x.softmax(1)), image(), 0.5, importance="l2")


@pytest.mark.slow
def test_the_shrunk_model_exports_to_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x, file = roughen(small_cnn()), image(), io.BytesIO()
    mylib.prune(model, x, 0.5, importance="l2")
    torch.onnx.export(model, (x,), file, dynamo=False, input_names=["x"])
    (result,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_same_outputs([torch.from_numpy(result)], outputs(model, x))


def test_several_threads_prune_at_once():
    def build():
        return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 2))

    models, x = [build() for _ in range(4)], torch.randn(2, 4)
    expected = [mylib.prune(copy.deepcopy(model), x, 0.5, importance="l2") for model in models]
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda model: mylib.prune(model, x, 0.5, importance="l2"), models))
            == expected
        )
    assert not torch.compiler.is_compiling()


def test_taylor_importance_does_not_let_terms_cancel():
    model, x = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 1)), torch.ones(1, 2)
    model[0].weight.data, model[0].weight.grad = torch.tensor([[1.0, 1], [5, -5]]), torch.ones(2, 2)
    mylib.prune(model, x, 0.5, importance="taylor", round_to=1)
    assert model[0].weight.tolist() == [[5, -5]]
