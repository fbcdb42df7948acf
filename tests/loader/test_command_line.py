"""`python -m mylib`."""

import sys

import pytest

from mylib import __main__ as command_line
from mylib._core.operator import OPERATORS


def test_doctor_key_and_clear_compile_nothing(install):
    doctor, key, clear = (install.command(name) for name in ("doctor", "key", "clear"))
    assert (doctor.code, key.code, clear.code) == (0, 0, 0)
    assert "not built yet (tiny)" in doctor.stdout
    assert len(doctor.stdout.splitlines()) <= 24
    assert not install.cache.exists()
    install.set_answer(2)
    assert len({key.stdout, install.command("key").stdout}) == 2


def test_doctor_names_the_problem_and_the_cure(install):
    (install.site / "ziglang.py").touch()  # Hides the `compiler` extra.
    done = install.command("doctor", CXX=None, PATH=install.temporary)
    assert done.code == 1
    assert "PROBLEM: no C++ compiler was found. Install g++" in done.stdout


def test_build_warms_the_cache(install):
    assert install.command("build").code == 0
    assert install.probe(MYLIB_NO_BUILD=1).answer == 1


def test_clear_removes_only_what_mylib_made(warm):
    (current,) = warm.entries()
    stale = warm.cache / f"mylib-tiny-cuda-{'0' * 20}-sm80_ptx80"
    theirs = [warm.cache / name for name in ("thesis", "mylib-notes", "mylib-tiny-cpu-mine")]
    for folder in (stale, *theirs):
        folder.mkdir()
        (folder / "library.so").touch()
    assert warm.command("clear", "--unused").code == 0
    assert warm.entries() == sorted([current, *theirs])
    assert warm.command("clear").code == 0
    assert warm.entries() == sorted(theirs)
    assert all((folder / "library.so").exists() for folder in theirs)


@pytest.mark.parametrize("factor", [1, 1.1, float("nan")])
@pytest.mark.slow
def test_check_fails_on_a_mismatch(monkeypatch, capsys, factor):
    operator = OPERATORS["spatial_correlation"]
    native = operator.native
    monkeypatch.setattr(operator, "native", lambda *args: native(*args) * factor)
    monkeypatch.setattr(sys, "argv", ["mylib", "check"])
    assert command_line.main() == (factor != 1)
    assert ("cpu spatial_correlation: ok" in capsys.readouterr().out) == (factor == 1)
