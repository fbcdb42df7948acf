"""prepare_qat, calibrate and convert_qat."""

import copy
import io
import math
import types

import pytest
import torch
from torch import distributed, nn
from torch.nn.utils.parametrize import register_parametrization

import mylib
from tests.quantization.networks import Flat, Residual, Unusual, distance, prepared, with_statistics
from tests.ranks import on_two_ranks

networks = pytest.mark.parametrize("network", [Residual, Flat, Unusual])
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")


@networks
@pytest.mark.parametrize(
    ("options", "allowed"),
    [({}, 0.02), ({"activation_bits": None}, 0.01), ({"weight_bits": 4, "group_size": 4}, 0.2)],
    ids=str,
)
def test_the_converted_model_is_the_trained_one_and_near_the_float_one(network, options, allowed):
    model, aware, x = prepared(network, **options)
    small = mylib.convert_qat(aware)
    assert 0 < distance(aware(x), model(x)) < allowed
    assert distance(small(x), aware(x)) < 0.005
    assert isinstance(small, network)
    assert not any(isinstance(module, nn.BatchNorm2d) for module in small.modules())
    assert not any(p.is_floating_point() and p.dim() > 2 for p in small.state_dict().values())


def test_the_source_is_unchanged_and_the_summary_says_what_was_left(capsys):
    model, x = with_statistics(Residual()).train(), torch.randn(2, 3, 8, 8)
    model.spare, model.rows = nn.Linear(2, 2), nn.GRU(2, 2)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    aware = mylib.prepare_qat(model, {"x": x, "gain": 2.0}, ignore=[model.head])
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(module._forward_hooks for module in model.modules())
    assert aware.training and type(aware.head) is nn.Linear
    assert not aware.load_state_dict(before, strict=False).unexpected_keys
    printed = capsys.readouterr().out
    for text in (
        "Convolutions: 5, sums: 1, concatenations: 1, norms to fold: 3",
        "'head': it is in ignore",
        "'spare': the example's run did not call it",
        "'rows': recurrent layers are for quantize_rnn",
    ):
        assert text in printed


@networks
def test_the_copy_is_an_ordinary_module(network):
    _, aware, x = prepared(network)
    aware.train()(x=x[:5]).square().sum().backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in aware.parameters())
    fresh = mylib.prepare_qat(network(), x[:2]).eval()
    fresh.load_state_dict(aware.eval().state_dict())
    assert torch.equal(fresh(x), aware(x))
    torch.no_grad()(aware)(x)  # weight_norm leaves a weight that torch cannot copy otherwise.
    for each in (aware, mylib.convert_qat(aware)):
        torch.save(each, file := io.BytesIO())
        for twin in (
            torch.load(io.BytesIO(file.getvalue()), weights_only=False),
            copy.deepcopy(each),
        ):
            assert torch.equal(twin(x[:3, :, :8]), each(x[:3, :, :8]))
    with torch.autocast("cpu"):
        assert distance(aware(x).float(), fresh(x).float()) < 0.05
    assert not torch.overrides.has_torch_function((x,))


def test_a_converted_checkpoint_loads_into_a_fresh_conversion():
    _, aware, x = prepared(Residual)
    small, other = mylib.convert_qat(aware), mylib.convert_qat(prepared(Residual)[1])
    other.load_state_dict(small.state_dict())
    assert torch.equal(other(x), small(x))


@pytest.mark.slow
@networks
@pytest.mark.parametrize("training", [False, True])
def test_it_compiles(network, training):
    _, aware, x = prepared(network)
    twin, results = copy.deepcopy(aware), []
    torch.compiler.reset()
    for each in (aware, torch.compile(twin, backend="aot_eager")):
        torch.manual_seed(0)
        results.append(each.train(training)(2 * x))
        results[-1].sum().backward()
    assert distance(*results) < 1e-3
    # Unusual rounds a tensor again and again, so one tie can move a later extreme by a step.
    rtol = 1e-2 if network is Unusual else 1e-3
    torch.testing.assert_close(twin.state_dict(), aware.state_dict(), rtol=rtol, atol=1e-4)
    assert distance(twin.head.weight.grad, aware.head.weight.grad) < 1e-3


@pytest.mark.slow
@networks
@torch.no_grad()
def test_a_converted_model_compiles_to_one_graph(network):
    _, aware, x = prepared(network)
    small = mylib.convert_qat(aware)
    torch.compiler.reset()
    compiled = torch.compile(small, backend="aot_eager", fullgraph=True)
    # Beyond the calibrated range, where a quantizer that was left out would not clip.
    for images in (x, 5 * x):
        assert distance(compiled(images), small(images)) < 1e-3
    assert not torch.overrides.has_torch_function((x,))


