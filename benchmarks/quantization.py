"""Fake quantization and round_ste on 4M fp32 elements, beside torch's and torchao's."""

import argparse
import importlib.util
from collections.abc import Iterator
from functools import partial

import timing
import torch
from elementwise import Function, Step
from torch import Tensor

import mylib

SIDE = 2048
LOW, HIGH = -128, 127
HEADER = "mylib, ms", "Peer, ms", "Speed-up", "Time over `relu`"


def pairs(device: torch.device) -> Iterator[tuple[str, Function, Function, list[Tensor]]]:
    """Each case's name, mylib's function, torch's, and the parameters that get gradients."""
    for name, axis in (("per tensor", None), ("first axis", 0), ("last axis", 1)):
        scale = torch.rand(1 if axis is None else SIDE, device=device) * 0.02 + 0.01
        zero_point = torch.randint_like(scale, -5, 6)
        if axis is None:
            fixed = torch.fake_quantize_per_tensor_affine
            learnable, grid = torch._fake_quantize_learnable_per_tensor_affine, (LOW, HIGH)
        else:
            fixed = torch.fake_quantize_per_channel_affine
            learnable, grid = torch._fake_quantize_learnable_per_channel_affine, (axis, LOW, HIGH)
        leaves = [scale.clone().requires_grad_(), zero_point.clone().requires_grad_()]
        yield (
            f"Fixed, {name}",
            bind(mylib.fake_quantize, scale, zero_point, LOW, HIGH, axis),
            bind(fixed, scale, zero_point.int(), *grid),
            [],
        )
        ours = bind(mylib.fake_quantize, *leaves, LOW, HIGH, axis)
        yield f"Learnable, {name}", ours, bind(learnable, *leaves, *grid), leaves
    yield "`round_ste`", mylib.round_ste, lambda x: x + (x.round() - x).detach(), []


def bind(function: Function, *rest: object) -> Function:
    return lambda x: function(x, *rest)


def modules(options: argparse.Namespace) -> None:
    """In training mode, so each call also takes the range."""
    from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

    # Each has its shape, mylib's module and the peer.
    cases = {
        f"Moving average, {side**2:,} elements": (
            (side, side),
            mylib.FakeQuantize(),
            FusedMovingAvgObsFakeQuantize(quant_min=0, quant_max=255),
        )
        for side in (32, SIDE)
    }
    if importlib.util.find_spec("torchao"):
        from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

        cases["4-bit groups of 32, beside torchao"] = (
            (SIDE, SIDE),
            mylib.FakeQuantize(4, observer="dynamic", group_size=32),
            IntxFakeQuantizer(
                IntxFakeQuantizeConfig(torch.int4, group_size=32, is_symmetric=False)
            ),
        )
    rows = []
    for name, (shape, ours, theirs) in cases.items():
        step = Step(*shape, device=options.device)
        functions = {"mylib": ours.to(options.device), "peer": theirs.to(options.device)}
        # torchao has a grid of its own, so only the sizes of the errors can agree.
        errors = [(each(step.x) - step.x).norm() for each in (ours, theirs)]
        if not 0.5 * errors[1] < errors[0] < 1.05 * errors[1]:
            raise SystemExit(f"{name}: the errors are {errors}")
        functions["relu"] = torch.relu
        passes = {
            "without gradients": partial(bind_input, step.x.detach()),
            "forward": partial(bind_input, step.x),
            "with backward": step.of,
        }
        for label, bound in passes.items():
            times = timing.race({n: bound(f) for n, f in functions.items()}, options)
            rows.append([f"{name}, {label}", *cells(times)])
    timing.print_table(["Module", *HEADER], rows)


def bind_input(x: Tensor, function: Function) -> timing.Work:
    return lambda: function(x)


def cells(times: dict[str, float]) -> list[str]:
    ours, peer, relu = times.values()
    return [*map(timing.milliseconds, (ours, peer)), f"{peer / ours:.1f}×", f"{ours / relu:.2f}"]


def main() -> None:
    options = timing.command_line(__doc__).parse_args()
    timing.start(options)
    step, rows = Step(SIDE, SIDE, device=options.device), []
    for name, ours, theirs, parameters in pairs(options.device):
        step.require_agreement(ours, theirs, 1e-3)
        contenders = {"mylib": step.of(ours, *parameters), "torch": step.of(theirs, *parameters)}
        times = timing.race(contenders | {"relu": step.of(torch.relu)}, options)
        rows.append([name, *cells(times)])
    timing.print_table(["Function, with backward", *HEADER], rows)
    modules(options)


if __name__ == "__main__":
    main()
