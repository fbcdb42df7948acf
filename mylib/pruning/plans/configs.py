"""The configs of transformers' models, which hold their widths and carry their plans."""

import copy
import gc
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..._model.pretrained import is_config, is_owner, packed, unpacked

PLAN = "mylib_pruning_plan"
# Many models read this field if it is there, though their configs do not declare it.
HEAD_DIM = "head_dim"


def owners_around(model: nn.Module) -> list[tuple[str, Any]]:
    """Those that hold `model`, as a task's model holds its backbone, from the outermost.

    Each comes with the path to `model`. A module knows no parent, so only the collector can tell.
    """
    library = sys.modules.get("transformers.modeling_utils")
    candidates = gc.get_objects() if library else ()
    kind = getattr(library, "PreTrainedModel", ())
    found = [
        (path, each)
        for each in candidates
        if issubclass(type(each), kind) and each is not model and is_owner(each)
        for path, module in each.named_modules()
        if module is model
    ]
    return sorted(found, key=lambda each: -len(each[0]))


def as_fields_of(owner: Any, inner: nn.Module, fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of the config of `inner`, under their names in that of an `owner` around it."""

    def paths(config: Any, path: str) -> Iterator[str]:
        if config is vars(inner).get("config"):
            yield path
        for name, value in vars(config).items():
            yield from paths(value, f"{path}.{name}") if is_config(value) else ()

    own = {n.removeprefix("config"): v for n, v in fields.items() if n.startswith("config.")}
    return {path + name: v for path in paths(owner.config, "config") for name, v in own.items()}


def set_fields(config: Any, fields: dict[str, Any]) -> None:
    """Set fields by names such as "config.text_config.hidden_size"."""
    for name, value in fields.items():
        _, *path, field = name.split(".")
        holder = config
        for part in path:
            holder = getattr(holder, part, None)
        if not is_config(holder) or field not in (*vars(holder), HEAD_DIM):
            raise ValueError(f"the plan is for another model: this one has no '{name}'")
        setattr(holder, field, copy.copy(value))


def update(owner: Any, fields: dict[str, Any], plan: str) -> None:
    """Give a model a config with these fields and this plan. Other models may share the old one."""
    copies: dict[int, Any] = {}
    config = copy.deepcopy(owner.config, copies)
    set_fields(config, fields)
    setattr(config, PLAN, packed(plan.encode()))
    for module in owner.modules():
        state = vars(module)
        state.update(
            {k: copies[id(v)] for k, v in state.items() if is_config(v) and id(v) in copies}
        )


def take_plan(config: Any, remove: bool = False) -> bytes | None:
    """Return the JSON of the plan in a config, if it has one."""
    text = (vars(config).pop if remove else vars(config).get)(PLAN, None)
    return None if text is None else unpacked(text, PLAN)
