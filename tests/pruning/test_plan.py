"""Saving, loading and applying plans."""

import contextlib
import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mylib import ChannelPruner, Plan, prune
from mylib.pruning.plans import plan_format
from tests.pruning.models import (
    assert_same_outputs,
    conv,
    fingerprint,
    image,
    outputs,
    roughen,
    small_cnn,
)

# Plans of format version 1 must load for ever.
VERSION_1 = """{
  "format": "mylib.pruning.plan",
  "version": 1,
  "shapes": {
    "0.weight": [4, 3, 1, 1],
    "0.bias": [4],
    "2.weight": [2, 2, 1, 1]
  },
  "rounds": [{
    "tensors": {
      "0.weight": [{"axis": 0, "keep": [[1, 2]]}],
      "0.bias": [{"axis": 0, "keep": [[1, 2]]}],
      "2.weight": [{"axis": 1, "keep": [[1], [0]]}]
    },
    "attributes": {
      "1.num_features": [4, 2]
    }
  }]
}
"""


def tiny():
    return nn.Sequential(conv(3, 4, 1), nn.InstanceNorm2d(4), conv(4, 2, 1, groups=2, bias=False))


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "plan.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return Plan.load(path)

    return load


def test_the_file_format(tmp_path, load):
    model = tiny()
    model[0].weight.data[[0, 3]] = 0
    fresh = copy.deepcopy(model)
    plan = prune(model, image(), 0.5, round_to=1, importance="l2")
    plan.save(tmp_path / "saved.json")
    assert (tmp_path / "saved.json").read_text() == VERSION_1.replace(
        '"version": 1', '"version": 2'
    ).replace("    }\n  }]", '    },\n    "config": {}\n  }]')
    assert load(VERSION_1) == plan
    assert repr(load(VERSION_1).apply(fresh)) == repr(model)
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_by_a_windows_editor_loads(load, encoding):
    assert load(VERSION_1.replace("\n", "\r\n").encode(encoding)) == load(VERSION_1)


RESTORE = """
import sys, torch, mylib
from tests.pruning.models import small_cnn
saved = torch.load(sys.argv[2], weights_only=True)
model = mylib.Plan.load(sys.argv[1]).apply(small_cnn()).eval()
model.load_state_dict(saved["state"])
assert torch.equal(model(saved["x"]), saved["y"])
print(model[0].out_channels)
"""


