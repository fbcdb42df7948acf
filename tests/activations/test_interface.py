"""timm's names, errors, layouts, and the activations in graphs."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import mylib
from mylib._core.operator import OPERATORS
from tests.activations.exact import ours
from tests.helpers import assert_agree, assert_same_bits, saved_bytes, value_and_gradient


def class_name(kind):
    return kind.title().replace("_", "")


def all_kinds(save):
    modules = (
        mylib.GeluMe,
        mylib.GeluTanhMe,
        mylib.SwishMe,
        mylib.MishMe,
        mylib.HardSwishMe,
        mylib.HardMishMe,
        mylib.HardSigmoidMe,
    )
    return nn.Sequential(*(module(save=save) for module in modules))


def test_every_name_computes_the_same(kind):
    x, grad = torch.randn(2, 40)
    before = x.clone()
    value, gradient = value_and_gradient(ours(kind), x, grad)
    for function in (
        getattr(mylib, f"{class_name(kind)}Me")(inplace=True),
        getattr(mylib, f"{class_name(kind)}AutoFn").apply,
        getattr(mylib, f"{kind}_fwd"),
        lambda x: getattr(mylib, f"{kind}_me")(x, True),
    ):
        assert_same_bits(value_and_gradient(function, x, grad), (value, gradient))
    assert_same_bits(getattr(mylib, f"{kind}_bwd")(x, grad), gradient)
    assert_same_bits(mylib.hard_sigmoid_fwd(x, inplace=True), mylib.hard_sigmoid_me(x))
    assert_same_bits(x, before)


def test_the_backward_formula_broadcasts():
    x = torch.randn(3, 4)
    assert_same_bits(
        mylib.swish_bwd(x, torch.tensor(2.0)), mylib.swish_bwd(x, torch.full_like(x, 2))
    )


def test_errors():
    with pytest.raises(TypeError, match=r"x must be .* got torch\.int64"):
        mylib.swish_me(torch.arange(3))
    for make in (
        lambda: mylib.mish_me(torch.ones(1), save="bits"),
        lambda: mylib.MishMe(save="bits"),
    ):
        with pytest.raises(ValueError, match="save must be 'input' or 'output', got 'bits'"):
            make()


def test_modules_copy_and_print():
    module = mylib.HardMishMe(save="output")
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert repr(twin) == "HardMishMe(save='output')"
        assert not twin.state_dict()


def test_channels_last_is_kept_without_a_copy(monkeypatch, save):
    x, grad = (t.contiguous(memory_format=torch.channels_last) for t in torch.randn(2, 2, 3, 4, 5))
    monkeypatch.setattr(torch.Tensor, "copy_", None)
    results = value_and_gradient(ours("swish", save), x, grad)
    assert [result.stride() for result in results] == [x.stride()] * 2


def test_jit_and_fx_traces(save):
    model, x, saved = all_kinds(save), torch.randn(3, 9), io.BytesIO()
    torch.jit.save(torch.jit.trace(model, torch.randn(2)), saved)
    for traced in (torch.jit.load(io.BytesIO(saved.getvalue())), torch.fx.symbolic_trace(model)):
        assert_same_bits(value_and_gradient(traced, x), value_and_gradient(model, x))


def test_a_scriptable_model_stays_scriptable(save):
    model, x, saved = all_kinds(save), torch.randn(3, 9, requires_grad=True), io.BytesIO()
    torch.jit.save(torch.jit.script(model), saved)
    scripted = torch.jit.load(io.BytesIO(saved.getvalue()))
    assert_same_bits(value_and_gradient(scripted, x), value_and_gradient(model, x))
    assert saved_bytes(lambda: scripted(x)) == saved_bytes(lambda: model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.slow
def test_onnx(dtype, dynamo, tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    model, x, path = (
        all_kinds("output").eval(),
        torch.randn(3, 9).to(dtype) * 4,
        tmp_path / "m.onnx",
    )
    torch.onnx.export(model, (x,), path, dynamo=dynamo, input_names=["x"], verbose=False)
    onnx.checker.check_model(path, full_check=True)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_agree(torch.from_numpy(output), model(x))


@pytest.mark.slow
def test_compiled_activations_fuse_and_save_no_more_than_torchs(monkeypatch, save):
    def model(*activations):
        torch.manual_seed(0)
        return nn.Sequential(*(m for each in activations for m in (nn.Linear(64, 64), each)))

    theirs = model(nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid())
    swapped = mylib.swap_activations(copy.deepcopy(theirs), save)
    x = torch.randn(512, 64, requires_grad=True)
    expected = value_and_gradient(theirs, x)
    for name in ("activation", "activation_with_bits"):
        monkeypatch.setattr(OPERATORS[name], "native", None)
    torch.compiler.reset()
    theirs, swapped = (torch.compile(each, fullgraph=True) for each in (theirs, swapped))
    assert_agree(value_and_gradient(swapped, x), expected)
    assert saved_bytes(lambda: swapped(x)) <= saved_bytes(lambda: theirs(x))


def test_the_backward_formulas_promote_as_a_product_does():
    x, grad = torch.randn(5), torch.randn(5, dtype=torch.float64)
    torch.testing.assert_close(mylib.hard_sigmoid_bwd(x.clamp(-2, 2), grad), grad / 6)
