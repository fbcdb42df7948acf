"""The arguments that whole-model calls share: a model, its inputs, and lists of its modules."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def require_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def as_arguments(model: nn.Module, inputs: Any) -> Arguments:
    """`inputs` as (args, kwargs). A dict is one argument if `model` takes it only in that way."""
    if isinstance(inputs, Mapping):
        as_keywords = _accepts(model, (), inputs) or not _accepts(model, (inputs,), {})
        return ((), dict(inputs)) if as_keywords else ((inputs,), {})
    if isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence):
        return tuple(inputs), {}
    return (inputs,), {}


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
    elif id(value) not in seen and not isinstance(value, nn.Module | type):
        seen.add(id(value))
        if isinstance(value, Mapping):
            items = list(value.values())
        elif isinstance(value, list | tuple | set):
            items = list(value)
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
            items = [getattr(value, name, None) for name in names]
        for item in items:
            yield from tensors_in(item, seen)


def paths_of(model: nn.Module, entries: Any, argument: str) -> list[str]:
    """Where `entries` are in `model`. They are a module, its name, or an iterable of those."""
    modules = dict(model.named_modules(remove_duplicate=False))
    paths = {module: path for path, module in reversed(modules.items())}
    single = isinstance(entries, nn.Module | str) or not isinstance(entries, Iterable)
    found = []
    for entry in [entries] if single else entries:
        if not isinstance(entry, nn.Module | str):
            raise TypeError(f"{argument} takes modules or their names, got {type(entry).__name__}")
        if entry not in modules and entry not in paths:
            what = repr(entry) if isinstance(entry, str) else f"this {type(entry).__name__}"
            raise ValueError(f"{argument}: {what} is not a module of the model")
        found.append(entry if isinstance(entry, str) else paths[entry])
    return found
