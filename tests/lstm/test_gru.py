"""The GRU, against torch's."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations

import mylib
from tests.helpers import assert_agree, assert_same_bits
from tests.lstm.common import (
    FORMS,
    Tagger,
    Unrolled,
    arguments,
    flat,
    loud_feature,
    raised,
    results_and_gradients,
    sqnr,
)

OPTIONS = [{}, {"bias": False, "num_layers": 3}, {"num_layers": 2, "bidirectional": True}]


def twins(kind, *sizes, **options):
    """From one seed, so with the same weights."""
    found = []
    for package in (nn, mylib):
        torch.manual_seed(1)
        found.append(getattr(package, kind)(*sizes, **options))
    return found


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_values_and_gradients(device, options, form):
    theirs, ours = twins("GRU", 6, 19, batch_first=form == "batch_first", device=device, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict()) and repr(ours) == repr(theirs)
    leaves, call = arguments(theirs, form, with_state=bool(options), device=device)
    expected = results_and_gradients(theirs, leaves, call)
    assert_agree(results_and_gradients(ours, leaves, call), expected)
    with torch.no_grad():
        assert_agree(flat(ours(*call(*leaves))), expected[:2])


@settings(max_examples=30)
@given(st.integers(1, 70), st.integers(1, 150), st.integers(1, 14), st.integers(1, 3))
def test_any_sizes_and_threads(inputs, hidden, batch, threads):
    theirs, ours = twins("GRU", inputs, hidden, dtype=torch.float64)
    leaves = [torch.randn(9, batch, inputs).double(), torch.randn(1, batch, hidden).double()]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        results = [results_and_gradients(m, leaves, lambda *a: a) for m in (ours, theirs)]
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("shape", [(3, 5), (5,)])
@pytest.mark.parametrize("bias", [True, False])
def test_the_cell(device, bias, shape):
    results, x = [], torch.randn(4, *shape, device=device, requires_grad=True)
    for cell in twins("GRUCell", 5, 18, bias, device):
        y = Unrolled(cell)(x)
        results.append([y, *torch.autograd.grad(y.sin().sum(), [x, *cell.parameters()])])
        with torch.no_grad():
            results[-1].append(Unrolled(cell)(x))
    assert_agree(results[1], results[0])


def test_double_backward():
    module = mylib.GRU(2, 3, dtype=torch.float64)
    inputs = [
        torch.randn(*s, dtype=torch.float64, requires_grad=True) for s in ((3, 2, 2), (1, 2, 3))
    ]
    assert torch.autograd.gradgradcheck(module, inputs)


@pytest.mark.parametrize("gradients", [False, True])
def test_bad_states_are_named(gradients):
    x, h = torch.randn(4, 2, 3), torch.randn(1, 2, 5)
    with torch.set_grad_enabled(gradients):
        for module in (mylib.GRU(3, 5), mylib.QuantizedGRU(3, 5)):
            with pytest.raises(RuntimeError, match=r"shape \(1, 2, 5\), got \(2, 1, 5\)"):
                module(x, h.view(2, 1, 5))
            with pytest.raises(TypeError, match="one floating-point tensor, got tuple"):
                module(x, (h, h))
            with pytest.raises(ValueError, match=r"\(steps, batch, 3\)"):
                module(x[..., :2], h)
        with pytest.raises(ValueError, match=r"shape \(2, 5\), got \(1, 5\)"):
            mylib.GRUCell(3, 5)(x[0], h[0, :1])


def test_dropout_and_computed_weights():
    theirs, ours = twins("GRU", 3, 5, 2, dropout=0.5)
    x = torch.randn(4, 2, 3)
    with torch.no_grad():
        assert not torch.equal(ours(x)[0], ours(x)[0])
        assert_agree(ours.eval()(x), theirs.eval()(x))
        for module in (theirs, ours):
            parametrizations.weight_norm(module, "weight_hh_l1")
            module.parametrizations.weight_hh_l1.original0.mul_(3)
        assert_agree(ours(x), theirs(x))
        assert sqnr(mylib.quantize_rnn(ours, qconfig=mylib.QConfig(0))(x)[0], theirs(x)[0]) > 35


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_int8(device, options, form):
    source = nn.GRU(6, 19, batch_first=form == "batch_first", device=device, **options)
    module, (leaves, call) = (
        mylib.quantize_rnn(source, qconfig=mylib.QConfig(0)),
        arguments(source, form, device=device),
    )
    assert type(module) is mylib.QuantizedGRU
    for actual, expected in zip(
        flat(module(*call(*leaves))), flat(source(*call(*leaves))), strict=True
    ):
        assert actual.shape == expected.shape and 35 < sqnr(actual, expected) < 70


def test_a_sample_does_not_depend_on_its_neighbours(device, set_threads):
    module, x = (
        mylib.quantize_rnn(nn.GRU(9, 70, device=device), qconfig=mylib.QConfig(0)),
        torch.randn(4, 7, 9, device=device),
    )
    x[2, 3] = torch.nan
    set_threads(3)
    y = module(x)[0]
    assert y[2:, 3].isnan().all() and y.isnan().sum() == 2 * 70
    set_threads(1)
    assert_same_bits(module(x[:, 5:6])[0], y[:, 5:6])


def test_ignore_leaves_a_gru_in_float():
    model = nn.ModuleList([nn.LSTM(2, 3), nn.GRU(2, 3), mylib.GRUCell(2, 3), nn.LSTMCell(2, 3)])
    assert [*map(type, mylib.quantize_rnn(model, ignore=[nn.GRU, mylib.GRUCell]))][1:3] == [
        nn.GRU,
        mylib.GRUCell,
    ]
    names = [type(each).__name__ for each in mylib.quantize_rnn(model, qconfig=mylib.QConfig(0))]
    assert names == ["QuantizedLSTM", "QuantizedGRU", "QuantizedGRUCell", "QuantizedLSTMCell"]
    with pytest.raises(ValueError, match="no float LSTM, GRU or cell to"):
        mylib.quantize_rnn(model[1], ignore=nn.GRU)
    with pytest.raises(TypeError, match="expected a float GRU"):
        mylib.QuantizedGRU.from_observed(model[0])


def test_a_stream_of_frames_calibrates_as_its_sequence():
    source, x = loud_feature(nn.GRU)
    calls, h = [], None
    for frame in x.split(1):
        calls.append((frame, h))
        h = source(frame, h)[1].detach()
    streamed, whole = (mylib.quantize_rnn(source, data).report() for data in (calls, [x]))
    assert streamed["precisions"] == whole["precisions"]
    assert streamed["sqnr"] == pytest.approx(whole["sqnr"], abs=0.1)


@pytest.mark.parametrize("kind", ["GRU", "GRUCell"])
def test_quantization_aware_training(kind):
    source, x = loud_feature(getattr(nn, kind))
    run = (lambda m: m(x)[0]) if kind == "GRU" else lambda m: Unrolled(m)(x)
    observed = getattr(mylib, kind).from_float(source)
    run(observed)
    aware = getattr(mylib, kind).from_float(observed.train())
    for module in (aware, source):
        run(module).square().sum().backward()
    for ours, theirs in zip(aware.parameters(), source.parameters(), strict=True):
        assert 25 < sqnr(ours.grad, theirs.grad) < 90
    torch.optim.Adam(aware.parameters(), 1e-4).step()
    converted = mylib.quantize_rnn(copy.deepcopy(aware))
    assert [name[:9] for name in raised(converted)] == ["weight_ih"]
    assert_same_bits(run(converted), run(aware.eval()))
    getattr(mylib, kind)(8, 32).load_state_dict(aware.state_dict())


def test_to_float_and_a_subclass_with_its_own_forward():
    module, x = mylib.GRU(3, 5, 2, bidirectional=True), torch.randn(4, 2, 3)
    assert type(module.to_float()) is nn.GRU
    assert_agree(module.to_float()(x), module(x))

    class Doubled(nn.GRU):
        def forward(self, x):
            return super().forward(2 * x)

    with pytest.raises(TypeError, match="own forward would be lost"):
        mylib.quantize_rnn(Tagger(Doubled(3, 5)), qconfig=mylib.QConfig(0))
