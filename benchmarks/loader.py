"""The cold build beside one empty torch/extension.h extension, and what a warm import adds."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

import timing

# Each prints the seconds that it took, after `import torch`.
_TIMED = "import time, torch\nstart = time.perf_counter()\n{}\nprint(time.perf_counter() - start)"
_EMPTY_EXTENSION = """
from torch.utils.cpp_extension import load_inline
load_inline("empty", "void nothing() {}", functions=["nothing"])
"""


def seconds(code: str, **variables: str) -> float:
    tools = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"MYLIB_BACKEND": "native", "PATH": tools} | variables
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    command = [sys.executable, "-c", _TIMED.format(code)]
    return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="warm imports to take the median of")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        cold = seconds("import mylib", MYLIB_CACHE_DIR=cache, CUDA_VISIBLE_DEVICES="")
        empty = seconds(_EMPTY_EXTENSION, TORCH_EXTENSIONS_DIR=cache)
        warm = [seconds("import mylib", MYLIB_CACHE_DIR=cache) for _ in range(options.rounds)]
    header = ["Cold CPU build, s", "Empty extension, s", "Ratio", "Warm import, ms"]
    row = [
        f"{cold:.1f}",
        f"{empty:.1f}",
        f"{cold / empty:.2f}",
        f"{statistics.median(warm) * 1e3:.0f}",
    ]
    timing.print_table(header, [row])


if __name__ == "__main__":
    main()
