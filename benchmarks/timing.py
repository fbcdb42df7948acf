"""The timer, the command line and the report that all benchmarks share."""

import argparse
import ctypes
import itertools
import math
import platform
import random
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import torch

import mylib
from mylib._core.compat import cpu_allocations

Work = Callable[[], object]


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=7, help="turns that each contender gets")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes that are drawn")
    parser.add_argument("--draws", type=int, default=6, help="how many shapes to draw")
    return parser


def draw(options: argparse.Namespace, *ranges: tuple[int, int]) -> list[tuple[int, ...]]:
    """Shapes with a size from each inclusive range, so that no kernel is tuned for a list.

    Each range is cut into equal ratios, and each part gives one shape its size.
    """
    source, columns = random.Random(options.seed), []
    for low, high in ranges:
        places = [(n + source.random()) / options.draws for n in range(options.draws)]
        columns.append([math.floor(low * ((high + 1) / low) ** place) for place in places])
        source.shuffle(columns[-1])
    return sorted(zip(*columns, strict=True))


def mean_and_worst(speedups: Iterable[float]) -> str:
    values = list(speedups)
    return f"{statistics.geometric_mean(values):.2f}×, {min(values):.2f}×"


def _keep_freed_memory() -> None:
    """Otherwise glibc returns blocks under 32 MB to the system at random, and page faults then
    make any contender several times slower in some turns than in others."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def start(options: argparse.Namespace) -> None:
    """Apply the shared options and print what the figures depend on."""
    _keep_freed_memory()
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    # Ceilings and peers must do true fp32 arithmetic, as mylib does.
    torch.backends.cudnn.allow_tf32 = False
    if options.device.type == "cuda":
        hardware = torch.cuda.get_device_name(options.device)
    else:
        info = Path("/proc/cpuinfo")
        model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
        name = model[1] if model else platform.machine()
        hardware = f"{name}, {mylib.status().cpu.target}, {options.threads} threads"
    print(f"{hardware}, torch {torch.__version__}\n", flush=True)


def _seconds(work: Work, calls: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    started = time.perf_counter()
    for _ in range(calls):
        work()
    wait(device)
    return (time.perf_counter() - started) / calls


def race(
    contenders: Mapping[str, Work], options: argparse.Namespace, backend: str = "native"
) -> dict[str, float]:
    """Each contender's median seconds a call. They take turns, so that noise hits all alike.

    A turn lasts about 30 ms. Unless one call outlasts that, the turn starts with an untimed call,
    which clears the last contender out of the caches and the allocator.
    """
    turn, device = 0.03, options.device
    estimates = {}
    with mylib.backend(backend):
        for name, work in contenders.items():
            work()
            estimates[name] = _seconds(work, 1, device)
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(options.rounds):
            for name, work in contenders.items():
                if estimates[name] < turn:
                    work()
                calls = max(1, min(1000, int(turn / 5 / estimates[name])))
                repeats = max(1, min(5, int(turn / estimates[name])))
                times[name] += [_seconds(work, calls, device) for _ in range(repeats)]
    return {name: statistics.median(values) for name, values in times.items()}


def on_fallback(work: Work) -> Work:
    def run() -> object:
        with mylib.backend("reference"):
            return work()

    return run


def matrix_product(device: torch.device) -> tuple[Work, int]:
    """A large fp32 `torch.mm`, and its count of operations."""
    size = 4096 if device.type == "cuda" else 1024
    left, right, result = torch.randn(3, size, size, device=device)
    return lambda: torch.mm(left, right, out=result), 2 * size**3


def multiply_adds(device: torch.device) -> tuple[Work, int]:
    """The ceiling for arithmetic, and its count of operations. On a GPU, `torch.mm` is that."""
    if device.type != "cpu":
        return matrix_product(device)
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("multiply_adds.cpp"), f"{folder}/loop.so"
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["c++", *flags, source, "-o", library], check=True)
        loop = ctypes.CDLL(library).multiply_adds
    loop.restype = ctypes.c_long
    arguments = ctypes.c_long(1 << 20), torch.get_num_threads(), (ctypes.c_float * 3)(0.5, 1, 0)
    return lambda: loop(*arguments), loop(*arguments)


def memory_copy(elements: int, device: torch.device) -> Work:
    """A copy of so many fp32 elements, as the ceiling for memory traffic."""
    source, target = torch.randn(2, elements, device=device)
    return lambda: target.copy_(source)


def saved_bytes(forward: Work, model: torch.nn.Module) -> int:
    """The distinct storages that `forward` saves for backward, less the model's parameters."""
    storages = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


def peak_bytes(work: Work, device: torch.device) -> int:
    """The most memory that torch's allocator holds during `work`, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    return max(itertools.accumulate(cpu_allocations(work) or (), initial=0))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g}" if seconds < 1 else f"{seconds * 1e3:.0f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """As Markdown, ready for docs/performance.md."""
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print(flush=True)
