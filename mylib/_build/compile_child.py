"""The process that runs `torch.utils.cpp_extension.load`. Run as a script; imports no mylib.

Its one argument is a JSON file of jobs. It prints a JSON line for each job that ends, and stops
its compilers as soon as its standard input closes, which happens however the parent dies.
"""

import json
import os
import re
import signal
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


def main(plan_path: Path) -> None:
    plan = json.loads(plan_path.read_text())
    sys.path[:] = plan["sys_path"]
    results = os.dup(1)
    os.dup2(2, 1)
    threading.Thread(target=_stop_with_parent, daemon=True).start()

    from torch.utils import cpp_extension

    _give_torch_a_plain_path(plan_path.with_name("torch"))

    def build(job: dict[str, Any]) -> None:
        if _stopping.is_set():
            return
        error = None
        try:
            cpp_extension.load(**job, is_python_module=False)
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
