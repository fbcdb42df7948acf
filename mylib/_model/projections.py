"""Random projections of a model's output, whose gradients say what a small change would cost."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .batches import Batch
from .outputs import Difference, Output, outputs_of


def _direction(output: Output, signal: float, unit: float) -> Tensor:
    """Random for real tokens and zero for padding, whatever the length of the padding.

    Its squared product with a change is on average `unit` times that change's squared error.
    """
    tensor, real = output.tensor.detach(), output.real
    values = tensor if real is None else tensor[real]
    noise = torch.randn(values.shape, device="cpu").to(tensor.device)
    if output.is_logits and values.shape[-1] > 1 and values.dim() < 4:
        # Half for each of the two measures of logits, with no part along a shift of the row.
        chances = values.float().softmax(-1)
        noise *= (chances * (unit / 4 / values[..., 0].numel())).add_(unit / 2 / signal).sqrt_()
        noise.addcmul_(chances, noise.sum(-1, keepdim=True), value=-1)
    else:
        noise *= (unit / signal) ** 0.5
    noise = noise.to(tensor.dtype)
    return noise if real is None else torch.zeros_like(tensor).index_put_((real,), noise)


def projections_of(
    result: Any, batch: Batch, count: int
) -> Iterator[tuple[list[Tensor], list[Tensor], float]]:
    """Outputs, a direction for each, and what to divide a squared product with a change by.

    On average that gives the change's squared error, as `compare` measures it.
    """
    with torch.no_grad():
        signals = Difference().add(result, result, batch).signals()
    pairs = zip(outputs_of(result, batch), signals, strict=True)
    outputs = [(each, signal) for each, signal in pairs if each.tensor.requires_grad and signal]
    for _ in range(count if outputs else 0):
        unit = outputs[0][1]  # Gradients near 1 do not underflow in half precision.
        directions = [_direction(each, signal, unit) for each, signal in outputs]
        yield [each.tensor for each, _ in outputs], directions, unit
