"""`quantize`, and the check that calibration makes of its own result."""

import copy
import math
import re
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.data import DataLoader, TensorDataset

import mylib
from tests.quantization.networks import Residual, distance, tied, with_statistics


def size(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


def perceptron(*widths):
    layers = [each for pair in zip(widths, widths[1:]) for each in (nn.Linear(*pair), nn.ReLU())]  # noqa: B905, RUF007
    return nn.Sequential(*layers[:-1]).eval()


def with_an_outlier():
    """The third layer gets one huge input that it hardly uses, as transformers' layers do."""
    model = perceptron(64, 256, 256, 256, 64)
    model[2].bias.data[0], model[4].weight.data[:, 0] = 100, 0
    return model, torch.randn(256, 64)


def test_it_is_the_three_calls_and_leaves_the_model_alone():
    model, x = with_statistics(Residual()).train(), torch.randn(16, 3, 12, 12)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    small = mylib.quantize(model, iter(x.split(4)), ignore="side")
    assert torch.equal(torch.get_rng_state(), state) and model.training
    aware = mylib.calibrate(mylib.prepare_qat(model, x, ignore="side"), [x])
    torch.testing.assert_close(small.state_dict(), mylib.convert_qat(aware).state_dict())
    for tensor in small.state_dict().values():
        tensor.zero_()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_only_the_harmful_input_stays_in_float(capsys):
    model, x = with_an_outlier()
    new = torch.randn_like(x)
    assert distance(mylib.quantize(model, [x], max_error=math.inf)(new), model(new)) > 0.2
    assert "float activations" not in capsys.readouterr().out
    assert (error := distance(mylib.quantize(model, [x])(new), model(new))) < 0.04
    printed = capsys.readouterr().out
    assert "float activations, for accuracy: '4'\n" in printed and "on 64 held-out" in printed
    assert float(re.search(r"error (\S+)", printed)[1]) == pytest.approx(error, rel=0.3)


def test_a_model_with_no_backward_pass_is_mended_too():
    model, x = with_an_outlier()
    model.register_forward_hook(lambda module, args, y: y.detach())
    assert distance(mylib.quantize(model, [x])(x), model(x)) < 0.12


def test_a_bound_that_is_out_of_reach_is_reported(capsys):
    model, x = with_an_outlier()
    assert size(mylib.quantize(model, [x], max_error=1e-5)) < 0.3 * size(model)
    assert "above max_error=1e-05" in capsys.readouterr().out


def test_the_error_is_measured_on_samples_that_were_not_fitted(capsys):
    model, x = nn.Sequential(nn.Conv1d(1, 8, 3)), torch.randn(16, 1, 50)
    x[3::4] *= 30
    small = mylib.quantize(model, [x], max_error=math.inf)
    assert float(re.search(r"error (\S+)", capsys.readouterr().out)[1]) > 0.5
    assert distance(small(x), model(x)) < 0.05


def test_the_result_does_not_depend_on_the_batches():
    model = nn.Sequential(nn.Conv1d(1, 16, 9), nn.ReLU(), nn.Conv1d(16, 1, 9)).eval()
    clips = torch.randn(64, 1, 400) * torch.logspace(-1, 1, 64)[torch.randperm(64), None, None]
    states = [mylib.quantize(model, clips.split(count)).state_dict() for count in (1, 5, 64)]
    torch.testing.assert_close(states[:2], states[1:], rtol=0, atol=0)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv1d(8, 32, 1), nn.Linear(32, 8)

    def forward(self, x, attention_mask=None):
        return self.linear(self.convolution(x.mT).mT)


@pytest.mark.parametrize("bits", [8, 4])
def test_padding_is_left_out(bits):
    model, x = Masked(), torch.randn(8, 20, 8)
    padded, mask = torch.cat([x, 100 + x], 1), (torch.arange(40) < 20).expand(8, -1)
    plain, masked = (mylib.quantize(model, [each], bits) for each in (x, (padded, mask)))
    assert distance(masked(x), plain(x)) < 1e-3


@pytest.mark.parametrize("bits", [8, 4])
def test_a_token_depends_on_no_other(bits):
    model, x = perceptron(64, 128, 8), torch.randn(4, 16, 64)
    small = mylib.quantize(model, [x], bits, max_error=math.inf)
    louder = torch.cat([x[:1, :4], 100 * x[:1, 4:]], 1)
    torch.testing.assert_close(small(louder)[0, :4], small(x)[0, :4])


@pytest.mark.parametrize(
    ("data", "error", "text"),
    [
        (lambda x: [x[:0]], ValueError, "empty"),
        (lambda x: [0 * x], ValueError, "all zeros"),
        (lambda x: [x, x / 0 * 0], ValueError, "batch 2 gives NaN"),
        (lambda x: [x * 3e38], ValueError, "NaN or infinity at"),
        (lambda x: [x.numpy()], TypeError, "holds no tensor"),
        (lambda x: [x[:, :2]], RuntimeError, "channels"),
    ],
)
def test_unusable_data_is_refused_and_the_old_state_stays(data, error, text):
    x = torch.randn(8, 3, 8, 8)
    aware = mylib.calibrate(mylib.prepare_qat(Residual(), x, 4), [x], max_error=0.01)
    before, expected = copy.deepcopy(aware.state_dict()), copy.deepcopy(aware).eval()(x)
    with pytest.raises(error, match=text):
        mylib.calibrate(aware, data(x))
    torch.testing.assert_close(aware.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in aware.modules())
    assert torch.equal(aware.eval()(x), expected)


@pytest.mark.parametrize("value", [0, -1, math.nan, "small"])
def test_a_bad_bound_is_named(value):
    with pytest.raises((ValueError, TypeError), match="max_error"):
        mylib.quantize(nn.Linear(2, 2), [torch.ones(1, 2)], max_error=value)


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv1d(16, 32, 5),
        lambda: nn.Conv1d(16, 32, 5, groups=4, padding="same"),
        lambda: nn.ConvTranspose1d(16, 32, 6, 2),
        lambda: nn.Linear(70, 32),
    ],
)
def test_few_bits_are_rounded_with_compensation(layer):
    model = layer()
    seen, new = torch.randn(2, 200, 16, 70).cumsum(-1).cumsum(-2)
    nearest = mylib.convert_qat(mylib.prepare_qat(model, seen, 4, None))
    small = mylib.quantize(model, [seen], 4, None)
    assert small.levels.dtype == torch.uint8
    assert distance(small(new), model(new)) < 0.6 * distance(nearest(new), model(new))


