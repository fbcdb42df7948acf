"""Exports to ONNX: any length, narrow weights, and standard operators."""

import pytest
import torch
from torch import nn

import mylib
from tests.helpers import assert_agree
from tests.lstm.common import (
    EVERYTHING,
    GRUTagger,
    Tagger,
    Unrolled,
    flat,
    in_precisions,
    parts,
    sqnr,
)

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore:LSTM with projections", "ignore:Exporting a model to ONNX"),
    pytest.mark.filterwarnings("ignore:.*The axis name"),
]
EXPORTERS = ("torchscript", "dynamo")


class Stream(nn.Module):
    def __init__(self, rnn):
        super().__init__()
        self.rnn = rnn

    def forward(self, x, state):
        return flat(self.rnn(x, state))


def export(model, inputs, path, exporter, free=True):
    """With the first two axes of the input free, and the second of each part of the state."""
    count = len([inputs[0], *(parts(inputs[1]) if inputs[1:] else ())])
    names = ["x", "h", "c"][:count]
    if exporter == "torchscript":
        axes = {name: {1: "batch"} for name in names} | {"x": {0: "steps", 1: "batch"}}
        options = {"dynamo": False, "dynamic_axes": axes if free else None}
    else:
        any_size = torch.export.Dim.DYNAMIC
        state = {1: any_size} if count == 2 else ({1: any_size},) * 2
        shapes = ({0: any_size, 1: any_size}, state)[: len(inputs)] if free else None
        options = {"dynamic_shapes": shapes, "external_data": False, "verbose": False}
        if exporter == "exported program":
            model = torch.export.export(model, inputs, dynamic_shapes=options.pop("dynamic_shapes"))
    torch.onnx.export(
        model.eval() if isinstance(model, nn.Module) else model,
        inputs,
        path,
        input_names=names,
        **options,
    )
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = f"{path}.loaded", 3
    session = onnxruntime.InferenceSession(path, settings)

    def run(x, state=()):
        feed = {name: t.numpy() for name, t in zip(names, (x, *parts(state)), strict=True)}
        return [torch.from_numpy(output) for output in session.run(None, feed)]

    return run


@torch.no_grad()
def inputs_for(source, steps, batch):
    x = torch.randn(steps, batch, source.input_size)
    return x, source(x)[1]


SOURCES = {
    "LSTM": lambda: nn.LSTM(6, 9, 2, bidirectional=True),
    "GRU": lambda: nn.GRU(6, 9, 2, bidirectional=True),
    "no bias": lambda: nn.GRU(6, 9, bias=False),
    "projected": lambda: nn.LSTM(6, 9, **EVERYTHING),
}


@pytest.mark.parametrize("exporter", [*EXPORTERS, "exported program"])
@pytest.mark.parametrize("name", SOURCES)
def test_a_quantized_export_takes_any_length_and_is_as_accurate(name, exporter, tmp_path):
    source, path = SOURCES[name]().eval(), tmp_path / "model.onnx"
    module = in_precisions(source, "int8", "float16", "int8", "float32")
    run = export(Stream(module).eval(), inputs_for(source, 3, 2), path, exporter)
    for sizes in ((40, 7), (1, 1)):
        inputs = inputs_for(source, *sizes)
        actual, own, exact = run(*inputs), flat(module(*inputs)), flat(source(*inputs))
        for each in zip(actual, own, exact, strict=True):
            assert each[0].shape == each[2].shape and sqnr(each[0], each[2]) > 35
            assert sizes == (1, 1) or sqnr(each[0], each[2]) > sqnr(each[1], each[2]) - 1.5
    stored = {each.data_type for each in onnx.load(path).graph.initializer}
    assert {onnx.TensorProto.INT8, onnx.TensorProto.FLOAT16} <= stored


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_int8_is_smaller_and_loads_as_the_float_graph(kind, exporter, tmp_path):
    source, paths = kind(128, 128, 2).eval(), (tmp_path / "float.onnx", tmp_path / "int8.onnx")
    inputs = inputs_for(source, 3, 2)
    export(Stream(source), inputs, paths[0], "torchscript")
    export(Stream(mylib.quantize_rnn(source, qconfig=mylib.QConfig(0))), inputs, paths[1], exporter)
    assert paths[0].stat().st_size > 3.3 * paths[1].stat().st_size
    theirs, ours = ([n.op_type for n in onnx.load(f"{p}.loaded").graph.node] for p in paths)
    assert len(ours) <= len(theirs) and ours.count(kind.__name__) == 2


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: mylib.LSTM(4, 5, 2, bidirectional=True, split_gates=True),
        lambda: mylib.LSTM(4, 5, **EVERYTHING),
        lambda: mylib.GRU(4, 5, 2, batch_first=True),
    ],
    ids=["split", "projected", "GRU"],
)
def test_a_float_export_takes_any_length(make, exporter, tmp_path):
    rnn = make()
    model, x = (GRUTagger if isinstance(rnn, mylib.GRU) else Tagger)(rnn), torch.randn(6, 7, 4)
    run = export(model, (torch.randn(3, 2, 4),), tmp_path / "model.onnx", exporter)
    assert_agree(run(x), model(x))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_cells_and_quantization_aware_layers_export(kind, exporter, tmp_path):
    x, cell, layer = torch.randn(3, 2, 4), getattr(nn, kind + "Cell")(4, 5), getattr(nn, kind)(4, 5)
    for source, model in (
        (Unrolled(cell), mylib.quantize_rnn(Unrolled(cell), qconfig=mylib.QConfig(0))),
        (layer, getattr(mylib, kind).from_float(layer)),
    ):
        actual = export(model, (x,), tmp_path / "model.onnx", exporter, free=False)(x)[0]
        expected = source(x)[0] if source is layer else source(x)
        assert 40 < sqnr(actual, expected) < 70


@pytest.mark.parametrize("kind", ["LSTM", "LSTMCell", "GRU", "GRUCell"])
@pytest.mark.parametrize("int8", [False, True])
def test_a_bare_module_exports_with_the_torchscript_exporter(kind, int8, tmp_path):
    module, x = getattr(mylib, kind)(3, 4), torch.randn(2, 3)
    module = mylib.quantize_rnn(module, qconfig=mylib.QConfig(0)) if int8 else module
    actual = export(module, (x,), tmp_path / "bare.onnx", "torchscript", free=False)(x)[0]
    expected = module(x) if kind == "GRUCell" else module(x)[0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-2 if int8 else 1e-5)
