"""Making, copying, saving and misusing the float modules."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import mylib
from tests.helpers import assert_agree, assert_same_bits, in_int8
from tests.lstm.common import EVERYTHING, flat, pair, watched

X = torch.ones(4, 3, 2)
H = torch.ones(2, 3, 1)


@pytest.mark.parametrize("kind", [mylib.LSTM, mylib.QuantizedLSTM])
@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"num_layers": 0}, ValueError, "num_layers must be at least 1, got 0"),
        ({"hidden_size": 0}, ValueError, "hidden_size"),
        ({"input_size": -1}, ValueError, "input_size"),
        ({"hidden_size": 3.0}, TypeError, "hidden_size must be an int"),
        ({"dropout": 1.5}, ValueError, "dropout.*1.5"),
        ({"dropout": -0.1}, ValueError, "dropout"),
        ({"dropout": True}, ValueError, "dropout.*True"),
        ({"dropout": float("nan")}, ValueError, "dropout"),
        ({"proj_size": 3}, ValueError, "proj_size must be below"),
        ({"proj_size": -1}, ValueError, "proj_size"),
    ],
)
def test_bad_options(kind, options, error, text):
    with pytest.raises(error, match=text):
        kind(**{"input_size": 2, "hidden_size": 3, **options})


VARIANTS = [lambda module: module, watched, in_int8]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("args", "error", "text"),
    [
        ((X, (H.transpose(0, 1), H)), ValueError, r"\(2, 3, 1\).*got \(3, 2, 1\)"),
        ((X, (H, H[:, :1])), ValueError, r"\(2, 3, 1\).*\(2, 1, 1\)"),
        ((X[:, 0], (H, H)), ValueError, r"\(2, 1\).*\(2, 3, 1\)"),
        ((X[None],), ValueError, r"\(steps, batch, 2\).*\(1, 4, 3, 2\)"),
        ((X[..., :1],), ValueError, r"\(steps, batch, 2\).*\(4, 3, 1\)"),
        ((X[:0],), ValueError, "at least one step"),
        ((X.long(),), TypeError, "int64"),
        ((X.tolist(),), TypeError, "list"),
        ((X, H), TypeError, r"\(h, c\) pair"),
        ((X, (H, None)), TypeError, "c must be.*NoneType"),
        ((X, [(H[0], H[0])]), ValueError, "2 .* pairs, got 1"),
        ((X, (H.to("meta"), H)), ValueError, "one device"),
        ((pack_sequence([torch.ones(2, 5)]),), ValueError, r"2 features.*\(2, 5\)"),
    ],
)
def test_bad_calls(variant, args, error, text):
    with pytest.raises(error, match=text):
        variant(mylib.LSTM(2, 1, 2))(*args)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("x", "h", "c"),
    [
        ((1, 3, 2), (3, 4), (3, 4)),
        ((3, 1), (3, 4), (3, 4)),
        ((3, 2), (1, 4), (1, 4)),
        ((3, 2), (4, 3), (3, 4)),
        ((3, 2), (3, 4), (4, 3)),
        ((3, 2), (3, 4), (1, 4)),
        ((3, 2), (3, 2), (3, 2)),
        ((2,), (1, 4), (1, 4)),
    ],
)
def test_bad_cell_shapes(variant, x, h, c):
    with pytest.raises(ValueError, match=r"must (be|have shapes) \(.*got"):
        variant(mylib.LSTMCell(2, 4))(torch.ones(x), (torch.ones(h), torch.ones(c)))


def test_dtypes_must_agree():
    with pytest.raises(TypeError, match=r"float64 and torch\.float32"):
        mylib.LSTM(2, 1)(X.double())
    for variant in VARIANTS[:2]:
        with pytest.raises(TypeError, match=r"x and c.*float32 and torch\.float64"):
            variant(mylib.LSTMCell(2, 1))(X[0], (H[0], H[0].double()))
    with pytest.raises(TypeError, match=r"dtype.*int8"):
        mylib.LSTM(2, 1, dtype=torch.int8)
    with pytest.raises(TypeError, match="hx repeats"):
        mylib.LSTM(2, 1, 2)(X, (H, H), hx=(H, H))


def test_what_torch_ao_users_rely_on():
    with pytest.warns(UserWarning, match="dropout.*num_layers=1"):
        module = mylib.LSTM(2, 3, dropout=0.5, batch_first=True)
    assert all(each.training for each in module.modules())
    assert not any(each.training for each in mylib.LSTM(2, 3).modules())
    assert repr(module).startswith("QuantizableLSTM(\n  2, 3, batch_first=True, dropout=0.5")
    assert repr(mylib.LSTMCell(2, 3, False)).startswith("QuantizableLSTMCell(\n  2, 3, bias=False")
    assert module._FLOAT_MODULE is nn.LSTM and mylib.LSTMCell._FLOAT_MODULE is nn.LSTMCell
    assert module.flatten_parameters() is None
    with pytest.raises(NotImplementedError, match=r"QuantizedLSTM\.from_observed"):
        mylib.LSTM.from_observed(module)
    h, c = mylib.LSTMCell(2, 3, dtype=torch.float64).initialize_hidden(5)
    assert_same_bits((h, c), [torch.zeros(5, 3, dtype=torch.float64)] * 2)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("split_gates", [False, True])
@pytest.mark.parametrize("kind", [mylib.LSTM, mylib.LSTMCell])
def test_from_float_is_an_independent_copy(kind, split_gates, training):
    source = kind._FLOAT_MODULE(2, 3).train(training)
    next(source.parameters()).requires_grad_(False)
    before, random = copy.deepcopy(source.state_dict()), torch.get_rng_state()
    module = kind.from_float(source, split_gates=split_gates)
    assert torch.equal(torch.get_rng_state(), random)
    assert {each.training for each in module.modules()} == {training}
    for name, parameter in module.named_parameters():
        assert parameter.requires_grad != ("igates" in name and "weight" in name)
    old = module(X[0])[0]
    old.sum().backward()
    torch.optim.SGD(module.parameters(), 1).step()
    assert not torch.equal(module(X[0])[0], old)
    assert_same_bits(list(source.state_dict().values()), list(before.values()))


def test_from_float_refuses_other_things():
    for kind, wrong in ((mylib.LSTM, nn.GRU(2, 3)), (mylib.LSTMCell, nn.LSTM(2, 3))):
        with pytest.raises(TypeError, match=f"got {type(wrong).__name__}"):
            kind.from_float(wrong)
    with pytest.raises(TypeError, match="qconfig"):
        mylib.LSTM.from_float(nn.LSTM(2, 3), "x86")


def test_from_params():
    theirs = nn.LSTMCell(2, 3)
    wi, wh, bi, bh = (parameter.detach() for parameter in theirs.parameters())
    cell = mylib.LSTMCell.from_params(wi, wh, bi, bh, split_gates=True)
    assert_agree(cell(X[0]), theirs(X[0]))
    assert all(parameter.requires_grad for parameter in cell.parameters())
    assert len(list(mylib.LSTMCell.from_params(wi, wh).parameters())) == 2
    for args, text in (
        ((wi[1:], wh), "wi"),
        ((wi, wh, bi), "together"),
        ((wi, wh, bi, bh[1:]), "bh"),
        ((wi, bi), "wh"),
    ):
        with pytest.raises(ValueError, match=text):
            mylib.LSTMCell.from_params(*args)


@pytest.mark.parametrize("split_gates", [False, True])
def test_to_float_gives_the_source_back(split_gates):
    theirs, ours = pair(2, 5, **EVERYTHING, batch_first=True, dropout=0.2, split_gates=split_gates)
    back = ours.to_float()
    assert type(back) is nn.LSTM and repr(back) == repr(theirs) and not back.training
    assert_same_bits(list(back.parameters()), list(theirs.parameters()))
    assert not {p.data_ptr() for p in back.parameters()} & {p.data_ptr() for p in ours.parameters()}


@pytest.mark.parametrize("saved_split", [False, True])
@pytest.mark.parametrize("split_gates", [False, True])
@pytest.mark.slow
def test_checkpoints_load_inside_a_model(saved_split, split_gates):
    theirs, saved = pair(2, 5, **EVERYTHING, split_gates=saved_split)
    for source in (theirs, saved, mylib.LSTM.from_float(theirs.train(), split_gates=saved_split)):
        checkpoint = nn.Sequential(source).state_dict()
        keys = list(checkpoint)
        model = nn.Sequential(mylib.LSTM(2, 5, **EVERYTHING, split_gates=split_gates))
        model.load_state_dict(checkpoint)
        assert_same_bits(flat(model(X)), flat(saved(X)))
        assert list(checkpoint) == keys


def test_a_checkpoint_that_does_not_fit_is_refused():
    for other, text in ((nn.LSTM(2, 3, 2), "weight_ih_l1"), (nn.LSTM(2, 4), "size mismatch")):
        with pytest.raises(RuntimeError, match=text):
            mylib.LSTM(2, 3).load_state_dict(other.state_dict())


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))]
)
@pytest.mark.parametrize("kind", [mylib.LSTM, mylib.LSTMCell])
def test_modules_copy_and_pickle(kind, clone):
    source = kind._FLOAT_MODULE(2, 3)
    made = [kind(2, 3), kind.from_float(source), kind.from_float(source.eval())]
    for module in (*made, in_int8(source)):
        expected = module(X[0])[0]
        assert_same_bits(clone(module)(X[0])[0], expected)
        assert "2, 3" in repr(module)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("args", [(X[..., :1],), (X[:0],), (X, (H, H[:, :1])), (X, (H, H, H))])
def test_wrong_shapes_are_runtime_errors_too(variant, args):
    for module in (nn.LSTM(2, 1, 2), variant(mylib.LSTM(2, 1, 2))):
        with pytest.raises(RuntimeError):
            module(*args)


@pytest.mark.parametrize("variant", VARIANTS)
def test_states_may_be_none(variant):
    module, zeros = variant(mylib.LSTM(2, 1, 2)), torch.zeros(3, 1)
    for state in ([(None, None)] * 2, [None, None], (None, None), [None, (zeros, zeros)]):
        torch.testing.assert_close(module(X, state), module(X))


def test_torchs_names_read_and_write_the_real_weights():
    options = {"num_layers": 2, "bidirectional": True, "proj_size": 1}
    for theirs, ours, x in (
        (nn.LSTM(2, 3, **options), mylib.LSTM(2, 3, **options), X),
        (nn.LSTMCell(2, 3), mylib.LSTMCell(2, 3), X[0]),
    ):
        keys = list(ours.state_dict())
        for number, (name, weight) in enumerate(theirs.named_parameters()):
            if number % 2:
                setattr(ours, name, weight)
            else:
                getattr(ours, name).data.copy_(weight)
        torch.testing.assert_close(ours(x), theirs(x))
        assert list(ours.state_dict()) == keys
    theirs = (ours := mylib.LSTM(2, 3, **options)).to_float()
    torch.testing.assert_close(ours.all_weights, theirs.all_weights)


@pytest.mark.parametrize(
    ("module", "name", "shape", "error", "text"),
    [
        (mylib.LSTM(2, 3), "weight_hh_l0", (12, 2), ValueError, r"shape \(12, 3\)"),
        (mylib.LSTM(2, 3), "weight_hh_l1", (12, 3), AttributeError, "no weight_hh_l1"),
        (mylib.LSTM(2, 3, bias=False), "bias_ih_l0", (12,), AttributeError, "no bias_ih_l0"),
        (
            mylib.LSTM(2, 3, split_gates=True),
            "weight_hh_l0",
            (12, 3),
            AttributeError,
            "split_gates",
        ),
        (mylib.QuantizedLSTM(2, 3), "bias_ih_l0", (12,), AttributeError, "bias_sum"),
        (mylib.QuantizedLSTM(2, 3), "weight_hh_l0", (12, 3), TypeError, "buffer"),
    ],
)
def test_a_weight_that_cannot_be_written_raises(module, name, shape, error, text):
    with pytest.raises(error, match=text):
        setattr(module, name, nn.Parameter(torch.zeros(shape)))


class StartsAtOne(mylib.LSTMCell):
    def initialize_hidden(self, batch_size, is_quantized=False):
        return torch.ones(batch_size, 1), torch.ones(batch_size, 1)


@pytest.mark.parametrize("how", ["subclass", "instance"])
@pytest.mark.parametrize("packed", [False, True])
def test_an_overridden_initialize_hidden_is_used(how, packed):
    module, ones = mylib.LSTM(2, 1), torch.ones(1, 3, 1)
    theirs, cell = module.to_float(), module.layers[0].layer_fw.cell
    if how == "subclass":
        cell.__class__ = StartsAtOne
    else:
        cell.initialize_hidden = lambda batch, is_quantized: (torch.ones(batch, 1),) * 2
    x = pack_sequence([X[:, 0], X[:2, 1], X[:1, 2]]) if packed else X
    torch.testing.assert_close(module(x)[1], theirs(x, (ones, ones))[1])
    torch.testing.assert_close(cell(X[0])[0], theirs(X[:1], (ones, ones))[0][0])
    for convert in (in_int8, torch.jit.script):
        with pytest.raises(TypeError, match="initialize_hidden of its own"):
            convert(module)
