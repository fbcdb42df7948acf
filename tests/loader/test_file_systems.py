"""Caches and installs in awkward, damaged or unsafe places."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.loader.install import Install, after_mounting, unshared


def read_only(folder):
    return after_mounting(f"mount --bind {folder} {folder}; mount -o remount,bind,ro {folder}")


@pytest.mark.parametrize("home", ["read-only", "missing", "no passwd entry"])
def test_without_a_usable_home_the_cache_is_temporary(install, home):
    folder, prefix = install.root / "home", []
    if home == "read-only":
        folder.mkdir()
        prefix = read_only(folder)
    elif home == "no passwd entry":
        folder, prefix = None, unshared("--user", "--map-user=54321")
    report = install.probe(HOME=folder, MYLIB_CACHE_DIR=None, prefix=prefix)
    assert report.answer == 1
    assert Path(report.library).is_relative_to(install.temporary)
    assert not (install.root / "~").exists()
    assert (install.root / "home").exists() == (home == "read-only")


def test_a_read_only_warm_cache_needs_no_compiler(warm):
    options = {"prefix": read_only(warm.cache), "CXX": "no-such-compiler"}
    report = warm.probe(**options)
    assert (report.answer, report.stderr) == (1, "")
    assert warm.command("doctor", **options).code == 0


@pytest.mark.slow
def test_odd_characters_in_every_path(tmp_path):
    odd = "a b$c:dé'"
    install = Install(tmp_path, site=f"site {odd}")
    torch_site = tmp_path / f"torch {odd}"
    torch_site.mkdir()
    (torch_site / "torch").symlink_to(Path(torch.__file__).parent)
    # PYTHONPATH cannot hold a colon.
    before = f"import sys; sys.path[:0] = {[str(install.site), str(torch_site)]!r}\n"
    before += f"import torch; assert {odd!r} in torch.__file__\n"
    report = install.probe(
        before, MYLIB_CACHE_DIR=tmp_path / f"cache {odd}", PYTHONPATH=None, fresh=True
    )
    assert report.answer == 1, report.reason
    assert odd in report.library
    assert not list(install.temporary.iterdir())


@pytest.mark.parametrize("damage", ["truncated", "altered", "no hash"])
def test_a_damaged_entry_is_rebuilt(warm, damage):
    (library,) = warm.cache.glob("*/library.so")
    content = library.read_bytes()
    if damage == "no hash":
        library.with_suffix(".sha256").unlink()
    else:
        library.write_bytes(content[:1000] if damage == "truncated" else content[:-1] + b"x")
    assert (warm.probe().answer, len(warm.compilers())) == (1, 1)


def test_a_cache_that_others_can_write_is_refused(warm):
    warm.cache.chmod(0o777)
    report = warm.probe()
    assert (report.answer, report.sum) == (None, 3)
    assert f"{warm.cache} is writable by other users" in report.reason


def test_a_library_that_others_can_write_is_replaced(warm):
    (library,) = warm.cache.glob("*/library.so")
    library.chmod(0o777)
    assert (warm.probe().answer, len(warm.compilers())) == (1, 1)
    assert library.stat().st_mode & 0o777 == 0o755


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid() != 0, reason="only root can chown")
def test_another_users_cache_is_refused(warm):
    os.chown(warm.cache, 54321, 54321)
    assert "belongs to another user (uid 54321)" in warm.probe().reason


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("noexec", "mounted noexec"),
        ("size=16k", "No space left on device"),
        ("size=2m", "No space left on device"),
    ],
    ids=["noexec", "full before compiling", "full while compiling"],
)
def test_an_unusable_file_system_is_named(install, options, cause):
    install.cache.mkdir()
    install.source.write_text(install.source.read_text() + "char ballast[8 << 20] = {1};\n")
    mount = f"mount -t tmpfs -o mode=755,{options} none {install.cache}"
    nothing_published = f"""
import atexit, glob, os
atexit.register(lambda: glob.glob({str(install.cache)!r} + "/*/") and os._exit(1))
"""
    report = install.probe(nothing_published, prefix=after_mounting(mount))
    assert (report.backend, report.sum) == ("reference", 3)
    assert cause in report.reason


@pytest.mark.slow
def test_a_patch_of_torchs_path_that_has_no_effect_is_noticed(tmp_path):
    home = tmp_path / "odd place" / "torch"
    script = f"""
import pathlib, torch
from torch.utils import cpp_extension
from mylib._build import compile_child
torch.__file__ = {str(home / "__init__.py")!r}
cpp_extension.include_paths = lambda: [{str(home / "include")!r}]
compile_child._give_torch_a_plain_path(pathlib.Path({str(tmp_path / "alias")!r}))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 1 and f"cannot build from {home}" in done.stdout
