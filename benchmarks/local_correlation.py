"""`local_correlation`, `volume_lookup` and the 1-D pyramid, beside what their models run today.

Each job runs on drawn shapes, and also on the fallback, which serves where there are no kernels.
"""

import argparse
import itertools
import statistics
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


def tracks(randn: Callable[..., Tensor], *shape: int) -> Iterator[Job]:
    count, channels, height, width, points = shape
    frames = randn(count, channels, height, width)
    laid_out = frames.contiguous(memory_format=torch.channels_last)
    options = {"radius": 3, "padding": "border", "order": "xy"}
    extent = frames.new_tensor([width, height]).view(2, 1)

    def sparse(queries: Tensor, coords: Tensor) -> Tensor:
        return (window_keys(frames, coords, 3) * queries[..., None]).sum(1).mT[:, None]

    def shared(queries: Tensor, coords: Tensor) -> Tensor:
        return torch.einsum("tcnk,tcns->tkns", window_keys(frames, coords, 3), queries)[:, None]

    coords = torch.rand(count, 2, points).to(extent) * extent
    few = coords[..., : points // 4]
    queries, many = randn(count, channels, points), randn(count, channels, points // 4, 49)
    for name, maps in (("", laid_out), (", planar maps", frames)):
        ours = partial(mylib.local_correlation, queries, maps, coords, **options)
        yield f"Tracks{name}", ours, partial(sparse, queries, coords)
        ours = partial(mylib.local_correlation, many, maps, few[..., None], **options)
        yield f"49 queries on each window{name}", ours, partial(shared, many, few)


def shift_loop(fixed: Tensor, moving: Tensor, radius: int) -> Tensor:
    side, (depth, height, width) = 2 * radius + 1, fixed.shape[2:]
    padded = functional.pad(moving, [radius] * 6)
    cost = fixed.new_empty(1, 1, side**3, depth, height, width)
    for tap, (z, y, x) in enumerate(itertools.product(range(side), repeat=3)):
        moved = padded[..., z : z + depth, y : y + height, x : x + width]
        cost[:, 0, tap] = (fixed - moved).square_().sum(1)
    return cost


def volumes(randn: Callable[..., Tensor], *shape: int) -> Iterator[Job]:
    fixed, moving = randn(2, 1, *shape)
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


def stereo(randn: Callable[..., Tensor], channels: int, height: int, width: int) -> Iterator[Job]:
    volume, smooth = randn(1, 8, 48, height, width), disparities(randn, (height, width))
    rows = volume.permute(0, 3, 4, 1, 2).reshape(-1, 8, 1, 48).contiguous()

    def sampled(position: Tensor) -> Tensor:
        return read_rows(rows, position, 4).permute(0, 3, 1, 2).contiguous().unflatten(1, (8, 9))

    for name, position in (("", smooth), (", random positions", 48 * torch.rand_like(smooth))):
        ours = partial(mylib.volume_lookup, volume, position, 4)
        yield f"`volume_lookup`, 8 groups of 48{name}", ours, partial(sampled, position)

    left, right = randn(2, 1, channels, height, width)
    steps = [torch.arange(width).to(left) - smooth * n / 32 for n in range(32)]

    def on_demand() -> Tensor:
        lookup = mylib.CorrelationPyramid1d(left, right, 4, 4)
        for x in steps:
            found = lookup(x)
        return found

    def stored() -> Tensor:
        volume = torch.einsum("bcyx,bcyu->byxu", left, right) / channels**0.5
        levels = [volume.reshape(-1, 1, 1, width)]
        while len(levels) < 4:
            levels.append(functional.avg_pool2d(levels[-1], (1, 2)))
        for x in steps:
            parts = [read_rows(level, x / 2**n, 4) for n, level in enumerate(levels)]
            found = torch.cat(parts, 3).permute(0, 3, 1, 2).contiguous()
        return found

    yield "`CorrelationPyramid1d`, 32 lookups", on_demand, stored


# The ranges of each function's sizes.
JOBS = {
    "tracks": (tracks, (4, 12), (64, 192), (64, 128), (96, 160), (512, 2048)),
    "volumes": (volumes, (8, 24), (24, 40), (32, 48), (32, 56)),
    "stereo": (stereo, (128, 256), (64, 128), (160, 352)),
}


def measure(ours: Work, theirs: Work, options: argparse.Namespace) -> dict[str, float]:
    contenders = {"mylib": ours, "peer": theirs, "fallback": timing.on_fallback(ours)}
    expected = theirs()
    for work in (ours, contenders["fallback"]):
        torch.testing.assert_close(work(), expected, rtol=1e-3, atol=5e-3)
    return timing.race(contenders, options)


def main() -> None:
    parser = timing.command_line(__doc__)
    parser.set_defaults(rounds=3, draws=4)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    timing.start(options)
    randn = partial(torch.randn, device=options.device)
    times: dict[str, list[dict[str, float]]] = {}
    for jobs, *ranges in map(JOBS.get, options.jobs):
        for shape in timing.draw(options, *ranges):
            for name, ours, theirs in jobs(randn, *shape):
                times.setdefault(name, []).append(measure(ours, theirs, options))
    rows = [
        [
            name,
            timing.mean_and_worst(t["peer"] / t["mylib"] for t in each),
            f"{statistics.geometric_mean(t['fallback'] / t['peer'] for t in each):.2f}",
        ]
        for name, each in times.items()
    ]
    timing.print_table(["Job", "Speed-up: mean, worst", "Fallback's time over the peer's"], rows)


if __name__ == "__main__":
    main()
