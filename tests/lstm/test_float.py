"""The float modules against torch.nn's."""

import itertools

import pytest
import torch
from torch import nn

import mylib
from mylib.lstm import weights
from tests.helpers import assert_agree, assert_same_bits, in_int8
from tests.lstm.common import (
    EVERYTHING,
    FORMS,
    arguments,
    flat,
    loss_of,
    pair,
    results_and_gradients,
    watched,
)

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

CHOICES = {
    "num_layers": (1, 2),
    "bias": (True, False),
    "bidirectional": (False, True),
    "proj_size": (0, 3),
}
OPTIONS = [dict(zip(CHOICES, each, strict=True)) for each in itertools.product(*CHOICES.values())]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", OPTIONS, ids=lambda o: "-".join(map(str, o.values())))
@pytest.mark.slow
def test_every_combination_equals_nn_lstm(options, form, real_device):
    kind = {"dtype": torch.float64, "device": real_device}
    for split_gates, with_state in itertools.product((False, True), repeat=2):
        theirs, ours = pair(
            2, 5, split_gates=split_gates, batch_first=form == "batch_first", **options, **kind
        )
        leaves, call = arguments(ours, form, with_state, **kind)
        expected = results_and_gradients(theirs.train(), leaves, call)
        assert_agree(results_and_gradients(ours, leaves, call), expected)
        assert_agree(results_and_gradients(watched(ours), leaves, call), expected)


@pytest.mark.parametrize("form", ["plain", "packed_unsorted"])
def test_each_back_end_and_dtype(device, dtype, form):
    theirs, ours = pair(2, 5, **EVERYTHING, dtype=dtype, device=device)
    leaves, call = arguments(ours, form, with_state=False, dtype=dtype, device=device)
    expected = results_and_gradients(theirs.double().train(), [t.double() for t in leaves], call)
    assert_agree(
        results_and_gradients(ours, leaves, call), [t.to(dtype) for t in expected], slack=3
    )


@pytest.mark.parametrize("batch", [(), (1,), (5,), (0,)])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("split_gates", [False, True])
def test_cell_equals_nn_lstm_cell(device, batch, bias, split_gates):
    theirs = nn.LSTMCell(2, 3, bias, device)
    ours = mylib.LSTMCell(2, 3, bias, device, split_gates=split_gates)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(*batch, 2, device=device, requires_grad=True)

    def run(cell):
        state = cell(x, cell(x))
        grads = torch.autograd.grad(loss_of(state), [x, *cell.parameters()])
        return *state, grads[0], sum(grad.square().sum() for grad in grads)

    assert_agree(run(ours), run(theirs))
    assert_agree(run(watched(ours)), run(theirs))


def test_the_quick_step_falls_back():
    theirs = nn.LSTMCell(3, 3)
    ours = mylib.LSTMCell.from_params(*theirs.parameters())
    x, h, c = torch.randn(3, 3, 2).transpose(1, 2)
    ours.hgates.weight.data = ours.hgates.weight.data.T.contiguous().T
    assert_agree(ours(x, (h, c)), theirs(x, (h, c)))
    assert_agree(ours(x, (None, None)), theirs(x))
    with torch.autocast("cpu"):
        assert ours(x, (h, c))[0].dtype == torch.bfloat16


def test_outputs_can_be_changed_in_place():
    theirs, ours = pair(2, 3, dtype=torch.float64)
    x = torch.randn(4, 1, 2, dtype=torch.float64, requires_grad=True)
    y, (h, _) = ours(x)
    before = h.clone()
    actual = torch.autograd.grad(y.relu_().sum(), x)
    assert_agree(actual, torch.autograd.grad(theirs(x)[0].relu().sum(), x))
    assert_same_bits(h, before)


@pytest.mark.parametrize("kind", ["lstm", "cell"])
def test_double_backward_through_a_carried_state(kind):
    theirs = nn.LSTM(2, 3, proj_size=2).double() if kind == "lstm" else nn.LSTMCell(2, 3)
    ours = (mylib.LSTM if kind == "lstm" else mylib.LSTMCell).from_float(theirs.eval())
    x = torch.randn(4, 2, dtype=next(theirs.parameters()).dtype)

    def second(module):
        first = module(x)
        y = module(x, first[1] if kind == "lstm" else first)[0]
        grads = torch.autograd.grad(y.square().sum(), [*module.parameters()], create_graph=True)
        grads = torch.autograd.grad(
            sum(grad.square().sum() for grad in grads), [*module.parameters()]
        )
        return torch.cat([grad.flatten() for grad in grads]).sort().values

    assert_agree(second(ours), second(theirs))


