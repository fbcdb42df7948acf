"""Splits calibration data into what is fitted and what is held out, however it was batched."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import compat
from .batches import Batch, Batches, run
from .inputs import Arguments
from .outputs import Difference, outputs_of

# A batch holds about this many numbers. A token stands for many, once it has been embedded.
_NUMBERS, _PER_TOKEN = 2**19, 2**11
_HELD_OUT_EVERY = 4


class Split(NamedTuple):
    """`held_out` is empty if there is only one sample."""

    fitted: Batches
    held_out: Batches
    # Of the samples, or of the batches if those cannot be split.
    fitted_count: int
    held_out_count: int

    @property
    def checked(self) -> Batches:
        return self.held_out or self.fitted

    def close(self) -> None:
        self.fitted.close()
        self.held_out.close()


def _tensors(arguments: Arguments) -> list[Tensor]:
    found: list[Tensor] = []
    compat.map_tensors(found.append, arguments)
    return found


def _samples(batches: Batches) -> Iterator[Arguments]:
    for number in range(len(batches)):
        arguments = batches[number].arguments
        sizes = {len(t) if t.dim() else 0 for t in _tensors(arguments)}
        if len(sizes) != 1 or 0 in sizes:
            raise ValueError("no common first axis")
        for row in range(sizes.pop()):
            yield compat.map_tensors(lambda t, row=row: t[row : row + 1], arguments)  # type: ignore[misc]


def _form(sample: Arguments) -> str:
    """Equal for samples that can share a batch."""
    return repr(compat.map_tensors(lambda t: (t.shape, t.dtype, t.device), sample))


def _joined(samples: list[Arguments]) -> Any:
    tensors = map(torch.cat, zip(*map(_tensors, samples), strict=True))
    return compat.map_tensors(lambda _: next(tensors), samples[0])


def _has_independent_samples(model: nn.Module, batches: Batches) -> bool:
    """Whether the first axis counts samples: two give together what they give apart."""

    def outputs(samples: list[Arguments]) -> list[Tensor]:
        batch = Batch(0, _joined(samples), {})
        return [output.tensor for output in outputs_of(run(model, batch), batch)]

    try:
        forms = [_form(sample) for sample in _samples(batches)]
        first = next(n for n in range(len(forms) - 1) if forms[n] == forms[n + 1])
        pair = list(itertools.islice(_samples(batches), first, first + 2))
        apart = list(map(torch.cat, zip(outputs(pair[:1]), outputs(pair[1:]), strict=True)))
        together = outputs(pair)
        allowed = max(1e-3, 16 * torch.finfo(together[0].dtype).eps)
        same_shapes = [t.shape for t in apart] == [t.shape for t in together]
        return (
            same_shapes
            and Difference().add(together, apart, batches[0]._replace(real={})).error < allowed
        )
    except Exception:  # A real fault of the model shows again on the whole batches.
        return False


def _fill(batches: Batches, samples: Iterator[Arguments]) -> None:
    for _, alike in itertools.groupby(samples, _form):
        for first in alike:
            weights = (
                t.numel() * (1 if t.is_floating_point() else _PER_TOKEN) for t in _tensors(first)
            )
            more = max(_NUMBERS // max(*weights, 1), 1) - 1
            batches.add(_joined([first, *itertools.islice(alike, more)]))  # noqa: B031


def split(model: nn.Module, batches: Batches) -> Split:
    """Every fourth sample is held out. New small batches bound the memory of a run."""
    regroups = _has_independent_samples(model, batches)

    def units() -> Iterator[Arguments]:
        return (
            _samples(batches) if regroups else (batches[n].arguments for n in range(len(batches)))
        )

    total = sum(1 for _ in units())
    every = min(max(total, 2), _HELD_OUT_EVERY)
    parts = Batches(model), Batches(model)
    for is_held_out, part in enumerate(parts):
        own = (unit for n, unit in enumerate(units(), 1) if (n % every == 0) == is_held_out)
        if regroups:
            _fill(part, own)
        else:
            for arguments in own:
                part.add(arguments)
    return Split(*parts, total - total // every, total // every)
