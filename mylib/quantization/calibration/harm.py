"""How much of the model's error comes from each rounding, from one backward pass for each batch.

The gradient of a random projection of the output says what a small change anywhere does to the
output. Its product with a rounding error, squared, is on average that rounding's squared effect.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..._model.batches import Batches
from ..._model.projections import projections_of
from ..._model.spool import Spool
from ..integer.products import Product
from ..models.layers import AwareConv, AwareEmbedding
from .session import Session

_MOST_BATCHES, _LEAST_PROJECTIONS = 6, 4
# A layer and "weight" or "input", or a static quantizer and "output".
Key = tuple[nn.Module, str]


class _Probe:
    """One run in float, which notes the error that each rounding would make."""

    def __init__(self, session: Session, spool: Spool) -> None:
        self._session, self._spool = session, spool
        # Added to each tensor of interest, so that backward reaches them and no parameter.
        self.anchor = torch.zeros((), requires_grad=True, device="cpu")
        self.effects: dict[tuple[Key, int], Tensor] = {}
        self.relative: dict[Key, float] = defaultdict(float)
        self._calls = Counter[Key]()

    def _traced(self, key: Key, x: Tensor, rounded: Tensor, by_token: bool) -> Tensor:
        error = rounded.float().sub(x.detach())
        self.relative[key] += float(error.norm() / x.detach().float().norm().clamp(min=1e-30)) ** 2
        self._calls[key] += 1
        place, call = self._spool.put(error), self._calls[key]

        def note(gradient: Tensor) -> None:
            # A map's errors may all push one way, so they add up before they are squared.
            terms = self._spool.get(place).mul_(gradient)
            self.effects[key, call] = (
                terms.sum(-1) if by_token else terms[..., None].flatten(1).sum(1)
            )

        if torch.is_grad_enabled():
            (x := x + self.anchor).register_hook(note)  # type: ignore[no-untyped-call]
        return x

    def activation(self, quantizer: nn.Module, args: tuple[Tensor, ...], rounded: Tensor) -> Tensor:
        x = args[0]
        return (
            x if rounded is x else self._traced((quantizer, "output"), x, rounded.detach(), False)
        )

    def product(self, layer: Any, product: Product) -> Tensor:
        x, quantizer = product.input, getattr(layer, "input_quantizer", None)
        with torch.no_grad(), self._session.without([quantizer] if quantizer else []):
            rounded = layer.compute(product)
        if quantizer is not None:
            x = self._traced((layer, "input"), x, quantizer(x.detach()), True)
        if isinstance(layer, AwareEmbedding):
            y = functional.embedding(x, layer.weight)
        else:
            weight = layer.weight if isinstance(layer, AwareConv) else layer.matrix()
            y = product.on(x).run(weight, layer.bias)
        return self._traced((layer, "weight"), y, rounded, not isinstance(layer, AwareConv))


@contextlib.contextmanager
def _probing(session: Session) -> Iterator[_Probe]:
    """What backward needs waits in a file, so this takes no more memory than a plain run."""
    parameters = {p.untyped_storage().data_ptr() for p in session.model.parameters()}

    def pack(tensor: Tensor) -> Any:
        is_kept = (
            tensor.layout != torch.strided or tensor.untyped_storage().data_ptr() in parameters
        )
        return [tensor.detach()] if is_kept else spool.put(tensor)

    def unpack(packed: Any) -> Any:
        return packed[0] if isinstance(packed, list) else spool.get(packed)

    with contextlib.ExitStack() as undo:
        spool = undo.enter_context(contextlib.closing(Spool()))
        probe = _Probe(session, spool)
        for parameter in session.model.parameters():
            undo.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            parameter.requires_grad = False
        undo.enter_context(session.watching(session.layers, probe.product))
        for quantizer in session.static:
            undo.enter_context(quantizer.register_forward_hook(probe.activation))
        undo.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
        yield probe


def _effects(session: Session, batches: Batches, number: int, projections: int) -> dict[Key, float]:
    found: dict[Key, float] = defaultdict(float)
    with _probing(session) as probe, torch.enable_grad():
        result = session.run(batches[number])
        for tensors, directions, unit in projections_of(result, session.batch, projections):
            torch.autograd.grad(tensors, probe.anchor, directions, True, allow_unused=True)
            for (key, _), effect in probe.effects.items():
                found[key] += float(effect.square().sum()) / unit / projections
    return {key: found.get(key, relative) for key, relative in probe.relative.items()}


def measure(session: Session, batches: Batches) -> dict[Key, float]:
    """The squared error of the output that each rounding causes by itself.

    Where no gradient reaches, the rounding's own relative error stands in for that.
    """
    count = min(len(batches), _MOST_BATCHES)
    total: dict[Key, float] = defaultdict(float)
    for step in session.progress.over("finding what harms the output most", range(count)):
        number = step * len(batches) // count
        try:
            found = _effects(session, batches, number, -(-_LEAST_PROJECTIONS // count))
        except RuntimeError:  # The model has no backward pass.
            with _probing(session) as probe:
                session.run(batches[number])
            found = probe.relative
        for key, value in found.items():
            total[key] += (value if value < 1e30 else 1e30) / count  # NaN too.
    return dict(total)
