"""What `swap_activations` learns from running a model on its example inputs."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.state import Watch
from .._model import runs
from .._model.inputs import as_arguments
from .modules import Activation


def overwritten(model: nn.Module, example_inputs: Any) -> set[nn.Module]:
    """The activations whose output is changed in place, in training or in evaluation mode."""
    outputs: list[tuple[nn.Module, Watch | None]] = []

    def record(module: nn.Module, inputs: Any, output: Tensor) -> None:
        outputs.append((module, Watch(output) if Watch.works_on(output) else None))

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Activation):
                hooks.enter_context(module.register_forward_hook(record, prepend=True))
        arguments = as_arguments(model, example_inputs)
        runs.in_both_modes(model, lambda: runs.call(model, arguments), model.training)
    return {module for module, watch in outputs if watch is None or watch.changed()}


def saved_bytes(model: nn.Module, example_inputs: Any) -> int:
    """What a forward pass keeps for backward, beside the parameters."""
    storages: dict[int, torch.UntypedStorage] = {}

    def pack(tensor: Tensor) -> None:
        if type(tensor) is Tensor and compat.has_storage(tensor):
            storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    def unpack(_: None) -> Tensor:
        raise NotImplementedError("the model runs a backward pass of its own")

    hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
    with runs.in_mode(model, model.training), hooks:
        runs.call(model, as_arguments(model, example_inputs))
    for parameter in filter(compat.has_storage, model.parameters()):
        storages.pop(id(parameter.untyped_storage()), None)
    return sum(storage.nbytes() for storage in storages.values())
