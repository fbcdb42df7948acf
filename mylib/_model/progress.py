"""Progress of long work, on stderr."""

import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
_QUIET_SECONDS = 3.0


class Progress:
    """Says what is going on every few seconds, so quick work says nothing."""

    def __init__(self) -> None:
        self._last = self._started = time.monotonic()

    def __call__(self, doing: str, done: int, total: int) -> None:
        """Call it before each of `total` steps. The clock starts where `done` is 0."""
        now = time.monotonic()
        self._started = self._started if done else now
        if now - self._last >= _QUIET_SECONDS:
            seconds = (now - self._started) / max(done, 1) * (total - done)
            left = f", {seconds:.0f} s left" * (done > 0)
            print(f"mylib: {doing}, {done + 1} of {total}{left}", file=sys.stderr, flush=True)
            self._last = now

    def over(self, doing: str, items: Sequence[Item]) -> Iterator[Item]:
        for done in range(len(items)):
            self(doing, done, len(items))
            yield items[done]
