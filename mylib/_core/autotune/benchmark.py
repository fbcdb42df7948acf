"""Times two routes to one result against each other, out of the caller's sight."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .. import backend, selfcheck

T = TypeVar("T")

clock: Callable[[], float] = time.perf_counter

_ROUNDS = 3
_ROUND_SECONDS = 0.002
_MOST_CALLS = 50
# As a fraction of the largest result. It lets TF32 and sums in half types pass, and no wrong index.
_TOLERANCE = 0.1


class Timing(NamedTuple):
    """Seconds a call. A route that cannot run takes for ever."""

    kernel: float
    torch: float
    agree: bool


def apart(work: Callable[[], T]) -> T:
    """Runs `work` in a new thread, which has none of the caller's modes, hooks or autocast."""

    outcome: Future[T] = Future()

    def run() -> None:
        try:
            # The caller may be autograd's thread for this device, and it is waiting here.
            with torch.autograd.set_multithreading_enabled(False), backend.overridden("native"):
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # Not an executor, which takes no work once the main thread has ended.
    thread = threading.Thread(target=run)
    try:
        thread.start()
    except RuntimeError:  # Python 3.12 then starts no thread either.
        run()
    return outcome.result()


def _seconds(work: Callable[[], Any], calls: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda _: None
    wait(device)
    started = clock()
    for _ in range(calls):
        work()
    wait(device)
    return (clock() - started) / calls


def _job(route: Callable[..., Any], args: Sequence[Any]) -> Callable[[], Tensor]:
    leaves = [each for each in args if isinstance(each, Tensor) and each.requires_grad]

    def run() -> Tensor:
        outputs = selfcheck.as_tuple(route(*args))
        if live := [output for output in outputs if output.requires_grad]:
            torch.autograd.grad(live, leaves, [each.detach() for each in live], allow_unused=True)
        return outputs[0].detach()

    return run


def compare(
    kernel: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Sequence[Any],
    device: torch.device,
) -> Timing:
    """With a backward pass, if any of `args` requires a gradient."""
    jobs = [_job(kernel, args), _job(candidate, args)]
    ours, agree = jobs[0]().float(), True
    try:
        theirs = jobs[1]().float()
        agree = bool((ours - theirs).abs().max() <= _TOLERANCE * theirs.abs().max())
        del theirs
    except RuntimeError:  # It does not fit, or this GPU lacks the dtype.
        del jobs[1]
    del ours
    best = [_seconds(job, 1, device) for job in jobs]
    calls = [math.ceil(_ROUND_SECONDS / max(each, _ROUND_SECONDS / _MOST_CALLS)) for each in best]
    for _ in range(_ROUNDS):
        for number, job in enumerate(jobs):
            best[number] = min(best[number], _seconds(job, calls[number], device))
    return Timing(best[0], best[1] if best[1:] else math.inf, agree)
