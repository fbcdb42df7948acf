"""Exported correlations are few nodes, and take sizes other than the example's."""

import io

import pytest
import torch
from torch import nn

import mylib

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, first, second, coords):
        return self.function(first, second, coords)


def inputs(height, width):
    return *torch.randn(2, 1, 6, height, width), torch.rand(1, 2, height, width) * width


def exported(function, dynamo):
    model, names = Calls(function).eval(), ["first", "second", "coords"]
    if dynamo:
        shapes = [dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC)] * 3
        return torch.onnx.export(model, inputs(16, 20), dynamic_shapes=shapes).model_proto
    file, free = io.BytesIO(), {name: {2: "height", 3: "width"} for name in names}
    torch.onnx.export(
        model, inputs(16, 20), file, input_names=names, dynamic_axes=free, dynamo=False
    )
    return onnx.load_from_string(file.getvalue())


FUNCTIONS = {
    "pyramid": lambda a, b, at: mylib.CorrelationPyramid(a, b, 3, 2)(at),
    "rows": lambda a, b, at: mylib.CorrelationPyramid1d(a, b, 3, 2)(at),
    "sampler": lambda a, b, _: mylib.spatial_correlation_sample(a, b, patch_size=5),
    "local": lambda a, b, at: mylib.local_correlation(a, b, at, radius=2, padding="border"),
    "volume": lambda a, _, at: mylib.volume_lookup(a[:, None], at[:, :1] / 4, 2),
}


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_other_sizes(name, dynamo):
    session = onnxruntime.InferenceSession(exported(FUNCTIONS[name], dynamo).SerializeToString())
    given = dict(zip(("first", "second", "coords"), inputs(23, 13), strict=True))
    feed = {node.name: given[node.name].numpy() for node in session.get_inputs()}
    actual = torch.from_numpy(session.run(None, feed)[0])
    torch.testing.assert_close(actual, FUNCTIONS[name](*given.values()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, _, n: mylib.spatial_correlation_sample(a, b, patch_size=n),
        lambda a, b, _, n: mylib.stereo_cost_volume(a, b, n),
        lambda a, b, at, n: mylib.CorrelationPyramid(a, b, 2, n // 2)(at),
    ],
    ids=["sampler", "stereo", "pyramid"],
)
def test_more_shifts_take_no_more_nodes(function, dynamo):
    few, many = (len(exported(lambda *t, n=n: function(*t, n), dynamo).graph.node) for n in (5, 21))
    assert many <= few + 4  # Constants that happen to be equal are shared.


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_openvino(name, dynamo, monkeypatch):
    monkeypatch.setenv("CI", "true")  # It then sends no telemetry.
    core = pytest.importorskip("openvino").Core()
    graph = core.read_model(io.BytesIO(exported(FUNCTIONS[name], dynamo).SerializeToString()))
    compiled = core.compile_model(graph, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    given = dict(zip(("first", "second", "coords"), inputs(16, 20), strict=True))
    actual = compiled({n: given[n].numpy() for p in compiled.inputs for n in p.names & {*given}})[0]
    expected = FUNCTIONS[name](*given.values())
    torch.testing.assert_close(torch.from_numpy(actual), expected, rtol=1e-4, atol=1e-4)