def test_at_four_bits_only_the_head_and_a_few_layers_are_raised():
    model, x = perceptron(*[64] * 21), torch.randn(256, 64)
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    raised = [layer.levels.dtype == torch.int8 for layer in mylib.quantize(model, [x], 4)[::2]]
    assert raised[-1] and sum(raised) <= 3
    small = mylib.quantize(model, [x], 4, max_error=0.05)
    assert small[0].scale.shape[1] in (1, 2) and distance(small(x), model(x)) < 0.06


@pytest.mark.parametrize("bits", [8, 4])
def test_a_tied_weight_is_stored_once(bits):
    model, ids = tied(2000, 128), torch.randint(2000, (4, 8))
    small = mylib.quantize(model, [ids], bits)
    assert size(small) < 0.3 * 4 * sum(parameter.numel() for parameter in model.parameters())
    assert distance(small.double()(ids), model(ids)) < (0.03 if bits == 8 else 0.3)


def test_a_vocoder_of_weight_normed_and_transposed_convolutions_shrinks():
    layers = nn.Conv1d(80, 128, 7), nn.ConvTranspose1d(128, 64, 16, 8), nn.Conv1d(64, 64, 3)
    model = nn.Sequential(*(nn.Sequential(weight_norm(each), nn.LeakyReLU()) for each in layers))
    x = torch.randn(4, 80, 20)
    aware = mylib.calibrate(mylib.prepare_qat(model, x), [x])
    small = mylib.convert_qat(aware)
    assert size(small) < 0.3 * size(model) and distance(small(x), model(x)) < 0.05
    assert small[1][0](torch.ones(1, 128, 2), output_size=[27]).shape == (1, 64, 27)
    aware(x).sum().backward()
    assert all(parameter.grad.any() for parameter in aware.parameters())


def test_layers_under_accelerate_s_hooks_are_quantized():
    hooks, model = pytest.importorskip("accelerate.hooks"), perceptron(256, 256, 256)
    hooks.attach_align_device_hook(model, execution_device="cpu")
    small = mylib.quantize(model, [x := torch.randn(16, 256)])
    assert size(small) < 0.3 * size(model) and 0 < distance(small(x), model(x)) < 0.03


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru, self.head = nn.LSTM(8, 32), nn.GRU(32, 32), nn.Linear(32, 5)

    def forward(self, x, scale=1):
        return self.head(self.gru(self.lstm(x)[0])[0]) * scale


def test_recurrent_layers_are_included():
    model, batches = Tagger(), torch.randn(4, 12, 3, 8).unbind()
    small = mylib.quantize(model, batches)
    assert (type(small.lstm), type(small.gru)) == (mylib.QuantizedLSTM, mylib.QuantizedGRU)
    assert small.head.levels.dtype == torch.int8
    assert distance(small(batches[0]), model(batches[0])) < 0.05
    assert type(mylib.quantize(model.gru, [torch.randn(5, 2, 32)])) is mylib.QuantizedGRU


