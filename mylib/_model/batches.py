"""Calibration inputs: kept for many passes, with their padding found."""

import inspect
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from .._core import compat
from .inputs import Arguments, tensors_in, without_labels
from .spool import Spool


class Batch(NamedTuple):
    number: int
    arguments: Arguments
    # By the name of the argument that says so, which tokens are real: (sequences, tokens).
    real: dict[str, Tensor]


class Batches:
    """A copy of the inputs, since an iterator yields them only once. Large ones go to disk."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._spool = model, Spool()
        self._index: list[tuple[Arguments, list[Any]]] = []

    @classmethod
    def of(cls, model: nn.Module, items: Iterable[Any], name: str = "calibration") -> "Batches":
        """Tensors follow the model to its device, since a DataLoader leaves them on the CPU."""
        batches, devices = cls(model), {tensor.device for tensor in model.parameters()}
        device = devices.pop() if len(devices) == 1 else None
        try:
            for number, item in enumerate(items, 1):
                is_stored = isinstance(item, Batch)
                arguments = item.arguments if is_stored else without_labels(model, item)
                if not (tensors := list(tensors_in(arguments))):
                    kind = type(item).__name__
                    raise TypeError(f"item {number} of {name} holds no tensor: it is a {kind}")
                if device and device.type not in ("cpu", "meta") and all(t.is_cpu for t in tensors):
                    arguments = compat.map_tensors(lambda t: t.to(device), arguments)
                if any(tensor.numel() for tensor in tensors):
                    batches.add(arguments)
            if not batches:
                raise ValueError(f"{name} is empty: it holds no sample")
        except BaseException:
            batches.close()
            raise
        return batches

    def add(self, arguments: Arguments) -> None:
        places = []

        def take(tensor: Tensor) -> Tensor:
            places.append(self._spool.put(tensor))
            return torch.empty(0)

        self._index.append((compat.map_tensors(take, arguments), places))

    def close(self) -> None:
        self._spool.close()

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, number: int) -> Batch:
        """A fresh copy each time, since a model may change its inputs."""
        outline, places = self._index[number]
        tensors = map(self._spool.get, places)
        arguments = compat.map_tensors(lambda _: next(tensors), outline)
        masks = {name: _real_tokens(name, value) for name, value in _named(self._model, arguments)}
        return Batch(number, arguments, {n: mask for n, mask in masks.items() if mask is not None})


def run(model: nn.Module, batch: Batch) -> Any:
    """With the same random numbers each time, for a model that draws some even in eval mode.

    Call it inside `left_as_found` or `keeping_random_state`.
    """
    args, kwargs = batch.arguments
    random.seed(batch.number), numpy.random.seed(batch.number)
    torch.default_generator.manual_seed(batch.number)
    for index in {t.get_device() for t in tensors_in(batch.arguments) if t.is_cuda}:
        torch.cuda.default_generators[index].manual_seed(batch.number)
    return model(*args, **kwargs)


def shuffled(count: int, seed: int) -> Tensor:
    """A permutation on the CPU, so that every device makes the same choice."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed), device="cpu")


def _named(model: nn.Module, arguments: Arguments) -> Iterator[tuple[str, Any]]:
    args, kwargs = arguments
    try:
        names = list(inspect.signature(model.forward).parameters)
    except (TypeError, ValueError):
        names = []
    yield from zip(names, args, strict=False)
    for each in (kwargs, *args):
        if isinstance(each, Mapping):
            yield from ((str(name), value) for name, value in each.items())


def _real_tokens(name: str, value: Any) -> Tensor | None:
    """Read an argument as a padding mask, if its name and shape allow that."""
    if "mask" not in name or not isinstance(value, Tensor) or value.dim() != 2:
        return None
    if name in ("src_mask", "tgt_mask", "memory_mask", "attn_mask") and len(value) == value.size(1):
        return None  # torch's names for masks between pairs of tokens.
    flags = value != 0
    additive = value.is_floating_point() and bool((value < 0).any())
    # No sequence is padding alone, so a row of zeros shows that zero stands for a real token.
    return ~flags if "pad" in name or additive or not flags.any(1).all() else flags


def real_rows(real: dict[str, Tensor], layer: str, shape: tuple[int, ...]) -> Tensor | None:
    """Flag the rows of a layer's input, of this leading shape, that are not padding."""

    def suits(name: str) -> bool:
        return name.startswith(("decoder", "tgt")) == ("decoder" in layer)

    for name in sorted(real, key=suits, reverse=True):
        mask = real[name]
        for arranged in (mask, mask.T, mask.flatten()):
            if arranged.shape == shape and arranged.any():
                return arranged.flatten()
    return None
