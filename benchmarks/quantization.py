"""Fake quantization and round_ste, forward plus backward on 4M fp32 elements, beside torch's."""

from collections.abc import Iterator

import timing
import torch
from elementwise import Function, Step
from torch import Tensor

import mylib

SIDE = 2048
LOW, HIGH = -128, 127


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


def main() -> None:
    options = timing.command_line(__doc__).parse_args()
    timing.start(options)
    step, rows = Step(SIDE, SIDE, device=options.device), []
    for name, ours, theirs, parameters in pairs(options.device):
        step.require_agreement(ours, theirs, 1e-3)
        contenders = {"mylib": step.of(ours, *parameters), "torch": step.of(theirs, *parameters)}
        times = timing.race(contenders | {"relu": step.of(torch.relu)}, options)
        cells = [timing.milliseconds(times[key]) for key in contenders]
        ratios = f"{times['torch'] / times['mylib']:.1f}×", f"{times['mylib'] / times['relu']:.2f}"
        rows.append([name, *cells, *ratios])
    timing.print_table(["Case", "mylib, ms", "torch, ms", "Speed-up", "Time over `relu`"], rows)


if __name__ == "__main__":
    main()
