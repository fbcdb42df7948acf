"""How far one model's outputs are from another's."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .batches import Batch, real_rows
from .inputs import tensors_in

_INNER = re.compile("^logits$|state|attention|past|cache|loss|router|feature")


class Output(NamedTuple):
    tensor: Tensor
    # Which tokens are not padding, in the shape of the leading axes. None for all.
    real: Tensor | None
    # Softmax takes no notice of a shift of a row of logits, so that is no error.
    is_logits: bool

    def rows(self, tensor: Tensor) -> Tensor:
        """`tensor`, which is like the output, as a matrix with a row for each prediction."""
        if self.real is not None and not (self.real.dim() < tensor.dim() and self.real.all()):
            tensor = tensor[self.real]
        if tensor.dim() < 2:
            return tensor.reshape(-1, 1)
        return (tensor.movedim(1, -1) if tensor.dim() > 3 else tensor).flatten(0, -2)


def outputs_of(result: Any, batch: Batch) -> list[Output]:
    """What counts in a result: all but caches and losses, and beside logits no inner states."""
    fields = result if isinstance(result, Mapping) else getattr(result, "__dict__", {})
    if isinstance(logits := getattr(result, "logits", fields.get("logits")), Tensor):
        others = [value for name, value in fields.items() if not _INNER.search(str(name))]
        found = [logits, *tensors_in(others)]
    else:
        found = list(tensors_in(result, {id(fields.get("past_key_values"))}))
    if not found:
        try:
            found = [torch.as_tensor(result)]
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"the model returns no numbers: {type(result).__name__}") from None
    found = [torch.view_as_real(t) if t.is_complex() else t for t in found]
    floats = [t for t in found if t.is_floating_point()]
    outputs = []
    for tensor in [t for t in floats if t.dim()] or floats or found:
        is_logits = tensor is logits
        # A matrix in the shape of a mask has one number for each token.
        is_flat = tensor.dim() == 2 and not is_logits
        for shape in [tensor.shape] * is_flat + [tensor.shape[:-1]]:
            if (real := real_rows(batch.real, "decoder", shape)) is not None:
                real = real.view(shape).to(tensor.device)
                break
        outputs.append(Output(tensor, real, is_logits))
    return outputs


def _squares(values: Tensor) -> float:
    return float(values.square().sum(1).cpu().double().sum())


class _Sums:
    """Of one output."""

    def __init__(self) -> None:
        self.noise = self.divergence = self.squares = self.total = self.within_rows = 0.0
        self.count = self.rows = self.agreeing = 0

    def add(self, output: Output, actual: Tensor) -> None:
        expected = output.tensor
        if actual.shape != expected.shape:  # Such as detections. What one of them lacks is wrong.
            if actual.dim() != expected.dim():
                raise ValueError(f"the outputs have the shapes {expected.shape} and {actual.shape}")
            common = tuple(map(slice, map(min, actual.shape, expected.shape)))
            actual, given = torch.zeros_like(expected), actual
            actual[common] = given[common].to(actual)
        theirs, ours = output.rows(expected), output.rows(actual.to(expected.device))
        # In parts, since logits can be the largest tensor there is.
        step = max(2**20 // max(theirs.shape[1], 1), 1)
        for start in range(0, len(theirs) if theirs.numel() else 0, step):
            self._add_rows(theirs[start : start + step], ours[start : start + step], output)

    def _add_rows(self, theirs: Tensor, ours: Tensor, output: Output) -> None:
        if not theirs.is_floating_point():
            wrong = int((theirs != ours).sum())
            self.noise, self.within_rows = self.noise + wrong, self.within_rows + theirs.numel()
            self.rows, self.agreeing = (
                self.rows + ours.numel(),
                self.agreeing + ours.numel() - wrong,
            )
            return
        wide = theirs.shape[1] > 1
        same = theirs.argmax(1) == ours.argmax(1) if wide else (theirs > 0) == (ours > 0)
        self.rows, self.agreeing = self.rows + len(theirs), self.agreeing + int(same.sum())
        if output.is_logits and wide:
            before, after = (each.float().log_softmax(1) for each in (theirs, ours))
            self.divergence += float((before - after).nan_to_num_(0).mul_(before.exp_()).sum())
        # Masked entries, which both give as infinity or the lowest float, say nothing.
        masked = ~(theirs.abs() < torch.finfo(theirs.dtype).max / 2)
        masked &= (theirs == ours) | (theirs.isnan() & ours.isnan())
        dtype = torch.promote_types(theirs.dtype, torch.float32)
        theirs, ours = (each.to(dtype).masked_fill(masked, 0) for each in (theirs, ours))
        counts = (~masked).sum(1, keepdim=True).clamp(min=1)

        def centred(rows: Tensor) -> Tensor:
            return (rows - rows.sum(1, keepdim=True) / counts).masked_fill_(masked, 0)

        self.noise += _squares(
            centred(ours - theirs) if output.is_logits and wide else ours - theirs
        )
        # A few channels of a map are colours or coordinates, and no classes.
        if wide and (output.tensor.dim() < 4 or output.is_logits or theirs.shape[1] > 4):
            self.within_rows += _squares(centred(theirs))
        else:
            values = theirs.cpu().double()
            self.squares, self.total = (
                self.squares + _squares(values),
                self.total + float(values.sum()),
            )
            self.count += int((~masked).sum())

    def signal(self) -> float:
        spread = self.squares - self.total**2 / max(self.count, 1)
        return self.within_rows + (spread if spread > 1e-12 * self.squares else self.squares)

    def error(self) -> float:
        if self.noise == 0:
            return 0.0
        ratio = self.noise / self.signal() if self.signal() else math.inf
        # Perplexity hangs on the few likely tokens, whose errors the mean over all of them hides.
        ratio = max(ratio, self.divergence / max(self.rows, 1))
        return math.inf if math.isnan(ratio) else math.sqrt(ratio)


class Difference:
    """Adds up, over batches, how a result differs from the expected one."""

    def __init__(self) -> None:
        self._sums: list[_Sums] = []
        self.tokens = 0  # That have logits of their own.

    def add(self, expected: Any, actual: Any, batch: Batch) -> "Difference":
        theirs, ours = outputs_of(expected, batch), outputs_of(actual, batch)
        if len(theirs) != len(ours):
            raise ValueError(f"one model returns {len(theirs)} tensors, and the other {len(ours)}")
        self._sums += [_Sums() for _ in theirs[len(self._sums) :]]
        for sums, output, other in zip(self._sums, theirs, ours, strict=False):
            sums.add(output, other.tensor)
            if output.is_logits and output.tensor.dim() == 3:
                self.tokens = sums.rows
        return self

    @property
    def error(self) -> float:
        """As `Comparison.error`."""
        return max(sums.error() for sums in self._sums)

    @property
    def agreement(self) -> float:
        """The fraction of the first output's predictions that are the same."""
        return self._sums[0].agreeing / self._sums[0].rows if self._sums[0].rows else 1.0

    def signals(self) -> list[float]:
        """What each output's squared error is divided by."""
        return [sums.signal() for sums in self._sums]


def mismatch(expected: list[Tensor], actual: list[Tensor]) -> str | None:
    """Say how two lists of outputs differ by more than rounding, if they do."""
    if [each.shape for each in expected] != [each.shape for each in actual]:
        return "their outputs have different shapes"
    for number, (old, new) in enumerate(zip(expected, actual, strict=True)):
        if not (old.is_floating_point() or old.is_complex()):
            # Rounding can flip a near tie in an argmax.
            if (old != new).sum() > old.numel() // 100:
                return f"output {number} differs"
        elif old.isnan().any() or new.isnan().any():
            return f"output {number} has NaN"
        elif old.numel():
            scale = old.abs().nan_to_num(posinf=0).max().item()
            error = torch.where(old == new, 0, old - new).abs().max().item()
            if error > _tolerance(old) * scale:
                return f"output {number} differs by {error:.3g}, with values up to {scale:.3g}"
    return None


def _tolerance(output: Tensor) -> float:
    if output.dtype in (torch.float16, torch.bfloat16):
        return 16 * torch.finfo(output.dtype).eps
    return 1e-3 if output.is_cpu else 1e-2  # GPUs may convolve in TF32.
