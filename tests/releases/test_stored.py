"""What each release stored still opens, and what it offered can still be called."""

import inspect
import json
import pkgutil
import re

import pytest
import torch
from torch import nn

import mylib
from tests.quantization.networks import Flat, Residual, Unusual, distance, tied
from tests.releases import FOLDER, outputs_of, public_interface
from tests.releases.write import (
    dense_transformer,
    grus,
    pruned_layers,
    quantized_models,
    whole_models,
)

FLOAT = {"integer_flat": Flat, "integer_unusual": Unusual, "integer_four_bits": Residual}
FLOAT |= {"integer_tied": tied, "integer_tied_four_bits": tied}


def each(pattern):
    paths = sorted(FOLDER.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.name}")


def assert_gives_the_stored_result(module, folder, name):
    inputs, expected = torch.load(folder / "results.pt")[name]
    # Where activations are quantized, another CPU may round one onto the next level.
    atol = {"convolutions": 2e-3, "encoder": 3e-2}.get(name.rpartition("_")[2], 1e-4)
    torch.testing.assert_close(outputs_of(module, inputs), expected, rtol=1e-4, atol=atol, msg=name)


@each("pickles.pt")
def test_pickled_modules(path):
    stored = torch.load(path, weights_only=False)
    for name, module in stored["modules"].items():
        assert_gives_the_stored_result(module, path.parent, name)
        assert repr(module)
        if isinstance(module, nn.Module):
            module.load_state_dict(module.state_dict())
            assert_gives_the_stored_result(module.cpu(), path.parent, name)
    assert stored["report"] == stored["modules"]["QuantizedLSTM"].report()
    for name in ("observed_LSTM", "aware_LSTM"):
        int8 = mylib.QuantizedLSTM.from_observed(stored["modules"][name])
        assert_gives_the_stored_result(int8, path.parent, "QuantizedLSTM")
    scripted = torch.jit.script(stored["modules"]["after_scripting"])
    assert_gives_the_stored_result(scripted, path.parent, "after_scripting")


@each("pickles.pt")
def test_masks(path):
    stored = torch.load(path, weights_only=False)
    for name, fresh, _ in list(pruned_layers())[:2]:
        for module in fresh.modules():
            if hasattr(module, "pruned_outputs"):
                module.pruned_outputs.clear()
        fresh.load_state_dict(stored[name])
        assert_gives_the_stored_result(fresh, path.parent, name)
    *parametrizations, widen, add_bias = stored["parts"]
    assert [each.pruned_outputs for each in parametrizations] == [{1, 2}] * 3
    assert parametrizations[0](torch.arange(4.0)).tolist() == [0, 3]
    layer = nn.Linear(1, 4)
    layer._bias = torch.ones(4)
    assert add_bias(layer, (), widen(layer, (), torch.ones(2))).tolist() == [2, 0, 0, 2]


@pytest.mark.slow
@each("checkpoints.pt")
def test_checkpoints(path):
    torch.manual_seed(1)
    fresh = {name: module for name, module, _ in (*grus(), *whole_models())}
    for name, state in torch.load(path).items():
        fresh[name].load_state_dict(state)
        assert_gives_the_stored_result(fresh[name], path.parent, name)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@each("quantized_models.pt")
def test_quantized_models(path):
    fresh = {name: model for name, model, _ in quantized_models()}
    records = torch.load(path, weights_only=False)
    for name, (pickled, state, x, expected) in records.items():
        assert distance(pickled(x), expected) < 2e-3, name
        for model in (pickled, fresh[name]):
            model.load_state_dict(state)
            assert distance(model(x), expected) < 2e-3, name
        fresh[name].load_state_dict(fresh[name].state_dict())
        assert distance(fresh[name](x), expected) < 2e-3, name
        if "quantization_layout" in state:
            assert distance(mylib.load_quantized(FLOAT[name](), state)(x), expected) < 2e-3, name
        if name.startswith("aware"):
            converted = records[name.replace("aware", "integer")][3]
            for model in (pickled, fresh[name]):
                assert distance(mylib.convert_qat(model)(x), converted) < 2e-3, name
            assert distance(mylib.calibrate(pickled, [x])(x), expected) < 0.3, name
    assert not torch.overrides.has_torch_function((x,))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@each("quantized_models.pt")