def test_stacked_bidirectional_layers_have_width_two():
    assert mylib.LSTM(1, 1, 2, bidirectional=True)(torch.ones(3, 1, 1))[0].shape == (3, 1, 2)


def test_an_empty_batch():
    theirs, ours = pair(2, 5, **EVERYTHING)
    x = torch.zeros(4, 0, 2)
    for module in (ours, in_int8(ours), watched(pair(2, 5, **EVERYTHING)[1])):
        assert_agree(flat(module(x)), flat(theirs(x)))


def test_the_state_follows_the_input_to_another_device():
    for module in (mylib.LSTM(2, 3, device="meta"), watched(mylib.LSTM(2, 3, device="meta"))):
        assert all(tensor.is_meta for tensor in flat(module(torch.empty(4, 1, 2, device="meta"))))


def test_dropout_acts_between_layers_in_training_only():
    theirs, ours = pair(2, 5, 3, dropout=0.5, dtype=torch.float64)
    x = torch.randn(4, 3, 2, dtype=torch.float64)
    assert_agree(flat(ours(x)), flat(theirs(x)))
    results = []
    for module in (ours, theirs):
        torch.manual_seed(1)
        results.append(flat(module.train()(x)))
    assert_agree(*results)
    assert not torch.allclose(results[0][0], ours.eval()(x)[0])


def test_one_seed_gives_nn_lstm_s_initial_weights():
    made = []
    for kind in (mylib.LSTM, nn.LSTM):
        torch.manual_seed(3)
        layers = weights.read(kind(1, 100, **EVERYTHING))
        made.append([tensor for layer in layers for tensor in layer])
    assert_same_bits(*made)
    module = mylib.LSTM(1, 100)
    before = [parameter.clone() for parameter in module.parameters()]
    module.reset_parameters()
    for old, new in zip(before, module.parameters(), strict=True):
        assert 0.09 < new.abs().max() <= 0.1 and not torch.equal(old, new)


@pytest.mark.parametrize("bidirectional", [False, True])
def test_other_ways_to_give_the_state(bidirectional):
    theirs, ours = pair(2, 5, 2, bidirectional=bidirectional)
    (x, h, c), _ = arguments(ours, "plain")
    expected = flat(theirs(x, (h, c)))
    pairs = list(zip(h.chunk(2), c.chunk(2), strict=True))
    squeezed = [(one.squeeze(0), other.squeeze(0)) for one, other in pairs]
    for result in (
        ours(x, hx=(h, c)),
        ours(input=x, hidden=[h, c]),
        ours(x, pairs),
        ours(x, squeezed),
    ):
        assert_agree(flat(result), expected)


def test_autocast_follows_the_region():
    theirs, ours = pair(2, 5, 2)
    x = torch.randn(4, 3, 2)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = ours(x)[0]
        y.sum().backward()
        stepped = watched(ours)(x)[0]
    assert_agree([y, stepped.bfloat16()], [theirs(x)[0].bfloat16()] * 2)
    assert all(parameter.grad.dtype == torch.float32 for parameter in ours.parameters())


def test_ten_thousand_steps_take_linear_memory(set_threads):
    set_threads(1)  # On a busy machine, nn.LSTM's threads wait for each other at every step.
    theirs, ours = pair(3, 8)
    x = torch.randn(10_000, 1, 3)

    def kept(steps):
        tensors = []
        with torch.autograd.graph.saved_tensors_hooks(tensors.append, lambda _: None):
            ours(x[:steps])
        return len(tensors), sum(tensor.nbytes for tensor in tensors)

    assert kept(10_000)[0] == kept(100)[0]
    assert kept(10_000)[1] <= 100 * kept(100)[1]
    leaves, call = [x], lambda x: (x,)
    assert_agree(*[results_and_gradients(m, leaves, call) for m in (ours, theirs)], slack=10)
