"""The record of how a model was cut, and its JSON file."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..._core import compat
from ..._model.inputs import require_model
from ..._model.pretrained import MAX_BYTES, owners
from ..._model.state import join, restored_on_error, stored_tensors
from ...quantization import FakeQuantize
from ..attributes import lookup
from ..cuts import Round, Shape, cut_in_place, cut_shape
from . import configs, plan_format
from .summary import Summary

# A cut model carries its plan as a string, so it can be copied and unpickled without mylib.
_HISTORY = "_mylib_pruning_plan"


class Plan:
    """Which channels were cut from a model, in every round of pruning so far.

    `prune` and `ChannelPruner.shrink` return one. Applied to a freshly built model, it gives that
    model the shapes of the pruned one, whose `state_dict` then loads.

    Attributes:
        summary: the `ChannelPruner.summary()` of the last round. None on a loaded plan.

    Example:
        >>> def build():
        ...     return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
        >>> model = build()
        >>> plan = prune(model, torch.randn(2, 8), 0.5, importance="l2")
        >>> plan.apply(build()).load_state_dict(model.state_dict())
        <All keys matched successfully>
    """

    def __init__(self, shapes: dict[str, Shape], rounds: list[Round]) -> None:
        self._shapes = shapes
        self._rounds = rounds
        self.summary: Summary | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON. An existing file is replaced only by a complete one.

        Raises:
            OSError: if the folder of `path` is missing or cannot be written.
        """
        target = Path(path).resolve()
        if not target.parent.is_dir():
            raise FileNotFoundError(f"cannot save the plan: no folder {target.parent}")
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            partial.write_text(self._text(), encoding="utf-8")
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        """Read a plan that `save` wrote. Raises `ValueError` naming the fault in a bad file."""
        with open(Path(path), "rb") as file:
            content = file.read(MAX_BYTES + 1)
        plan = parse_plan(content, os.fspath(path))
        return cls(plan._shapes, plan._rounds)

    def apply(self, model: nn.Module) -> nn.Module:
        """Cut `model` in place and return it.

        The model may be dense or have been through the plan's earlier rounds. Any other model
        raises `ValueError` and is left as it was.
        """
        require_model(model)
        compat.require_graph_surgery()
        stages = self._stages()
        faults = [_first_difference(model, shapes) for shapes in stages]
        if None not in faults:
            raise ValueError(f"the plan is for another model: {faults[0]}")
        remaining = self._rounds[faults.index(None) :]
        if self._rounds and not remaining:
            raise ValueError("the plan has already been applied to this model")
        _check_attributes(model, remaining)
        unsized = {name for name, size in _self_sizing(model).items() if size == 1}
        remaining = [
            each._replace(tensors={n: cuts for n, cuts in each.tensors.items() if n not in unsized})
            for each in remaining
        ]
        with torch.inference_mode(False), restored_on_error(model):
            apply_rounds(model, remaining)
        self._remember_on(model)
        return model

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Plan):
            return NotImplemented
        return (self._shapes, self._rounds) == (other._shapes, other._rounds)

    def __repr__(self) -> str:
        tensors = {name for each in self._rounds for name in each.tensors}
        return f"Plan(rounds={len(self._rounds)}, tensors_cut={len(tensors)})"

    def _text(self) -> str:
        return plan_format.render(self._shapes, self._rounds)

    def _compact(self) -> str:
        return json.dumps(json.loads(self._text()), separators=(",", ":"))

    def _remember_on(self, model: nn.Module) -> None:
        if self._rounds:
            setattr(model, _HISTORY, self._compact())

    def _cut_axes(self) -> dict[str, set[int]]:
        axes: dict[str, set[int]] = {}
        for each in self._rounds:
            for name, cuts in each.tensors.items():
                axes.setdefault(name, set()).update(cut.axis for cut in cuts)
        return axes

    def _stages(self) -> list[dict[str, Shape]]:
        """The shapes before the first round, and after each."""
        stages = [self._shapes]
        for each in self._rounds:
            shapes = stages[-1].items()
            stages.append({name: cut_shape(s, each.tensors.get(name, ())) for name, s in shapes})
        return stages


def parse_plan(content: bytes, source: str) -> Plan:
    try:
        return Plan(*plan_format.parse(content))
    except ValueError as error:
        raise ValueError(f"{source} is not a valid pruning plan: {error}") from None


def _first_plan(model: nn.Module, latest: list[Round]) -> Plan:
    """The plan that starts from the model as it is."""
    stored, self_sizing = stored_tensors(model), _self_sizing(model)
    rounds = [each for each in latest if each.tensors]
    shapes = {
        name: tuple(tensor.shape)
        for name, (tensor, _) in stored.items()
        if (isinstance(tensor, nn.Parameter) and name not in self_sizing)
        or any(name in each.tensors for each in rounds)
    }
    return Plan(shapes, rounds)


