"""The process that compiles. Run as a script; imports no mylib.

It runs `torch.utils.cpp_extension.load`. On Windows that insists on `cl`, so there it runs ninja.

Its one argument is a JSON file of jobs. It prints a JSON line for each job that ends, and stops
its compilers as soon as its standard input closes, which happens however the parent dies.
"""

import ctypes
import functools
import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_stopping = threading.Event()


def _stop_with_parent() -> None:
    os.read(0, 1)
    _stopping.set()
    if sys.platform == "win32":
        os._exit(1)  # Which closes the job.
    while True:
        # ninja passes this on to its compilers. Repeat it, for a ninja that is only just starting.
        os.killpg(0, signal.SIGTERM)
        time.sleep(0.1)


def _give_torch_a_plain_path(alias: Path) -> None:
    """load() writes torch's path into a ninja file unescaped, which fails on spaces and the like."""
    import torch
    from torch.utils import cpp_extension

    home = Path(torch.__file__).parent
    alias.symlink_to(home)
    cpp_extension._TORCH_PATH = str(alias)
    cpp_extension.TORCH_LIB_PATH = str(alias / "lib")
    used = [*cpp_extension.include_paths(), *cpp_extension.library_paths()]
    if any(Path(path).is_relative_to(home) for path in used) and re.search(r"[\s$:']", str(home)):
        print(f"error: this torch cannot build from {home}. Install it under a plain path.")
        sys.stdout.flush()
        os._exit(1)


def _take_children_along() -> None:
    """Joins a job object, whose processes Windows ends when this one's handle to it closes."""
    windows = ctypes.WinDLL("kernel32")  # type: ignore[attr-defined]
    windows.CreateJobObjectW.restype = ctypes.c_void_p
    job = ctypes.c_void_p(windows.CreateJobObjectW(None, None))
    # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE.
    limits = (ctypes.c_uint32 * 36)(0, 0, 0, 0, 0x2000)
    windows.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
    windows.AssignProcessToJobObject(job, ctypes.c_void_p(-1))


def _run_ninja(tools: dict[str, Any], job: dict[str, Any]) -> None:
    def line(*words: str) -> str:
        return subprocess.list2cmdline([*tools["compiler"], *words]).replace("$", "$$")

    folder, torch = Path(job["build_directory"]), Path(tools["torch"])
    units = [Path(source).relative_to(folder).as_posix() for source in job["sources"]]
    headers = ["-I.", "-isystem", str(torch / "include")]
    text = [
        f"rule compile\n  command = {line('-std=c++17', *job['extra_cflags'], *headers)} -c $in -o $out",
        f"rule link\n  command = {line('-O2', '-shared', str(torch / 'lib' / 'torch_cpu.lib'))} $in -o $out",
        *(f"build {unit}.o: compile {unit}" for unit in units),
        f"build library.dll: link {' '.join(f'{unit}.o' for unit in units)}\n",
    ]
    (folder / "build.ninja").write_text("\n".join(text), "utf-8")
    command = [tools["ninja"], "-j", os.environ["MAX_JOBS"]]
    done = subprocess.run(command, cwd=folder, input=b"", capture_output=True)
    if done.returncode:
        raise RuntimeError((done.stdout + done.stderr).decode(errors="replace"))
    (folder / "library.dll").rename(folder / f"{job['name']}.so")


def main(plan_path: Path) -> None:
    plan = json.loads(plan_path.read_text())
    sys.path[:] = plan["sys_path"]
    results = os.dup(1)
    os.dup2(2, 1)
    threading.Thread(target=_stop_with_parent, daemon=True).start()

    if sys.platform == "win32":
        _take_children_along()
        compile_job = functools.partial(_run_ninja, plan["tools"])
    else:
        from torch.utils import cpp_extension

        _give_torch_a_plain_path(plan_path.with_name("torch"))

        def compile_job(job: dict[str, Any]) -> None:
            cpp_extension.load(**job, is_python_module=False)

    def build(job: dict[str, Any]) -> None:
        if _stopping.is_set():
            return
        error = None
        try:
            compile_job(job)
        except Exception as failure:
            error = str(failure) or repr(failure)
            if isinstance(failure.__cause__, OSError):  # What dlopen said, which torch leaves out.
                error = f"error: {failure.__cause__}\n{error}"
        os.write(results, json.dumps({"name": job["name"], "error": error}).encode() + b"\n")

    # From here on, outlive the compilers, so that the parent can wait for them through us.
    signal.signal(signal.SIGTERM, lambda *_: _stopping.set())
    with ThreadPoolExecutor(plan["libraries_at_once"]) as pool:
        pool.map(build, plan["jobs"])
    os._exit(0)  # Tearing torch down takes longer than linking.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
