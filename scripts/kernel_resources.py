"""Tabulates each CUDA kernel's registers, stack and spills from ptxas, and fails on any spill.

Needs nvcc, but neither a GPU nor a CUDA build of torch. ptxas sees only static shared memory. The
dynamic kind is sized at launch, where static assertions and the simulator hold it to 48 KB.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

os.environ["MYLIB_BACKEND"] = "reference"

from mylib._build import cuda_toolkit, gpu_targets, recipe
from mylib._build.errors import NativeUnavailableError


class Kernel(NamedTuple):
    name: str
    target: str
    registers: int
    stack: int
    spills: int
    static_shared: int


def _plain_name(mangled: str) -> str:
    name = subprocess.run(["c++filt", mangled], capture_output=True, text=True, check=True).stdout
    name = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.sub(r"mylib::", "", re.split(r"[<(]", name)[0])


def parse(report: str) -> list[Kernel]:
    kernels = []
    for section in report.split("Compiling entry function ")[1:]:

        def number(pattern: str, text: str = section) -> int:
            return sum(map(int, re.findall(pattern, text)))

        name, target = re.findall(r"'([^']+)'", section)[:2]
        kernels.append(
            Kernel(
                _plain_name(name),
                target,
                number(r"Used (\d+) registers"),
                number(r"(\d+) bytes stack frame"),
                number(r"(\d+) bytes spill"),
                number(r"(\d+) bytes smem"),
            )
        )
    return kernels


def measure(nvcc: str, source: Path, target: gpu_targets.Target) -> list[Kernel]:
    flags = [*recipe.NVCC_FLAGS, "--expt-relaxed-constexpr", target.flag()]
    output = ["-cubin", "-Xptxas=-v", "-o", os.devnull]
    command = [nvcc, *flags, f"-I{recipe.SOURCE_ROOT}", *output, str(source)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stderr)
    return parse(done.stderr)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="default: every shipped .cu file")
    parser.add_argument("--cuda-arch", default="8.0;9.0;12.0")
    options = parser.parse_args()
    try:
        nvcc = shutil.which("nvcc") or str(cuda_toolkit.find().nvcc)
    except NativeUnavailableError as error:
        raise SystemExit(f"nvcc is not on PATH, and {error}") from None
    sources = options.sources or sorted(recipe.SOURCE_ROOT.glob("*/*.cu"))
    targets = [target for target in gpu_targets.parse(options.cuda_arch) if not target.ptx]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(measure, nvcc, s, target) for s in sources for target in targets]
    kernels = [kernel for job in jobs for kernel in job.result()]

    print("The largest over each kernel's dtypes and variants.\n")
    header = ["Kernel", *(f"Registers, {t}" for t in targets), "Stack", "Spills", "Static shared"]
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for name in dict.fromkeys(kernel.name for kernel in kernels):
        own = [kernel for kernel in kernels if kernel.name == name]
        row = [max(k.registers for k in own if k.target == f"sm_{t.capability}") for t in targets]
        row += [
            max(getattr(k, field) for k in own) for field in ("stack", "spills", "static_shared")
        ]
        print(f"| `{name}` | {' | '.join(map(str, row))} |")
    return int(not kernels or any(kernel.spills for kernel in kernels))


if __name__ == "__main__":
    sys.exit(main())
