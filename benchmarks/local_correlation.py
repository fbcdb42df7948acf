"""`local_correlation`, `volume_lookup` and the 1-D pyramid, beside what their models run today.

Each job also runs on the fallback, which serves wherever there are no kernels.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import timing
import torch
from timing import Work
from torch import Tensor
from torch.nn import functional

import mylib

Job = tuple[str, Work, Work]


def window_keys(frames: Tensor, coords: Tensor, radius: int) -> Tensor:
    """(T, C, N, taps) around (T, 2, N) coordinates, with x as the slower index."""
    steps = torch.arange(-radius, radius + 1).to(coords)
    places = coords.mT[:, :, None] + torch.cartesian_prod(steps, steps)
    grid = places * (2 / (coords.new_tensor(frames.shape[:1:-1]) - 1)) - 1
    return functional.grid_sample(frames, grid, padding_mode="border", align_corners=True)


def tracks(randn: Callable[..., Tensor]) -> Iterator[Job]:
    frames = randn(8, 128, 96, 128)
    laid_out = frames.contiguous(memory_format=torch.channels_last)
    options = {"radius": 3, "padding": "border", "order": "xy"}
    extent = frames.new_tensor([128, 96]).view(2, 1)

    def sparse(queries: Tensor, coords: Tensor) -> Tensor:
        return (window_keys(frames, coords, 3) * queries[..., None]).sum(1).mT[:, None]

    def shared(queries: Tensor, coords: Tensor) -> Tensor:
        return torch.einsum("tcnk,tcns->tkns", window_keys(frames, coords, 3), queries)[:, None]

    queries, coords = randn(8, 128, 1024), torch.rand(8, 2, 1024).to(extent) * extent
    for name, maps in (("", laid_out), (", planar maps", frames)):
        ours = partial(mylib.local_correlation, queries, maps, coords, **options)
        yield f"1,024 tracks in 8 frames{name}", ours, partial(sparse, queries, coords)
    queries, coords = randn(8, 128, 256, 49), coords[..., :256]
    ours = partial(mylib.local_correlation, queries, laid_out, coords[..., None], **options)
    yield "49 queries on each of 256 windows in 8 frames", ours, partial(shared, queries, coords)


def shift_loop(fixed: Tensor, moving: Tensor, radius: int) -> Tensor:
    side, (depth, height, width) = 2 * radius + 1, fixed.shape[2:]
    padded = functional.pad(moving, [radius] * 6)
    cost = fixed.new_empty(1, 1, side**3, depth, height, width)
    for tap, (z, y, x) in enumerate(itertools.product(range(side), repeat=3)):
        moved = padded[..., z : z + depth, y : y + height, x : x + width]
        cost[:, 0, tap] = (fixed - moved).square_().sum(1)
    return cost


def volumes(randn: Callable[..., Tensor]) -> Iterator[Job]:
    fixed, moving = randn(2, 1, 12, 32, 40, 48)
    for radius in (2, 3):
        ours = partial(mylib.local_correlation, fixed, moving, radius=radius, metric="ssd")
        name = f"3-D squared differences, radius {radius}"
        yield name, ours, partial(shift_loop, fixed, moving, radius)


def read_rows(rows: Tensor, position: Tensor, radius: int) -> Tensor:
    """(B, H, W, channels * taps) from (B * H * W, channels, 1, length) rows."""
    places = position.reshape(-1, 1, 1, 1) + torch.arange(-radius, radius + 1).to(rows)[:, None]
    grid = torch.cat([2 * places / (rows.shape[3] - 1) - 1, torch.zeros_like(places)], 3)
    return functional.grid_sample(rows, grid, align_corners=True).view(*position[:, 0].shape, -1)


def disparities(randn: Callable[..., Tensor], size: tuple[int, int]) -> Tensor:
    return 24 + 8 * functional.interpolate(randn(1, 1, 6, 12), size, mode="bicubic")


def stereo(randn: Callable[..., Tensor]) -> Iterator[Job]:
    volume, smooth = randn(1, 8, 48, 96, 312), disparities(randn, (96, 312))
    rows = volume.permute(0, 3, 4, 1, 2).reshape(-1, 8, 1, 48).contiguous()

    def sampled(position: Tensor) -> Tensor:
        return read_rows(rows, position, 4).permute(0, 3, 1, 2).contiguous().unflatten(1, (8, 9))

    for name, position in (("", smooth), (", random positions", 48 * torch.rand_like(smooth))):
        ours = partial(mylib.volume_lookup, volume, position, 4)
        yield f"`volume_lookup`, 8 groups of 48{name}", ours, partial(sampled, position)

    left, right = randn(2, 1, 256, 96, 312)
    steps = [torch.arange(312).to(left) - smooth * n / 32 for n in range(32)]

    def on_demand() -> Tensor:
        lookup = mylib.CorrelationPyramid1d(left, right, 4, 4)
        for x in steps:
            found = lookup(x)
        return found

    def stored() -> Tensor:
        levels = [(torch.einsum("bcyx,bcyu->byxu", left, right) / 16).reshape(-1, 1, 1, 312)]
        while len(levels) < 4:
            levels.append(functional.avg_pool2d(levels[-1], (1, 2)))
        for x in steps:
            parts = [read_rows(level, x / 2**n, 4) for n, level in enumerate(levels)]
            found = torch.cat(parts, 3).permute(0, 3, 1, 2).contiguous()
        return found

    yield "`CorrelationPyramid1d`, 256 channels, 32 lookups", on_demand, stored


def row(job: Job, options: argparse.Namespace) -> list[str]:
    name, ours, theirs = job
    contenders = {"mylib": ours, "peer": theirs, "fallback": timing.on_fallback(ours)}
    for work in (ours, contenders["fallback"]):
        torch.testing.assert_close(work(), theirs(), rtol=1e-3, atol=5e-3)
    t = timing.race(contenders, options)
    ratios = f"{t['peer'] / t['mylib']:.1f}×", f"{t['fallback'] / t['peer']:.2f}"
    return [name, timing.milliseconds(t["mylib"]), timing.milliseconds(t["peer"]), *ratios]


def main() -> None:
    parser = timing.command_line(__doc__)
    parser.set_defaults(rounds=5)
    options = parser.parse_args()
    timing.start(options)
    randn = partial(torch.randn, device=options.device)
    rows = [row(job, options) for jobs in (tracks, volumes, stereo) for job in jobs(randn)]
    header = ["Job", "mylib, ms", "The model's code, ms", "Speed-up", "Fallback's time over it"]
    timing.print_table(header, rows)


if __name__ == "__main__":
    main()
