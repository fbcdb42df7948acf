"""Trial runs of a model on its example inputs, which leave no trace on it."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat, layers
from .._core.state import Watch
from .._model.copies import left_as_found
from .._model.inputs import as_arguments
from .modules import Activation


def run(model: nn.Module, example_inputs: Any, training: bool) -> Any:
    for module in model.modules():
        # Batch statistics would refuse a batch of one, and overwrite nothing.
        module.training = training and not isinstance(module, layers.BATCH_NORMS)
    args, kwargs = compat.map_tensors(torch.clone, as_arguments(model, example_inputs))
    return model(*args, **kwargs)


def in_both_modes(model: nn.Module, example_inputs: Any) -> list[Any]:
    """The outputs in the model's present mode and, if it runs there, in the other."""
    with left_as_found(model), torch.no_grad():
        first_mode = model.training
        outputs = [run(model, example_inputs, first_mode)]
        # Some models, such as detectors, take other arguments in their other mode.
        with contextlib.suppress(Exception):
            outputs.append(run(model, example_inputs, not first_mode))
    return outputs


def overwritten(model: nn.Module, example_inputs: Any) -> set[nn.Module]:
    """The activations whose output is changed in place, in training or in evaluation mode."""
    outputs: list[tuple[nn.Module, Watch | None]] = []

    def record(module: nn.Module, inputs: Any, output: Tensor) -> None:
        outputs.append((module, Watch(output) if Watch.works_on(output) else None))

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Activation):
                hooks.enter_context(module.register_forward_hook(record, prepend=True))
        in_both_modes(model, example_inputs)
    return {module for module, watch in outputs if watch is None or watch.changed()}


def saved_bytes(model: nn.Module, example_inputs: Any) -> int:
    """What a forward pass keeps for backward, beside the parameters."""
    storages: dict[int, torch.UntypedStorage] = {}

    def pack(tensor: Tensor) -> None:
        if type(tensor) is Tensor and compat.has_storage(tensor):
            storages[id(tensor.untyped_storage())] = tensor.untyped_storage()

    def unpack(_: None) -> Tensor:
        raise NotImplementedError("the model runs a backward pass of its own")

    with left_as_found(model), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        run(model, example_inputs, model.training)
    for parameter in filter(compat.has_storage, model.parameters()):
        storages.pop(id(parameter.untyped_storage()), None)
    return sum(storage.nbytes() for storage in storages.values())
