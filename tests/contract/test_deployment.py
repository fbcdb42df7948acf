"""The contract, part four: every operator in graphs that leave Python, or leave mylib behind."""

import subprocess
import sys

import pytest
import torch

import mylib
from mylib._core.operator import OPERATORS
from tests.contract.calls import Everything, samples
from tests.helpers import assert_agree, in_int8

pytestmark = pytest.mark.slow


def everything(choose):
    return Everything((op, args) for op in OPERATORS.values() for args in choose(samples(op)))


def test_every_operator_runs_from_an_aotinductor_package(tmp_path):
    module = everything(lambda each: (each[0], each[-1]))
    program = torch.export.export(module, module.inputs)
    assert {op.op for op in OPERATORS.values()} <= {node.target for node in program.graph.nodes}
    path = str(tmp_path / "package.pt2")
    quick = {
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "aot_inductor.precompile_headers": False,
    }
    torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=quick)
    assert_agree(torch._inductor.aoti_load_package(path)(*module.inputs), module(*module.inputs))


WITHOUT_MYLIB = """
import sys, torch
sys.modules["mylib"] = None
torch.save(torch.export.load("program.pt2").module()(*torch.load("inputs.pt")), "outputs.pt")
"""


def test_a_decomposed_program_runs_without_mylib(tmp_path):
    module = everything(lambda each: each[:1])
    program = torch.export.export(module, module.inputs).run_decompositions(mylib.decompositions())
    spaces = {getattr(node.target, "namespace", "aten") for node in program.graph.nodes}
    assert spaces == {"aten"}
    torch.export.save(program, tmp_path / "program.pt2")
    torch.save(module.inputs, tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_MYLIB], cwd=tmp_path, check=True)
    assert_agree(torch.load(tmp_path / "outputs.pt"), module(*module.inputs))


def model_and_input():
    layers = [torch.nn.Linear(4, 4), mylib.SwishMe(save="output"), mylib.FakeQuantize(axis=2)]
    model = torch.nn.Sequential(*layers, mylib.LSTM(4, 5))
    model(x := torch.randn(3, 2, 4))
    return model.eval(), x


@pytest.mark.parametrize("int8", [False, True])
def test_a_model_decomposes_to_core_aten_for_any_batch(int8):
    model, x = model_and_input()
    model = in_int8(model) if int8 else model
    program = torch.export.export(model, (x,), dynamic_shapes=[{1: torch.export.Dim.DYNAMIC}])
    table = torch.export.default_decompositions()
    table.update(mylib.decompositions())
    decomposed, x = program.run_decompositions(table), torch.randn(3, 7, 4)
    assert "mylib" not in decomposed.graph_module.code
    torch.testing.assert_close(decomposed.module()(x), model(x), rtol=1e-3, atol=1e-3)


def test_a_decomposed_lstm_refuses_another_length():
    model, x = model_and_input()
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    decomposed = program.run_decompositions(mylib.decompositions()).module()
    with pytest.raises((AssertionError, RuntimeError), match=r"\[0\].* 3"):
        decomposed(torch.randn(4, 2, 4))
