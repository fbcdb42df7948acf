"""Lays recipes out in a workspace and drives the child process that compiles them."""

import contextlib
import json
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import toolchain, zig
from .cuda_toolkit import Toolkit, named_host_compiler
from .recipe import NVCC_FLAGS, Recipe

HEARTBEAT_SECONDS = 15

# load() asks for the standard of torch's C++ headers, which the sources do not include. g++ 9
# refuses that flag even if another follows it.
_WRAPPER = """#!/bin/sh
for word; do
  shift
  case $word in -std=c++2?) word=-std=c++17 ;; esac
  set -- "$@" "$word"
done
exec {} "$@"
"""


class Tools(NamedTuple):
    compiler: list[str]
    ninja: str
    toolkit: Toolkit | None

    def fingerprint(self, device: str) -> str:
        nvcc = []
        if self.toolkit and device == "cuda":
            nvcc = [str(self.toolkit.nvcc), named_host_compiler() or ""]
        return toolchain.fingerprint([*self.compiler, self.ninja, *nvcc])


class Outcome(NamedTuple):
    recipe: Recipe
    library: Path
    error: str | None


def _module_name(recipe: Recipe) -> str:
    return f"mylib_{recipe.family}_{recipe.device}"


def _job(recipe: Recipe, workspace: Path, tools: Tools) -> dict[str, Any]:
    folder = workspace / _module_name(recipe)
    for name, content in recipe.files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return {
        "name": folder.name,
        "sources": [str(folder / unit) for unit in recipe.units],
        "build_directory": str(folder),
        "extra_include_paths": [str(folder)],
        "extra_cflags": zig.flags(recipe.host_flags) if zig.is_zig(tools.compiler) else recipe.host_flags,
        "extra_cuda_cflags": [*NVCC_FLAGS, *(target.flag() for target in recipe.targets)],
        "extra_ldflags": [f"-L{workspace / 'lib'}"] if recipe.device == "cuda" else [],
    }


def _environment(workspace: Path, tools: Tools, jobs: int) -> dict[str, str]:
    """The child's environment, in which every tool has a one-word, plain path."""
    for name in ("bin", "lib", "tmp"):
        (workspace / name).mkdir()
    environment = os.environ | {
        "ZIG_GLOBAL_CACHE_DIR": str(workspace.resolve().with_name(zig.CACHE)),
        "ZIG_LOCAL_CACHE_DIR": str(workspace / "zig"),
        "TMPDIR": str(workspace / "tmp"),
        "MAX_JOBS": str(jobs),
        "TORCH_DONT_CHECK_COMPILER_ABI": "1",
        "LC_ALL": "C",  # The cause of a failure is read from the compiler's words.
        "PYTHONUTF8": "1",
        # Otherwise torch and numpy each start a thread per core, against the process limit.
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    if sys.platform == "win32":
        return environment
    wrapper = workspace / "bin" / "mylib-c++"
    wrapper.write_bytes(os.fsencode(_WRAPPER.format(shlex.join(tools.compiler))))
    wrapper.chmod(0o700)
    (workspace / "bin" / "ninja").symlink_to(tools.ninja)
    environment["CXX"] = str(wrapper)
    environment["PATH"] = f"{workspace / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    if tools.toolkit:
        (workspace / "cuda").symlink_to(tools.toolkit.root)
        environment["CUDA_HOME"] = str(workspace / "cuda")
        # load() gives this to nvcc's -ccbin.
        environment["CC"] = shlex.quote(named_host_compiler() or str(wrapper))
        if runtime := tools.toolkit.runtime_library():
            (workspace / "lib" / "libcudart.so").symlink_to(runtime)
    return environment


@contextlib.contextmanager
def _child(plan: Path, environment: dict[str, str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    script = plan.with_name("compile_child.py")  # A copy, since mylib may lie in a zip file.
    script.write_bytes((resources.files(__package__) / script.name).read_bytes())
    command = [sys.executable, str(script), str(plan)]
    pipe = subprocess.PIPE
    with log.open("wb") as errors:
        child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=errors, env=environment, start_new_session=True
        )
    try:
        yield child
    finally:
        assert child.stdin
        child.stdin.close()
        try:
            child.wait(timeout=10)
        except subprocess.TimeoutExpired:
            if sys.platform != "win32":
                os.killpg(child.pid, signal.SIGKILL)
            child.kill()
            child.wait()


def _lines(child: subprocess.Popen[bytes], heartbeat: Callable[[], None]) -> Iterator[bytes]:
    arrived: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def read() -> None:
        assert child.stdout
        with child.stdout:
            for line in child.stdout:
                arrived.put(line)
        arrived.put(None)

    threading.Thread(target=read, daemon=True).start()
    while True:
        try:
            line = arrived.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            heartbeat()
            continue
        if line is None:
            return
        yield line


def compile_all(
    recipes: Sequence[Recipe],
    workspace: Path,
    tools: Tools,
    on_outcome: Callable[[Outcome], None],
    heartbeat: Callable[[], None],
) -> None:
    """Compile `recipes` in parallel, and report each one's outcome as it ends."""
    jobs = toolchain.job_count()
    at_once = min(jobs, len(recipes))
    # CPU first, so that nothing CUDA does can cost those; then largest first, to end together.
    ordered = sorted(recipes, key=lambda r: (r.device, -sum(map(len, r.files.values()))))
    plan = {
        "sys_path": [os.path.abspath(folder) for folder in sys.path],
        "libraries_at_once": at_once,
        "tools": {"compiler": tools.compiler, "ninja": tools.ninja, "torch": torch.__path__[0]},
        "jobs": [_job(recipe, workspace, tools) for recipe in ordered],
    }
    plan_path, log = workspace / "plan.json", workspace / "child.log"
    plan_path.write_text(json.dumps(plan))
    pending = {_module_name(recipe): recipe for recipe in ordered}

    def finish(name: str, error: str | None) -> None:
        on_outcome(Outcome(pending.pop(name), workspace / name / f"{name}.so", error))

    with _child(plan_path, _environment(workspace, tools, jobs // at_once), log) as child:
        for line in _lines(child, heartbeat):
            if line.startswith(b'{"name"'):  # A site hook may print before the child's main().
                finish(**json.loads(line))
    for name in list(pending):
        output = log.read_text(errors="replace")
        finish(name, f"{output}\nerror: the build process died with status {child.returncode}")
