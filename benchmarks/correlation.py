"""The sampler beside the shift loop, eager and compiled, and beside the machine's ceilings."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import timing
import torch
from torch import Tensor
from torch.nn import functional

import mylib

Correlate = Callable[[Tensor, Tensor], Tensor]


class Workload(NamedTuple):
    shape: tuple[int, int, int, int]
    patch: tuple[int, int]
    patch_dilation: int = 1
    stride: int = 1
    kernel: int = 1

    def sampler(self) -> Correlate:
        return mylib.SpatialCorrelationSampler(
            self.kernel, self.patch, self.stride, self.kernel // 2, 1, self.patch_dilation
        )


WORKLOADS = {
    "FlowNetC": Workload((4, 256, 48, 64), (21, 21), patch_dilation=2),
    "PWC-Net 6": Workload((1, 196, 7, 16), (9, 9)),
    "PWC-Net 5": Workload((1, 128, 14, 32), (9, 9)),
    "PWC-Net 4": Workload((1, 96, 28, 64), (9, 9)),
    "PWC-Net 3": Workload((1, 64, 56, 128), (9, 9)),
    "PWC-Net 2": Workload((1, 32, 112, 256), (9, 9)),
    "LiteFlowNet": Workload((1, 64, 112, 256), (7, 7), patch_dilation=2, stride=2),
    "Stereo": Workload((1, 128, 96, 192), (1, 81)),
    "Tracker": Workload((2, 1024, 18, 18), (19, 19), kernel=3),
    "Video": Workload((8, 64, 28, 28), (15, 15)),
}


def shift_row(work: Workload, sampled: Tensor, rows: Tensor) -> Tensor:
    reach, step = (work.patch[1] - 1) * work.patch_dilation, work.stride if work.kernel == 1 else 1
    starts, width = range(0, reach + 1, work.patch_dilation), rows.shape[3] - reach
    return torch.stack([(sampled * rows[..., x : x + width : step]).sum(1) for x in starts], 1)


def shift_loop(work: Workload, first: Tensor, second: Tensor, row: Callable = shift_row) -> Tensor:
    """Pads the second input, then takes one multiply and channel sum for each shift."""
    down, across = (size // 2 * work.patch_dilation for size in work.patch)
    padded = functional.pad(second, (across, across, down, down))
    height, step = first.shape[2], work.stride if work.kernel == 1 else 1
    sampled, starts = first[..., ::step, ::step], range(0, 2 * down + 1, work.patch_dilation)
    volume = torch.cat([row(work, sampled, padded[:, :, y : y + height : step]) for y in starts], 1)
    if work.kernel > 1:
        size = work.kernel
        volume = functional.avg_pool2d(volume, size, work.stride, size // 2, divisor_override=1)
    return volume.unflatten(1, work.patch)


class Inputs:
    def __init__(
        self, work: Workload, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self.pair = [torch.randn(work.shape, device=device, dtype=dtype) for _ in range(2)]
        self.leaves = [tensor.detach().requires_grad_() for tensor in self.pair]
        self.output = work.sampler()(*self.leaves)
        self.grad = torch.randn_like(self.output)
        self.operations = 2 * work.shape[1] * self.output.numel()

    def forward(self, correlate: Correlate) -> Tensor:
        return correlate(*self.pair)

    def both(self, correlate: Correlate) -> tuple[Tensor, ...]:
        return torch.autograd.grad(correlate(*self.leaves), self.leaves, self.grad)

    def backward(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.output, self.leaves, self.grad, retain_graph=True)

    def require_agreement(self, one: Correlate, other: Correlate) -> None:
        for run in (self.forward, self.both):
            torch.testing.assert_close(run(one), run(other), rtol=1e-3, atol=2e-3)


def against_shift_loop(workloads: dict[str, Workload], options: argparse.Namespace) -> None:
    rows, speedups = [], []
    for name, work in workloads.items():
        inputs, sampler = Inputs(work, options.device), work.sampler()
        loops: dict[str, Correlate] = {"eager": partial(shift_loop, work)}
        torch.compiler.reset()
        if options.compile == "whole":
            loops["compiled"] = torch.compile(loops["eager"], dynamic=False)
        elif options.compile == "rows":
            loops["compiled"] = partial(
                shift_loop, work, row=torch.compile(shift_row, dynamic=False)
            )
        for loop in loops.values():
            inputs.require_agreement(sampler, loop)
        row, ratios = [name], []
        for run in (inputs.forward, inputs.both):
            contenders = {
                key: partial(run, each) for key, each in {"mylib": sampler, **loops}.items()
            }
            times = timing.race(contenders, options)
            ratios.append(min(times[key] for key in loops) / times["mylib"])
            keys = ("mylib", "eager", "compiled")
            row += [timing.milliseconds(times[key]) if key in times else "-" for key in keys]
            row.append(f"{ratios[-1]:.1f}×")
        rows.append(row)
        speedups.append(ratios)
    means = [f"{statistics.geometric_mean(column):.1f}×" for column in zip(*speedups, strict=True)]
    rows.append(["Geometric mean", "", "", "", means[0], "", "", "", means[1]])
    peers = ["Eager loop", "Compiled loop", "Speed-up"]
    timing.print_table(["Workload", "Forward, ms", *peers, "With backward, ms", *peers], rows)


def with_threads(threads: int, work: timing.Work) -> None:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    work()
    torch.set_num_threads(before)


def against_ceilings(workloads: dict[str, Workload], options: argparse.Namespace) -> None:
    product, product_operations = timing.multiply_adds(options.device)
    rows, fractions = [], []
    for name, work in workloads.items():
        if options.batch:
            work = work._replace(shape=(options.batch, *work.shape[1:]))
        inputs, sampler = Inputs(work, options.device), work.sampler()
        expected = shift_loop(work, *inputs.pair)
        torch.testing.assert_close(inputs.output, expected, rtol=1e-3, atol=2e-3)
        moved = 2 * inputs.pair[0].numel() + inputs.output.numel()
        contenders: dict[str, timing.Work] = {
            "forward": partial(inputs.forward, sampler),
            "ceiling": product,
            "backward": inputs.backward,
            "copy": timing.memory_copy(moved // 2, options.device),
            "channels_last": partial(
                sampler, *[t.contiguous(memory_format=torch.channels_last) for t in inputs.pair]
            ),
            "bf16": partial(Inputs(work, options.device, torch.bfloat16).forward, sampler),
            "fp16": partial(Inputs(work, options.device, torch.float16).forward, sampler),
        }
        if options.device.type == "cpu":
            contenders["one thread"] = partial(with_threads, 1, contenders["forward"])
        times = timing.race(contenders, options)
        forward = times["forward"]
        arithmetic = times["ceiling"] * inputs.operations / product_operations
        fractions.append(max(arithmetic, times["copy"]) / forward)
        relative = [
            times.get(key) for key in ("backward", "channels_last", "bf16", "fp16", "one thread")
        ]
        rows.append(
            [
                name,
                timing.milliseconds(forward),
                f"{inputs.operations / forward / 1e9:.0f}",
                f"{arithmetic / forward:.0%}",
                f"{fractions[-1]:.0%}",
                *(f"{seconds / forward:.2f}" if seconds else "-" for seconds in relative),
            ]
        )
    summary = f"{statistics.geometric_mean(fractions):.0%}, {min(fractions):.0%}"
    rows.append(["Mean, worst", "", "", "", summary, *[""] * 5])
    header = [
        "Workload",
        "Forward, ms",
        "GFLOP/s",
        "Of the ceiling",
        "Of the slower of that and a copy",
    ]
    timing.print_table([*header, "Backward", "channels_last", "bf16", "fp16", "One thread"], rows)


def fine_levels(options: argparse.Namespace) -> None:
    """A flow network's finest levels, which have few channels for the volume that they write."""
    shapes = timing.draw(options, (1, 2), (32, 64), (48, 128), (96, 288))
    against_ceilings({str(shape): Workload(shape, (9, 9)) for shape in shapes}, options)