@pytest.mark.parametrize("ignore", [nn.GRU, "g*", ["gr?"]], ids=str)
def test_every_family_takes_a_labelled_loader_and_patterns(ignore):
    model, x = Tagger().eval(), torch.randn(16, 3, 8)
    loader = DataLoader(TensorDataset(x, torch.arange(16)), 4)
    for call in (mylib.quantize, mylib.quantize_rnn):
        small = call(model, loader, ignore=ignore)
        assert type(small.gru) is nn.GRU and torch.equal(
            small(x), call(model, x.split(4), ignore=ignore)(x)
        )
    mylib.prune(model, x, 0.5, calibration=loader, ignore=ignore, round_to=1)
    assert (model.lstm.hidden_size, model.gru.hidden_size) == (16, 32)


def test_a_loader_s_dicts_lose_what_the_model_does_not_take():
    model, x = perceptron(8, 8), torch.randn(8, 8)
    small = mylib.quantize(model, DataLoader([{"input": each, "label": 1} for each in x], 4))
    assert torch.equal(small(x), mylib.quantize(model, [x])(x))


def test_integers_stay_only_where_they_are_faster(capsys):
    def network(activation):
        blocks = [(nn.Conv2d(64, 64, 1), activation()) for _ in range(4)]
        return nn.Sequential(*(each for block in blocks for each in block))

    x = torch.randn(4, 64, 56, 56)
    for activation, bound, is_slow in (
        (nn.ReLU, None, 0),
        (nn.SiLU, None, 1),
        (nn.SiLU, math.inf, 0),
    ):
        mylib.quantize(network(activation), [x], max_error=bound)
        assert ("would be slower" in capsys.readouterr().out) == is_slow


@pytest.mark.slow
@torch.no_grad()
def test_a_pretrained_translator_still_translates():
    transformers, name = pytest.importorskip("transformers"), "google/flan-t5-small"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).eval()
    texts = ["The team scored twice in the last ten minutes.", "Scientists found a frog in Peru."]
    texts = [f"translate English to German: {text}" for text in texts]
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="pt"
    )
    wanted = model.generate(**batch, max_new_tokens=12)
    small = mylib.quantize(model, [{**batch, "decoder_input_ids": wanted}])
    assert torch.equal(small.generate(**batch, max_new_tokens=12)[:, :3], wanted[:, :3])


@pytest.mark.slow
@torch.no_grad()
def test_a_pretrained_waveform_encoder_keeps_its_features():
    auto = pytest.importorskip("transformers").AutoModel
    model, t = (
        auto.from_pretrained("facebook/wav2vec2-base-960h").feature_extractor,
        torch.arange(16000) / 16000,
    )
    voices = [
        sum(torch.sin(6.283 * k * (pitch * t + 20 * t * t)) / k for k in range(1, 25))
        for pitch in (110, 140)
    ]
    seen, new = (
        torch.stack(voices) * torch.sin(9 * t).clamp(min=0) ** 2 + 0.01 * torch.randn(2, 16000)
    ).split(1)
    assert distance(mylib.quantize(model, [seen])(new), model.eval()(new)) < 0.2


@pytest.mark.slow
@torch.no_grad()
def test_convolutions_in_a_loop_are_quantized_for_any_number_of_turns():
    model = pytest.importorskip("torchvision").models.optical_flow.raft_small().eval()
    pair = torch.rand(2, 1, 3, 128, 128).unbind()
    small = mylib.quantize(model, [(*pair, 2)])
    assert size(small) < 0.35 * size(model)
    assert distance(small(*pair, 3)[-1], model(*pair, 3)[-1]) < 0.15


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


@pytest.mark.parametrize("kind", [nn.Embedding, Scaled])
def test_a_layer_that_only_holds_another_s_weight_is_stored_with_it(kind):
    model, ids = tied(2000, 128), torch.randint(2000, (4, 8))
    model[2].shared = kind(2000, 128)
    model[2].shared.weight = model[0].weight
    assert size(mylib.quantize(model, [ids])) < 1.3 * (2000 + 128) * 128


def test_no_activation_outlives_its_use():
    model, alive, most = perceptron(*[16] * 13), [], [0]

    def note(module, args, y):
        alive.append(weakref.ref(y))
        most[0] = max(most[0], sum(each() is not None for each in alive))

    for layer in model:
        layer.register_forward_hook(note)
    mylib.quantize(model, [torch.randn(8, 16)], max_error=1e-3)
    assert 0 < most[0] < 8
