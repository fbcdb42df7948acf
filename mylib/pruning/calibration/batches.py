"""Calibration inputs: kept for many passes, with their padding found."""

import inspect
import io
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._core import compat
from ..._core.inputs import Arguments, as_arguments

_IN_MEMORY = 64 * 2**20


class Batch(NamedTuple):
    number: int
    arguments: Arguments
    # By the name of the argument that says so, which tokens are real: (sequences, tokens).
    real: dict[str, Tensor]


class Batches:
    """A copy of the inputs, since an iterator yields them only once. Large ones go to disk."""

    def __init__(self, model: nn.Module, calibration: Iterable[Any]) -> None:
        self._model = model
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._index: list[tuple[Arguments, int, int]] = []
        try:
            for item in calibration:
                self._add(as_arguments(model, item))
            if not self._index:
                raise ValueError("calibration is empty. Pass None to prune without it.")
        except BaseException:
            self.close()
            raise

    def _add(self, arguments: Arguments) -> None:
        tensors: list[Tensor] = []

        def take(tensor: Tensor) -> Tensor:
            tensors.append(tensor.detach().clone())
            return torch.empty(0)

        outline, content = compat.map_tensors(take, arguments), io.BytesIO()
        if tensors and not any(tensor.numel() for tensor in tensors):
            return
        torch.save(tensors, content)
        self._index.append((outline, self._file.tell(), self._file.write(content.getbuffer())))

    def close(self) -> None:
        self._file.close()

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, number: int) -> Batch:
        """A fresh copy each time, since a model may change its inputs."""
        outline, start, size = self._index[number]
        self._file.seek(start)
        tensors = iter(torch.load(io.BytesIO(self._file.read(size)), weights_only=True))
        arguments = compat.map_tensors(lambda _: next(tensors), outline)
        masks = {name: _real_tokens(name, value) for name, value in _named(self._model, arguments)}
        return Batch(number, arguments, {n: mask for n, mask in masks.items() if mask is not None})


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
