"""Finding a model's tensors, and undoing whatever is done to its modules."""

import contextlib
import itertools
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._core import compat
from .._core.compat import buffers_of, parameters_of


class Stored(NamedTuple):
    """A parameter or buffer with every (module, attribute) that holds it: several if it is tied."""

    tensor: Tensor
    owners: list[tuple[nn.Module, str]]

    def replace(self, data: Tensor) -> None:
        """Give the owners a new tensor and leave this one as it is."""
        if isinstance(self.tensor, nn.Parameter):
            data = nn.Parameter(data, self.tensor.requires_grad)
        for module, attribute in self.owners:
            compat.put_tensor(module, attribute, data)


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def stored_tensors(model: nn.Module) -> dict[str, Stored]:
    """Return each distinct parameter and buffer under its first name."""
    found: dict[int, tuple[str, Stored]] = {}
    for path, module in model.named_modules():
        for name, tensor in itertools.chain(
            parameters_of(module).items(), buffers_of(module).items()
        ):
            if tensor is not None:
                _, stored = found.setdefault(id(tensor), (join(path, name), Stored(tensor, [])))
                stored.owners.append((module, name))
    return dict(found.values())


def _contents(container: Any) -> list[Any]:
    """A dict's keys and values take turns."""
    return list(itertools.chain(*container.items()) if isinstance(container, dict) else container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _contents(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return  # It may be read-only.
    container.clear()
    if isinstance(container, dict):
        container.update(zip(items[::2], items[1::2], strict=True))
    else:
        (container.extend if isinstance(container, list) else container.update)(items)


class Snapshot:
    """The class and attributes of every module of a model. Tensor contents are not copied."""

    def __init__(self, model: nn.Module, parameters: bool = True, besides: Any = ()) -> None:
        """Modules of the classes `besides` are left out."""
        self._saved = []
        modules = [each for each in model.modules() if not isinstance(each, besides)]
        # A lazy module's first run makes its parameters, which cannot be undone.
        lazy = nn.modules.lazy.LazyModuleMixin
        self._modes = [(each, each.training) for each in modules if isinstance(each, lazy)]
        for module in (each for each in modules if not isinstance(each, lazy)):
            state, skipped = dict(vars(module)), None if parameters else parameters_of(module)
            containers = (v for v in state.values() if isinstance(v, dict | list | set))
            contents = [(v, _contents(v)) for v in containers if v is not skipped]
            self._saved.append((module, type(module), state, contents))

    def restore(self) -> None:
        for lazy, training in self._modes:
            lazy.training = training
        for module, kind, state, contents in self._saved:
            object.__setattr__(module, "__class__", kind)
            _refill(vars(module), _contents(state))
            # Refilled, not replaced: hook handles refer to these very containers.
            for container, items in contents:
                _refill(container, items)


@contextlib.contextmanager
def restored_on_error(model: nn.Module) -> Iterator[None]:
    """Undo the body's changes to modules, and its rebinding of parameters' `data`."""
    snapshot = Snapshot(model)
    values = [(p, p.data) for p in model.parameters() if type(p) is nn.Parameter]
    try:
        yield
    except BaseException:
        snapshot.restore()
        for parameter, data in values:
            if parameter.shape == data.shape and not parameter.is_inference():
                parameter.data = data
        raise
