"""Tabulates each CUDA kernel's registers, stack and spills from ptxas, and fails on any spill.

It also gives the share of multiply-adds in each kernel's busiest inner loop, counted in PTX. With
`--blocks` it lists the launches at the sizes that routes are timed on. That needs the `test` extra.

Needs nvcc, but neither a GPU nor a CUDA build of torch. ptxas sees only static shared memory. The
dynamic kind is sized at launch, where static assertions and the simulator hold it to 48 KB.
"""

import argparse
import collections
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

os.environ["MYLIB_BACKEND"] = "reference"

import torch

from mylib import backend
from mylib._build import cuda_toolkit, gpu_targets, loader, recipe
from mylib._build.errors import NativeUnavailableError
from mylib._core.autotune import autotuner
from mylib._core.selfcheck import Normal


class Kernel(NamedTuple):
    name: str
    target: str
    registers: int
    stack: int
    spills: int
    static_shared: int
    loop: tuple[int, int]  # Multiply-adds, and all instructions.


def _plain_name(mangled: str) -> str:
    name = subprocess.run(["c++filt", mangled], capture_output=True, text=True, check=True).stdout
    name = name.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.sub(r"mylib::", "", re.split(r"[<(]", name)[0])


def inner_loop(ptx: str) -> tuple[int, int]:
    """Of the loops that hold no other, the one with the most multiply-adds."""
    labels: dict[str, int] = {}
    code: list[str] = []
    loops = []
    for line in map(str.strip, ptx.splitlines()):
        if label := re.fullmatch(r"(\$\w+):", line):
            labels[label[1]] = len(code)
        elif line.endswith(";") and line[0] not in "./":
            code.append(line)
            if (jump := re.search(r"\bbra\S*\s+(\$\w+)", line)) and jump[1] in labels:
                loops.append((labels[jump[1]], len(code)))
    inner = [a for a in loops if not any(a[0] < b[0] and b[1] <= a[1] for b in loops)]
    sums = [
        (
            sum(bool(re.search(r"\b(fma|dp4a|wmma\.mma)\.", line)) for line in code[start:end]),
            end - start,
        )
        for start, end in inner
    ]
    return max(sums, default=(0, 0))


def parse(report: str, ptx: str) -> list[Kernel]:
    kernels = []
    bodies = {body.partition("(")[0]: body for body in ptx.split(".entry ")[1:]}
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
                inner_loop(bodies[name]),
            )
        )
    return kernels


def measure(nvcc: str, source: Path, target: gpu_targets.Target) -> list[Kernel]:
    flags = [*recipe.NVCC_FLAGS, "--expt-relaxed-constexpr", target.flag()]
    with tempfile.TemporaryDirectory() as folder:
        output = ["-cubin", "-Xptxas=-v", "-o", os.devnull, "--keep", f"--keep-dir={folder}"]
        command = [nvcc, *flags, f"-I{recipe.SOURCE_ROOT}", *output, str(source)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        return parse(done.stderr, next(Path(folder).glob("*.ptx")).read_text())


def print_blocks() -> None:
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.simulator import CountingKernels

    print("| Operator | dtype | Size | Kernel | Launches | Blocks |\n|" + " --- |" * 6)
    for (name, tuner), dtype in itertools.product(
        autotuner.AUTOTUNERS.items(), ("float32", "float16")
    ):
        for args in tuner.candidate.trials(Normal(getattr(torch, dtype), "cpu")):
            kernels = loader.state.trusted[tuner.family, "cpu"] = CountingKernels(tuner.family)
            tuner.kernel(*args)
            pairs = zip(tuner.candidate.axes, tuner.candidate.size(*args), strict=True)
            size = ", ".join(f"{axis} {number}" for axis, number in pairs)
            for (kernel, blocks), count in collections.Counter(kernels.launches).items():
                cells = name, dtype, size, f"`{_plain_name(kernel)}`", count, blocks
                print(f"| {' | '.join(map(str, cells))} |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, help="default: every shipped .cu file")
    parser.add_argument("--cuda-arch", default="7.5;8.0;9.0;12.0")
    parser.add_argument("--blocks", action="store_true", help="list launches, from the simulator")
    options = parser.parse_args()
    if options.blocks:
        with torch.no_grad(), backend("native"):
            print_blocks()
        return 0
    try:
        nvcc = shutil.which("nvcc") or str(cuda_toolkit.find().nvcc)
    except NativeUnavailableError as error:
        raise SystemExit(f"nvcc is not on PATH, and {error}") from None
    sources = options.sources or sorted(recipe.SOURCE_ROOT.rglob("*.cu"))
    targets = [target for target in gpu_targets.parse(options.cuda_arch) if not target.ptx]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(measure, nvcc, s, target) for s in sources for target in targets]
    kernels = [kernel for job in jobs for kernel in job.result()]

    print("The largest over each kernel's dtypes and variants. A product of tiles counts once.\n")
    header = ["Kernel", *(f"Registers, {t}" for t in targets), "Stack", "Spills", "Static shared"]
    header.append("Multiply-adds in the inner loop")
    print(f"| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for name in dict.fromkeys(kernel.name for kernel in kernels):
        own = [kernel for kernel in kernels if kernel.name == name]
        row = [max(k.registers for k in own if k.target == f"sm_{t.capability}") for t in targets]
        row += [
            max(getattr(k, field) for k in own) for field in ("stack", "spills", "static_shared")
        ]
        loops = sorted({k.loop for k in own if k.loop[0]}, key=lambda loop: loop[0] / loop[1])
        ends = dict.fromkeys(f"{ours} of {all}" for ours, all in loops[:1] + loops[-1:])
        row.append(" to ".join(ends) or "-")
        print(f"| `{name}` | {' | '.join(map(str, row))} |")
    return int(not kernels or any(kernel.spills for kernel in kernels))


if __name__ == "__main__":
    sys.exit(main())
