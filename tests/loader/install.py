"""A private copy of mylib whose only kernel is tiny, and real processes that import it."""

import functools
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

import mylib
from mylib._build import recipe
from tests.loader.forked import Forked

# Every compile is logged, and files beside the script make it wait or fail.
_COMPILER = """#!/bin/sh
here=$(dirname "$0")
case " $* " in *" -c "*)
  echo $$ >> "$here/compiles"
  while [ -e "$here/hold" ]; do sleep 0.05; done
  if [ -e "$here/fail" ]; then echo "bind.cpp:1:1: error: the planted fault" >&2; exit 1; fi
esac
exec c++ "$@"
"""

REPORT = """
import ctypes, json, os, sys, torch, mylib
from mylib._build.loader import state
library, cpu = state.loaded.get(("tiny", "cpu")), mylib.status().cpu
print(json.dumps({
    "answer": library and ctypes.CDLL(str(library)).answer(),
    "library": library and str(library),
    "backend": cpu.backend,
    "target": cpu.target,
    "reason": cpu.reason,
    "modules": list(sys.modules),
    "sum": not library and mylib.spatial_correlation_sample(*torch.ones(2, 1, 3, 1, 1)).item(),
}))
"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


@functools.cache
def _can_unshare():
    probe = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/tmp"]
    return shutil.which("unshare") and subprocess.run(probe, capture_output=True).returncode == 0


def unshared(*options):
    if not _can_unshare():
        pytest.skip("needs Linux user and mount namespaces")
    return ["unshare", *options]


def after_mounting(script):
    """A command prefix that runs `script` in a mount namespace of the process's own."""
    return [*unshared("-rm"), "sh", "-ec", f'{script}; exec "$@"', "sh"]


class Install:
    def __init__(self, root, site="site"):
        self.root = root
        self.site, self.cache, self.tools = root / site, root / "cache", root / "tools"
        self.temporary = root / "tmp"
        self._processes = []
        native = self.site / "mylib" / "_native"
        package = Path(mylib.__file__).parent
        shutil.copytree(package, native.parent)
        for family in recipe.families():
            shutil.rmtree(native / family)
        self.source = native / "tiny" / "bind.cpp"
        for folder in (self.source.parent, self.tools, self.temporary):
            folder.mkdir(exist_ok=True)
        self.set_answer(1)
        self.compiler = self.write_tool("compiler", _COMPILER)
        ours = ("MYLIB_", "TORCH_EXTENSIONS", "TORCH_CUDA", "XDG_CACHE", "CUDA_", "PYTHONWARN")
        self.environment = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            "PYTHONPATH": str(self.site),
            "MYLIB_CACHE_DIR": str(self.cache),
            "TMPDIR": str(self.temporary),
            "CXX": str(self.compiler),
            "CUDA_VISIBLE_DEVICES": "",
        }

    def set_answer(self, answer):
        exported = 'extern "C" __attribute__((visibility("default")))'
        self.source.write_text(f"{exported} int answer() {{ return {answer}; }}\n")

    def write_tool(self, name, script):
        (self.tools / name).write_text(script)
        (self.tools / name).chmod(0o755)
        return self.tools / name

    def copy_cache_of(self, other):
        shutil.copytree(other.cache, self.cache, copy_function=shutil.copy)

    def compilers(self):
        """The process id of each compile so far."""
        log = self.tools / "compiles"
        return list(map(int, log.read_text().split())) if log.exists() else []

    def entries(self):
        return sorted(path for path in self.cache.glob("*") if path.is_dir())

    def start(self, *arguments, prefix=(), fresh=False, **variables):
        """`fresh` asks for a new interpreter, for tests of what happens as torch is imported."""
        environment = {
            k: str(v) for k, v in (self.environment | variables).items() if v is not None
        }
        errors = self.root / f"stderr{len(self._processes)}"
        arguments = arguments or ("-c", REPORT)
        with errors.open("w") as stream:
            if arguments[0] == "-c" and not (prefix or fresh):
                process = Forked(arguments[1], environment, self.root, errors)
            else:
                pipes = {"stdout": subprocess.PIPE, "stderr": stream, "text": True}
                command = [*prefix, sys.executable, *arguments]
                process = subprocess.Popen(command, env=environment, cwd=self.root, **pipes)
        process.errors = errors
        self._processes.append(process)
        return process

    def start_held(self, *arguments, **variables):
        """Starts an import, and returns once its compiler runs. That waits for `release`."""
        (self.tools / "hold").touch()
        before = len(self.compilers())
        process = self.start(*arguments, **variables)
        wait_until(lambda: len(self.compilers()) > before or process.poll() is not None)
        assert process.poll() is None, process.errors.read_text()
        return process

    def release(self):
        (self.tools / "hold").unlink()

    def finish(self, process):
        stdout = process.communicate(timeout=300)[0]
        return SimpleNamespace(
            code=process.returncode, stdout=stdout, stderr=process.errors.read_text()
        )

    def report(self, process):
        done = self.finish(process)
        assert done.code == 0, done.stderr
        return SimpleNamespace(**json.loads(done.stdout.splitlines()[-1]), stderr=done.stderr)

    def probe(self, before="", **options):
        """Runs `before`, imports mylib and reports what it loaded."""
        return self.report(self.start("-c", before + REPORT, **options))

    def command(self, *arguments, **options):
        return self.finish(self.start("-m", "mylib", *arguments, **options))

    def stop_processes(self):
        for process in self._processes:
            process.kill()
            process.communicate()