def train_on_a_rank(rank):
    torch.manual_seed(0)
    aware = mylib.prepare_qat(Residual(), torch.randn(1, 3, 8, 8))
    wrapped, optimizer = (
        nn.parallel.DistributedDataParallel(aware),
        torch.optim.SGD(aware.parameters(), 0.1),
    )
    torch.manual_seed(rank + 1)
    mylib.calibrate(wrapped, [torch.randn(8, 3, 8, 8)], max_error=[0.5, 1e-4][rank])
    distributed.all_gather_object(both := [None, None], aware.state_dict())
    torch.testing.assert_close(*both, rtol=0, atol=0)
    for _ in range(3):
        optimizer.zero_grad()
        wrapped(torch.randn(4, 3, 8, 8) * (rank + 1)).square().mean().backward()
        optimizer.step()
    own = {name: t for name, t in aware.state_dict().items() if "running" not in name}
    distributed.all_gather_object(both := [None, None], own)
    torch.testing.assert_close(*both, rtol=0, atol=0)


@pytest.mark.slow
def test_two_ranks_stay_equal(tmp_path):
    on_two_ranks(train_on_a_rank, tmp_path)


@pytest.mark.parametrize(
    "layer", [lambda: nn.Linear(64, 8), lambda: nn.Conv1d(64, 8, 1, groups=2, bias=False)]
)
def test_calibration_keeps_each_output_s_mean(layer):
    model = layer()
    x = torch.rand(50, 64, *[3][: model.weight.dim() - 2]) + 1
    aware = mylib.prepare_qat(model, x, weight_bits=3, activation_bits=None)
    mean = lambda each: each(x).transpose(0, 1).flatten(1).mean(1)  # noqa: E731
    assert (mean(aware) - mean(model)).abs().max() > 0.02
    mylib.calibrate(aware, x.split(20))
    for each in (aware, mylib.convert_qat(aware)):
        torch.testing.assert_close(mean(each), mean(model))


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)

    def forward(self, x):
        raw = self.layer(x)
        return types.SimpleNamespace(raw=raw, normed=self.norm(raw))


def test_a_norm_is_not_folded_into_a_result_that_a_plain_object_returns():
    model, aware, x = prepared(Tapped)
    actual, expected = mylib.convert_qat(aware)(x), model(x)
    assert distance(actual.raw, expected.raw) < 0.05
    assert distance(actual.normed, expected.normed) < 0.05


class OneAtATime(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        return self.b(self.a(x)).view(1, 256)


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda x: mylib.prepare_qat(OneAtATime(), x), "fails on example_inputs"),
        (lambda x: mylib.prepare_qat(nn.ReLU(), x), "holds no convolution"),
        (lambda x: mylib.prepare_qat(Flat(), x, weight_bits=9), "weight_bits"),
        (lambda x: mylib.prepare_qat(Flat(), x, group_size=0), "group_size"),
        (lambda x: mylib.prepare_qat(Flat(), x, ignore=["z"]), "ignore: 'z' is not a module"),
        (lambda x: mylib.prepare_qat(mylib.prepare_qat(Flat(), x), x), "prepared already"),
        (lambda x: mylib.convert_qat(Flat()), "prepare_qat first"),
        (lambda x: mylib.convert_qat(mylib.prepare_qat(Flat(), x)), "no ranges yet"),
        (lambda x: mylib.calibrate(Flat(), [x]), "no FakeQuantize"),
        (lambda x: mylib.calibrate(mylib.prepare_qat(Flat(), x), [x * math.nan]), "gives NaN"),
    ],
)
def test_what_cannot_be_handled_is_named(call, text):
    with pytest.raises(ValueError, match=text):
        call(torch.randn(2, 3, 8, 8))


@pytest.fixture(scope="module")
def digits():
    """Real handwriting: (images, labels) to train on, and to test on."""
    data = pytest.importorskip("sklearn.datasets").load_digits()
    x, y = torch.tensor(data.images[:, None] / 16).float(), torch.tensor(data.target)
    return (x[:1400], y[:1400]), (x[1400:], y[1400:])