@pytest.mark.slow
def test_two_rounds_restore_in_a_fresh_process(tmp_path):
    model, x = roughen(small_cnn()), image()
    prune(model, x, 0.25, round_to=1, importance="l2")
    prune(model, x, 0.5, round_to=1, importance="l2").save(tmp_path / "plan.json")
    torch.save({"state": model.state_dict(), "x": x, "y": model(x)}, tmp_path / "state.pt")
    command = [sys.executable, "-c", RESTORE, tmp_path / "plan.json", tmp_path / "state.pt"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.stdout == "6\n", result.stderr


def test_rounds_apply_together_or_in_turn_and_survive_a_reload():
    model, x = roughen(small_cnn()), image()
    dense = copy.deepcopy(model)
    first = prune(model, x, 0.25, round_to=1, importance="l2")
    reloaded = first.apply(copy.deepcopy(dense))
    second = prune(reloaded, x, 0.5, round_to=1, importance="l2")
    for restored in (second.apply(model), second.apply(dense)):
        assert_same_outputs(outputs(restored, x), outputs(reloaded, x), 0)
    before = fingerprint(dense)
    with pytest.raises(ValueError, match="already been applied"):
        second.apply(dense)
    assert fingerprint(dense) == before


def test_a_model_rebuilt_between_rounds_starts_a_new_plan():
    model = small_cnn()
    prune(model, image(), 0.25, round_to=1, importance="l2")
    model[8] = nn.Linear(model[8].in_features, 3)
    rebuilt = copy.deepcopy(model)
    assert repr(prune(model, image(), 0.5, round_to=1, importance="l2").apply(rebuilt)) == repr(
        model
    )


def test_a_plan_applies_on_the_meta_device(load):
    with torch.device("meta"):
        model = tiny()
    assert load(VERSION_1).apply(model)[2].weight.shape == (2, 1, 1, 1)


def test_a_plan_applies_in_inference_mode(load):
    with torch.inference_mode():
        model = load(VERSION_1).apply(tiny())
        model.load_state_dict(model.state_dict())
        assert model(image()).shape == (2, 2, 8, 8)


def test_an_empty_plan_changes_nothing(tmp_path):
    ChannelPruner(tiny(), image()).shrink().save(tmp_path / "plan.json")
    before = fingerprint(model := tiny())
    assert fingerprint(Plan.load(tmp_path / "plan.json").apply(model)) == before


@pytest.mark.parametrize(
    ("position", "layer", "words"),
    [
        (0, conv(3, 4, 3), r"'0.weight' has shape \(4, 3, 3, 3\), not \(4, 3, 1, 1\)"),
        (0, conv(3, 4, 1, bias=False), "no tensor '0.bias'"),
        (1, nn.BatchNorm2d(4), "extra parameter '1.weight'"),
        (1, nn.ReLU(), "'1.num_features' is not 4"),
        (0, nn.LazyConv2d(4, 1), "run the model once"),
    ],
)
def test_a_plan_for_another_model_changes_nothing(load, position, layer, words):
    model = tiny()
    model[position] = layer
    before = repr(model), list(map(id, model.parameters()))
    with pytest.raises(ValueError, match=words):
        load(VERSION_1).apply(model)
    assert (repr(model), list(map(id, model.parameters()))) == before


def test_cuts_that_do_not_fit_together_change_nothing(load):
    plan = load(VERSION_1.replace('"0.bias": [{"axis": 0, "keep": [[1, 2]]}],', ""))
    before = fingerprint(model := tiny())
    with pytest.raises(ValueError, match="2 channels, but 4 in its bias"):
        plan.apply(model)
    assert fingerprint(model) == before


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (VERSION_1, " ", "empty"),
        (VERSION_1, "[1]", "must be an object"),
        (VERSION_1, "[" * 10**5, "nested too deeply"),
        ("}]\n}", "", "bad JSON.*line 1[89]"),
        ("mylib.pruning.plan", "other", '"format" must be'),
        ('"version": 1', '"version": 3', '"version" is 3'),
        ('"version": 1', '"version": 2', 'lacks the key "config"'),
        ('"version": 1', '"version": true', '"version" is true'),
        ('"version": 1', '"version": 1, "version": 1', "appears twice"),
        ('"version": 1', '"version": 1, "notes": 1', 'unknown key "notes"'),
        ('"rounds"', '"round"', 'lacks the key "rounds"'),
        ('"0.bias": [4],', "", "'0.bias'] is not listed"),
        ("[[1, 2]]", "[[1, 4]]", "'0.weight'].keep has index 4, out of range for size 4"),
        ("[[1, 2]]", "[[-1, 2]]", "got -1"),
        ("[[1, 2]]", "[[1.0, 2]]", "got 1.0"),
        ("[[1, 2]]", "[[2, 2]]", "without duplicates"),
        ("[[1, 2]]", "[1, 2]", "must be a list, got 1"),
        ("[[1, 2]]", "[[]]", "is empty"),
        ("[[1], [0]]", "[[1], [0, 1]]", "different lengths"),
        ("[[1], [0]]", "[[1], [0], [0]]", "3 rows"),
        ('"axis": 1', '"axis": 4', "axis is 4"),
        ("[[1], [0]]}", '[[1]]}, {"axis": 1, "keep": [[0]]}', "an axis twice"),
        ("[4, 2]", "[4, 0]", "num_features"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_plan_is_named(load, old, new, words):
    with pytest.raises(ValueError, match=rf"plan\.json is not a valid pruning plan: .*{words}"):
        load(VERSION_1.replace(old, new, 1))


def test_files_that_are_no_plan(load, monkeypatch):
    with pytest.raises(ValueError, match="not JSON text"):
        load(b"PK\x03\x04\xff\xfe\x80")
    monkeypatch.setattr(plan_format, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="over the limit"):
        load(VERSION_1)


def test_a_failed_save_keeps_the_old_file(load, tmp_path, monkeypatch):
    def disk_full(path, text, **options):
        path.write_bytes(text[:10].encode())
        raise OSError("disk full")

    plan = load(VERSION_1)
    monkeypatch.setattr(Path, "write_text", disk_full)
    with pytest.raises(OSError, match="disk full"):
        plan.save(tmp_path / "plan.json")
    assert [path.read_text() for path in tmp_path.iterdir()] == [VERSION_1]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


JUNK = st.recursive(st.none() | st.integers(-1, 5) | st.text(max_size=2), st.lists, max_leaves=4)


@given(data=st.data(), junk=JUNK)
def test_any_damage_is_refused_cleanly_or_harmless(data, junk):
    document = json.loads(VERSION_1)
    container, key = data.draw(st.sampled_from(list(places(document))))
    container[key] = junk
    before = fingerprint(model := tiny())
    with contextlib.suppress(ValueError):
        Plan(*plan_format.parse(json.dumps(document).encode())).apply(model)
        assert len(model[0].weight) == len(model[0].bias) == model[0].out_channels
        return
    assert fingerprint(model) == before
