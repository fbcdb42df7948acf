"""One epoch of training the cut model towards the uncut one's features and outputs.

Each layer was refitted alone, on the uncut model's inputs. This lets them mend each other's errors.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..._model.batches import Batch, shuffled
from ..._model.outputs import outputs_of
from ..analysis.coupling import Flags
from ..cuts import uncut_tensor
from .capture import LayerCall
from .session import Session, Version, widened

# Adam's largest step, over a tensor's root mean square. Three times as much loses accuracy.
_RATE = 5e-4
# What the layers' inputs weigh beside the outputs, which a hundred samples say little about.
_FEATURES = 50
_WARM_UP = 0.1


def _relative(actual: Tensor, expected: Tensor) -> Tensor:
    expected = widened(expected.detach())
    return (actual - expected).square().mean() / expected.var().clamp(min=1e-30)


def _output_loss(expected: Any, actual: Any, batch: Batch) -> Tensor:
    theirs, ours = (outputs_of(each, batch)[0] for each in (expected, actual))
    if theirs.tensor.shape != ours.tensor.shape or not theirs.tensor.numel():  # Detections.
        return torch.zeros((), device="cpu")
    target, found = (widened(theirs.rows(each.tensor)) for each in (theirs, ours))
    if not theirs.is_logits or target.size(1) < 2:
        return _relative(found, target)
    pair = found.log_softmax(1), target.log_softmax(1)
    return nn.functional.kl_div(*pair, reduction="batchmean", log_target=True)


def _loss(session: Session, teacher: Version, student: Version, number: int) -> Tensor:
    consumers, theirs, ours = session.analysis.consumers, list[LayerCall](), list[LayerCall]()
    expected = session.run(teacher, number, consumers, theirs.append, traced=True)

    def features(call: LayerCall) -> Tensor:
        if call.window is not None:
            return call.input.movedim(1, -1)
        return call.input.reshape(-1, call.input.size(-1))[session.rows(call, number)]

    targets = {
        (call.consumer, call.turn): session.structure.narrow(
            features(call), [call.consumer.inputs], student.kept, teacher.kept
        )
        for call in theirs
    }
    with torch.enable_grad():
        actual = session.run(student, number, consumers, ours.append, traced=True)
        pairs = [(features(call), targets.get((call.consumer, call.turn))) for call in ours]
        terms = [_relative(x, y) for x, y in pairs if y is not None and x.shape == y.shape]
        loss = _output_loss(expected, actual, session.data.batches[number])
        return loss + _FEATURES * torch.stack(terms).mean()


def distil(
    session: Session, current: Flags, kept: Flags, fitted: dict[str, Tensor]
) -> dict[str, Tensor]:
    """`fitted`, with whatever has lost inputs trained. Without a backward pass it raises."""
    structure, lost = session.structure, current & ~kept
    teacher, student = session.version(current), session.version(kept, fitted)
    readers = (slot for slot in structure.slots if structure.reads(slot))
    names = {slot.tensor for slot in readers if lost[structure.unit[slot.labels]].any()}
    tensors = student.tensors
    trained = {n: tensors[n] for n in sorted({*names, *fitted}) if type(tensors[n]) is nn.Parameter}
    masters = [widened(each.detach()).clone() for each in trained.values()]
    rates = [_RATE * float(each.square().mean().sqrt()) for each in masters]
    optimizer = torch.optim.Adam([{"params": [each]} for each in masters], 0, (0.9, 0.99), 1e-12)
    for each in trained.values():
        each.requires_grad_()
    numbers = session.data.with_copies(session.data.fitting)
    order = shuffled(len(numbers), 0).tolist()
    for step in session.progress.over("distilling", range(len(order))):
        loss = _loss(session, teacher, student, numbers[order[step]])
        found = torch.autograd.grad(loss, [*trained.values()], materialize_grads=True)
        done = (step + 0.5) / len(order)
        for group, rate, gradient in zip(optimizer.param_groups, rates, found, strict=True):
            group["lr"] = rate * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
            group["params"][0].grad = widened(gradient.to_dense()).nan_to_num(0, 0, 0)
        optimizer.step()
        for each, master in zip(trained.values(), masters, strict=True):
            each.copy_(master)
    cuts, whole = student.cuts.tensors, session.whole | fitted
    return fitted | {n: uncut_tensor(whole[n], t, cuts.get(n, [])) for n, t in trained.items()}
