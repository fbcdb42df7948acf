"""Fitting each layer that loses inputs, on the cut model's inputs, towards the uncut outputs."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..._model.moments import Moments
from ..._model.solving import solve
from ..._model.state import Snapshot, stored_tensors
from ..analysis.consumers import Consumer
from ..analysis.coupling import Flags, Labels
from ..cuts import cut_tensor, uncut_tensor
from .capture import LayerCall
from .sensitivity import Sensitivity
from .session import (
    Session,
    Version,
    by_group,
    channels_last,
    finite,
    main_output,
    weight_of,
    widened,
)

# How far a layer may go to mend a stream, against the size of its own output.
_MOST_CHANGE = 3
# Below 1, so that a fit does not rest on a few rows.
_TEMPERING = 0.5


def _stream_error(call: LayerCall, target: Tensor, rows: Tensor) -> Tensor:
    """The change in a layer's outputs that would cancel the error of the stream that they join."""
    assert call.branch is not None and call.stream is not None
    error, scale = (
        torch.autograd.grad(call.branch, call.output, each, retain_graph=True)[0]
        for each in (target - call.stream, torch.ones_like(call.branch))
    )
    error, scale, own = (widened(channels_last(t, call)[rows]) for t in (error, scale, call.output))
    change = torch.where(scale.square() > 0, error / scale.square(), 0)
    # A channel that is scaled almost to nothing would need huge weights.
    limit = _MOST_CHANGE * own.square().mean().sqrt()
    return change * (limit / change.square().mean(0).sqrt()).nan_to_num().clamp(max=1)


def _gather(
    session: Session, sensitivity: Sensitivity, before: Version, after: Version, consumer: Consumer
) -> list[Moments]:
    """Sum the consumer's inputs and its errors, with a quarter of the samples apart."""
    folds: list[Moments] = []
    targets: list[tuple[Tensor, Tensor | None]] = []

    def narrowed(tensor: Tensor, axes: list[Labels]) -> Tensor:
        return session.structure.narrow(tensor, axes, after.kept, before.kept).clone()

    def note(call: LayerCall) -> None:
        stream = None
        if consumer.joins is not None and call.stream is not None:
            stream = narrowed(call.stream, consumer.joins.results[0].axes)
        targets.append((narrowed(call.output, consumer.outputs), stream))

    def compare(call: LayerCall) -> None:
        if call.turn >= len(targets) or targets[call.turn][0].shape != call.output.shape:
            return  # The data decides how often it runs, or on how many rows.
        (target, stream), rows = targets[call.turn], session.rows(call, number)
        x = session.inputs(call, rows, number)
        error = channels_last(widened(target) - call.output, call)[rows]
        if stream is not None:
            error += _stream_error(call, stream, rows)
        y = by_group(finite(error, f"the outputs of '{consumer.weight}'", number), consumer)
        if not x.numel():
            return
        weights = sensitivity.row_weights(call, number, x) ** _TEMPERING
        if not folds:
            folds.extend(Moments(x.mean(1, keepdim=True), y.size(2)) for _ in range(2))
        if len(session.batches) >= 4:
            folds[number % 4 == 3].add(x, y, weights)
        else:
            end = math.ceil(x.size(1) * 3 / 4)
            folds[0].add(x[:, :end], y[:, :end], weights[:end])
            folds[1].add(x[:, end:], y[:, end:], weights[end:])

    for number in session.progress.over(
        f"refitting '{consumer.weight}'", range(len(session.batches))
    ):
        targets.clear()
        session.run(before, number, [consumer], note)
        session.run(after, number, [consumer], compare)
    return folds


def _fit(consumer: Consumer, folds: list[Moments], after: Version) -> None:
    if not all(fold.xx.isfinite().all() and fold.xy.isfinite().all() for fold in folds):
        raise ValueError(f"the calibration inputs of '{consumer.weight}' are too large to square")
    change, shift = solve(folds[0], folds[1], centred=consumer.offset is not None)
    weight = weight_of(consumer, after)
    weight += change.view(weight.shape).to(weight.device, weight.dtype)
    if consumer.offset is not None:
        offset = after.tensors[consumer.offset].detach().chunk(consumer.parts)[consumer.part]
        offset += consumer.sign * shift.flatten().to(offset.device, offset.dtype)


def _errors(session: Session, before: Version, versions: list[Version]) -> list[float]:
    """Each version's relative error in the model's first output that is no single number."""
    totals = torch.zeros(1 + len(versions), dtype=torch.float64, device="cpu")
    for number in session.progress.over("measuring the error", range(len(session.batches))):
        outputs = session.run(before, number)
        index = main_output(outputs)
        results = session.analysis.results
        axes = results[index].axes if len(results) == len(outputs) else []
        expected = session.structure.narrow(outputs[index], axes, versions[0].kept, before.kept)
        found = [session.run(version, number)[index] for version in versions]
        if any(each.shape != expected.shape for each in found):
            continue
        expected, *found = (widened(session.without_padding(t, number)) for t in (expected, *found))
        finite(expected.masked_fill(expected.isinf(), 0), "the model's output", number)
        parts = [expected, *(each - expected for each in found)]
        sizes = [each[expected.isfinite()].cpu().double().square().sum() for each in parts]
        totals += torch.stack(sizes)
    return (totals[1:] / totals[0].clamp(min=1e-300)).sqrt().nan_to_num(math.inf).tolist()


def _columns(weight: Tensor, consumer: Consumer, version: Version) -> Tensor:
    """Flag the elements of a full weight that read the inputs that this version keeps."""
    cuts = [
        cut for cut in version.cuts.tensors.get(consumer.weight, []) if cut.axis == consumer.axis
    ]
    flags = torch.zeros_like(weight, dtype=torch.bool)
    return uncut_tensor(flags, ~cut_tensor(flags, cuts), cuts)


def refit(
    session: Session, sensitivity: Sensitivity, current: Flags, kept: Flags
) -> tuple[dict[str, Tensor], float]:
    """Refit the model as `kept` cuts it towards the model as `current` does.

    Returns the tensors that changed, at full size, and the relative error that remains.
    """
    model = session.model
    full = session.version(kept | True).tensors
    before, plain = session.version(current | kept), session.version(kept)
    consumers = session.consumers_of(current & ~kept)
    names = {name for each in consumers for name in (each.weight, each.offset) if name is not None}
    stored = stored_tensors(model)
    for name in names:
        stored[name].replace(stored[name].tensor.detach().clone())
    tensors = {name: each.tensor for name, each in stored_tensors(model).items()}
    after = plain._replace(state=Snapshot(model), tensors=tensors)
    # Of the layers that meet in one sum, the last mends what is left of its error.
    last = {each.joins.call: each for each in consumers if each.joins is not None}
    for consumer in consumers:
        watched = consumer if consumer in last.values() else replace(consumer, joins=None)
        if folds := _gather(session, sensitivity, before, after, watched):
            _fit(consumer, folds, after)
    without, error = _errors(session, before, [plain, after])
    if error > without:
        return {}, without
    for consumer in consumers:
        # The others now do the lost inputs' work, so one that is given back must start from zero.
        weight = full[consumer.weight].detach()
        lost = _columns(weight, consumer, before) & ~_columns(weight, consumer, after)
        full[consumer.weight] = weight.clone().masked_fill_(lost, 0)
    cuts = after.cuts.tensors
    return {
        name: uncut_tensor(full[name], tensors[name], cuts.get(name, [])) for name in names
    }, error
