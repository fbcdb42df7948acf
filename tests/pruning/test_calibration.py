"""Choosing channels on data, and refitting the layers that lose them."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mylib
from mylib._model import progress, spool
from mylib.pruning.calibration import covariances, ranking
from tests.pruning.models import Net, conv, fingerprint, image, roughen, small_cnn

pytestmark = pytest.mark.slow


def error_of(model, dense, x):
    with torch.no_grad():
        return ((model(x) - dense(x)).norm() / dense(x).norm()).item()


def pruned(dense, data, amount=0.5, **options):
    model = copy.deepcopy(dense)
    plan = mylib.prune(model, data[0], amount, calibration=data, **{"round_to": 1} | options)
    return model, plan.summary


def perceptron(bias=True):
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4, bias))


@torch.no_grad()
def in_pairs(layer):
    """Make each odd channel twice the one before, so that half can go at no cost.

    Pairs differ widely in size, so a choice by norm would drop whole pairs.
    """
    sizes = torch.logspace(-0.5, 0.5, len(layer.weight) // 2)
    for tensor in layer.parameters():
        tensor[::2] *= sizes.view(-1, *[1] * (tensor.dim() - 1))
        tensor[1::2] = 2 * tensor[::2]
    return layer


def reading(reader, rank=2):
    first = (nn.Linear(8, 16), nn.Conv1d(8, 16, 1), conv(8, 16), nn.Conv3d(8, 16, 1))[rank]
    return nn.Sequential(in_pairs(first), nn.ReLU(), reader), (8, *[6] * rank)


def several_readers():
    def forward(m, x):
        x = m.a(x).relu()
        return torch.cat([m.b(x), m.c(torch.cat([x, x.flip(2)], 1))], 1)

    return Net(forward, a=in_pairs(conv(8, 16)), b=conv(16, 3), c=conv(32, 3, 1)), (8, 6, 6)


def with_a_parameter():
    weight = nn.Parameter(torch.randn(16, 4))
    return Net(lambda m, x: m.a(x).relu() @ m.w, a=in_pairs(nn.Linear(8, 16)), w=weight), (5, 8)


def called_twice():
    def forward(m, x):
        return m.z(m.a(x).relu()) * m.z(m.a(-x).relu())

    return Net(forward, a=in_pairs(nn.Linear(8, 16)), z=nn.Linear(16, 4)), (5, 8)


REDUNDANT = {
    "linear": lambda: reading(nn.Linear(16, 4), 0),
    "no bias": lambda: reading(nn.Linear(16, 4, bias=False), 0),
    "conv1d": lambda: reading(nn.Conv1d(16, 4, 2, padding="same"), 1),
    "strided": lambda: reading(nn.Conv2d(16, 4, (3, 2), stride=(2, 1), padding=(1, 0))),
    "dilated": lambda: reading(nn.Conv2d(16, 4, 3, dilation=2, padding=2)),
    "reflected": lambda: reading(conv(16, 4, padding_mode="reflect")),
    "grouped": lambda: reading(conv(16, 4, groups=2)),
    "transposed": lambda: reading(nn.ConvTranspose2d(16, 4, 3, 2, 1, 1, groups=2)),
    "conv3d": lambda: reading(nn.Conv3d(16, 4, 2), 3),
    "flattened": lambda: reading(nn.Sequential(nn.AvgPool1d(3), nn.Flatten(), nn.Linear(32, 4)), 1),
    "several readers": several_readers,
    "matmul": with_a_parameter,
    "called twice": called_twice,
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", REDUNDANT)
def test_channels_that_repeat_others_go_at_no_cost(name):
    dense, shape = REDUNDANT[name]()
    data, x = list(torch.randn(2, 128, *shape)), torch.randn(32, *shape)
    model, summary = pruned(dense.eval(), data)
    assert next(iter(summary.widths.values())) == (16, 8)
    assert error_of(model, dense, x) < 0.01
    assert list(model.state_dict()) == list(dense.state_dict())


def test_a_residual_stream_is_refitted():
    def forward(m, x):
        x = m.a(x)
        return m.z(x + m.c(m.b(x).relu()))

    dense = Net(forward, a=nn.Linear(8, 16), b=nn.Linear(16, 16), c=nn.Linear(16, 16))
    dense.z = nn.Linear(16, 4)
    for layer in (dense.a, dense.b, dense.c):
        in_pairs(layer)
    with torch.no_grad():  # The same pairs in both terms of the sum.
        dense.c.weight.mul_(0.3)
    model, summary = pruned(dense, [torch.randn(1000, 8)])
    assert summary.widths["a"] == summary.widths["b"] == summary.widths["c"] == (16, 8)
    assert error_of(model, dense, torch.randn(100, 8)) < 0.02


@pytest.mark.parametrize("into", ["bias", "norm"])
def test_a_constant_channel_is_folded_into_what_follows(into):
    reader = [conv(4, 3, 1)] if into == "bias" else [conv(4, 3, 1, bias=False), nn.BatchNorm2d(3)]
    dense = roughen(nn.Sequential(conv(3, 4), *reader))
    with torch.no_grad():
        dense[0].weight[:2], dense[0].bias[:2] = 0, 5
    model, _ = pruned(dense, [image(16)])
    assert torch.equal(model[0].weight, dense[0].weight[2:])
    assert error_of(model, dense, image()) < 1e-4
    assert list(model.state_dict()) == list(dense.state_dict())


def test_an_importance_still_chooses_and_the_refit_is_least_squares():
    dense, x = perceptron().double(), torch.randn(20000, 8).double()
    kept = dense[0].weight.abs().sum(1).topk(8).indices.sort().values
    model, _ = pruned(dense, [x], importance="l1")
    assert torch.equal(model[0].weight, dense[0].weight[kept])
    inputs = F.pad(dense[:2](x)[:, kept], (0, 1), value=1).detach()
    best = inputs @ torch.linalg.lstsq(inputs, dense(x).detach()).solution
    assert (model(x) - dense(x)).norm() <= 1.01 * (best - dense(x)).norm()


@pytest.mark.parametrize("size", [1, 3])
def test_the_order_of_removal_is_that_of_refitting_every_candidate(size):
    count = 10
    x = torch.randn(200, count * size).double() @ torch.randn(count * size, count * size).double()
    weights = torch.randn(count * size, 4).double()

    def loss(units):
        kept = x.unflatten(1, (count, size))[:, sorted(units)].flatten(1)
        return (kept @ torch.linalg.lstsq(kept, x @ weights).solution - x @ weights).square().sum()

    left, order = set(range(count)), []
    while len(left) > 1:
        order.append(min(left, key=lambda unit: loss(left - {unit})))
        left.remove(order[-1])
    losses = ranking.removal_losses([ranking.Share((x.T @ x).inverse(), weights)], count)
    assert losses.argsort().tolist() == [*order, *left]


@pytest.mark.parametrize("options", [{}, {"scope": "global"}, {"amount": None, "macs": 0.4}])
def test_calibration_lowers_the_error_and_the_summary_says_how_far(options):
    dense, data = roughen(small_cnn()), [image(32) for _ in range(4)]
    model, summary = pruned(dense, data, **options)
    plain = copy.deepcopy(dense)
    assert (
        mylib.prune(plain, data[0], **{"amount": 0.5, "importance": "l2"} | options).summary.error
        is None
    )
    x = image(64)
    assert error_of(model, dense, x) < 0.5 * error_of(plain, dense, x)
    held_out = mylib.compare(dense, model, [torch.cat(data)[3::4]])
    assert (summary.error, summary.agreement) == pytest.approx(
        (held_out.error, held_out.agreement), rel=1e-3
    )
    assert f"Error {summary.error:.3g} and agreement" in str(summary)
    assert pickle.loads(pickle.dumps(summary)).error == summary.error


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = perceptron()

    def forward(self, x, attention_mask=None, src_key_padding_mask=None):
        return self.layers(x)


@pytest.mark.parametrize("argument", ["attention_mask", "src_key_padding_mask"])
def test_padded_tokens_do_not_count(argument):
    dense, x = Tokens(), torch.randn(30, 10, 8)
    real = torch.arange(10) < torch.randint(1, 10, (30, 1))
    mask = {argument: real.long() if argument == "attention_mask" else ~real}
    first, second = (
        pruned(dense, [{"x": torch.where(real[..., None], x, filling), **mask}])[0]
        for filling in (0, 100 * torch.randn_like(x))
    )
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_any_iterable_gives_the_same_model_and_nothing_else_changes(monkeypatch):
    dense, data = roughen(small_cnn()).train(), [image(8) for _ in range(4)]
    dense[0].weight.requires_grad_(False)
    expected, state = pruned(dense, data)[0], torch.get_rng_state()
    monkeypatch.setattr(spool, "_IN_MEMORY", 1)
    monkeypatch.setattr(covariances, "_BUDGET", 1)
    model = copy.deepcopy(dense)
    parameters = list(model.parameters())
    with torch.inference_mode():
        mylib.prune(model, data[0], 0.5, calibration=([x] for x in data), round_to=1)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert torch.equal(torch.get_rng_state(), state)
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert all(module.training for module in model.modules())
    assert [p.requires_grad for p in parameters] == [p.requires_grad for p in dense.parameters()]
    assert all(p.grad is None for p in parameters) and model[1].num_batches_tracked == 0


def test_steps_refit_a_masked_model_that_then_shrinks():
    dense, x = perceptron(), torch.randn(100, 8)
    in_pairs(dense[0])
    model = copy.deepcopy(dense)
    pruner = mylib.ChannelPruner(model, x, round_to=1, calibration=[torch.randn(500, 8)])
    for amount in (0.25, 0.5):
        pruner.step(amount)
        assert model[0].out_features == 16 and error_of(model, dense, x) < 0.02
    pruner.shrink()
    assert model[0].out_features == 8 and error_of(model, dense, x) < 0.02


def test_channels_that_are_given_back_are_not_counted_twice():
    dense, x = perceptron(), torch.randn(100, 8)
    in_pairs(dense[0])
    model = copy.deepcopy(dense)
    pruner = mylib.ChannelPruner(model, x, round_to=1)
    pruner.step(0.5, calibration=[torch.randn(500, 8)])
    refitted = model(x)
    pruner.step(0)
    assert model[0].weight.all()
    torch.testing.assert_close(model(x), refitted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(dtype):
    dense, x = perceptron(), torch.randn(500, 8).to(dtype)
    in_pairs(dense[0])
    model, _ = pruned(dense.to(dtype), [x])
    assert model[2].weight.dtype == dtype and error_of(model, dense, x) < 0.03


@pytest.mark.parametrize(
    "x", [torch.zeros(9, 8), torch.ones(1, 8), torch.eye(8)[:3], torch.eye(8)[:2].repeat(99, 1)]
)
def test_rank_deficient_data_gives_a_sound_model(x):
    dense = perceptron()
    model, summary = pruned(dense, [x])
    assert summary.error < 0.5
    assert model[2].weight.abs().max() < 5 * dense[2].weight.abs().max()
    assert error_of(model, dense, torch.randn(100, 8)) < 1.5


@pytest.mark.parametrize(
    ("data", "kind", "words"),
    [
        ([torch.ones(4, 8), torch.full((4, 8), torch.nan)], ValueError, "input 2 gives NaN"),
        ([torch.full((4, 8), torch.inf)], ValueError, "input 1 gives NaN or infinity"),
        ([torch.eye(8) * 1e30], ValueError, "too large"),
        ([torch.ones(4, 7)], ValueError, "fails on calibration input 1"),
        (["a sentence"], TypeError, "item 1 of calibration holds no tensor"),
        ([], ValueError, "calibration is empty"),
        ([torch.ones(0, 8)], ValueError, "calibration is empty"),
        (torch.ones(4, 8), TypeError, r"such as \[x\]"),
        (3, TypeError, "iterable of inputs"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(data, kind, words):
    model = perceptron()
    before = fingerprint(model)
    with pytest.raises(kind, match=words):
        mylib.prune(model, torch.ones(2, 8), 0.5, calibration=data)
    assert fingerprint(model) == before
    pruner = mylib.ChannelPruner(model, torch.ones(2, 8))
    with pytest.raises(kind, match=words):
        pruner.step(0.5, calibration=data)
    assert fingerprint(model) == before


def test_long_work_shows_progress_on_stderr(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    pruned(perceptron(), [torch.randn(9, 8)])
    printed = capsys.readouterr()
    assert not printed.out and "refitting, 1 of 1" in printed.err


@pytest.mark.parametrize("offset", [0, -7])
def test_the_report_holds_on_new_data_whatever_the_logits_share(offset):
    dense = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10)).eval()
    dense[2].bias.data += offset
    model, summary = pruned(dense, list(torch.randn(96, 32).split(16)))
    x = torch.randn(999, 32)
    expected, actual = dense(x).detach(), model(x).detach()
    error = (actual - expected).norm() / (expected - expected.mean(1, keepdim=True)).norm()
    assert summary.error == pytest.approx(error.item(), rel=0.2)


def two_branches():
    """Alike but for their effect: the second is scaled almost to nothing."""
    return Net(lambda m, x: m.a(x) + 0.01 * m.b(x), a=perceptron(), b=perceptron())


@pytest.mark.parametrize("options", [{"macs": 0.7}, {"amount": 0.3, "scope": "global"}])
def test_a_budget_is_spent_where_it_costs_least(options):
    _, summary = pruned(two_branches(), [torch.randn(400, 8)], **{"amount": None} | options)
    assert summary.widths["a.0"] == (16, 16) and summary.widths["b.0"][1] <= 7


@pytest.mark.parametrize("importance", [None, "l2"])
def test_max_error_cuts_as_much_as_the_bound_allows(importance):
    dense, data, x = roughen(small_cnn()), [image(32) for _ in range(8)], image(256)
    kept = []
    for bound in (1e-9, 0.02, 0.2):
        model, summary = pruned(dense, data, None, max_error=bound, importance=importance)
        assert (
            summary.error <= bound and mylib.compare(dense, model, [x]).error <= 1.3 * bound + 1e-6
        )
        kept.append(summary.macs[1] / summary.macs[0])
    assert kept[0] > kept[1] > kept[2]
    further = pruned(dense, data, None, macs=kept[1] - 0.1, importance=importance)[1]
    assert further.error > 0.02


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"max_error": 0}, ValueError, "above 0"),
        ({"max_error": "a"}, TypeError, "must be a number"),
        ({"max_error": 0.1, "macs": 0.5}, ValueError, "one of"),
        ({"max_error": 0.1, "calibration": None, "importance": "l2"}, ValueError, "calibration="),
    ],
)
def test_a_bad_bound_is_named(options, kind, words):
    x = torch.ones(2, 8)
    with pytest.raises(kind, match=words):
        mylib.prune(perceptron(), x, **{"calibration": [x]} | options)


def test_budgets_are_tried_from_one_set_of_statistics_until_the_model_changes():
    dense, data = roughen(small_cnn()), [image(32) for _ in range(4)]
    model = copy.deepcopy(dense)
    pruner = mylib.ChannelPruner(model, data[0], round_to=1, calibration=iter(data))
    for macs in (0.3, 0.7, 0.5):
        pruner.step(macs=macs)
        fresh, summary = pruned(dense, data, None, macs=macs)
        assert pruner.summary() == summary
        torch.testing.assert_close(model(data[0]), fresh(data[0]), atol=1e-4, rtol=0)
    next(model.parameters()).data.mul_(2)
    with pytest.raises(ValueError, match="calibration is empty"):
        pruner.step(macs=0.4)


def test_the_work_grows_no_faster_than_the_depth():
    def calls_of_the_first_layer(depth):
        dense = nn.Sequential(*(Net(lambda m, x: x + m.f(x), f=block()) for _ in range(depth)))
        calls = []
        dense[0].register_forward_hook(lambda *_: calls.append(1))
        data = [torch.randn(200, 8)]
        mylib.prune(dense, data[0], macs=0.6, calibration=data, round_to=1)
        return len(calls)

    def block():
        return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))

    assert calls_of_the_first_layer(20) == calls_of_the_first_layer(2)


@pytest.mark.parametrize("name", ["linear", "grouped", "flattened"])
def test_a_layer_that_is_too_wide_is_fitted_in_blocks(name, monkeypatch):
    dense, shape = REDUNDANT[name]()
    monkeypatch.setattr(covariances, "_WIDEST", {"linear": 4, "grouped": 36, "flattened": 8}[name])
    model, summary = pruned(dense.eval(), list(torch.randn(2, 128, *shape)))
    assert next(iter(summary.widths.values())) == (16, 8)
    assert error_of(model, dense, torch.randn(32, *shape)) < 0.01


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_a_norm_over_fewer_channels_is_refitted(norm):
    dense = nn.Sequential(nn.Linear(8, 16), norm(16), nn.Linear(16, 4))
    with torch.no_grad():  # Half of the channels are next to nothing, so the others will shrink.
        dense[0].weight[8:] *= 1e-3
        dense[0].bias[8:] *= 1e-3
        dense[0].weight[:8] -= dense[0].weight[:8].mean(0)
        dense[0].bias[:8] -= dense[0].bias[:8].mean()
    model, summary = pruned(dense, [torch.randn(400, 8)], embedding=True, importance="l2")
    assert summary.widths["0"] == (16, 8) and error_of(model, dense, torch.randn(99, 8)) < 0.02
