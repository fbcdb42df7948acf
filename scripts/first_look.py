"""One table for a new GPU: is each operator right, and how long does it take beside torch's route?

Needs only mylib and torch. Exits with 1 if anything is wrong. `--device cpu` rehearses it.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

sys.path.insert(0, str(Path(__file__).parents[1]))

import mylib
from mylib._build import loader
from mylib._core import routes, selfcheck, stopwatch, table
from mylib._core.operator import OPERATORS, Operator, load
from tests.contract import all_cases

Contest = tuple[Callable[..., Any], Callable[..., Any], tuple[Any, ...], str]


def torchs_fake_quantize(x: Tensor, *grid: Any) -> Tensor:
    return torch.fake_quantize_per_tensor_affine(x, *grid)


def contest(name: str, normal: selfcheck.Normal, trial: int) -> Contest:
    """mylib's call, torch's, their arguments, and what torch's is."""
    # These two are never routed to, since their results differ at infinities and kinks.
    if name == "activation":
        return mylib.swish_me, functional.silu, (normal(2048, 2048),), "built in"
    if name == "fake_quantize":
        args = normal(2048, 2048), 1 / 32, 0, -128, 127
        return mylib.fake_quantize, torchs_fake_quantize, args, "built in"
    if race := routes.RACES.get(name):
        return race.kernel, race.in_torch, [*race.rival.trials(normal)][trial], "timed route"
    operator = OPERATORS[name]
    return operator, operator.portable, all_cases()[name].large(normal), "plain formula"


def faults(operator: Operator, device: torch.device) -> Iterator[str]:
    try:
        load(operator.family, device)
    except mylib.NativeUnavailableError:
        # If it only failed its check, the table should say which of its operators are at fault.
        if (operator.family, device.type) not in loader.state.loaded:
            raise
    yield from selfcheck.mismatches(operator, loader.Kernels(device.type), device)


def row(name: str, device: torch.device, trial: int) -> list[str]:
    try:
        if name in OPERATORS and (fault := next(faults(OPERATORS[name], device), None)):
            return [name, "WRONG", "", "", fault]
        ours, theirs, args, kind = contest(name, selfcheck.Normal(torch.float32, device), trial)
        timing = stopwatch.compare(ours, theirs, args, device)
    except RuntimeError as error:
        return [name, "FAILED", "", "", str(error).partition("\n")[0]]
    times = f"{timing.kernel * 1e3:.3f}", f"{timing.kernel / timing.torch:.2f}"
    return [name, "right" if timing.agree else "WRONG", *times, kind]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--only", nargs="+", choices=sorted({*OPERATORS, *routes.RACES}))
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. `--device cpu` rehearses without one.")
    rows, trial = [], -1 if options.device.type == "cuda" else 0
    with mylib.backend("native"), torch.no_grad():
        for name in options.only or sorted({*OPERATORS, *routes.RACES}):
            print(name, file=sys.stderr, flush=True)  # Names the culprit if the process dies.
            rows.append(row(name, options.device, trial))
    print(table.as_text(("operator", "result", "ms", "over torch", "torch's route"), rows))
    return int(any(each[1] != "right" for each in rows))


if __name__ == "__main__":
    sys.exit(main())
