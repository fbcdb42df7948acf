"""One table for a new GPU: is each operator right, and how long does it take beside torch's route?

Needs only mylib and torch. Exits with 1 if anything is wrong. `--device cpu` rehearses it.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parents[1]))

import mylib
from mylib._build import loader
from mylib._core import selfcheck, table
from mylib._core.autotune import autotuner, benchmark
from mylib._core.operator import OPERATORS, load
from tests.contract import all_cases

# mylib's call, torch's, and their arguments.
Contest = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...]]

# Their kernels take tensor cores in this dtype, which gets a row of its own.
IN_HALF = ("spatial_correlation:float16", "pyramid:float16")
NAMES = sorted({*selfcheck.CHECKED, *autotuner.AUTOTUNERS, *IN_HALF})


def built_in(name: str, normal: selfcheck.Normal) -> Contest | None:
    """These are never routed to, since their results differ at infinities and kinks."""
    x = normal(32, 64, 32, 32)
    if name == "activation":
        return mylib.swish_me, functional.silu, (x,)
    if name == "activation_backward":
        return lambda x: mylib.swish_bwd(x, x), lambda x: torch.ops.aten.silu_backward(x, x), (x,)
    if name == "norm_act":
        return (
            lambda x: OPERATORS[name](x, None, None, None, None, 0, 1e-5, "swish"),
            lambda x: functional.silu(functional.batch_norm(x, None, None, training=True)),
            (x,),
        )
    if name in ("fake_quantize", "fake_quantize_by_numbers"):
        grid = (1 / 32, 0) if "numbers" in name else (x.new_full((1,), 1 / 32), x.new_zeros(1))
        return mylib.fake_quantize, torch.fake_quantize_per_tensor_affine, (x, *grid, -128, 127)
    if name == "observe_and_quantize":
        ours = mylib.FakeQuantize().to(x.device)
        return ours, FusedMovingAvgObsFakeQuantize().to(x.device), (x,)
    return None


def contest(name: str, normal: selfcheck.Normal, trial: int) -> tuple[Contest, str]:
    """With what kind of route torch's is."""
    if found := built_in(name, normal):
        return found, "built in"
    if tuner := autotuner.AUTOTUNERS.get(name):
        return (
            tuner.kernel,
            tuner.in_torch,
            [*tuner.candidate.trials(normal)][trial],
        ), "timed route"
    operator = OPERATORS[name]
    return (operator, operator.portable, all_cases()[name].large(normal)), "plain formula"


def faults(operator: selfcheck.Checkable, device: torch.device) -> Iterator[str]:
    try:
        load(operator.family, device)
    except mylib.NativeUnavailableError:
        # If it only failed its check, the table should say which of its operators are at fault.
        if (operator.family, device.type) not in loader.state.loaded:
            raise
    yield from selfcheck.mismatches(operator, loader.Kernels(device.type), device)


def row(name: str, device: torch.device, trial: int) -> list[str]:
    own, _, dtype = name.partition(":")
    checked = selfcheck.CHECKED.get(name)
    try:
        if checked and (fault := next(faults(checked, device), None)):
            return [name, "WRONG", "", "", fault]
        normal = selfcheck.Normal(getattr(torch, dtype or "float32"), device)
        if own not in (*OPERATORS, *autotuner.AUTOTUNERS) and not built_in(own, normal):
            is_run = checked and selfcheck.serves(checked, device.type)
            return [name, "right" if is_run else "CPU only", "", "", "part of another's time"]
        calls, kind = contest(own, normal, trial)
        timing = benchmark.compare(*calls, device)
    except RuntimeError as error:
        return [name, "FAILED", "", "", str(error).partition("\n")[0]]
    times = f"{timing.kernel * 1e3:.3f}", f"{timing.kernel / timing.torch:.2f}"
    return [name, "right" if timing.agree else "WRONG", *times, kind]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--only", nargs="+", choices=NAMES)
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. `--device cpu` rehearses without one.")
    rows, trial = [], -1 if options.device.type == "cuda" else 0
    with mylib.backend("native"), torch.no_grad():
        for name in options.only or NAMES:
            print(name, file=sys.stderr, flush=True)  # Names the culprit if the process dies.
            rows.append(row(name, options.device, trial))
    print(table.as_text(("operator", "result", "ms", "over torch", "torch's route"), rows))
    return int(any(each[1] != "right" for each in rows))


if __name__ == "__main__":
    sys.exit(main())
