"""Reading and setting integers of modules by name: "attn.num_heads", "norm.normalized_shape[0]"."""

import re
from typing import Any

from torch import nn

_NAME = re.compile(r"(?:(.*)\.)?([^.\[]*)(?:\[(\d{1,9})\])?", re.DOTALL)


def split(name: str) -> tuple[str, str, int | None]:
    """Return the module's path, the attribute, and the position in it if it is a sequence."""
    if (match := _NAME.fullmatch(name)) is None:
        return "", name, None
    return match[1] or "", match[2], None if match[3] is None else int(match[3])


def _is_integers(value: Any) -> bool:
    plain = isinstance(value, tuple | list) and not hasattr(value, "_fields")
    return plain and len(value) <= 64 and all(type(each) is int for each in value)


def integers_of(holder: object) -> dict[str, int]:
    """An object's integer attributes, and the items of its short sequences of integers."""
    found = {}
    for name, value in vars(holder).items():
        if type(value) is int:
            found[name] = value
        elif _is_integers(value):
            found.update({f"{name}[{position}]": item for position, item in enumerate(value)})
    return found


def lookup(model: nn.Module, name: str) -> Any:
    """Return the value, or None if the model has no such attribute."""
    path, attribute, position = split(name)
    try:
        value = getattr(model.get_submodule(path), attribute)
        return value if position is None else value[position]
    except (AttributeError, LookupError, TypeError):
        return None


def assign(model: nn.Module, name: str, value: int) -> None:
    """Set the value. A sequence is replaced, not changed, since others may hold it too."""
    path, attribute, position = split(name)
    module = model.get_submodule(path)
    if position is None:
        setattr(module, attribute, value)
    else:
        items = getattr(module, attribute)
        setattr(module, attribute, type(items)([*items[:position], value, *items[position + 1 :]]))
