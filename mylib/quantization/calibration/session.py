"""Runs a model during calibration, and undoes whatever a failure leaves half done."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..._model.batches import Batch, Batches, real_rows, run
from ..._model.outputs import Difference
from ..._model.progress import Progress
from ..._model.runs import left_as_found
from ..fake_quant.modules import FakeQuantize
from ..integer.choices import Chosen
from ..integer.products import Product
from ..models.layers import ActivationQuantizer, Aware

_MODES = ("quantizing", "_observes_in_eval")
_FITTED = ("choice", "input_mean", "scale_gain", "rounding_shift")


class Session:
    """Inside `entered`, the model is in eval mode, every quantizer rounds and none observes."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.progress = model, Progress()
        self.paths = {m: path or type(m).__name__ for path, m in model.named_modules()}
        self.layers: list[Any] = [each for each in self.paths if isinstance(each, Aware)]
        self.static = [each for each in self.paths if isinstance(each, ActivationQuantizer)]
        self.batch = Batch(0, ((), {}), {})

    def _quantizers(self) -> dict[str, FakeQuantize]:
        """By path, since a layer makes new ones when its choice changes."""
        return {p: m for p, m in self.model.named_modules() if isinstance(m, FakeQuantize)}

    def _switches(self) -> Callable[[], None]:
        """What puts modes and switches back as they are now."""
        modes = {path: module.training for path, module in self.model.named_modules()}
        own = {p: {n: getattr(q, n) for n in _MODES} for p, q in self._quantizers().items()}

        def restore() -> None:
            for path, module in self.model.named_modules():
                parent = path.rpartition(".")[0]
                module.training = modes.get(path, modes.get(parent, False))
            for path, quantizer in self._quantizers().items():
                vars(quantizer).update(own.get(path, {}))

        return restore

    def _state(self) -> Callable[[], None]:
        """What puts back all that calibration fits."""
        ranges = {q: copy.deepcopy(q.state_dict()) for q in self._quantizers().values()}
        tensors = [getattr(layer, n) for layer in self.layers for n in _FITTED if hasattr(layer, n)]
        # Those that are still zeros need no copy.
        saved = [(tensor, tensor.clone() if tensor.any() else 0) for tensor in tensors]

        def restore() -> None:
            for quantizer, state in ranges.items():
                quantizer.load_state_dict(state)
            for tensor, value in saved:
                tensor[...] = value
            for module in self.paths:
                module.chosen() if isinstance(module, Chosen) else None

        return restore

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.callback(self._switches())
            undo.enter_context(left_as_found(self.model, besides=Chosen | FakeQuantize))
            undo.enter_context(torch.no_grad())
            restore = self._state()
            try:
                self.model.eval()
                for quantizer in self._quantizers().values():
                    vars(quantizer).update(quantizing=True, _observes_in_eval=False)
                yield
                self.model.eval()  # Each quantizer then notes its range for an export.
            except BaseException:
                restore()
                raise

    def follow_first_rank(self) -> None:
        """Ranks that observe together must have the same quantizers on."""
        if not (self.static and distributed.is_available() and distributed.is_initialized()):
            return
        group = self.static[0].process_group
        for module in (*self.layers, *self.static):
            for name in filter(functools.partial(hasattr, module), _FITTED):
                distributed.broadcast(getattr(module, name), group=group, group_src=0)
            module.choose(module.choice.tolist())

    @contextlib.contextmanager
    def without(self, quantizers: Iterable[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for each in quantizers:
                if isinstance(each, FakeQuantize) and each.quantizing:
                    undo.callback(each.disable_fake_quant().enable_fake_quant)
            yield

    def in_float(self) -> contextlib.AbstractContextManager[None]:
        """As the model was before `prepare_qat`."""
        dynamic = [child for layer in self.layers for child in layer.children()]
        return self.without([*self.static, *dynamic])

    @contextlib.contextmanager
    def watching(
        self, layers: Iterable[Any], watcher: Callable[[Any, Product], Tensor]
    ) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for layer in layers:
                undo.callback(vars(layer).pop, "watcher", None)
                layer.watcher = watcher
            yield

    def run(self, batch: Batch) -> Any:
        self.batch = batch
        return run(self.model, batch)

    def run_all(self, doing: str, batches: Batches) -> None:
        for number in self.progress.over(doing, range(len(batches))):
            self.run(batches[number])

    def difference(self, batches: Batches) -> Difference:
        """Between the model and its float form."""
        difference = Difference()
        for number in self.progress.over("measuring the error", range(len(batches))):
            with self.in_float():
                expected = self.run(batches[number])
            difference.add(expected, self.run(batches[number]), self.batch)
        return difference

    def real(self, module: nn.Module, x: Tensor, axis: int) -> Tensor | None:
        """Flags the positions of `x` that are not padding. Its channels lie along `axis`."""
        lead, masks = x.movedim(axis, -1).shape[:-1], self.batch.real
        real = real_rows(masks, self.paths[module], lead)
        if real is None and x.dim() == 3 and axis % 3 == 1:
            # A sound's mask has a flag for each sample, and a convolution's result fewer frames.
            for mask in masks.values():
                if len(mask) == len(x) and mask.shape[1] > lead[1] > 0:
                    ends = torch.arange(1, lead[1] + 1) * mask.shape[1] // lead[1] - 1
                    real = mask[:, ends.to(mask.device)].flatten()
        return None if real is None or real.all() else real.to(x.device)

    def rows(self, module: nn.Module, x: Tensor, axis: int) -> Tensor:
        """(positions, channels), without padding."""
        rows, real = x.movedim(axis, -1).reshape(-1, x.shape[axis]), self.real(module, x, axis)
        return rows if real is None else rows[real]
