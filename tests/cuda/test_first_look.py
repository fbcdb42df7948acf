"""The first stage of scripts/gpu_check.sh, rehearsed on the CPU."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from mylib._core.operator import OPERATORS
from mylib._core.selfcheck import CHECKED

SCRIPTS = Path(__file__).parents[2] / "scripts"


def gpu_check(folder, *stages):
    for name in ("pytest", "hypothesis"):
        (folder / f"{name}.py").write_text("raise ImportError\n")
    own = {"DEVICE": "cpu", "PYTHON": sys.executable, "OUT": folder, "PYTHONPATH": folder}
    command = [SCRIPTS / "gpu_check.sh", *stages]
    return subprocess.run(command, env=os.environ | own, capture_output=True, text=True)


@pytest.mark.slow
def test_it_needs_no_test_tools_and_ends_with_every_operator(tmp_path):
    done = gpu_check(tmp_path)
    assert done.returncode == 0, done.stdout + (tmp_path / "first.err").read_text()
    rows = [line.split() for line in done.stdout.partition("torch's route\n")[2].splitlines()]
    assert {row[0] for row in rows if row[1] == "right"} >= set(CHECKED)


def test_an_unknown_stage_is_named(tmp_path):
    done = gpu_check(tmp_path, "first", "frist")
    assert done.returncode == 2 and "'frist'" in done.stderr


def test_a_wrong_operator_is_singled_out(monkeypatch, capsys):
    operator = OPERATORS["volume_lookup"]
    native = operator.native
    monkeypatch.setattr(operator, "native", lambda *args: native(*args) * 1.01)
    names = ["volume_lookup", "volume_lookup_backward"]
    monkeypatch.setattr(sys, "argv", ["first_look", "--device", "cpu", "--only", *names])
    monkeypatch.setattr(sys, "path", [*sys.path])
    assert runpy.run_path(str(SCRIPTS / "first_look.py"))["main"]() == 1
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[1:]] == [
        "WRONG",
        "right",
    ]
