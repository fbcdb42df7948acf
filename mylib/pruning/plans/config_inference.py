"""Searching for the config from which transformers would build a cut model by itself."""

import collections
import contextlib
import copy
import functools
import re
import threading
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch
from torch import nn

from ..._model.pretrained import is_config, owners
from ..._model.runs import sandbox
from ..._model.state import join
from ..analysis.running import Inputs, quiet, run, trial
from ..attributes import integers_of
from ..cuts import Round
from . import configs

_MAY_BE_WIDTH = re.compile(r"head|dim|size|width|inner|embd|channel|feature|^d_")
_MOST_RATIOS = 4


def config_changes(model: nn.Module, inputs: Inputs, cuts: Round) -> dict[str, tuple[Any, Any]]:
    """Return (before, after) of the fields to change. A config that cannot say it all stays."""
    changes: dict[str, tuple[Any, Any]] = {}
    for path, owner in list(owners(model)):
        if not any(name.startswith(join(path, "")) for name in cuts.tensors):
            continue
        with trial(model, False, cuts), quiet():
            implied = _implied(owner.config)
            fields = _search(owner, implied)
            if fields and _behaves_alike(model, path, inputs, fields):
                before = dict(_fields(owner.config)) | implied
                changes |= {join(path, name): (before[name], new) for name, new in fields.items()}
    return changes


def _fields(config: Any, prefix: str = "config") -> Iterator[tuple[str, Any]]:
    for name, value in vars(config).items():
        if is_config(value):
            yield from _fields(value, f"{prefix}.{name}")
        elif value is None or type(value) is int:
            yield f"{prefix}.{name}", value
        elif isinstance(value, list | tuple) and value and all(type(n) is int for n in value):
            yield f"{prefix}.{name}", list(value)


def _implied(config: Any) -> dict[str, int]:
    """The size of a head, where the config leaves it to follow from the other widths."""
    fields, implied = dict(_fields(config)), {}
    for name, heads in fields.items():
        prefix, _, field = name.rpartition(".")
        width = fields.get(f"{prefix}.hidden_size")
        if field == "num_attention_heads" and type(heads) is type(width) is int and heads:
            holder = functools.reduce(getattr, prefix.split(".")[1:], config)
            if not hasattr(holder, configs.HEAD_DIM):
                implied[f"{prefix}.{configs.HEAD_DIM}"] = width // heads
    return implied


def _build(owner: Any, fields: dict[str, Any]) -> Any:
    config = copy.deepcopy(owner.config)
    configs.set_fields(config, fields)
    return type(owner)(config)


def _sizes(model: nn.Module) -> dict[tuple[str, int | None], int]:
    """The length of each axis of each tensor, and each integer attribute."""
    sizes: dict[tuple[str, int | None], int] = {}
    for named in (model.named_parameters, model.named_buffers):
        for name, tensor in named(remove_duplicate=False):
            sizes.update({(name, axis): size for axis, size in enumerate(tensor.shape)})
    for path, module in model.named_modules():
        sizes.update({(join(path, name), None): n for name, n in integers_of(module).items()})
    return sizes


def _guesses(name: str, value: Any, wrong: list[tuple[int, int]]) -> Iterator[Any]:
    """Values for a field that might mend some of these (built, wanted) sizes."""
    items = value if isinstance(value, list) else [value]
    if not (_MAY_BE_WIDTH.search(name.rpartition(".")[2]) or any(n in items for n, _ in wrong)):
        return
    if value is None:  # As GPT-2's n_inner, which stands for a default.
        common = collections.Counter(wanted for _, wanted in wrong).most_common(_MOST_RATIOS)
        yield from (wanted for wanted, _ in common)
        return
    ratios = collections.Counter(Fraction(wanted, built) for built, wanted in wrong if built)
    likely = [ratio for ratio, _ in ratios.most_common(_MOST_RATIOS) if ratio]
    if "head" in name:  # Fewer heads make each one wider.
        likely += [1 / ratio for ratio in likely if ratio > 1 and 1 / ratio not in likely]
    for ratio in likely:
        if all((item * ratio).denominator == 1 for item in items):
            scaled = [int(item * ratio) for item in items]
            yield scaled if isinstance(value, list) else scaled[0]
    if isinstance(value, list):
        for position, item in enumerate(value):
            for wanted in sorted({wanted for built, wanted in wrong if built == item})[:2]:
                yield [*value[:position], wanted, *value[position + 1 :]]


def _search(owner: Any, implied: dict[str, int]) -> dict[str, Any]:
    """Change one field at a time, for as long as that brings a built model's sizes closer."""
    wanted, dense = _sizes(owner), dict(_fields(owner.config))

    def faults(fields: dict[str, Any]) -> list[tuple[int, int]] | None:
        try:
            with torch.device("meta"):
                built = _sizes(_build(owner, fields))
        except Exception:
            return None
        if any(axis is not None and (name, axis) not in built for name, axis in wanted):
            return None
        return [(built[key], size) for key, size in wanted.items() if built.get(key, size) != size]

    fields: dict[str, Any] = dict(implied)
    wrong, improved = faults(fields), True
    while wrong and improved:
        improved = False
        sizes = {built for built, _ in wrong}
        for name in sorted(
            dense, key=lambda n: isinstance(dense[n], list) or dense[n] not in sizes
        ):
            for guess in _guesses(name, fields.get(name, dense[name]), wrong) if wrong else ():
                left = faults(fields | {name: guess})
                if left is not None and len(left) < len(wrong):
                    fields[name], wrong, improved = guess, left, True
                    break
    declared = {name: value for name, value in fields.items() if name not in implied}
    return declared if implied and faults(declared) == wrong else fields


@contextlib.contextmanager
def _without_weights() -> Iterator[None]:
    """Build parameters on the meta device, but buffers for real: a checkpoint lacks some."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: Any) -> Any:
        if parameter is None or parameter.is_meta or threading.get_ident() != thread:
            return None
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _behaves_alike(model: nn.Module, path: str, inputs: Inputs, fields: dict[str, Any]) -> bool:
    """Equal shapes are not enough: a constructor may derive scales from the widths."""
    owner, expected = model.get_submodule(path), run(model, inputs).outputs
    try:
        with _without_weights():
            fresh = _build(owner, fields)
        # A config checks itself as it is saved and read. Llama's wants heads that divide the width.
        type(fresh.config).from_dict(fresh.config.to_dict())
        fresh.load_state_dict(owner.state_dict(), assign=True)
        for name, buffer in fresh.named_buffers():
            like = owner.get_buffer(name)
            buffer.data = buffer.to(like.device, like.dtype)
        with sandbox(model):
            if path:
                model.set_submodule(path, fresh)
            found = run(model if path else fresh, inputs).outputs
        torch.testing.assert_close(found, expected)
    except Exception:
        return False
    return True
