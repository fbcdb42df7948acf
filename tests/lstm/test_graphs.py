"""Whole modules under compile, export, TorchScript and torch.func."""

import io
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import mylib
from tests.helpers import assert_agree, assert_same_bits, in_int8
from tests.lstm.common import (
    EVERYTHING,
    GRUTagger,
    Tagger,
    Unrolled,
    in_precisions,
    pair,
    sqnr,
    watched,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

MODELS = {
    "float": lambda: Tagger(mylib.LSTM(4, 5, **EVERYTHING)),
    "split": lambda: Tagger(mylib.LSTM(4, 5, 2, bidirectional=True, split_gates=True)),
    "observed": lambda: Tagger(mylib.LSTM.from_float(nn.LSTM(4, 5).eval())),
    "aware": lambda: Tagger(mylib.LSTM.from_float(nn.LSTM(4, 5, 2))),
    "int8": lambda: in_int8(Tagger(nn.LSTM(4, 5, **EVERYTHING))),
    "GRU": lambda: GRUTagger(mylib.GRU(4, 5, 2, bidirectional=True)),
    "aware GRU": lambda: GRUTagger(mylib.GRU.from_float(nn.GRU(4, 5))),
    "int8 GRU": lambda: GRUTagger(in_precisions(nn.GRU(4, 5), "int8", "float16")),
}
CELLS = {
    "cell": lambda: Unrolled(mylib.LSTMCell(4, 5)),
    "int8 cell": lambda: in_int8(Unrolled(nn.LSTMCell(4, 5))),
    "GRU cell": lambda: Unrolled(mylib.GRUCell(4, 5)),
}
ALL = MODELS | CELLS


def with_gradient(model, x):
    x = x.clone().requires_grad_()
    outputs = model(x)
    outputs = (outputs,) if torch.is_tensor(outputs) else tuple(outputs)
    return outputs + torch.autograd.grad(sum(y.square().sum() for y in outputs), x)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.slow
def test_compile_in_one_graph(name):
    torch.compiler.reset()
    model = ALL[name]()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    x = torch.randn(3, 2, 4)
    assert_agree(with_gradient(compiled, x), with_gradient(model, x))
    if name in MODELS:
        x = torch.randn(6, 7, 4)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_agree(with_gradient(compiled, x), with_gradient(model, x))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_export_for_any_length_and_batch(name):
    model, file = MODELS[name](), io.BytesIO()
    sizes = {0: torch.export.Dim("steps"), 1: torch.export.Dim("batch")}
    program = torch.export.export(model, (torch.randn(3, 2, 4),), dynamic_shapes=(sizes,))
    torch.export.save(program, file)
    loaded, x = torch.export.load(io.BytesIO(file.getvalue())).module(), torch.randn(6, 7, 4)
    assert_same_bits(with_gradient(loaded, x), with_gradient(model, x))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_trace_for_any_length_and_batch(name):
    model, x = MODELS[name](), torch.randn(6, 7, 4)
    assert_same_bits(torch.jit.trace(model, torch.randn(3, 2, 4))(x), model(x))


class Packing(nn.Module):
    def __init__(self, lstm, learns_state=False):
        super().__init__()
        self.lstm = lstm
        rows = lstm.num_layers * (1 + lstm.bidirectional)
        self.start = nn.Parameter(torch.randn(rows, 1, lstm.hidden_size)) if learns_state else None

    def forward(self, x, lengths):
        state = None if self.start is None else [self.start.expand(-1, x.shape[1], -1)] * 2
        y, (h, c) = self.lstm(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return pad_packed_sequence(y)[0], h, c


def padded(*lengths):
    return torch.randn(max(lengths), len(lengths), 4), torch.tensor(lengths)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("options", "learns_state"),
    [({}, False), (EVERYTHING, False), ({"num_layers": 2, "split_gates": True}, True)],
)
@pytest.mark.slow
def test_a_trace_of_packed_sequences_serves_other_lengths(options, learns_state):
    model, other = Packing(mylib.LSTM(4, 5, **options), learns_state), padded(2, 6, 1, 4)
    assert_agree(torch.jit.trace(model, padded(5, 2, 3))(*other), model(*other))


def test_packed_sequences_export_to_onnx(tmp_path):
    onnxruntime, path = pytest.importorskip("onnxruntime"), tmp_path / "model.onnx"
    model, (x, lengths) = Packing(mylib.LSTM(4, 5, 2, bidirectional=True)), padded(2, 6, 1, 4)
    axes = {"x": {0: "steps", 1: "batch"}, "lengths": {0: "batch"}}
    torch.onnx.export(
        model, padded(5, 2, 3), path, dynamo=False, input_names=list(axes), dynamic_axes=axes
    )
    feed = {"x": x.numpy(), "lengths": lengths.numpy()}
    outputs = onnxruntime.InferenceSession(path).run(None, feed)
    assert_agree([torch.from_numpy(output) for output in outputs], model(x, lengths))


@pytest.mark.parametrize("name", ["aware", "int8"])
@pytest.mark.slow
def test_packed_sequences_compile_or_are_refused(name, monkeypatch):
    # A failing export in torch 2.10 leaves a hook here.
    monkeypatch.setattr(nn.modules.module, "_global_buffer_registration_hooks", OrderedDict())
    torch.compiler.reset()
    model = Packing(MODELS[name]().lstm)
    compiled = Packing(torch.compile(model.lstm, backend="aot_eager"))
    for example in (padded(5, 2, 3), padded(4, 5, 1)):
        assert_agree(compiled(*example), model(*example))
    with pytest.raises(NotImplementedError, match="fix the example's lengths"):
        torch.jit.trace(model, example)
    with pytest.raises(NotImplementedError, match="no packed sequences"):
        torch.export.export(model, example)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_script():
    x = torch.randn(3, 2, 4)
    for model in (MODELS["float"](), MODELS["split"]()):
        expected = model(x)
        assert_agree(torch.jit.script(model)(x), expected)
        # torch leaves the stand-in in the model, which must go on working.
        assert_agree(model(x), expected)
        assert type(in_int8(model).lstm) is mylib.QuantizedLSTM
    lstm, cell = mylib.LSTM(4, 5), mylib.LSTMCell(4, 5)
    state = lstm(x)[1]
    assert_agree(torch.jit.script(lstm)(x[0])[0], lstm(x[0])[0])
    assert_agree(torch.jit.script(lstm)(x, state)[1], lstm(x, state)[1])
    assert_agree(torch.jit.script(cell)(x[0]), cell(x[0]))
    for module in (watched(lstm), MODELS["aware"]()):
        with pytest.raises(TypeError, match="plain float"):
            torch.jit.script(module)


def test_torch_fx_takes_them_as_leaves():
    x = torch.randn(3, 4)
    for model in (
        MODELS["float"](),
        MODELS["int8"](),
        nn.Sequential(mylib.GRU(4, 5)),
        nn.Sequential(mylib.LSTMCell(4, 5)),
    ):
        assert_same_bits(torch.fx.symbolic_trace(model)(x), model(x))
    with pytest.raises(TypeError, match="by itself"):
        torch.fx.symbolic_trace(mylib.LSTM(4, 5))


def test_per_sample_gradients():
    theirs, ours = pair(4, 5)
    x = torch.randn(2, 3, 4)

    def loss(parameters, sample):
        return torch.func.functional_call(ours, parameters, (sample,))[0].square().sum()

    grads = torch.vmap(torch.func.grad(loss), (None, 0))(dict(ours.named_parameters()), x)
    expected = torch.autograd.grad(theirs(x[1])[0].square().sum(), theirs.weight_hh_l0)[0]
    assert sqnr(grads["layers.0.layer_fw.cell.hgates.weight"][1], expected) > 100


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("kind", ["GRU", "GRUCell", "LSTM", "LSTMCell"])
def test_scripted_modules_stream(kind, int8):
    source = getattr(nn, kind)(
        4, 5, **({} if "Cell" in kind else {"num_layers": 2, "batch_first": True})
    )
    module = in_precisions(source, "float16", "int8") if int8 else getattr(mylib, kind)(4, 5)
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(module), saved)
    scripted = torch.jit.load(io.BytesIO(saved.getvalue()))
    for x in (torch.randn(2, 3, 4), torch.randn(3, 4)):
        x = x[0] if "Cell" in kind else x
        state = module(x) if "Cell" in kind else module(x)[1]
        for given in ((x,), (x, state)):
            torch.testing.assert_close(scripted(*given), module(*given))
