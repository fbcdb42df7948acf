"""Running differently cut versions of one sandboxed model over the calibration inputs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..._model.batches import Batches, real_rows, shuffled
from ..._model.progress import Progress
from ..._model.state import Snapshot, stored_tensors
from ..analysis import Analysis
from ..analysis.consumers import Consumer
from ..analysis.coupling import Flags
from ..cuts import Round, cut_model
from .capture import LayerCall, watch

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

    def __init__(self, model: nn.Module, analysis: Analysis, batches: Batches) -> None:
        self.model, self.analysis, self.batches = model, analysis, batches
        self.structure, self.progress = analysis.structure, Progress()
        self._dense = Snapshot(model.requires_grad_(False))

    def version(self, kept: Flags) -> Version:
        self._dense.restore()
        cut_model(self.model, cuts := self.structure.round(kept))
        tensors = {name: each.tensor for name, each in stored_tensors(self.model).items()}
        return Version(kept, cuts, Snapshot(self.model), tensors)

    def run(
        self,
        version: Version,
        number: int,
        consumers: Sequence[Consumer] = (),
        see: Callable[[LayerCall], None] = lambda call: None,
        traced: bool = False,
    ) -> list[Tensor]:
        version.state.restore()
        return watch(self.model, self.batches[number], consumers, see, traced)

    def real_outputs(self, output: Tensor, number: int) -> Tensor | None:
        """Flag the rows of the model's output that are not padding."""
        real = real_rows(self.batches[number].real, "decoder", tuple(output.shape[:-1]))
        return None if real is None else real.to(output.device)

    def without_padding(self, output: Tensor, number: int) -> Tensor:
        real = self.real_outputs(output, number)
        return output if real is None else output.reshape(len(real), -1)[real]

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
            rows = rows[order[: math.ceil(total / len(self.batches))].sort().values]
        return rows.to(device)

    def inputs(self, call: LayerCall, rows: Tensor, number: int) -> Tensor:
        """What the consumer multiplies for these outputs, as (groups, rows, features)."""
        if call.window is None:
            x = call.input.reshape(-1, call.input.size(-1))[rows]
        else:
            x = call.window.patches(call.input, tuple(call.output.shape[2:]), rows)
        return by_group(finite(x, f"the inputs of '{call.consumer.weight}'", number), call.consumer)


def main_output(outputs: list[Tensor]) -> int:
    """The position of the first output of floats, other than a single number such as a loss."""
    floats = [position for position, each in enumerate(outputs) if each.is_floating_point()]
    return next((i for i in floats if outputs[i].dim()), floats[0] if floats else 0)


def channels_last(tensor: Tensor, call: LayerCall) -> Tensor:
    """Lay out a tensor that is like the call's output as (rows, channels)."""
    tensor = tensor if call.window is None else tensor.movedim(1, -1)
    return tensor.reshape(-1, tensor.size(-1))


def finite(values: Tensor, what: str, number: int) -> Tensor:
    if not values.isfinite().all():
        raise ValueError(f"calibration input {number + 1} gives NaN or infinity in {what}")
    return values


def widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def by_group(rows: Tensor, consumer: Consumer) -> Tensor:
    return widened(rows).unflatten(1, (consumer.groups, -1)).transpose(0, 1)


def weight_of(consumer: Consumer, version: Version) -> Tensor:
    """A view of the consumer's weight as (groups, inputs, *kernel, outputs)."""
    weight = version.tensors[consumer.weight].detach()
    if consumer.packed:
        weight = weight.chunk(consumer.parts)[consumer.part]
    return weight.unflatten(0, (consumer.groups, -1)).movedim(2 - consumer.axis, -1)
