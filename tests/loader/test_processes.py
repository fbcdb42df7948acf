"""Imports that tuner, die, fail, fork and reload."""

import errno
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

import mylib
from mylib._build import workspaces
from mylib._build.builder import locked
from tests.loader.install import REPORT, is_running, wait_until


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["SIGKILL", "SIGTERM"])
def test_a_killed_builder_blocks_nobody(install, how):
    builder = install.start_held()
    builder.send_signal(how)
    wait_until(lambda: not any(map(is_running, install.compilers())), 20)
    assert [entry.name[:15] for entry in install.entries()] == ["mylib-workspace"]
    install.release()
    assert install.probe().answer == 1
    assert [entry.name[:10] for entry in install.entries()] == ["mylib-tiny"]


def test_retry_after_ctrl_c_in_the_same_process(install):
    interrupted = f"""
import os, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    import mylib
except KeyboardInterrupt:
    while os.path.exists({str(install.tools / "hold")!r}):
        time.sleep(0.02)
"""
    builder = install.start_held("-c", interrupted + REPORT)
    builder.send_signal(signal.SIGINT)
    wait_until(lambda: not is_running(install.compilers()[0]))
    install.release()
    assert install.report(builder).answer == 1
    assert (len(install.compilers()), len(install.entries())) == (2, 1)


def test_retry_after_a_compile_error_in_the_same_process(install):
    mended = install.source.read_text()
    install.source.write_text("no such thing")
    failing = f"""
try:
    import mylib
    raise SystemExit("no error")
except RuntimeError as error:
    assert "bind.cpp:1:1: error" in str(error), error
    open({str(install.source)!r}, "w").write({mended!r})
"""
    assert install.probe(failing, MYLIB_BACKEND="native").answer == 1


def start_waiters(install, count):
    waiters = [install.start() for _ in range(count)]
    wait_until(lambda: all("waiting for another" in each.errors.read_text() for each in waiters))
    return waiters


def test_eight_processes_compile_once(install):
    processes = [install.start_held(), *start_waiters(install, 7)]
    install.release()
    assert [install.report(process).answer for process in processes] == [1] * 8
    assert len(install.compilers()) == 1


def test_eight_threads_compile_once(install):
    threads = """
import concurrent.futures, mylib
from mylib._build import loader
with concurrent.futures.ThreadPoolExecutor(8) as pool:
    assert all(pool.map(lambda _: loader.kernels_for("tiny", "cpu", "native", None), range(8)))
"""
    assert install.probe(threads, MYLIB_BACKEND="reference").answer == 1
    assert len(install.compilers()) == 1


def test_waiters_see_the_builders_error(warm):
    warm.set_answer(2)
    (warm.tools / "fail").touch()
    processes = [warm.start_held(), *start_waiters(warm, 2)]
    warm.release()
    for report in map(warm.report, processes):
        assert (report.answer, report.backend) == (None, "reference")
        assert "the planted fault" in report.reason
    assert len(warm.compilers()) == 1


def test_a_broken_compiler_fails_fast_until_something_changes(install):
    (install.tools / "fail").touch()
    first = install.probe()
    assert (first.backend, first.sum, first.stderr.count("planted")) == ("reference", 3, 1)
    assert "python -m mylib build" in first.reason
    assert "the planted fault" in Path(first.reason.split()[-1]).read_text()
    assert (install.probe().reason, len(install.compilers())) == (first.reason, 1)
    assert "the planted fault" in install.command("doctor").stdout

    assert (install.command("build").code, len(install.compilers())) == (1, 2)
    (install.tools / "fail").unlink()
    install.compiler.write_text(install.compiler.read_text() + "# a newer version\n")
    assert install.probe().answer == 1
    assert not list(install.cache.glob("*.failed"))


def test_a_compiler_killed_for_memory_is_tried_again(install):
    install.write_tool("compiler", "#!/bin/sh\necho 'fatal error: Killed signal' >&2; exit 1\n")
    assert "MAX_JOBS=1" in install.probe().reason
    assert not list(install.cache.glob("*.failed"))


