"""`quantize_rnn`, and how precisions are chosen."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import mylib
from mylib.lstm import recorder
from tests.helpers import assert_same_bits, in_int8
from tests.lstm.common import Tagger, Unrolled, loud_feature, raised, sqnr


def test_only_the_matrix_that_needs_it_is_raised(real_device):
    source, x = loud_feature(num_layers=2)
    source, x = source.to(real_device), x.to(real_device)
    assert sqnr(in_int8(source)(x)[0], source(x)[0]) < 25
    module = mylib.quantize_rnn(source, iter(x.split(2, 1)))
    assert raised(module) == {"weight_ih_l0"}
    assert module.report()["sqnr"] == pytest.approx(sqnr(module(x)[0], source(x)[0]), abs=0.1)
    assert module.report()["sqnr"] >= 30


def test_a_higher_target_raises_more():
    source, x = loud_feature(num_layers=2)
    counts = []
    for target in (0, 30, 56):
        module = mylib.quantize_rnn(source, [x], mylib.QConfig(target))
        assert sqnr(module(x)[0], source(x)[0]) >= target
        counts.append(len(raised(module)))
    assert 0 == counts[0] < counts[1] < counts[2] < 4


def test_a_target_out_of_reach_warns():
    source, x = loud_feature()
    with pytest.warns(UserWarning, match="cannot reach target_sqnr=200"):
        module = mylib.quantize_rnn(source, [x], mylib.QConfig(200))
    assert sqnr(module(x)[0], source(x)[0]) > 100


class Several(nn.Module):
    def __init__(self, loud):
        super().__init__()
        self.loud, self.again, self.listed = loud, loud, [loud]
        self.norm = nn.BatchNorm1d(6)
        self.rest = nn.ModuleDict({"ours": mylib.LSTM(32, 8), "cell": nn.LSTMCell(8, 8)})

    def forward(self, x, gain=1.0):
        y = self.norm(self.again(x.to(self.loud.weight_ih_l0.device))[0]) * gain
        return self.rest["cell"](input=self.rest["ours"](y)[0][-1])[0]


def test_every_lstm_of_a_model_and_every_kind_of_input():
    loud, x = loud_feature()
    model = Several(loud).train()
    before = copy.deepcopy(model.state_dict())
    result = mylib.quantize_rnn(model, [x, (x, 2.0), [x], {"x": x, "gain": 0.5}])
    assert result.loud is result.again is result.listed[0]
    assert [raised(m) for m in (result.loud, *result.rest.values())] == [
        {"weight_ih_l0"},
        set(),
        set(),
    ]
    assert all(m.report()["sqnr"] > 30 for m in (result.loud, *result.rest.values()))
    assert model.loud is loud and all(m.training for m in (*model.modules(), *result.modules()))
    assert_same_bits(list(model.state_dict().values()), list(before.values()))
    assert_same_bits(result.norm.running_mean, before["norm.running_mean"])
    assert sqnr(result.eval()(x), model.eval()(x)) > 30


def test_packed_calibration_data():
    source, x = loud_feature(bidirectional=True)
    packed = pack_sequence([x[:5, 0], x[:, 1]], enforce_sorted=False)
    state = (torch.randn(2, 2, 32), torch.randn(2, 2, 32))
    module = mylib.quantize_rnn(source, [packed, (packed, state)])
    assert raised(module) == {"weight_ih_l0", "weight_ih_l0_reverse"}


def test_a_stream_is_measured_as_a_whole():
    cell, x = loud_feature(nn.LSTMCell)
    model = Unrolled(cell)
    result = mylib.quantize_rnn(model, [x], mylib.QConfig(0))
    assert result.cell.report()["sqnr"] == pytest.approx(sqnr(result(x), model(x)), abs=0.01)


def integrating_lstm():
    """It forgets slowly, so that errors build up along a stream."""
    source, x = loud_feature(num_layers=2)
    for layer in range(2):
        getattr(source, f"bias_ih_l{layer}").data[32:64] = 4
    return source, torch.cat([x, x.flip(1), x.flip(0)])


def streamed(module, x, reset):
    """The calls and the outputs. Half way, `reset` starts the first sample anew."""
    calls, outputs, state = [], [], (torch.zeros(2, x.shape[1], 32),) * 2
    for step, frame in enumerate(x.split(1)):
        if reset and step == len(x) // 2:
            state = tuple(part.index_fill(1, torch.tensor(0), 0) for part in state)
        calls.append((frame, state))
        output, state = module(frame, state)
        outputs.append(output)
    return calls, torch.cat(outputs)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("log", ["in order", "rounded", "two in turns", "with a reset"])
@torch.no_grad()
def test_logged_frames_are_measured_as_the_stream(log):
    (source, x), reset = integrating_lstm(), log == "with a reset"
    calls, expected = streamed(source, x, reset)
    if log == "rounded":
        calls = [(frame, tuple(p.bfloat16().float() for p in state)) for frame, state in calls]
    elif log == "two in turns":
        halves = [streamed(source, half, reset)[0] for half in x.chunk(2, 1)]
        calls = [call for pair in zip(*halves, strict=True) for call in pair]
    for target in (0, 30):
        module = mylib.quantize_rnn(source, calls, mylib.QConfig(target))
        reached = sqnr(streamed(module, x, reset)[1], expected)
        assert module.report()["sqnr"] == pytest.approx(reached, abs=0.05)
        assert reached >= target


@torch.no_grad()
def test_frames_that_form_no_stream_warn():
    source, x = integrating_lstm()
    with pytest.warns(UserWarning, match="no earlier call ended in"):
        mylib.quantize_rnn(source, streamed(source, x, False)[0][::-3])


@pytest.mark.parametrize("ours", [mylib.LSTM, mylib.LSTMCell])
def test_an_observed_module_is_float_and_converts_by_what_it_saw(ours):
    source, x = loud_feature(ours._FLOAT_MODULE)
    quantized = mylib.QuantizedLSTM if ours is mylib.LSTM else mylib.QuantizedLSTMCell
    observed, x = ours.from_float(source), x[0]
    assert_same_bits(quantized.from_observed(observed)(x)[0], in_int8(source)(x)[0])
    assert sqnr(observed(x)[0], source(x)[0]) > 100
    x.zero_()
    assert len(raised(quantized.from_observed(observed))) == 1
    assert len(raised(in_int8(observed))) == 1
    with pytest.raises(TypeError, match="got GRU"):
        quantized.from_observed(nn.GRU(2, 3))


def test_the_qconfig_argument_wins():
    source, x = loud_feature()
    source.qconfig = mylib.QConfig(0)
    for qconfig, count in ((None, 0), (mylib.QConfig(), 1)):
        observed = mylib.LSTM.from_float(source, qconfig)
        observed(x)
        assert len(raised(mylib.QuantizedLSTM.from_observed(observed))) == count
        assert len(raised(mylib.quantize_rnn(source, [x], qconfig))) == count


def test_recorded_inputs_are_bounded_and_spread_out(monkeypatch):
    monkeypatch.setattr(recorder, "MOST_BYTES", 10_000)
    observed = mylib.LSTM.from_float(nn.LSTM(1, 2).eval())
    for number in range(200):
        observed(torch.full((100, 1), float(number)))
    kept = [int(each.chunks[0].max()) for each in observed._recorder.recordings]
    assert 5 <= len(kept) <= 11 and kept[0] == 0 and kept[-1] > 150
    observed, state = mylib.LSTM.from_float(nn.LSTM(1, 2).eval()), None
    for _ in range(50):
        state = observed(torch.ones(100, 1), state)[1]
    assert [each.bytes() < 11_000 for each in observed._recorder.recordings] == [True]


def test_progress_shows_only_when_it_takes_long(monkeypatch, capsys):
    source, x = loud_feature()
    for seconds in (1e9, 0):
        monkeypatch.setattr("mylib._model.progress._QUIET_SECONDS", seconds)
        mylib.quantize_rnn(Tagger(source), [x])
        assert ("calibrating 'lstm', 2 of 9, " in capsys.readouterr().err) == (seconds == 0)


def test_an_lstm_that_the_data_never_reaches_warns():
    model = Tagger(nn.LSTM(2, 3))
    model.spare = nn.LSTM(2, 3)
    with pytest.warns(UserWarning, match="never reach 'spare'"):
        assert mylib.quantize_rnn(model, [torch.ones(4, 2)]).spare.report()["sqnr"] is None


class Doubled(nn.LSTM):
    def forward(self, x):
        return 2 * super().forward(x)[0]


def with_nan_weight():
    module = nn.LSTM(2, 3)
    module.weight_hh_l0.data[0, 0] = torch.nan
    return nn.Sequential(module)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda: (nn.Linear(2, 3),), ValueError, "Linear holds no float LSTM"),
        (lambda: (nn.LSTM(2, 3).state_dict(),), TypeError, "nn.Module"),
        (lambda: (nn.LSTM(2, 3), torch.ones(4, 1, 2)), TypeError, r"such as \[x\]"),
        (lambda: (nn.LSTM(2, 3), []), ValueError, "calibration is empty"),
        (lambda: (nn.LSTM(2, 3), [torch.full((4, 2), torch.nan)]), ValueError, "NaN"),
        (lambda: (nn.LSTM(2, 3), [torch.tensor([[torch.inf, 0]])]), ValueError, "infinity"),
        (lambda: (nn.LSTM(2, 3), None, 30), TypeError, "qconfig"),
        (lambda: (Doubled(2, 3),), TypeError, "Doubled, whose own forward"),
        (lambda: (with_nan_weight(),), ValueError, "weight_hh_l0 of '0' holds NaN"),
        (lambda: (nn.LSTM(32769, 1),), ValueError, "32769 columns.*32768"),
        (lambda: (mylib.QConfig("30"),), TypeError, "target_sqnr"),
        (lambda: (mylib.QConfig(torch.nan),), ValueError, "target_sqnr"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        mylib.quantize_rnn(*call())
