"""The contract, part three: every operator in compiled, exported and traced graphs."""

import io

import pytest
import torch

from mylib._build import recipe
from mylib._core.operator import OPERATORS
from tests.contract import all_cases
from tests.contract.calls import (
    AsModule,
    Everything,
    leaves,
    map_tensors,
    samples,
    values_and_gradients,
)
from tests.helpers import LAYOUTS, assert_agree

CASES = all_cases()
# ONNX has no backward pass.
FORWARD_OPERATORS = sorted(name for name in OPERATORS if not name.endswith("_backward"))
# Before 2.14, Inductor shares one buffer between a tile's rows in this operator's own gradient.
# That is a double backward, which `torch.compile` does not offer to a model.
MISCOMPILED = ["local_correlation_backward"] * (torch.__version__ < "2.14")


@pytest.fixture
def module(operator):
    return AsModule(operator, samples(operator)[0]).eval()


def assert_behaves_like(actual, module):
    assert_agree(
        values_and_gradients(actual, module.inputs), values_and_gradients(module, module.inputs)
    )


def test_opcheck(operator, real_device):
    args = samples(operator, device=real_device)[0]
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for layout in (torch.clone, *LAYOUTS.values()):
        results = torch.library.opcheck(
            operator.op, leaves(map_tensors(layout, args)), test_utils=checks
        )
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("family", recipe.families())
def test_inductor_with_dynamic_shapes(family, real_device):
    torch.compiler.reset()
    operators = [each for each in OPERATORS.values() if each.family == family]
    module = Everything((each, samples(each, device=real_device)[0]) for each in operators)
    # Inputs that take no gradient in their own operator's tests take none here.
    wanted = [
        CASES[o.name].differentiable and o.name not in MISCOMPILED
        for o, n in zip(operators, module.counts, strict=True)
        for _ in range(n)
    ]

    def only_wanted(function):
        return lambda *given: function(
            *[t if w else t.detach() for t, w in zip(given, wanted, strict=True)]
        )

    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    assert_agree(*[values_and_gradients(only_wanted(f), module.inputs) for f in (compiled, module)])


def test_export_keeps_the_gradient(operator, module):
    saved = io.BytesIO()
    torch.export.save(torch.export.export(module, module.inputs), saved)
    program = torch.export.load(io.BytesIO(saved.getvalue()))
    assert operator.op in [node.target for node in program.graph.nodes]
    assert_behaves_like(program.module(), module)


def test_jit_trace_saves_and_loads(module):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, module.inputs), saved)
    assert_behaves_like(torch.jit.load(io.BytesIO(saved.getvalue())), module)


@pytest.mark.parametrize("exporter", ["dynamo", "exported program", "torchscript"])
@pytest.mark.slow
def test_onnx_runtime_runs_the_export(exporter, tmp_path):
    module = Everything(
        (OPERATORS[name], samples(OPERATORS[name])[0]) for name in FORWARD_OPERATORS
    ).eval()
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    path = tmp_path / "model.onnx"
    model = torch.export.export(module, module.inputs) if exporter == "exported program" else module
    inputs = {f"input{n}": tensor.numpy() for n, tensor in enumerate(module.inputs)}
    dynamo = exporter != "torchscript"
    torch.onnx.export(
        model, module.inputs, path, input_names=list(inputs), dynamo=dynamo, verbose=False
    )
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    # Some exporters rename an input that is also an output.
    feed = {used.name: inputs[used.name.removesuffix("_orig")] for used in session.get_inputs()}
    outputs = session.run(None, feed)
    for part, name in zip(module.parts, FORWARD_OPERATORS, strict=True):
        part.function = CASES[name].in_onnx or part.function
    assert_agree([torch.from_numpy(output) for output in outputs], module(*module.inputs))
