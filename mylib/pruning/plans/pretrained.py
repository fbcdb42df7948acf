"""Loading a pruned model that transformers' `save_pretrained` wrote."""

import copy
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._model import pretrained
from ..._model.state import stored_tensors
from ..attributes import assign, lookup
from ..cuts import Round, Shape, cut_model, resize_layers
from . import configs
from .plan import Plan, extend_history, parse_plan, without_adapters

_WHERE = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")


def load_pruned(model_class: type, folder: str | os.PathLike[str], **options: Any) -> Any:
    """Load a pruned model of transformers, whatever its widths.

    `prune` puts its plan into the model's config, and `save_pretrained` stores that. Plain
    `from_pretrained` is enough where the config's own fields can express the new widths.

    Args:
        model_class: a model class, such as `BertModel`, or an Auto class.
        folder: what `save_pretrained` wrote, or its name on the hub.
        **options: for `from_pretrained`, such as `dtype`.

    Returns:
        An instance of the ordinary class, in eval mode. It can be pruned and saved again.

    Raises:
        TypeError: if `model_class` is not such a class.
        ValueError: if the config has no plan, a damaged one, or one for another model.

    Example:
        >>> import tempfile
        >>> from transformers import AutoModel, BertConfig
        >>> config = BertConfig(vocab_size=9, hidden_size=48, num_hidden_layers=1)
        >>> model = AutoModel.from_config(config)
        >>> text = {"input_ids": torch.tensor([[1, 2, 3]])}
        >>> plan = prune(model, text, 0.5, heads=True, importance="l2")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save_pretrained(folder)
        ...     loaded = load_pruned(AutoModel, folder)
        >>> loaded.encoder.layer[0].attention.self.num_attention_heads
        6
    """
    config, rest = pretrained.read_config(model_class, folder, options)
    compat.require_graph_surgery()
    trust = {name: options[name] for name in ("trust_remote_code",) if name in options}
    options = {k: v for k, v in options.items() if k in (*rest, *_WHERE) or "dtype" in k}
    if (content := configs.take_plan(config, remove=True)) is None:
        raise ValueError(f"the config in {folder} has no pruning plan: use from_pretrained")
    stored = parse_plan(content, f"the config in {folder}")
    for each in reversed(stored._rounds):
        configs.set_fields(config, {name: before for name, (before, _) in each.config.items()})
    build: Any = getattr(model_class, "from_config", model_class)
    with torch.inference_mode(False):
        with torch.device("meta"):
            outline = build(copy.deepcopy(config), **(trust if build is not model_class else {}))
        rounds = _for_class(stored, outline)
        plan = extend_history(outline, rounds)
        for each in rounds:
            cut_model(outline, each)
        shapes = {name: tuple(tensor.shape) for name, tensor in outline.state_dict().items()}
        loader = _with_shapes(type(outline), shapes)
        loaded = loader.from_pretrained(folder, config=config, **options)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.__class__ = type(outline)
        # Buffers that the checkpoint lacks were computed at the dense widths.
        for each in rounds:
            unsaved = {name: cuts for name, cuts in each.tensors.items() if name not in shapes}
            for name, (_, value) in each.attributes.items():
                assign(model, name, value)
            cut_model(model, Round(unsaved, {}, {}))
        cut = {name for each in rounds for name in each.tensors}
        resize_layers(model, cut & stored_tensors(model).keys())
    fields = {name: after for each in rounds for name, (_, after) in each.config.items()}
    configs.update(model, fields, plan._compact())
    return loaded


pretrained.LOADERS[configs.PLAN] = load_pruned


def _for_class(plan: Plan, model: Any) -> list[Round]:
    """The plan's rounds for a model that may have another head than the one that was saved."""
    tensors, prefix = stored_tensors(model), f"{model.base_model_prefix}."
    options: list[Callable[[str], str]] = [
        without_adapters,
        lambda name: prefix + without_adapters(name),
        lambda name: without_adapters(name).removeprefix(prefix),
    ]
    rename = max(options, key=lambda rename: sum(rename(name) in tensors for name in plan._shapes))
    shared = {name: axes for name, axes in plan._cut_axes().items() if rename(name) in tensors}
    if not shared:
        raise ValueError(f"the plan is for another model than a {type(model).__name__}")
    for name, axes in shared.items():
        # The other axes may have changed since, as a vocabulary or a number of labels does.
        found, dense = tuple(tensors[rename(name)].tensor.shape), plan._shapes[name]
        if len(found) != len(dense) or any(found[axis] != dense[axis] for axis in axes):
            raise ValueError(
                f"the plan is for another model: '{name}' has shape {found}, not {dense}"
            )
    return [
        Round(
            {rename(name): cuts for name, cuts in each.tensors.items() if name in shared},
            {
                rename(name): pair
                for name, pair in each.attributes.items()
                if type(lookup(model, rename(name))) is int
            },
            each.config,
        )
        for each in plan._rounds
    ]


def _with_shapes(kind: Any, shapes: dict[str, Shape]) -> Any:
    """A subclass whose tensors start with these shapes, for `from_pretrained` to fill."""

    def initialise(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        kind.__init__(self, *args, **kwargs)
        for name, stored in stored_tensors(self).items():
            tensor: Tensor = stored.tensor
            if name in shapes and tensor.shape != shapes[name]:
                stored.replace(tensor.new_empty(shapes[name]))

    # transformers finds a model's checkpoint conversions and its source by these names.
    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    return type(kind.__name__, (kind,), {"__init__": initialise, **names})