def loss_after_training(model, data, steps, rate):
    (x, y), optimizer = data, torch.optim.Adam(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for batch in torch.randint(len(x), (steps, 64), generator=torch.Generator().manual_seed(0)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step(), schedule.step()
    return nn.functional.cross_entropy(model.eval()(x), y).item()


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def with_the_weight_recipe(model, x):
    for layer in (model := copy.deepcopy(model))[1::2]:
        quantizer = mylib.FakeQuantize(symmetric=True, axis=0, observer="dynamic")
        register_parametrization(layer, "weight", quantizer)
    return model


@pytest.mark.slow
@pytest.mark.parametrize("zeros", [False, True])
@pytest.mark.parametrize(
    ("network", "prepare"),
    [
        (perceptron, with_the_weight_recipe),
        (perceptron, mylib.prepare_qat),
        (lambda: Residual(1), mylib.prepare_qat),
    ],
    ids=["recipe", "perceptron", "residual"],
)
def test_eight_bits_train_as_float_does(digits, network, prepare, zeros):
    model = network()
    if zeros:
        nn.init.zeros_(list(model.children())[-1].weight)
        for name, parameter in model.named_parameters():
            if "second_norm" in name:
                nn.init.zeros_(parameter)
    aware = prepare(model, digits[0][0][:2])
    ours, plain = (loss_after_training(each, digits[0], 200, 4e-3) for each in (aware, model))
    assert plain < 0.5 and ours < 1.15 * plain


@pytest.mark.slow
def test_at_four_bits_training_beats_calibration(digits):
    model, (x, y) = Residual(1), digits[1]
    loss_after_training(model, digits[0], 200, 1e-2)
    aware = mylib.calibrate(mylib.prepare_qat(model, x, 4, 4), digits[0][0].split(200))
    calibrated = nn.functional.cross_entropy(mylib.convert_qat(aware)(digits[0][0]), digits[0][1])
    loss_after_training(aware, digits[0], 150, 2e-3)
    small = mylib.convert_qat(aware)
    assert nn.functional.cross_entropy(small(digits[0][0]), digits[0][1]) < 0.5 * calibrated
    assert (small(x).argmax(1) == y).float().mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_050", "efficientnet_b0", "densenet121", "test_vit", "test_convnext"]
)
def test_timm_s_models(name):
    model, x = pytest.importorskip("timm").create_model(name), torch.randn(4, 3, 160, 160)
    for module in model.modules():
        module.momentum = 1
    model(x)
    aware = mylib.calibrate(mylib.prepare_qat(model.eval(), x[:1]), [x])
    small, plain = mylib.convert_qat(aware), copy.deepcopy(aware)
    for module in plain.modules():
        if isinstance(module, mylib.FakeQuantize):
            module.disable_fake_quant()
    torch.testing.assert_close(plain(x), model(x))
    assert distance(small(x), model(x)) < 1.5 * distance(aware(x), model(x)) < 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "bert"])
def test_language_models(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}
    config = transformers.AutoConfig.for_model(kind, intermediate_size=96, is_decoder=True, **sizes)
    model, ids = (
        transformers.AutoModelForCausalLM.from_config(config).eval(),
        torch.randint(99, (2, 9)),
    )
    aware = mylib.prepare_qat(model, {"input_ids": ids})
    mylib.calibrate(aware, [{"input_ids": ids}]).train()(ids, labels=ids).loss.backward()
    small = mylib.convert_qat(aware)
    assert not [name for name, parameter in small.named_parameters() if parameter.dim() > 1]
    assert distance(small(ids).logits, model(ids).logits) < 0.06
    assert small.generate(ids[:1], min_new_tokens=3, max_new_tokens=3).shape == (1, 12)


@pytest.mark.slow
def test_finer_ranges_bring_a_pretrained_encoder_closer():
    transformers = pytest.importorskip("transformers")
    from examples import samples

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, batch = transformers.AutoModel.from_pretrained(name), samples.sentences(name)[0][0]

    @torch.no_grad()
    def cosine(other):
        mask = batch["attention_mask"][..., None]
        sums = [(each(**batch)[0] * mask).sum(1) for each in (model, other)]
        return nn.functional.cosine_similarity(*sums).mean().item()

    rows, groups = (cosine(mylib.prepare_qat(model, batch, 4, None, n)) for n in (-1, None))
    assert groups > max(0.95, rows + 0.02)
    aware = mylib.prepare_qat(model, batch, reduce_range=False)
    default, by_hand = cosine(aware), {}
    for size in (None, -1):
        for module in aware.modules():
            if isinstance(module, nn.Linear):
                module.input_quantizer = mylib.FakeQuantize(observer="dynamic", group_size=size)
        by_hand[size] = cosine(aware)
    assert by_hand[-1] > 0.998 and default > max(0.995, by_hand[None])
