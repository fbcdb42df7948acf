"""The package as a whole: its names, its layering and its wheel."""

import importlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import mylib
from mylib._build import recipe

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("family", recipe.families())
def test_every_public_name_is_in_mylib_and_documented(family):
    module = importlib.import_module(f"mylib.{family}")
    for name in module.__all__:
        assert getattr(mylib, name) is getattr(module, name)
        assert name in mylib.__all__
        assert getattr(module, name).__doc__, name


def test_only_bindings_include_torch():
    for path in recipe.SOURCE_ROOT.glob("*/*"):
        if path.suffix in (".h", ".cpp", ".cu", ".cuh") and not path.name.startswith(
            ("bind", "stable")
        ):
            assert not any(text in path.read_text() for text in ("<torch/", "common/bind")), path


@pytest.mark.slow
def test_a_wheel_installed_elsewhere_runs_natively(tmp_path):
    pytest.importorskip("build")
    source = tmp_path / "source"
    shutil.copytree(ROOT / "mylib", source / "mylib")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    # With no options this makes an sdist, and the wheel from that.
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    (wheel,) = source.glob("dist/*-py3-none-any.whl")
    shipped = set(zipfile.ZipFile(wheel).namelist())
    sources = [path for path in (ROOT / "mylib").rglob("*.*") if "__pycache__" not in path.parts]
    assert {path.relative_to(ROOT).as_posix() for path in sources} <= shipped

    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    script = f"""
import torch, mylib
assert mylib.__file__.startswith({str(site)!r}) and mylib.status().cpu.backend == "native"
assert mylib.spatial_correlation_sample(*torch.ones(2, 1, 3, 1, 1)).item() == 3
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)
