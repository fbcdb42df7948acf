"""Hidden units of recurrent layers."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import mylib
from tests.pruning.models import Net, outputs, prune_and_check

READOUTS = {
    "all steps": lambda output, hidden: output,
    "last step": lambda output, hidden: output[-1],
    "indexed step": lambda output, hidden: output[torch.tensor([4, 2]), torch.tensor([0, 1])],
    "last state": lambda output, hidden: hidden[-1],
    "mean state": lambda output, hidden: hidden.mean(0),
}


def sequence(batch=2):
    return torch.randn(5, batch, 8)


def tagger(rnn, width, readout="all steps"):
    def forward(m, x):
        output, state = m.rnn(x)
        return m.head(READOUTS[readout](output, state[0] if isinstance(state, tuple) else state))

    return Net(forward, rnn=rnn, head=nn.Linear(width, 3)).eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 3, "dropout": 0.5},
        {"bidirectional": True, "batch_first": True},
        {"num_layers": 2, "bidirectional": True, "bias": False},
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.slow
def test_hidden_size_halves(kind, options):
    directions = 1 + options.get("bidirectional", False)
    model = tagger(kind(8, 16, **options), 16 * directions)
    prune_and_check(model, sequence)
    assert (model.rnn.hidden_size, model.head.in_features) == (8, 8 * directions)
    kind(8, 8, **options).load_state_dict(model.rnn.state_dict())


@pytest.mark.parametrize("readout", READOUTS)
@pytest.mark.slow
def test_ways_of_reading_the_result(readout):
    model = tagger(nn.LSTM(8, 16, 2), 16, readout)
    assert prune_and_check(model, sequence).widths["rnn"] == (16, 8)


@pytest.mark.parametrize("readout", ["all steps", "last state"])
def test_each_layer_drops_its_own_weakest_units_from_all_gates(readout):
    model = tagger(nn.LSTM(8, 16, 2), 16, readout)
    strong = [torch.arange(16) % 2 == 0, torch.arange(16) < 8]
    with torch.no_grad():
        for name, parameter in model.rnn.named_parameters():
            parameter[~strong[int(name[-1])].repeat(4)] *= 0.01
    dense = copy.deepcopy(model.rnn)
    mylib.prune(model, sequence(), 0.5, importance="l2")
    assert torch.equal(model.rnn.weight_ih_l0, dense.weight_ih_l0[strong[0].repeat(4)])
    assert torch.equal(
        model.rnn.weight_ih_l1, dense.weight_ih_l1[strong[1].repeat(4)][:, strong[0]]
    )


def test_projection_keeps_its_size():
    model = tagger(nn.LSTM(8, 16, 2, proj_size=4), 4)
    prune_and_check(model, sequence)
    assert (model.rnn.hidden_size, model.rnn.weight_hr_l1.shape) == (8, (4, 8))


def test_hidden_size_stays_above_the_projection():
    model = tagger(nn.LSTM(8, 16, proj_size=12), 12)
    prune_and_check(model, sequence)
    assert model.rnn.hidden_size == 13


def test_encoder_state_feeds_a_decoder():
    def forward(m, x):
        return m.head(m.decoder(x, m.encoder(m.embed(x))[1])[0])

    rnns = {"encoder": nn.LSTM(6, 16, 2), "decoder": nn.LSTM(8, 16, 2)}
    model = Net(forward, embed=nn.Linear(8, 6), **rnns, head=nn.Linear(16, 3))
    prune_and_check(model, sequence)
    assert (model.encoder.input_size, model.encoder.hidden_size) == (3, 8)
    assert model.decoder.hidden_size == 8


@pytest.mark.parametrize(("size", "width"), [(lambda m: m.rnn.hidden_size, 8), (lambda m: 16, 16)])
def test_a_zero_state_made_by_the_model(size, width):
    def forward(m, x):
        state = torch.zeros(2, x.size(1), size(m)).to(x.device)
        return m.head(m.rnn(x, (state, state))[0])

    model = Net(forward, rnn=nn.LSTM(8, 16, 2), head=nn.Linear(16, 3))
    assert prune_and_check(model, sequence).widths["rnn"] == (16, width)


def test_a_state_that_the_caller_passes_stays_whole():
    model = Net(lambda m, x, h: m.head(m.rnn(x, h)[0]), rnn=nn.GRU(8, 16), head=nn.Linear(16, 3))
    summary = prune_and_check(model, lambda n: (sequence(n), torch.randn(1, n, 16)))
    assert "input" in summary.left_whole["rnn"]


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
@pytest.mark.slow
def test_cells_in_a_loop(kind):
    def forward(m, x):
        state = None
        for step in x:
            state = m.cell(step, state)
        return m.head(state[0] if isinstance(state, tuple) else state)

    model = Net(forward, cell=kind(8, 16), head=nn.Linear(16, 3))
    prune_and_check(model, sequence)
    assert model.cell.hidden_size == 8


def packed_tagger(rnn, batch_first):
    def forward(m, x, lengths):
        x = m.embed(x.transpose(0, 1) if batch_first else x)
        output, state = m.rnn(pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False))
        hidden = state[0] if isinstance(state, tuple) else state
        padded, _ = pad_packed_sequence(output, batch_first)
        return m.head(padded), m.head(torch.cat([hidden[-2], hidden[-1]], 1))

    return Net(forward, embed=nn.Linear(8, 8), rnn=rnn, head=nn.Linear(32, 3))


def ragged(batch):
    return sequence(batch), torch.tensor([2, 4, 3][:batch])


@pytest.mark.parametrize(("kind", "batch_first"), [(nn.LSTM, True), (nn.GRU, False)])
def test_packed_sequences(kind, batch_first):
    model = packed_tagger(kind(8, 16, 2, bidirectional=True), batch_first)
    prune_and_check(model, ragged)
    assert (model.rnn.input_size, model.rnn.hidden_size) == (4, 8)


def test_a_masked_lstm_trains_and_copies():
    model, x = tagger(nn.LSTM(8, 16), 16), sequence()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    pruner = mylib.ChannelPruner(model, x)
    for act in (lambda: pruner.step(0.5), lambda: pruner.shrink(optimizer)):
        act()
        before = model.rnn.weight_hh_l0.detach().clone()
        for _ in range(2):
            model(x).square().sum().backward()
            optimizer.step()
        assert not torch.equal(model.rnn.weight_hh_l0, before)
        assert torch.equal(*outputs(copy.deepcopy(model), x), *outputs(model, x))
    assert not model.rnn._forward_hooks
