"""Hidden units of mylib's LSTM and GRU."""

import copy

import pytest
import torch
from torch import nn

import mylib
from mylib import lstm
from tests.helpers import in_int8
from tests.pruning.models import Net, assert_same_outputs, outputs, prune_and_check
from tests.pruning.test_recurrent import READOUTS, packed_tagger, ragged, sequence, tagger

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("split_gates", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 3, "dropout": 0.5},
        {"num_layers": 2, "bidirectional": True, "batch_first": True, "bias": False},
        {"num_layers": 2, "proj_size": 4},
    ],
    ids=str,
)
def test_hidden_size_halves(options, split_gates):
    width = options.get("proj_size", 16) * (1 + options.get("bidirectional", False))
    model = tagger(lstm.LSTM(8, 16, split_gates=split_gates, **options), width)
    summary = prune_and_check(model, sequence)
    assert summary.widths["rnn"] == (16, 8)
    fresh = lstm.LSTM(8, 8, split_gates=split_gates, **options)
    assert repr(model.rnn) == repr(fresh)
    x = sequence()
    assert_same_outputs(outputs(model.rnn.to_float(), x), outputs(model.rnn, x))


@pytest.mark.parametrize("readout", READOUTS)
def test_it_keeps_the_same_units_as_torchs(readout):
    ours = tagger(lstm.LSTM(8, 16, 2, split_gates=True), 16, readout)
    theirs, x = copy.deepcopy(ours), sequence()
    theirs.rnn = ours.rnn.to_float()
    for model in (ours, theirs):
        mylib.prune(model, x, 0.5, importance="l2")
    assert ours.rnn.hidden_size == 8
    assert_same_outputs(outputs(ours, x), outputs(theirs, x))


def test_its_input_follows_the_layer_before():
    def forward(m, x):
        return m.head(m.cell(m.rnn(m.embed(x))[0][-1])[0])

    parts = {"rnn": lstm.LSTM(12, 16, bidirectional=True), "cell": lstm.LSTMCell(32, 20)}
    model = Net(forward, embed=nn.Linear(8, 12), **parts, head=nn.Linear(20, 3))
    prune_and_check(model, sequence)
    assert (model.rnn.input_size, model.cell.input_size, model.cell.hidden_size) == (6, 16, 10)


@pytest.mark.parametrize("split_gates", [False, True])
def test_a_watched_cell_is_cut_through_its_blocks(split_gates):
    model = tagger(lstm.LSTM(8, 16, 2, split_gates=split_gates), 16)
    model.rnn.layers[0].layer_fw.cell.input_gate.register_forward_hook(lambda *_: None)
    prune_and_check(model, sequence)
    assert model.rnn.hidden_size == 8


def test_packed_sequences():
    model = packed_tagger(lstm.LSTM(8, 16, 2, bidirectional=True), batch_first=True)
    prune_and_check(model, ragged)
    assert (model.rnn.input_size, model.rnn.hidden_size) == (4, 8)


def test_prune_then_quantize():
    model, x = tagger(nn.LSTM(8, 16), 16), sequence()
    mylib.prune(model, x, 0.5, importance="l2")
    assert_same_outputs(outputs(in_int8(model), x), outputs(model, x), 0.05)


@pytest.mark.parametrize("convert", [in_int8, lambda source: lstm.LSTM.from_float(source.train())])
def test_an_int8_lstm_stays_whole(convert):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 8), tagger(convert(nn.LSTM(8, 16)), 16))
    with pytest.warns(UserWarning, match="'2.rnn' stays whole, since it is .*: prune"):
        summary = prune_and_check(model.eval(), sequence)
    assert summary.widths["0"] == (16, 8)
    assert "lstm_layer_int8" in summary.left_whole["1"]


def test_an_observed_lstm_is_refused():
    model = tagger(lstm.LSTM.from_float(nn.LSTM(8, 16).eval()), 16)
    with pytest.raises(ValueError, match="'rnn' is an observed LSTM"):
        mylib.prune(model, sequence(), 0.5, importance="l2")


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_an_observed_gru_is_refused(kind):
    model = nn.Sequential(getattr(lstm, kind).from_float(getattr(nn, kind)(8, 16).eval()))
    with pytest.raises(ValueError, match="'0' is an observed GRU"):
        mylib.prune(model, torch.randn(2, 8), 0.5, importance="l2")


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_quantization_aware_layer_says_how_to_have_it_cut(kind):
    model = tagger(getattr(lstm, kind).from_float(getattr(nn, kind)(8, 16).train()), 16)
    with pytest.warns(UserWarning, match="'rnn' stays whole, since it is quantization-aware"):
        summary = prune_and_check(model, sequence)
    assert "prune before from_float" in summary.left_whole["rnn"] and model.rnn.hidden_size == 16
    model.rnn = model.rnn.to_float()
    assert prune_and_check(model, sequence).widths["rnn"] == (16, 8)


@pytest.mark.parametrize("readout", READOUTS)
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_gru_keeps_the_same_units_as_torchs(bidirectional, readout):
    width = 32 if bidirectional and "step" in readout else 16
    ours = tagger(lstm.GRU(8, 16, 2, bidirectional=bidirectional), width, readout)
    theirs, x = copy.deepcopy(ours), sequence()
    theirs.rnn = ours.rnn.to_float()
    assert (
        prune_and_check(ours, sequence).widths
        == mylib.prune(theirs, x, 0.5, round_to=1, importance="l2").summary.widths
    )
    assert ours.rnn.hidden_size == 8
    assert_same_outputs(outputs(ours, x), outputs(theirs, x))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_gru_s_state_feeds_others(bidirectional):
    def forward(m, x):
        y, h = m.decoder(x, m.encoder(m.embed(x))[1])
        return m.head(m.cell(y[-1], m.start(x[0]))) + m.last(h[0])

    def model(package):
        torch.manual_seed(0)
        layers = [package.GRU(size, 16, 2, bidirectional=bidirectional) for size in (12, 8)]
        cell = package.GRUCell(16 << bidirectional, 20)
        linears = {"embed": (8, 12), "start": (8, 20), "head": (20, 3), "last": (16, 3)}
        rest = {name: nn.Linear(*sizes) for name, sizes in linears.items()}
        return Net(forward, encoder=layers[0], decoder=layers[1], cell=cell, **rest).eval()

    ours, theirs, x = model(lstm), model(nn), sequence()
    assert (
        prune_and_check(ours, sequence).widths
        == mylib.prune(theirs, x, 0.5, round_to=1, importance="l2").summary.widths
    )
    assert (ours.encoder.input_size, ours.decoder.hidden_size, ours.cell.hidden_size) == (6, 8, 10)
    # torch's layers hand on their states in one tensor, and so all keep the same units.
    theirs.load_state_dict(ours.state_dict())
    assert_same_outputs(outputs(ours, x), outputs(theirs, x))


def test_a_gru_with_packed_sequences():
    model = packed_tagger(lstm.GRU(8, 16, 2, bidirectional=True), batch_first=True)
    prune_and_check(model, ragged)
    assert (model.rnn.input_size, model.rnn.hidden_size) == (4, 8)