def with_strides(options: argparse.Namespace) -> None:
    pair = torch.randn(2, 1, 32, 192, 192, device=options.device)
    works = {
        stride: Workload((1, 32, 192, 192), (9, 9), 1, stride, 3) for stride in (1, 2, 4, 8, 16)
    }
    for work in works.values():
        torch.testing.assert_close(
            work.sampler()(*pair), shift_loop(work, *pair), rtol=1e-3, atol=2e-3
        )
    t = timing.race({f"{n}": partial(work.sampler(), *pair) for n, work in works.items()}, options)
    row = ["Speed-up over stride 1", *(f"{t['1'] / each:.1f}×" for each in t.values())]
    timing.print_table(["Kernel 3, at stride", *t], [row])


def main() -> None:
    parser = timing.command_line(__doc__)
    parser.add_argument(
        "--table", choices=["peers", "ceilings", "fine", "strides"], help="default: all"
    )
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--batch", type=int, help="batch size for the ceilings table")
    parser.add_argument(
        "--compile",
        choices=["rows", "whole", "none"],
        default="rows",
        help="compile one row of shifts, or the whole loop, which takes up to ten minutes each",
    )
    options = parser.parse_args()
    timing.start(options)
    workloads = {name: WORKLOADS[name] for name in options.only}
    if options.table in (None, "ceilings"):
        against_ceilings(workloads, options)
    if options.table in (None, "fine"):
        fine_levels(options)
    if options.table in (None, "strides"):
        with_strides(options)
    if options.table in (None, "peers"):
        against_shift_loop(workloads, options)


if __name__ == "__main__":
    main()
