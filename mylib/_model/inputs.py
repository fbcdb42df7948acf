"""The arguments that whole-model calls share: a model, its inputs, and lists of its modules."""

import fnmatch
import inspect
import numbers
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def require_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def check_calibration(calibration: Any, name: str = "calibration", optional: bool = True) -> None:
    """Refuse what is no iterable of inputs, such as one input by itself."""
    iterable = hasattr(calibration, "__iter__") or hasattr(calibration, "__getitem__")
    single = isinstance(calibration, Tensor | PackedSequence | Mapping | str)
    if single or not (iterable or (optional and calibration is None)):
        kind = type(calibration).__name__
        raise TypeError(f"{name} must be an iterable of inputs, such as [x], got {kind}")


def as_arguments(model: nn.Module, inputs: Any) -> Arguments:
    """`inputs` as (args, kwargs). A dict is one argument if `model` takes it only in that way."""
    if isinstance(inputs, Mapping):
        as_keywords = _accepts(model, (), inputs) or not _accepts(model, (inputs,), {})
        return ((), dict(inputs)) if as_keywords else ((inputs,), {})
    if isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence):
        return tuple(inputs), {}
    return (inputs,), {}


def without_labels(model: nn.Module, item: Any) -> Arguments:
    """An item of a data loader as (args, kwargs), less the labels that `model` does not take."""
    try:
        parameters = inspect.signature(model.forward).parameters
    except (TypeError, ValueError):
        return as_arguments(model, item)
    if isinstance(item, Mapping) and not _accepts(model, (), item):
        known = {name: value for name, value in item.items() if name in parameters}
        item = known if known and _accepts(model, (), known) else item
    elif isinstance(item, tuple | list) and not isinstance(item, PackedSequence) and len(item) > 1:
        names, last = list(parameters), item[-1]
        # A loader makes lists. A tuple is the user's own choice of arguments, if they fit.
        is_flat = isinstance(last, Tensor) and last.dim() == 1 and isinstance(item, list)
        name = names[min(len(item), len(names)) - 1] if names else ""
        is_label = is_flat and "len" not in name
        if isinstance(item[0], Mapping) and item[0].keys() & names and len(item) == 2:
            return without_labels(model, item[0])
        if is_label or not _accepts(model, tuple(item), {}):
            for count in range(len(item) - 1, 0, -1):
                if _accepts(model, tuple(item[:count]), {}):
                    return without_labels(model, item[:count])
    return as_arguments(model, item)


def _accepts(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def tensors_in(value: Any, seen: set[int] | None = None) -> Iterator[Tensor]:
    """The tensors in a model's inputs or result, inside containers and plain objects too."""
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        yield value
    elif id(value) not in seen and not isinstance(value, nn.Module | type | ModuleType):
        seen.add(id(value))
        if isinstance(value, Mapping):
            items = list(value.values())
        elif isinstance(value, list | tuple | set):
            items = list(value)
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
            items = [getattr(value, name, None) for name in names]
        for item in items:
            yield from tensors_in(item, seen)


def paths_of(model: nn.Module, entries: Any, argument: str) -> list[str]:
    """Where `entries` are in `model`: modules, their classes, names or patterns, or one of them."""
    modules = dict(model.named_modules(remove_duplicate=False))
    single = isinstance(entries, nn.Module | str | type) or not isinstance(entries, Iterable)
    found = []
    for entry in [entries] if single else entries:
        if isinstance(entry, str):
            matches = [path for path in modules if fnmatch.fnmatchcase(path, entry)]
            matches, what = [entry] if entry in modules else matches, repr(entry)
        elif isinstance(entry, type) and issubclass(entry, nn.Module):
            matches = [path for path, module in modules.items() if isinstance(module, entry)]
            what = entry.__name__
        elif isinstance(entry, nn.Module):
            matches = [path for path, module in modules.items() if module is entry][:1]
            what = f"this {type(entry).__name__}"
        else:
            raise TypeError(
                f"{argument} takes modules or their names, patterns or classes, "
                f"got {type(entry).__name__}"
            )
        if not matches:
            raise ValueError(f"{argument}: {what} is not a module of the model")
        found += matches
    return found


def check_max_error(max_error: Any) -> None:
    if max_error is None:
        return
    if isinstance(max_error, bool) or not isinstance(max_error, numbers.Real):
        raise TypeError(f"max_error must be a number, got {type(max_error).__name__}")
    if not float(max_error) > 0:
        raise ValueError(f"max_error must be above 0, got {max_error}")
