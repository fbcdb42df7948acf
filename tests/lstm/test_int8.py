"""What the int8 modules compute."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

import mylib
from tests.helpers import assert_same_bits, in_int8
from tests.lstm.common import (
    EVERYTHING,
    FORMS,
    Unrolled,
    arguments,
    flat,
    loud_feature,
    raised,
    sqnr,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def test_a_random_lstm_keeps_44_db():
    source, x = nn.LSTM(64, 128, 2), torch.randn(100, 4, 64)
    module = in_int8(source)
    assert type(module) is mylib.QuantizedLSTM
    assert module.report()["sqnr"] is None and not raised(module)
    assert 44 <= sqnr(module(x)[0], source(x)[0]) < 60


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"bias": False, "num_layers": 3}, EVERYTHING])
def test_all_of_nn_lstm_s_options(real_device, options, form):
    source = nn.LSTM(6, 9, batch_first=form == "batch_first", **options, device=real_device)
    leaves, call = arguments(source, form, device=real_device)
    results = [flat(module(*call(*leaves))) for module in (in_int8(source), source)]
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape and sqnr(actual, expected) > 35


def test_the_output_has_the_input_s_dtype(dtype):
    source, x = nn.LSTM(6, 9, 2), torch.randn(4, 3, 6)
    module = in_int8(source)
    before = list(module.state_dict().values())
    result = module.to(dtype)(x.to(dtype))
    assert_same_bits(list(module.state_dict().values()), before)
    assert {tensor.dtype for tensor in flat(result)} == {dtype}
    assert sqnr(result[0], source(x)[0]) > 35


def test_dropout_follows_the_mode():
    module, x = in_int8(nn.LSTM(6, 9, 2, dropout=0.5)), torch.randn(4, 3, 6)
    assert not torch.equal(module(x)[0], module(x)[0])
    assert_same_bits(module.eval()(x)[0], module(x)[0])


def mixed(inputs=8, hidden=19, **options):
    source, x = loud_feature(nn.LSTM, inputs, hidden, 2, **options)
    with mylib.backend("reference"):  # The simulator would take long over the search.
        module = mylib.quantize_rnn(source, [x], mylib.QConfig(25))
    assert raised(module) and "int8" in module.report()["precisions"].values()
    return module, x


def assert_independent(module, x, cut):
    y, (h, c) = module(x)
    alone, (last_h, last_c) = module(x[:, -1])
    assert_same_bits((alone, last_h, last_c), (y[:, -1], h[:, -1], c[:, -1]))
    head, state = module(x[:cut])
    tail, state = module(x[cut:], state)
    assert_same_bits((torch.cat([head, tail]), *state), (y, h, c))


def test_same_bits_alone_and_in_chunks(device):
    module, x = mixed(proj_size=5)
    assert_independent(module.to(device), x[:3, :5].to(device), 1)


@settings(max_examples=20)
@given(st.integers(8, 80), st.integers(8, 80), st.integers(1, 19), st.integers(1, 30))
@pytest.mark.slow
def test_same_bits_for_any_sizes(inputs, hidden, cut, batch):
    torch.manual_seed(inputs)
    module, x = mixed(inputs, hidden)
    assert_independent(module, x.repeat(1, 5, 1)[:, :batch] * torch.rand(batch, 1), cut)


def test_same_bits_when_packed():
    module, x = mixed(bidirectional=True)
    sequences = [x[:length, sample] for sample, length in enumerate([3, 20, 1, 11])]
    y, (h, _) = module(pack_sequence(sequences, enforce_sorted=False))
    for sample, sequence in enumerate(sequences):
        alone, (last_h, _) = module(sequence)
        assert_same_bits(
            (pad_packed_sequence(y)[0][: len(alone), sample], h[:, sample]), (alone, last_h)
        )


def test_a_cell_gives_the_bits_of_a_layer():
    cell, x = loud_feature(nn.LSTMCell)
    layer = nn.LSTM(8, 32)
    layer.load_state_dict({f"{name}_l0": tensor for name, tensor in cell.state_dict().items()})
    stepped = mylib.quantize_rnn(Unrolled(cell), [x])
    assert type(stepped.cell) is mylib.QuantizedLSTMCell and raised(stepped.cell) == {"weight_ih"}
    expected = mylib.quantize_rnn(layer, [x])(x)[0]
    assert_same_bits((stepped(x), stepped(x[:, 2])), (expected, expected[:, 2]))


def test_quiet_and_loud_parts_have_their_own_scales():
    source, x = nn.LSTM(8, 16, 2, bidirectional=True), torch.randn(10, 2, 8)
    source.bias_ih_l0.data[48:] = -7
    x[:, 0] *= 1e-3
    actual, expected = in_int8(source)(x)[1][0], source(x)[1][0]
    assert expected[0].abs().max() < expected[1].abs().max() / 50
    assert min(map(sqnr, actual.flatten(0, 1), expected.flatten(0, 1))) > 30


@pytest.mark.parametrize("size", [0, 1e-42, 1e-20, 3e38])
def test_zero_rows_and_extreme_inputs_stay_finite(device, size):
    source = nn.LSTM(4, 5, device=device)
    source.weight_ih_l0.data[3] = source.weight_hh_l0.data[7] = 0
    x = size * torch.tensor([[1.0, -1, 0, 0.5]] * 2, device=device)
    actual = in_int8(source)(x)[0]
    assert actual.isfinite().all()
    assert size > 1 or sqnr(actual, source(x)[0]) > 40


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_sample_spoils_only_itself(device, value):
    module = in_int8(nn.LSTM(21, 5, device=device))
    x = torch.randn(3, 3, 21, device=device)
    expected = module(x)[0]
    x[1, 1, 17], expected[1:, 1] = value, torch.nan
    assert_same_bits(module(x)[0], expected)


def test_no_float_copy_and_no_stale_copy():
    module, other = (in_int8(nn.LSTM(64, 64)) for _ in range(2))
    x = torch.randn(3, 2, 64)
    module(x)
    held = [
        *module.buffers(),
        *module.parameters(),
        *filter(torch.is_tensor, vars(module).values()),
    ]
    assert sum(tensor.nbytes for tensor in held) < 1.15 * 2 * 256 * 64
    module.load_state_dict(other.state_dict())
    assert_same_bits(module(x)[0], other(x)[0])
    module.weight_hh_l0.data.neg_()
    assert not torch.equal(module(x)[0], other(x)[0])


def test_gradients_reach_the_input():
    source, x = nn.LSTM(6, 9, 2), torch.randn(4, 3, 6, requires_grad=True)
    grads = [torch.autograd.grad(m(x)[0].sum(), x)[0] for m in (in_int8(source), source)]
    assert sqnr(*grads) > 35


def test_the_reference_backend_serves():
    module, x = mixed(proj_size=5)
    with mylib.backend("reference"):
        actual = module(x)[0]
    assert sqnr(actual, module(x)[0]) > 55
