"""The pyramid lookup beside torchvision's block, and the stereo volume beside the usual loop."""

import argparse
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


LOOKUP_CASES = {
    "55×128": (1, (55, 128), True, False),
    "55×128, random": (1, (55, 128), False, False),
    "46×62, batch 2, with backward": (2, (46, 62), True, True),
    "46×62, batch 2, with backward, random": (2, (46, 62), False, True),
    "135×240": (1, (135, 240), True, False),
    "135×240, random": (1, (135, 240), False, False),
    "270×480": (1, (270, 480), True, False),
}


def lookups(options: argparse.Namespace) -> None:
    from torchvision.models.optical_flow.raft import CorrBlock

    rows = []
    for name, (batch, size, smooth, backward) in LOOKUP_CASES.items():
        if not options.smallest <= size[0] <= options.largest:
            continue
        inputs = lookup_inputs(batch, size, smooth, options.device)
        contenders = {"mylib": partial(refine, mylib.CorrBlock, inputs, backward)}
        if size[0] <= 135:  # Beyond that, torchvision's pyramid alone takes 89 GB.
            contenders["torchvision"] = partial(refine, CorrBlock, inputs, backward)
            results = [work() for work in contenders.values()]
            torch.testing.assert_close(*results, rtol=1e-3, atol=2e-3)
        fallback = {"fallback": timing.on_fallback(contenders["mylib"])} if size[0] <= 55 else {}
        times = timing.race(contenders | fallback, options)
        peaks = [
            f"{timing.peak_bytes(work, options.device) / 1e6:.0f}" for work in contenders.values()
        ]
        peer = ["-"] * 3
        if "torchvision" in times:
            speedup = f"{times['torchvision'] / times['mylib']:.1f}×"
            peer = [timing.milliseconds(times["torchvision"]), peaks[1], speedup]
        slower = f"{times['fallback'] / times['torchvision']:.2f}" if fallback else "-"
        rows.append([name, timing.milliseconds(times["mylib"]), peaks[0], *peer, slower])
    header = ["Build and 12 lookups", "mylib, ms", "Peak, MB", "torchvision, ms", "Peak, MB"]
    timing.print_table([*header, "Speed-up", "Fallback's time over it"], rows)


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
    tables = {"lookups": lookups, "stereo": stereo}
    parser = timing.command_line(__doc__)
    parser.set_defaults(rounds=3)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--smallest", type=int, default=0, help="height of the lookups to run")
    parser.add_argument("--largest", type=int, default=270)
    options = parser.parse_args()
    timing.start(options)
    for name in options.tables:
        tables[name](options)


if __name__ == "__main__":
    main()
