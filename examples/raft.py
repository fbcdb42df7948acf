"""Swaps mylib's block into torchvision's RAFT, and prints time and peak memory by resolution.

The weights are random, which changes neither. Each run has a process of its own.
"""

import argparse
import multiprocessing
import resource
import sys
import time

import torch
from torchvision.models.optical_flow import raft_small

import mylib


def pyramid_gigabytes(height: int, width: int) -> float:
    """What torchvision's all-pairs volume takes, with its pooled levels."""
    return (height * width / 64) ** 2 * 4 * 4 / 3 / 1e9


def measure(swapped: bool, height: int, width: int, device: str) -> str:
    block = {"corr_block": mylib.CorrBlock(num_levels=4, radius=3)} if swapped else {}
    model = raft_small(**block).eval().to(device)
    frames = torch.rand(2, 1, 3, height, width, device=device)
    started = time.perf_counter()
    with torch.no_grad():
        model(*frames)[-1].sum().item()
    seconds = time.perf_counter() - started
    if frames.is_cuda:
        peak = torch.cuda.max_memory_allocated(device)
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return f"{seconds:6.1f} s {peak / 1e9:5.1f} GB"


def size(text: str) -> tuple[int, int]:
    height, width = map(int, text.split("x"))
    if min(height, width) < 128 or height % 8 or width % 8:
        raise argparse.ArgumentTypeError(f"RAFT needs multiples of 8 from 128 up, got {text}")
    return height, width


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = [(360, 640), (720, 1280), (1080, 1920)]
    parser.add_argument("sizes", nargs="*", type=size, default=default, metavar="HEIGHTxWIDTH")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--limit", type=float, default=6, help="skip torchvision above so many GB")
    options = parser.parse_args()
    print(f"{'frames':<12}{'mylib':<20}torchvision")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for height, width in options.sizes:
            ours = pool.apply(measure, (True, height, width, options.device))
            needed = pyramid_gigabytes(height, width)
            theirs = f"skipped: its pyramid alone takes {needed:.0f} GB"
            if needed <= options.limit:
                theirs = pool.apply(measure, (False, height, width, options.device))
            print(f"{f'{height}x{width}':<12}{ours:<20}{theirs}", flush=True)


if __name__ == "__main__":
    main()