def test_quantized_pickles_still_export_in_integers(path, tmp_path):
    from tests.quantization.runtime import Exported

    small, _, x, expected = torch.load(path, weights_only=False)["integer_flat"]
    exported = Exported(small, x, tmp_path, False)
    assert (exported.running["QLinearConv"], exported.running["QLinearAdd"]) == (3, 1)
    assert distance(exported(x), expected) < 0.01


@each("others.pt")
def test_plans_summaries_and_hooks(path):
    plan, error, results, functions = torch.load(path, weights_only=False)
    assert plan.summary.widths["0"] == (16, 8) and plan.summary.error == error and str(plan.summary)
    assert plan.apply(nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2)))[1].in_features == 8
    for name, (model, x, expected) in results.items():
        torch.testing.assert_close(model(x), expected, rtol=0, atol=0.03, msg=name)
    assert functions == (mylib.calibrate, mylib.load_pruned, mylib.mask_layer, mylib.QConfig(20))


@pytest.mark.slow
@each("transformer")
def test_pruned_transformers(path):
    auto = pytest.importorskip("transformers").AutoModelForMaskedLM
    tokens, logits = torch.load(path / "result.pt")
    loaded = mylib.load_pruned(auto, path)
    planned = mylib.Plan.load(path / "plan.json").apply(dense_transformer())
    planned.load_state_dict(loaded.state_dict())
    for model in (loaded, planned):
        torch.testing.assert_close(model(tokens).logits, logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@each("quantized_*/config.json")
def test_quantized_transformers(path):
    kind, part, x, expected = torch.load(path.with_name("result.pt"))
    loaded = mylib.load_quantized(getattr(pytest.importorskip("transformers"), kind), path.parent)
    assert distance(loaded.get_submodule(part)(x)[0], expected) < 0.02


@each("*.pt2")
def test_exported_programs(path):
    assert_gives_the_stored_result(torch.export.load(path).module(), path.parent, path.stem)


@each("*ed")
def test_torchscript_files(path):
    assert_gives_the_stored_result(torch.jit.load(path), path.parent, path.stem)


@each("quantizers.pt")
def test_quantizer_checkpoints(path):
    for name, record in torch.load(path).items():
        module = mylib.FakeQuantize(**record["options"])
        module.load_state_dict(record["state"])
        outputs = [module.train(training)(record["input"]) for training in (False, True)]
        torch.testing.assert_close(outputs, record["outputs"], msg=name)


def assert_takes_every_call(function, parameters, name):
    old = inspect.signature(eval(f"lambda {parameters}: None")).parameters
    new = inspect.signature(function).parameters
    for position, before in enumerate(old.values()):
        now = new[before.name]
        assert before.default in (before.empty, now.default), name
        if before.kind == before.POSITIONAL_OR_KEYWORD:
            assert (list(new)[position], now.kind) == (before.name, before.kind), name
        else:
            assert now.kind in (before.kind, now.POSITIONAL_OR_KEYWORD), name
    added = (each for key, each in new.items() if key not in old)
    assert all(each.default is not each.empty or "VAR" in each.kind.name for each in added), name


@each("interface.json")
def test_names_signatures_and_schemas(path):
    stored = json.loads(path.read_text())
    for name, parameters in stored["names"].items():
        if name.endswith("quantize_lstm"):  # The changelog has the upgrade steps of these two.
            continue
        parameters = parameters and parameters.replace("importance='l2'", "importance=None")
        found = pkgutil.resolve_name(name)
        if parameters is not None:
            if name.endswith(("Function.apply", "AutoFn.apply")):
                found = found.__self__._plain  # To which it hands all its arguments.
            assert_takes_every_call(found, parameters, name)
    assert set(stored["schemas"]) <= set(public_interface()["schemas"])


def test_no_file_names_the_writers_folders():
    for path in FOLDER.glob("*/**/*.*"):
        assert not re.search(rb"site-packages|/\w+\.py\b\"|File \\?\"", path.read_bytes()), path
