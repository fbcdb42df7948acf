"""The pyramid lookup beside torchvision's block, and the stereo volume beside the usual loop."""

import argparse
import itertools
from functools import partial

import timing
import torch
from torch import Tensor
from torch.nn import functional

import mylib

CHANNELS = 256
LOOKUPS = 12


def lookup_inputs(
    batch: int, size: tuple[int, int], smooth: bool, on: torch.device
) -> list[Tensor]:
    """Two feature maps, then the coordinates of each lookup."""
    height, width = size
    features = [torch.randn(batch, CHANNELS, *size, device=on) for _ in range(2)]
    if not smooth:
        extent = torch.tensor([width, height]).view(2, 1, 1)
        return features + [(torch.rand(batch, 2, *size) * extent).to(on) for _ in range(LOOKUPS)]
    grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    # Flow of several pixels that changes over some 16 pixels, reached step by step.
    coarse = 3 * torch.randn(batch, 2, height // 16 + 2, width // 16 + 2)
    flow = functional.interpolate(coarse, size, mode="bicubic")
    return features + [(grid + flow * (step + 1) / LOOKUPS).to(on) for step in range(LOOKUPS)]


def refine(make_block: type, inputs: list[Tensor], backward: bool = False) -> list[Tensor]:
    block = make_block(num_levels=4, radius=4)
    features = [tensor.detach().requires_grad_(backward) for tensor in inputs[:2]]
    block.build_pyramid(*features)
    if not backward:
        for coords in inputs[2:-1]:
            block.index_pyramid(coords)
        return [block.index_pyramid(inputs[-1])]
    outputs = [block.index_pyramid(coords) for coords in inputs[2:]]
    return list(torch.autograd.grad(outputs, features, [outputs[0].detach()] * LOOKUPS))


def measure_lookups(
    shape: tuple[int, ...], smooth: bool, backward: bool, options: argparse.Namespace
) -> tuple[float, float]:
    """mylib's speed over torchvision's, and its peak memory over torchvision's."""
    from torchvision.models.optical_flow.raft import CorrBlock

    inputs = lookup_inputs(shape[0], shape[1:], smooth, options.device)
    ours, theirs = (
        partial(refine, kind, inputs, backward) for kind in (mylib.CorrBlock, CorrBlock)
    )
    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=2e-3)
    t = timing.race({"ours": ours, "theirs": theirs}, options)
    peaks = [timing.peak_bytes(work, options.device) for work in (ours, theirs)]
    return t["theirs"] / t["ours"], peaks[0] / peaks[1]


def lookups(
    shapes: list[tuple[int, ...]], passes: tuple[bool, ...], options: argparse.Namespace
) -> None:
    rows = []
    for backward, smooth in itertools.product(passes, (True, False)):
        found = [measure_lookups(shape, smooth, backward, options) for shape in shapes]
        speedups, peaks = zip(*found, strict=True)
        name = ("Smooth flow" if smooth else "Scattered") + ", with backward" * backward
        rows.append([name, timing.mean_and_worst(speedups), f"{max(peaks):.0%}"])
    header = ["Build and 12 lookups", "Speed-up: mean, worst", "Peak over torchvision's, at most"]
    timing.print_table(header, rows)


def crops(options: argparse.Namespace) -> None:
    lookups(timing.draw(options, (1, 2), (36, 56), (48, 96)), (False, True), options)


def full_hd(options: argparse.Namespace) -> None:
    """torchvision takes 8 GB and a few minutes."""
    lookups([(1, 135, 240)], (False,), options)


def volume_loop(left: Tensor, right: Tensor, disparities: int, groups: int) -> Tensor:
    volume = left.new_zeros(left.shape[0], groups, disparities, *left.shape[2:])
    for d in range(disparities):
        products = left[..., d:] * right[..., : left.shape[3] - d]
        volume[:, :, d, :, d:] = products.unflatten(1, (groups, -1)).mean(2)
    return volume


def stereo_row(shape: tuple[int, ...], groups: int, options: argparse.Namespace) -> list[str]:
    pair = [torch.randn(shape, device=options.device) for _ in range(2)]
    leaves = [tensor.detach().requires_grad_() for tensor in pair]
    grad = torch.randn_like(mylib.stereo_cost_volume(*pair, 48, groups))

    def both(function: object) -> tuple[Tensor, ...]:
        volume = function(*leaves, 48, groups)
        return volume, *torch.autograd.grad(volume, leaves, grad)

    torch.testing.assert_close(
        both(mylib.stereo_cost_volume), both(volume_loop), rtol=1e-3, atol=1e-4
    )
    alone = partial(mylib.stereo_cost_volume, *pair, 48, groups)
    t = timing.race({"forward": alone, "fill": partial(torch.full_like, grad, 1)}, options)
    pairs = {"both": partial(both, mylib.stereo_cost_volume), "loop": partial(both, volume_loop)}
    t |= timing.race(pairs, options)
    forward = timing.milliseconds(t["forward"]), f"{t['forward'] / t['fill']:.2f}"
    return [
        f"{shape}, {groups} groups",
        *forward,
        timing.milliseconds(t["both"]),
        f"{t['loop'] / t['both']:.0f}×",
    ]


def stereo(options: argparse.Namespace) -> None:
    rows = [stereo_row((1, 320, 64, 128), 40, options), stereo_row((8, 96, 80, 184), 8, options)]
    header = ["48 disparities", "Forward, ms", "Time over a fill", "With backward, ms"]
    timing.print_table([*header, "Speed-up over the loop"], rows)


def main() -> None:
    tables = {"crops": crops, "1080p": full_hd, "stereo": stereo}
    parser = timing.command_line(__doc__)
    parser.set_defaults(rounds=3, draws=4)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    options = parser.parse_args()
    timing.start(options)
    for name in options.tables:
        tables[name](options)


if __name__ == "__main__":
    main()
