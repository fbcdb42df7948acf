"""Running a user's model, and leaving no trace on it or on the process."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy
import torch
from torch import nn

from .._core import compat, layers
from .inputs import Arguments
from .state import Snapshot, stored_tensors

T = TypeVar("T")


@contextlib.contextmanager
def keeping_random_state(model: nn.Module) -> Iterator[None]:
    devices = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    with contextlib.ExitStack() as undo:
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        for device in (each for each in devices if each.type not in ("cpu", "meta")):
            module = torch.get_device_module(device)
            undo.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


@contextlib.contextmanager
def left_as_found(model: nn.Module, besides: Any = ()) -> Iterator[None]:
    """Undoes what runs do to modes, attributes, hooks, buffers and random generators.

    Modules of the classes `besides` keep what is done to them.
    """
    # FSDP swaps parameters as the model runs, and remembers having done so.
    snapshot = Snapshot(model, parameters=False, besides=besides)
    try:
        with keeping_random_state(model), torch.inference_mode(False):
            for stored in stored_tensors(model).values():
                is_kept = isinstance(stored.owners[0][0], besides)
                if not (is_kept or isinstance(stored.tensor, nn.Parameter)):
                    stored.replace(stored.tensor.clone())
            yield
    finally:
        snapshot.restore()


@contextlib.contextmanager
def sandbox(model: nn.Module) -> Iterator[None]:
    """As `left_as_found`, for a body that also replaces parameters or rebinds their data."""
    snapshot = Snapshot(model)
    try:
        with left_as_found(model):
            for stored in stored_tensors(model).values():
                if isinstance(stored.tensor, nn.Parameter):
                    stored.replace(stored.tensor.detach())
            yield
    finally:
        snapshot.restore()


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """`left_as_found`, in training or in eval mode."""
    with left_as_found(model):
        for module in model.modules():
            # Batch statistics would refuse a batch of one.
            module.training = training and not isinstance(module, layers.BATCH_NORMS)
        yield


def in_both_modes(model: nn.Module, run: Callable[[], T], training_first: bool) -> list[T]:
    """What `run` gives without gradients in one mode and, if the model runs there, in the other."""
    with in_mode(model, training_first), torch.no_grad():
        results = [run()]
    # Some models, such as detectors, take other arguments in their other mode.
    with contextlib.suppress(Exception), in_mode(model, not training_first), torch.no_grad():
        results.append(run())
    return results


def call(model: nn.Module, arguments: Arguments) -> Any:
    """On copies of the tensors, since a model may change its inputs."""
    args, kwargs = compat.map_tensors(torch.clone, arguments)
    return model(*args, **kwargs)
