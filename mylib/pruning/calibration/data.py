"""The calibration samples in three parts, with varied copies of those that are fitted.

A wide layer has more inputs than a hundred images have rows, so a fit would learn them by heart.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._core import compat
from ..._model.batches import Batch, Batches, run
from ..._model.inputs import Arguments, tensors_in
from ..._model.outputs import outputs_of
from ..._model.samples import split
from ..._model.state import Snapshot
from ..analysis.running import describe

# The fraction of a text's tokens that a copy replaces.
_REPLACED = 0.5


def _other_views(images: Tensor, turn: int) -> Tensor:
    """Random crops, of which every other one is mirrored."""
    size = 0.6 + 0.4 * torch.rand(len(images), device="cpu")
    frame = torch.zeros(len(images), 2, 3, device="cpu")
    frame[:, 0, 0], frame[:, 1, 1] = size if turn % 2 else -size, size
    frame[:, :, 2] = (1 - size[:, None]) * (2 * torch.rand(len(images), 2, device="cpu") - 1)
    grid = functional.affine_grid(frame.to(images.device), list(images.shape), False)
    return functional.grid_sample(images.float(), grid, "bicubic", "border", False).to(images.dtype)


def _other_words(ids: Tensor, logits: Tensor, count: int) -> list[Tensor]:
    """Some tokens give way to what the model itself would have written there."""
    bounds = logits[:, :-1].float().softmax(-1).cumsum_(-1)
    draws = torch.rand(*bounds.shape[:2], count, device="cpu").to(ids.device)
    words = torch.searchsorted(bounds, draws * bounds[..., -1:]).clamp_(max=bounds.size(-1) - 1)
    taken = (torch.rand(draws.shape, device="cpu") < _REPLACED).to(ids.device)
    tails = torch.where(taken, words.to(ids.dtype), ids[:, 1:, None])
    return [torch.cat([ids[:, :1], tail], 1) for tail in tails.unbind(-1)]


def _with(arguments: Arguments, old: Tensor, new: Tensor) -> Any:
    return compat.map_tensors(lambda tensor: new if tensor is old else tensor, arguments)


def _copies(model: nn.Module, batch: Batch, count: int) -> list[Arguments]:
    """Of colour images, and of the texts of a model that generates. Other data has none."""
    first, *others = tensors_in(batch.arguments)
    if first.is_floating_point() and not others and first.dim() == 4:
        if first.size(1) == 3 and min(first.shape[2:]) >= 32:
            return [_with(batch.arguments, first, _other_views(first, n)) for n in range(count)]
    elif getattr(model, "can_generate", bool)() and not model.config.is_encoder_decoder:  # type: ignore[union-attr]
        ids = batch.arguments[1].get("input_ids", first)
        logits = outputs_of(run(model, batch), batch)[0].tensor
        if not ids.is_floating_point() and logits.shape[:-1] == ids.shape:
            return [_with(batch.arguments, ids, new) for new in _other_words(ids, logits, count)]
    return []


@contextlib.contextmanager
def blaming(model: nn.Module, given: Batches) -> Iterator[None]:
    """Names the user's own batch in an error, since samples are batched anew."""
    state = Snapshot(model)
    try:
        yield
    except ValueError as fault:
        state.restore()
        for batch in given:
            name = f"calibration input {batch.number + 1}"
            try:
                outputs = outputs_of(run(model, batch), batch)
            except Exception as error:
                raise ValueError(f"the model fails on {name}: {describe(error)}") from error
            if any(each.tensor.isnan().any() for each in outputs):
                raise ValueError(f"{name} gives NaN or infinity") from fault
        raise


class Data:
    """Numbers of `batches`. What is `checking` chooses dampings and shares, and then is fitted too.

    Nothing is fitted to `held_out`, unless there is only one sample.
    """

    def __init__(self, model: nn.Module, given: Batches) -> None:
        self.batches = Batches(model)
        with contextlib.ExitStack() as undo:
            outer = undo.enter_context(contextlib.closing(split(model, given)))
            inner = undo.enter_context(contextlib.closing(split(model, outer.fitted)))
            self.fitting, self.checking = self._add(inner.fitted), self._add(inner.held_out)
            self.held_out = self._add(outer.held_out) or self.fitting
        self.copies: dict[int, list[int]] = {}

    def _add(self, batches: Any) -> list[int]:
        start = len(self.batches)
        for each in batches:
            self.batches.add(each.arguments if isinstance(each, Batch) else each)
        return list(range(start, len(self.batches)))

    def vary(self, model: nn.Module, count: float) -> None:
        """Adds so many copies of each fitted batch, if its kind of data allows."""
        for number in self.fitting + self.checking if count > 0 and not self.copies else ():
            torch.default_generator.manual_seed(number)
            self.copies[number] = self._add(_copies(model, self.batches[number], math.ceil(count)))

    def with_copies(self, numbers: list[int]) -> list[int]:
        return numbers + [copy for number in numbers for copy in self.copies.get(number, ())]

    @property
    def fitted(self) -> list[int]:
        return self.with_copies(self.fitting + self.checking)