def extend_history(model: nn.Module, latest: list[Round]) -> Plan:
    """Return the plan of all the rounds that `model` has been through, followed by `latest`."""
    now = _first_plan(model, latest)
    records = [configs.take_plan(owner.config) for path, owner in owners(model) if not path]
    for record in filter(None, [*records, vars(model).get(_HISTORY, "").encode()]):
        earlier = parse_plan(record, "the record of earlier rounds")
        # A model that was rebuilt since, with a new head say, starts a new history.
        if _first_difference(model, earlier._stages()[-1]) is None:
            return Plan(now._shapes | earlier._shapes, earlier._rounds + now._rounds)
    return now


def apply_rounds(
    model: nn.Module, rounds: list[Round], optimizers: Iterable[torch.optim.Optimizer] = ()
) -> None:
    """Cut a model for good, and put the plan into the config of each model in it or around it."""
    around = []
    for path, owner in configs.owners_around(model):
        rename = functools.partial(join, path)
        theirs = [
            _renamed(each, rename)._replace(config=configs.as_fields_of(owner, model, each.config))
            for each in rounds
        ]
        around.append((owner, *_config_entries(owner, theirs)))
    inside = []
    for path, owner in owners(model):
        own = [Round(*(_within(join(path, ""), table) for table in each)) for each in rounds]
        if any(each.tensors for each in own):
            inside.append((owner, *_config_entries(owner, own)))
    with contextlib.ExitStack() as undo:
        for owner, fields, plan in (*around, *inside) if any(r.tensors for r in rounds) else ():
            undo.enter_context(restored_on_error(owner))
            configs.update(owner, fields, plan)
        cut_in_place(model, rounds, optimizers)


def without_adapters(name: str) -> str:
    """A tensor's name once peft's adapters have been merged or unloaded."""
    return re.sub(r"\.(base_layer|original_module)(?=\.)", "", name)


def _renamed(cuts: Round, rename: Callable[[str], str]) -> Round:
    tensors, attributes = ({rename(n): value for n, value in each.items()} for each in cuts[:2])
    return Round(tensors, attributes, cuts.config)  # type: ignore[arg-type]


def _config_entries(owner: Any, latest: list[Round]) -> tuple[dict[str, Any], str]:
    """The fields and the plan for a config, from which the model is built as it is now.

    Earlier rounds therefore stay through any edit that leaves their widths alone.
    """
    now = _first_plan(owner, latest)
    shapes = {without_adapters(name): shape for name, shape in now._shapes.items()}
    rounds = [_renamed(each, without_adapters) for each in now._rounds]
    if record := configs.take_plan(owner.config):
        earlier = parse_plan(record, "the record of earlier rounds")
        stored = stored_tensors(owner).items()
        present = {without_adapters(name): tuple(each.tensor.shape) for name, each in stored}
        dense, cut, restored = earlier._shapes, earlier._stages()[-1], {}
        for name, axes in earlier._cut_axes().items():
            shape = present.get(without_adapters(name), ())
            if len(shape) == len(cut[name]) and all(shape[a] == cut[name][a] for a in axes):
                restored[name] = tuple(
                    dense[name][a] if a in axes else n for a, n in enumerate(shape)
                )
        shapes |= {without_adapters(name): shape for name, shape in restored.items()}
        kept = [
            each._replace(tensors={n: c for n, c in each.tensors.items() if n in restored})
            for each in earlier._rounds
        ]
        rounds = [_renamed(each, without_adapters) for each in kept if each.tensors] + rounds
    fields = {name: after for each in latest for name, (_, after) in each.config.items()}
    return fields, Plan(shapes, rounds)._compact()


def _within(prefix: str, table: dict[str, Any]) -> dict[str, Any]:
    return {name[len(prefix) :]: value for name, value in table.items() if name.startswith(prefix)}


def _self_sizing(model: nn.Module) -> dict[str, int]:
    """The sizes of FakeQuantize's tensors, which are 1 until its first batch or checkpoint."""
    return {
        name: tensor.numel()
        for name, (tensor, owners) in stored_tensors(model).items()
        if isinstance(owners[0][0], FakeQuantize)
    }


def _first_difference(model: nn.Module, shapes: dict[str, Shape]) -> str | None:
    stored, self_sizing = stored_tensors(model), _self_sizing(model)
    for name, shape in shapes.items():
        if name not in stored:
            return f"this one has no tensor '{name}'"
        if nn.parameter.is_lazy(stored[name].tensor):
            return f"'{name}' is lazy and has no shape yet; run the model once first"
        if stored[name].tensor.shape != shape and self_sizing.get(name) != 1:
            return f"'{name}' has shape {tuple(stored[name].tensor.shape)}, not {shape}"
    for name, (tensor, _) in stored.items():
        if isinstance(tensor, nn.Parameter) and name not in shapes and name not in self_sizing:
            return f"this one has the extra parameter '{name}'"
    return None


def _check_attributes(model: nn.Module, rounds: list[Round]) -> None:
    values: dict[str, object] = {}
    for each in rounds:
        for name, (before, after) in each.attributes.items():
            found = values.get(name, lookup(model, name))
            if type(found) is not int or found != before:
                raise ValueError(f"the plan is for another model: '{name}' is not {before}")
            values[name] = after
