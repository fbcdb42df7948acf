"""A whole module as one native call: the route of float32 inference on the CPU.

A frame of a stream is so short that Python's checks would take longer than its arithmetic. Here the
kernel's own checks serve. A caller that gets None goes the long way, which explains any fault.
"""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import getitem, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from ..._core import compat
from ..._core.compat import any_autocast, in_forward_mode
from ..._core.operator import PLAIN_TYPES, eager_kernels
from ..._core.selfcheck import Normal, Shortcut
from . import reference, samples
from .operators import record_step

# A tensor's place: a module's table of parameters or buffers, and its name there.
Place = tuple[Mapping[str, Any], str]

# As Form in bind_stack.h.
GRU, BIDIRECTIONAL, BATCH_FIRST, CELL, _HAS_STATE = (1 << bit for bit in range(8, 13))
_SCALES = 0xE0
_PAIRS = (tuple, list)


class Plan(NamedTuple):
    """How to find a module's tensors. It holds none of them, so each call sees them as they are."""

    read: Callable[[], Sequence[Any]]
    form: int
    holds: Callable[[Any], bool] | None  # Whether the module is still one that this route serves.


# Apart from the modules, so that no copy or pickle takes one along.
_plans: "weakref.WeakKeyDictionary[nn.Module, Plan]" = weakref.WeakKeyDictionary()


def plan(
    directions: Sequence[Sequence[Place]], form: int, holds: Callable[[Any], bool] | None = None
) -> Plan | None:
    """From the places of each direction's tensors, in `run_layer`'s order. Some may be empty."""
    present = [[table.get(name) is not None for table, name in each] for each in directions]
    if any(each != present[0] for each in present):
        return None
    places = [(t, name) for each in directions for t, name in each if t.get(name) is not None]
    tables, names = zip(*places, strict=True)
    form += sum(flag << n for n, flag in enumerate(present[0]))
    if all(table is tables[0] for table in tables):
        return Plan(functools.partial(itemgetter(*names), tables[0]), form, holds)
    return Plan(lambda: [*map(getitem, tables, names)], form, holds)


def while_unchanged(root: nn.Module) -> Callable[[Any], bool]:
    """A quick test that no module in `root` is replaced, or has a new hook, attribute or bias."""
    modules = list(root.modules())[1:]
    tables = [table for each in (root, *modules) if (table := compat.children_of(each))]
    children, attributes = [*map(dict, tables)], [*map(vars, modules)]
    unbiased = [t for t in map(compat.parameters_of, modules) if t.get("bias", 0) is None]
    # Every hook that is registered, on any module or on all, takes the next number.
    number, own = RemovableHandle.next_id, len(vars(root))
    kinds, count = [*map(type, modules)], sum(map(len, attributes))
    return lambda root: (
        RemovableHandle.next_id == number
        and len(root.__dict__) == own
        and sum(map(len, attributes)) == count
        and tables == children
        and [*map(type, modules)] == kinds
        and not (unbiased and any(table.get("bias", 0) is not None for table in unbiased))
    )


def _new_plan(module: Any) -> Plan | None:
    _plans.pop(module, None)
    # Without torch's own tables, compat gives copies, which would go stale.
    made = module._plan() if compat.children_of(module) is compat.children_of(module) else None
    if made:
        _plans[module] = made
    return made


def _read(module: Any) -> tuple[Sequence[Any], int] | None:
    """The module's tensors and its form, if it has a plan."""
    known = _plans.get(module)
    if known is None or (known.holds and not known.holds(module)):
        known = _new_plan(module)
        if known is None:
            return None
    try:
        return known.read(), known.form
    except KeyError:  # Pruning and weight norm turn a parameter into an attribute.
        del _plans[module]
        return None


def float_directions(module: Any) -> list[Sequence[Any]] | None:
    """A float module's `_all_arguments`, several times quicker, if it has a plan."""
    if not (found := _read(module)):
        return None
    given, slots = iter(found[0]), [found[1] >> n & 1 for n in range(5)]
    count = len(found[0]) // sum(slots)
    return [[next(given) if slot else None for slot in slots] for _ in range(count)]


def _recorded(kernels: Any, tensors: list[Any], form: int) -> Any:
    """A float cell's step with its gradient. Any other call takes too long to gain by this."""
    if form & _SCALES or not form & CELL or not form & _HAS_STATE:
        return None
    given = iter(tensors)
    x, h = next(given), next(given)
    c = h if form & GRU else next(given)
    if not x.ndim == h.ndim == c.ndim == 2 or x.shape[0] != h.shape[0]:
        return None
    slots = [next(given) if form >> n & 1 else None for n in range(5)]
    return record_step(x, h, c, *slots, bool(form & GRU), kernels)


def run(module: Any, x: Any, state: Any, layout: int) -> Sequence[Tensor] | None:
    """The outputs, unless `layout` is CELL, and then the parts of the last state."""
    kernels = eager_kernels("lstm", x) if type(x) in PLAIN_TYPES and x.is_cpu else None
    if not kernels or kernels.device != "cpu" or x.dtype is not torch.float32 or any_autocast():
        return None
    if not (found := _read(module)):
        return None
    weights, form = found
    if state is None:
        tensors, form = [x.contiguous(), *weights], form | layout
    elif form & GRU:
        tensors, form = [x.contiguous(), state, *weights], form | layout | _HAS_STATE
    elif type(state) in _PAIRS and len(state) == 2:
        tensors, form = [x.contiguous(), *state, *weights], form | layout | _HAS_STATE
    else:
        return None
    if not PLAIN_TYPES.issuperset(map(type, tensors)) or in_forward_mode(tensors):  # type: ignore[arg-type]
        return None
    try:
        if torch.is_grad_enabled() and compat.any_requires_grad(*tensors):
            return _recorded(kernels, tensors, form)
        return kernels.lstm_stack(tensors, form)
    except (ValueError, RuntimeError):
        return None


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    """One float32 layer of each kind: in float, and with an int8 and a float16 matrix."""
    for gru in (False, True) if normal.dtype is torch.float32 else ():
        args = samples.layer_arguments(normal, (3, 2), (), (19, 7, 0), gru=gru)
        yield gru, *args[:8]
        yield gru, *samples.as_int8(args, ["int8", "half", "float"])[:11]


def _natively(kernels: Any, gru: bool, x: Tensor, h: Tensor, c: Tensor, *weights: Any) -> Tensor:
    form = sum((each is not None) << n for n, each in enumerate(weights)) + GRU * gru + _HAS_STATE
    state = [h[None], c[None]][: 2 - gru]
    return kernels.lstm_stack([x, *state, *(w for w in weights if w is not None)], form)[0]


def _by_reference(gru: bool, x: Tensor, h: Tensor, c: Tensor, *weights: Any) -> Tensor:
    layer: Any = reference.int8_layer if weights[5:] else reference.layer
    return layer(x, h, h if gru else c, *weights, [], False, False, gru=gru)[0]


Shortcut("lstm_stack", "lstm", _samples, _natively, _by_reference, only_on="cpu")
