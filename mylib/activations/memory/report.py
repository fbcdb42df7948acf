"""`memory_report`: who holds a training step's memory, with and without `save_memory`."""

import contextlib
import dataclasses
import inspect
import itertools
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat, table
from ..._model.inputs import as_arguments, require_model, tensors_in
from ..._model.runs import left_as_found
from .saving import NOTHING_SAVED, deciding
from .storages import is_plain, stores_plainly

_ROWS = 8


@dataclasses.dataclass(frozen=True)
class Usage:
    """One training step's bytes. `holders` maps a module's name to what it was first to keep."""

    kept: int
    peak: int | None  # None on a device whose allocator does not tell.
    holders: dict[str, int] = dataclasses.field(repr=False)


@dataclasses.dataclass(frozen=True)
class MemoryReport:
    """`plain` is without `save_memory`, and `saving` is with it. `str` gives the table."""

    plain: Usage
    saving: Usage
    classes: dict[str, str] = dataclasses.field(repr=False)

    def __str__(self) -> str:
        def row(label: str, plain: int | None, saving: int | None) -> list[str]:
            sizes = ["-" if size is None else f"{size / 1e6:.2f}" for size in (plain, saving)]
            return [
                label,
                *sizes,
                f"{saving / plain - 1:+.0%}" if plain and saving is not None else "",
            ]

        def largest(title: str, label: Callable[[str], str]) -> Iterator[list[str]]:
            plain, saving = Counter[str](), Counter[str]()
            for totals, usage in ((plain, self.plain), (saving, self.saving)):
                for name, size in usage.holders.items():
                    totals[label(name)] += size
            yield [title, "", "", ""]
            for name, _ in (plain | saving).most_common(_ROWS):
                yield row(f"  {name}", plain[name], saving[name])

        rows = [
            row("Kept for backward", self.plain.kept, self.saving.kept),
            row("Peak of a step", self.plain.peak, self.saving.peak),
            *largest("Kept by class", self.classes.__getitem__),
            *largest("Kept by module", lambda name: name or "(the model itself)"),
        ]
        return table.as_text(["MB", "plain", "save_memory", ""], rows)


class _Box:
    def __init__(self, tensor: Tensor, holder: str) -> None:
        self.tensor, self.holder = tensor.detach(), holder
        if stores_plainly(type(tensor)):
            self.tensor = self.tensor.as_subclass(Tensor)


def _running(names: dict[int, str]) -> str:
    """The innermost module on the stack. Hooks would tell too, but would turn fusions off."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "forward" and id(frame.f_locals.get("self")) in names:
            return names[id(frame.f_locals["self"])]
    return ""


def _forward(model: nn.Module, example_inputs: Any, saves: bool) -> list[Tensor]:
    """The outputs that have a gradient."""
    args, kwargs = compat.map_tensors(_fresh, as_arguments(model, example_inputs))
    with deciding(saves):
        result = model(*args, **kwargs)
    return [output for output in tensors_in(result) if output.requires_grad]


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def _holders(model: nn.Module, example_inputs: Any, saves: bool) -> dict[str, int]:
    names = {id(module): name for name, module in model.named_modules()}
    boxes: list[weakref.ref[_Box]] = []

    def pack(tensor: Tensor) -> _Box:
        boxes.append(weakref.ref(box := _Box(tensor, _running(names))))
        return box

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda box: box.tensor):
        outputs = _forward(model, example_inputs, saves)
    if not outputs:
        raise ValueError("no output of the model requires a gradient, so there is no backward pass")
    state = filter(is_plain, (*model.parameters(), *model.buffers()))
    counted, holders = {tensor.untyped_storage() for tensor in state}, Counter[str]()
    for box in filter(None, (each() for each in boxes)):
        if is_plain(box.tensor) and (storage := box.tensor.untyped_storage()) not in counted:
            counted.add(storage)
            holders[box.holder] += storage.nbytes()
    return dict(holders)


def _peak(step: Callable[[], None], device: torch.device) -> int | None:
    """The most that torch's allocator holds during `step`, above what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    changes = compat.cpu_allocations(step) if device.type == "cpu" else None
    return None if changes is None else max(itertools.accumulate(changes, initial=0))


def _usage(model: nn.Module, example_inputs: Any, saves: bool) -> Usage:
    def step() -> None:
        outputs = _forward(model, example_inputs, saves)
        # A model that returns its loss is trained by that alone.
        loss = sum(each.sum() for each in [t for t in outputs if not t.dim()] or outputs)
        del outputs
        loss.backward()  # type: ignore[union-attr]
        model.zero_grad()

    with left_as_found(model), torch.enable_grad(), contextlib.ExitStack() as undo:
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        holders = _holders(model, example_inputs, saves)
        tensors = [*model.parameters(), *tensors_in(example_inputs)]
        return Usage(sum(holders.values()), _peak(step, tensors[0].device), holders)


def memory_report(model: nn.Module, example_inputs: Any) -> MemoryReport:
    """Print who holds the bytes that backward needs, and a step's peak, and return the figures.

    It runs the model in its present mode, both without and with `save_memory`, whether or not that
    is on, and warns if that would save nothing. Gradients, statistics and the random state are the
    same afterwards. On CUDA it resets torch's record of the peak.

    Args:
        model: Any module. Call this inside `torch.autocast` to measure under that.
        example_inputs: A tensor, a tuple of the model's arguments or a dict of keyword arguments.

    Returns:
        `.plain` and `.saving`, each with `kept`, `peak` and `holders`, in bytes. `kept` leaves out
        parameters and buffers. `peak` is above what was held before, and so includes gradients.

    Raises:
        TypeError: If `model` is no module.
        ValueError: If no output requires a gradient.

    Example:
        >>> model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
        >>> report = memory_report(model, torch.randn(512, 64))  # doctest: +ELLIPSIS
        MB ...
        >>> report.plain.kept - report.saving.kept == 512 * 256 * 4  # GELU's output.
        True
    """
    require_model(model)
    compat.require_mode_stacks("save_memory")
    classes = {name: type(module).__name__ for name, module in model.named_modules()}
    plain, saving = (_usage(model, example_inputs, saves) for saves in (False, True))
    report = MemoryReport(plain, saving, classes)
    print(report)
    if saving.kept >= plain.kept:
        warnings.warn(NOTHING_SAVED, stacklevel=2)
    return report
