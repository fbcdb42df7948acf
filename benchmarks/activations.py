"""Activations, forward plus backward, beside timm, torch's built-ins and torch.compile."""

import argparse
import copy
from functools import partial

import timing
import torch
from elementwise import Function, Step
from torch.nn import functional

import mylib

try:
    from timm.layers import activations_me as timm_activations
except ImportError:
    timm_activations = None

ELEMENTS = 1 << 22
BUILT_IN: dict[str, Function | None] = {
    "swish": functional.silu,
    "mish": functional.mish,
    "hard_sigmoid": functional.hardsigmoid,
    "hard_swish": functional.hardswish,
    "hard_mish": None,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def plain_hard_mish(x: torch.Tensor) -> torch.Tensor:
    return x * (x + 2).clamp(0, 2) / 2


def ratio(times: dict[str, float], above: str, below: str) -> str:
    return f"{times[above] / times[below]:.2f}" if above in times and below in times else "-"


def large(options: argparse.Namespace) -> None:
    step, rows = Step(ELEMENTS, device=options.device), []
    for kind, built_in in BUILT_IN.items():
        ours = getattr(mylib, f"{kind}_me")
        functions = {"mylib": ours, "output": partial(ours, save="output")}
        functions |= {"torch": built_in} if built_in else {}
        timms = getattr(timm_activations, f"{kind}_me", None)
        functions |= {"timm": timms} if timms else {}
        functions |= (
            {} if options.no_compile else {"compiled": torch.compile(built_in or plain_hard_mish)}
        )
        for function in functions.values():
            step.require_agreement(function, built_in or plain_hard_mish, 1e-3)
        contenders = {name: step.of(function) for name, function in functions.items()}
        contenders["relu"] = step.of(functional.relu)
        # A step moves five arrays, and a copy two.
        contenders["copy"] = timing.memory_copy(ELEMENTS * 5 // 2, options.device)
        times = timing.race(contenders, options)
        speedups = [ratio(times, peer, "mylib") for peer in ("torch", "timm", "compiled")]
        costs = [ratio(times, "mylib", "relu"), ratio(times, "output", "mylib")]
        share = f"{times['copy'] / times['mylib']:.0%}"
        rows.append([kind, timing.milliseconds(times["mylib"]), *speedups, *costs, share])
    header = ["4M fp32", "ms", "Speed-up over torch", "Over timm", "Over `torch.compile`"]
    timing.print_table([*header, "Time over `relu`", '`save="output"`', "Of copy bandwidth"], rows)


def halves_and_small(options: argparse.Namespace) -> None:
    steps = [
        Step(ELEMENTS, device=options.device, dtype=d) for d in (torch.bfloat16, torch.float16)
    ]
    steps.append(Step(1024, device=options.device))
    rows = []
    for kind, built_in in BUILT_IN.items():
        if built_in:
            ours, row = getattr(mylib, f"{kind}_me"), [kind]
            for step in steps:
                step.require_agreement(ours, built_in, 0.05)
                times = timing.race({"mylib": step.of(ours), "torch": step.of(built_in)}, options)
                row.append(ratio(times, "mylib", "torch"))
            rows.append(row)
    timing.print_table(["Time over torch's", "4M bf16", "4M fp16", "1,024 fp32"], rows)


def models(options: argparse.Namespace) -> None:
    from torchvision.models import get_model

    rows = []
    images = torch.randn(8, 3, 224, 224, device=options.device)
    for name in options.models:
        plain = get_model(name).to(options.device)
        pair = {"plain": plain, "swapped": mylib.swap_activations(copy.deepcopy(plain), "output")}
        for compiled in [False] if options.no_compile else [False, True]:
            networks = {k: torch.compile(m) if compiled else m for k, m in pair.items()}
            steps = {k: lambda m=m: m(images).sum().backward() for k, m in networks.items()}
            times = timing.race(steps, options)
            saved = [timing.saved_bytes(partial(m, images), m) for m in networks.values()]
            peak = [timing.peak_bytes(work, options.device) for work in steps.values()]
            cells = [f"{a / 1e6:.0f} → {b / 1e6:.0f} ({b / a - 1:+.1%})" for a, b in (saved, peak)]
            speed = " → ".join(timing.milliseconds(seconds) for seconds in times.values())
            rows.append([name + ", compiled" * compiled, *cells, speed])
    timing.print_table(["Batch 8, before → after", "Saved, MB", "Peak, MB", "Step, ms"], rows)


def main() -> None:
    tables = {"large": large, "small": halves_and_small, "models": models}
    parser = timing.command_line(__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=list(tables))
    parser.add_argument("--models", nargs="+", default=["efficientnet_b0", "mobilenet_v3_large"])
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    options = parser.parse_args()
    timing.start(options)
    for name in options.tables:
        tables[name](options)


if __name__ == "__main__":
    main()
