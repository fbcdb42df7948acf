"""The digits example, cut short."""

import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def test_it_prunes_restores_and_plots(tmp_path, monkeypatch, capsys):
    pytest.importorskip("sklearn")
    pytest.importorskip("matplotlib")
    script, picture = Path(__file__).parents[2] / "examples/pruning.py", tmp_path / "plot.png"
    monkeypatch.setattr(sys, "argv", ["", "--steps=2", "--epochs=2", f"--output={picture}"])
    runpy.run_path(str(script), run_name="__main__")
    _, dense, _, pruned, restored, _ = map(str.split, capsys.readouterr().out.splitlines())
    assert int(pruned[1].replace(",", "")) < int(dense[1].replace(",", "")) / 5
    assert pruned[2] == restored[-1]
    assert float(pruned[2].rstrip("%")) > 90
    assert picture.read_bytes().startswith(b"\x89PNG")
