"""The two examples, cut short."""

import runpy
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.end_to_end]

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_calibration_keeps_a_pretrained_classifiers_accuracy(tmp_path, monkeypatch, capsys):
    pytest.importorskip("transformers")
    pytest.importorskip("matplotlib")
    picture = tmp_path / "plot.png"
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["", "--amounts=0.75", "--batches=1", f"--output={picture}"])
    runpy.run_path(str(EXAMPLES / "pruning.py"), run_name="__main__")
    lines = capsys.readouterr().out.replace(",", "").replace("%", "").splitlines()[1:-1]
    dense, plain, calibrated, restored = ([*map(float, line.split()[-3:])] for line in lines)
    assert calibrated[0] == plain[0] < 0.3 * dense[0]
    assert calibrated[1] > max(plain[1] + 10, dense[1] - 15)
    assert calibrated[2] < plain[2] / 2
    assert restored == calibrated
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_gradual_pruning_trains_restores_and_plots(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    script, picture = EXAMPLES / "gradual_pruning.py", tmp_path / "plot.png"
    monkeypatch.setattr(sys, "argv", ["", "--steps=2", "--epochs=2", f"--output={picture}"])
    runpy.run_path(str(script), run_name="__main__")
    _, dense, _, pruned, restored, _ = map(str.split, capsys.readouterr().out.splitlines())
    assert int(pruned[1].replace(",", "")) < int(dense[1].replace(",", "")) / 5
    assert pruned[2] == restored[-1]
    assert float(pruned[2].rstrip("%")) > 90
    assert picture.read_bytes().startswith(b"\x89PNG")
