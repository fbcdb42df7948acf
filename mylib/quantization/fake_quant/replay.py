"""Gives a forward pass that activation checkpointing runs again the range that it first used.

By then the module may have moved on, through later calls or micro-batches. So each call that a
checkpoint may repeat is logged, outside the module's state, and found again by where backward is.
"""

import dataclasses
import inspect
import weakref
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn

from ..._core import compat

# Calls that wait for their backward pass, and calls that have had one and may get another.
MOST_WAITING = 1024
_MOST_REPEATED = 16
# How far from its expected place a call is looked for, which nested checkpoints need.
_NEIGHBOURS = 32


@dataclasses.dataclass
class _Call:
    node: int  # The number of the next node that autograd made.
    # A non-reentrant checkpoint's hook, which lives as long as the segment's graph.
    segment: weakref.ref[Any] | None
    extremes: Tensor  # The (2, channels) range of the input.
    used: Tensor
    repeated: bool = False


@dataclasses.dataclass
class _Log:
    calls: list[_Call] = dataclasses.field(default_factory=list)
    # Nodes below this number may ask for calls that were dropped.
    forgotten_before: int = 0
    position: tuple[int, ...] | None = None
    turn: int = 0  # How many calls were repeated at that position before the present one.


Logs = weakref.WeakKeyDictionary[nn.Module, _Log]
_logs = Logs()
_CHECKPOINT = vars(torch.utils.checkpoint)
_FUNCTION_BACKWARD = torch.autograd.function.BackwardCFunction.apply.__code__


def _recomputations() -> list[Any]:
    """The checkpoints that are running again, from the innermost.

    A reentrant one appears as its autograd node, and any other as None.
    """
    found, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is _FUNCTION_BACKWARD:
            found.append(frame.f_locals["self"])
        elif frame.f_code.co_name == "unpack_hook" and frame.f_globals is _CHECKPOINT:
            found.append(None)
    return found


def _logs_of(node: Any) -> Logs:
    """A reentrant checkpoint builds a graph in backward, numbered by that thread's own count."""
    return vars(node).setdefault("mylib_logs", Logs())


def remember(module: nn.Module, extremes: Tensor, low: Tensor, high: Tensor) -> None:
    if not compat.backward_position():
        _append(_logs, module, extremes, torch.stack([low, high]))


def _append(logs: Logs, module: nn.Module, extremes: Tensor, used: Tensor) -> None:
    if (node := compat.recomputable_at()) is None:
        return
    log, hook = logs.setdefault(module, _Log()), compat.unpack_hook()
    calls = [call for call in log.calls if call.segment is None or call.segment() is not None]
    surplus = max(
        sum(call.repeated for call in calls) - _MOST_REPEATED, len(calls) + 1 - MOST_WAITING
    )
    if surplus > 0:
        # A reentrant checkpoint's node comes before its calls, and another's nodes come after.
        last = calls[surplus - 1]
        log.forgotten_before = last.node if last.segment is None else calls[surplus].node
        calls = calls[surplus:]
    log.calls = [*calls, _Call(node, hook and weakref.ref(hook), extremes, used)]


def _expected(log: _Log, node: int, is_reentrant: bool) -> int:
    """Where the call that is being repeated stands in the log."""
    earlier = sum(call.node <= node for call in log.calls)
    # A reentrant checkpoint is one node, made just before its calls.
    if is_reentrant or not earlier:
        return min(earlier + log.turn, len(log.calls) - 1)
    # Otherwise a node of the segment itself asks for the whole segment.
    segment = log.calls[earlier - 1].segment
    places = [place for place, call in enumerate(log.calls) if call.segment == segment]
    return places[log.turn % len(places)]


def recall(module: nn.Module, extremes: Tensor) -> Tensor | None:
    """The (2, channels) range that this call first used, or None if it is no repetition."""
    position = compat.backward_position()
    if position is None or module not in _logs:
        return None
    innermost, *outer = _recomputations() or [None]
    # The graph that backward is in was made by the nearest of these, or by the forward pass.
    others = (node for node in outer if node is not None and node is not innermost)
    makers = [logs for logs in map(_logs_of, others) if module in logs]
    log, is_reentrant = (makers[0] if makers else _logs)[module], innermost is not None
    if position[1] < log.forgotten_before:
        raise RuntimeError(
            "a checkpoint runs a FakeQuantize again whose range for that call is gone: it keeps "
            f"those of {MOST_WAITING} calls before their backward pass, and of {_MOST_REPEATED} "
            "after it. freeze() the module, or run backward sooner."
        )
    place = *position, is_reentrant
    log.turn, log.position = log.turn + 1 if place == log.position else 0, place
    expected = _expected(log, position[1], is_reentrant)
    log.calls[expected].repeated = True
    places = sorted(range(len(log.calls)), key=lambda place: abs(place - expected))
    calls = [log.calls[place] for place in places[:_NEIGHBOURS]]
    calls = [call for call in calls if call.extremes.shape == extremes.shape]
    # The first with the nearest input, chosen on the device so that nothing waits for it.
    distances = (
        (torch.stack([call.extremes for call in calls]) - extremes).nan_to_num().abs().sum((1, 2))
    )
    used = torch.stack([call.used for call in calls]).index_select(0, distances.argmin()[None])[0]
    if is_reentrant:
        _append(_logs_of(innermost), module, extremes, used)
    return used


def may_be_repeated() -> bool:
    return compat.recomputable_at() is not None or compat.backward_position() is not None


_side_effect: list[Tensor | None] = [None]


def keep_checkpoints_eager(tensor: Tensor) -> None:
    """torch.compile leaves a checkpoint in its region to eager mode if that has a side effect."""
    _side_effect[0] = tensor.new_empty(0)


def __getattr__(name: str) -> bool:
    """`is_under_checkpoint`. torch.compile guards on an attribute, and would not on a call."""
    if name != "is_under_checkpoint":
        raise AttributeError(name)
    return may_be_repeated()