@pytest.mark.parametrize("compiler", [None, "no-such-compiler"])
def test_a_missing_compiler_is_named(install, compiler):
    without_zig = "import sys; sys.modules['ziglang'] = None"
    report = install.probe(without_zig, CXX=compiler, PATH=install.temporary)
    assert (report.backend, report.sum) == ("reference", 3)
    assert (compiler or "Install g++ or clang++") in report.reason
    assert compiler or "[compiler]" in report.reason


REAL_KERNELS = """
import importlib, multiprocessing, sys, torch, mylib

def correlate(_=None):
    image = torch.ones(1, 3, 2, 2, requires_grad=True)
    sys.modules["mylib"].spatial_correlation_sample(image, image)[0, 0, 0, 0, 0].backward()
    return image.grad.sum().item() + torch.ops.mylib.spatial_correlation(
        image, image, (1, 1), (1, 1), (1, 1), (0, 0), (1, 1), (1, 1)).sum().item()
"""


def run_with_real_kernels(script, tmp_path):
    (tmp_path / "script.py").write_text(REAL_KERNELS + script)
    site = str(Path(mylib.__file__).parents[1])
    command = ["env", f"PYTHONPATH={site}", "MYLIB_NO_BUILD=1", sys.executable, "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_reloading_is_harmless(tmp_path):
    script = """
import gc
names = [name for name in sys.modules if name.split(".")[0] == "mylib"]
for order in (names, reversed(names)):
    for name in order:
        importlib.reload(sys.modules[name])
    assert correlate() == 18
for name in names:
    del sys.modules[name]
gc.collect()
import mylib
assert correlate() == 18 and mylib.status().cpu.backend == "native"
"""
    run_with_real_kernels(script, tmp_path)


@pytest.mark.slow
def test_fork_and_spawn_workers_do_not_rebuild(tmp_path):
    script = """
if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(correlate, [0]) == [18]
"""
    run_with_real_kernels(script, tmp_path)


@pytest.mark.long
def test_soak(install):
    """Several importers on a cold cache, some of them killed at random moments."""
    chance = random.Random(0)
    started = time.monotonic()
    install.probe()
    cold = time.monotonic() - started
    for answer in range(2, 52):
        shutil.rmtree(install.cache)
        install.set_answer(answer)
        survivor, *victims = chance.sample([install.start() for _ in range(3)], 3)
        for victim in victims:
            time.sleep(chance.uniform(0, cold * 0.7))
            victim.send_signal(chance.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
        assert install.report(survivor).answer == answer
        for victim in victims:
            install.finish(victim)
        wait_until(lambda: not any(map(is_running, install.compilers())), 20)
        assert [entry.name[:10] for entry in install.entries()] == ["mylib-tiny"]
        assert not list(install.temporary.iterdir())
        (install.tools / "compiles").unlink()


def with_flock(body):
    return f"import errno, fcntl\ndef flock(*_):\n    {body}\nfcntl.flock = flock\n"


@pytest.mark.parametrize("same_machine", [True, False])
def test_two_nodes_whose_locks_do_not_meet_both_get_kernels(install, same_machine):
    node = with_flock("pass")
    other = node + ("" if same_machine else "import platform; platform.node = lambda: 'other'\n")
    processes = [install.start_held("-c", each + REPORT) for each in (node, other)]
    install.release()
    assert [install.report(process).answer for process in processes] == [1, 1]
    assert [entry.name[:10] for entry in install.entries()] == ["mylib-tiny"]


def test_a_file_system_without_locks_builds_all_the_same(install):
    assert install.probe(with_flock("raise OSError(errno.ENOLCK, 'no locks')")).answer == 1


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ESTALE, errno.EOPNOTSUPP, errno.ENOSYS])
def test_each_way_of_lacking_locks_is_passed_over(monkeypatch, tmp_path, code):
    flock = mock.Mock(side_effect=OSError(code, "no locks"))
    monkeypatch.setattr("fcntl.flock", flock)
    with locked(tmp_path):
        flock.assert_called_once()


def test_another_machines_workspace_goes_only_when_it_is_old(tmp_path):
    old, new = (tmp_path / f"mylib-workspace-{'0' * 16}_99999999_0000000{n}" for n in (0, 1))
    for folder in (old, new):
        folder.mkdir()
    os.utime(old, (0, 0))
    workspaces.sweep(tmp_path)
    assert list(tmp_path.iterdir()) == [new]
