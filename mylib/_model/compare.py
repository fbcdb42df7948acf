"""`compare`: what a lossy step has cost and saved."""

import contextlib
import dataclasses
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .batches import Batches, run
from .inputs import check_calibration, require_model, tensors_in
from .outputs import Difference
from .progress import Progress
from .runs import left_as_found


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The result of `compare`. Each pair has the original model first.

    Attributes:
        error: The root mean square of the outputs' difference, over that of the original outputs
            about their mean. With several outputs, the largest. For a result with `logits`, at
            least the root of the mean KL divergence, so its square bounds the rise in perplexity.
        agreement: The fraction of predictions whose top class is the same.
        sizes: The bytes in each model's `state_dict`, with shared tensors counted once.
        times: The seconds that each model took for all batches, in PyTorch.

    Example:
        >>> print(Comparison(0.02, 0.99, (4_000_000, 1_000_000), (0.2, 0.1)))
        error 0.020, agreement 99.0%, 4.0 MB to 1.0 MB (4.0x smaller), 200 ms to 100 ms in PyTorch
    """

    error: float
    agreement: float
    sizes: tuple[int, int]
    times: tuple[float, float]

    def __str__(self) -> str:
        (before, after), (old, new) = self.sizes, self.times
        digits = 1 if after >= 1e6 else 3
        return (
            f"error {self.error:.3f}, agreement {self.agreement:.1%}, "
            f"{before / 1e6:.{digits}f} MB to {after / 1e6:.{digits}f} MB "
            f"({before / max(after, 1):.1f}x smaller), "
            f"{1e3 * old:.0f} ms to {1e3 * new:.0f} ms in PyTorch"
        )


def _size(model: nn.Module) -> int:
    tensors = tensors_in(model.state_dict(keep_vars=True))
    return sum({(t.device, t.data_ptr(), t.nbytes): t.nbytes for t in tensors}.values())


def _finished(result: Any) -> Any:
    """Reading an element waits for a device of any kind."""
    for tensor in tensors_in(result):
        if not tensor.is_cpu and tensor.layout == torch.strided and tensor.numel():
            tensor[(0,) * tensor.dim()].cpu()
            break
    return result


def difference(
    model: nn.Module, small: nn.Module, batches: Batches
) -> tuple[Difference, list[float]]:
    """With the seconds that each model took."""
    found, seconds = Difference(), [0.0, 0.0]
    with left_as_found(model), left_as_found(small), torch.no_grad():
        pair = model.eval(), small.eval()
        for each in pair:  # A first call also loads kernels and fills caches.
            _finished(run(each, batches[0]))
        for number in Progress().over("comparing", range(len(batches))):
            results = []
            for side, each in enumerate(pair):
                batch, start = batches[number], time.perf_counter()
                results.append(_finished(run(each, batch)))
                seconds[side] += time.perf_counter() - start
            found.add(results[0], results[1], batch)
    return found, seconds


def compare(model: nn.Module, small: nn.Module, batches: Iterable[Any]) -> Comparison:
    """Run a model and its quantized or pruned form on the same inputs, and print how they differ.

    Both run in eval mode, and are left as they were. All tensors of a result count, except caches
    and losses, and hidden states beside `logits`. Padded tokens are left out. Classes lie
    along the last axis, or along the channels of a map.

    Args:
        model: The original.
        small: Any module that takes and returns the same shapes.
        batches: Inputs that `small` was not fitted to, in any form that `calibration` takes.

    Raises:
        TypeError: If `batches` is no iterable of inputs, or the models return no numbers.
        ValueError: If there is no batch, or the two results have different structures.

    Example:
        >>> model = nn.Linear(8, 4)
        >>> compare(model, model, [torch.randn(5, 8)]).agreement  # doctest: +ELLIPSIS
        error 0.000, agreement 100.0%, ...
        1.0
    """
    require_model(model)
    require_model(small)
    check_calibration(batches, "batches", optional=False)
    with contextlib.closing(Batches.of(model, batches, "batches")) as stored:
        found, seconds = difference(model, small, stored)
    sizes = _size(model), _size(small)
    result = Comparison(found.error, found.agreement, sizes, (seconds[0], seconds[1]))
    print(result)
    return result
