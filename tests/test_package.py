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
from tests.test_docs import blocks_of

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("family", recipe.families())
def test_every_public_name_is_in_mylib(family):
    module = importlib.import_module(f"mylib.{family}")
    for name in module.__all__:
        assert getattr(mylib, name) is getattr(module, name)
        assert name in mylib.__all__


def test_only_bindings_include_torch():
    for path in recipe.SOURCE_ROOT.rglob("*.*"):
        if path.suffix in (".h", ".cpp", ".cu", ".cuh") and not path.name.startswith(
            ("bind", "stable")
        ):
            assert not any(
                text in path.read_text("utf-8") for text in ("<torch/", "common/bind")
            ), path


@pytest.mark.slow
@pytest.mark.end_to_end
def test_installed_from_a_wheel_or_a_git_url_it_runs_the_first_job(tmp_path):
    pytest.importorskip("build"), pytest.importorskip("transformers")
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

    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "All"]):
        subprocess.run([*git, *command, *["--quiet"] * (command[0] != "add")], check=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    (job,) = blocks_of(ROOT / "README.md")
    for number, package in enumerate((wheel, f"git+{source.as_uri()}")):
        site = tmp_path / f"site{number}"
        subprocess.run([*pip, "--no-index", "--target", site, package], check=True)
        script = f"""
import torch, mylib
assert mylib.__file__.startswith({str(site)!r}) and mylib.status().cpu.backend == "native"
assert mylib.spatial_correlation_sample(*torch.ones(2, 1, 3, 1, 1)).item() == 3
{job}"""
        environment = os.environ | {"PYTHONPATH": str(site)}
        command = [sys.executable, "-c", script]
        printed = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
        before, after = map(float, printed.split()[-2:])
        assert after < 1.03 * before and "(4.0x smaller)" in printed
