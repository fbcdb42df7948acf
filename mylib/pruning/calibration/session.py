"""Running differently cut versions of one sandboxed model over the calibration inputs."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._model.batches import real_rows, shuffled
from ..._model.inputs import tensors_in
from ..._model.outputs import Difference
from ..._model.progress import Progress
from ..._model.projections import projections_of
from ..._model.state import Snapshot, stored_tensors
from ..analysis import Analysis
from ..analysis.consumers import Consumer
from ..analysis.coupling import Flags
from ..cuts import Round, cut_model
from .capture import LayerCall, watch
from .data import Data

# Neighbouring patches of an image say much the same, so a convolution gets a sample of them.
_PATCHES_PER_FEATURE, _LEAST_PATCHES, _MOST_PATCHES = 16, 8192, 32768


class Version(NamedTuple):
    """The model with some cut. `state.restore()` switches to it."""

    kept: Flags
    cuts: Round
    state: Snapshot
    tensors: dict[str, Tensor]


class Session:
    """Use it inside a sandbox, on an unmasked model in eval mode."""

    def __init__(self, model: nn.Module, analysis: Analysis, data: Data) -> None:
        self.model, self.analysis, self.data = model, analysis, data
        self.structure, self.progress = analysis.structure, Progress()
        self._dense = Snapshot(model.requires_grad_(False))
        self.whole = {name: each.tensor for name, each in stored_tensors(model).items()}

    def version(self, kept: Flags, changed: dict[str, Tensor] | None = None) -> Version:
        """`changed` has tensors at full size, to use in place of the model's own."""
        self._dense.restore()
        stored = stored_tensors(self.model)
        for name, tensor in (changed or {}).items():
            stored[name].replace(tensor.clone())
        cut_model(self.model, cuts := self.structure.round(kept))
        tensors = {name: each.tensor for name, each in stored_tensors(self.model).items()}
        return Version(kept, cuts, Snapshot(self.model), tensors)

    def run(
        self,
        version: Version | None,
        number: int,
        consumers: Sequence[Consumer] = (),
        see: Callable[[LayerCall], None] = lambda call: None,
        traced: bool = False,
    ) -> Any:
        """With no version, the model runs as it is."""
        if version:
            version.state.restore()
        return watch(self.model, self.data.batches[number], consumers, see, traced)

    def traced(
        self, version: Version, number: int, consumers: Sequence[Consumer]
    ) -> tuple[list[LayerCall], Callable[[int], Iterator[list[Tensor | None]]]]:
        """The consumers' calls, and what yields gradients at them, (rows, channels), for so many
        projections. Their squared products with a change add up to its squared error."""
        calls = list[LayerCall]()
        with torch.enable_grad():
            result = self.run(version, number, consumers, calls.append, traced=True)

        def gradients(count: int) -> Iterator[list[Tensor | None]]:
            batch, outputs = self.data.batches[number], [call.output for call in calls]
            for tensors, directions, unit in projections_of(result, batch, count * bool(calls)):
                found = torch.autograd.grad(tensors, outputs, directions, True, allow_unused=True)
                yield [
                    None
                    if each is None
                    else widened(channels_last(each, call)) / (unit * count) ** 0.5
                    for each, call in zip(found, calls, strict=True)
                ]

        return calls, gradients

    def narrowed(self, result: Any, before: Version, after: Version) -> Any:
        """`before`'s result, of whose tensors a few lose channels, as attention maps do."""
        tensors, known = list(tensors_in(result)), self.analysis.results
        for tensor, each in zip(tensors, known if len(known) == len(tensors) else (), strict=False):
            tensor.data = self.structure.narrow(tensor, each.axes, after.kept, before.kept)
        return result

    def difference(self, before: Version, after: Version, numbers: list[int]) -> Difference:
        found = Difference()
        for number in self.progress.over("measuring the error", numbers):
            expected = self.narrowed(self.run(before, number), before, after)
            found.add(expected, self.run(after, number), self.data.batches[number])
        return found

    def consumers_of(self, units: Flags) -> list[Consumer]:
        return [r for r in self.analysis.consumers if units[self.structure.unit[r.inputs]].any()]

    def rows(self, call: LayerCall, number: int) -> Tensor:
        """Choose among the outputs of a call. The choice is the same in every version."""
        shape, device = call.output.shape, call.output.device
        lead = tuple(shape[:-1] if call.window is None else (shape[0], *shape[2:]))
        real = real_rows(call.real, call.consumer.weight, lead)
        rows = (
            torch.arange(math.prod(lead), device="cpu")
            if real is None
            else real.nonzero()[:, 0].cpu()
        )
        if call.window is not None:
            features = call.input.size(1) * math.prod(call.window.kernel)
            total = min(max(_PATCHES_PER_FEATURE * features, _LEAST_PATCHES), _MOST_PATCHES)
            order = shuffled(len(rows), number)
            rows = rows[order[: math.ceil(total / len(self.data.fitted))].sort().values]
        return rows.to(device)

    def inputs(self, call: LayerCall, rows: Tensor) -> Tensor:
        """What the consumer multiplies for these outputs, as (rows, features)."""
        if call.window is None:
            x = call.input.reshape(-1, call.input.size(-1))[rows]
        else:
            x = call.window.patches(call.input, tuple(call.output.shape[2:]), rows)
        if not x.isfinite().all():
            raise ValueError(f"calibration gives NaN or infinity to '{call.consumer.weight}'")
        return widened(x)


def channels_last(tensor: Tensor, call: LayerCall) -> Tensor:
    """Lay out a tensor that is like the call's output as (rows, channels)."""
    tensor = tensor if call.window is None else tensor.movedim(1, -1)
    return tensor.reshape(-1, tensor.size(-1))


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def weight_of(consumer: Consumer, version: Version) -> Tensor:
    """A view of the consumer's weight as (groups, inputs, *kernel, outputs)."""
    weight = version.tensors[consumer.weight].detach()
    if consumer.packed:
        weight = weight.chunk(consumer.parts)[consumer.part]
    return weight.unflatten(0, (consumer.groups, -1)).movedim(2 - consumer.axis, -1)
