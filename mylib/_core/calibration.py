"""What the families that run a model over calibration inputs share."""

import sys
import time
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_QUIET_SECONDS = 3.0


def check_calibration(calibration: Any) -> None:
    """Refuse what is neither None nor an iterable of inputs, such as one input by itself."""
    iterable = hasattr(calibration, "__iter__") or hasattr(calibration, "__getitem__")
    single = isinstance(calibration, Tensor | PackedSequence | Mapping | str)
    if single or not (iterable or calibration is None):
        kind = type(calibration).__name__
        raise TypeError(f"calibration must be an iterable of inputs, such as [x], got {kind}")


class Progress:
    """Says what is going on every few seconds, so quick work says nothing."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, doing: str) -> None:
        if time.monotonic() - self._last >= _QUIET_SECONDS:
            print(f"mylib: {doing}", file=sys.stderr, flush=True)
            self._last = time.monotonic()
