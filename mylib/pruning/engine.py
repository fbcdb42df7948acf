"""Masking and cutting one analysed model. `ChannelPruner` checks arguments and calls this."""

import contextlib
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._model.batches import Batches
from .._model.outputs import Difference, mismatch
from .._model.state import join, restored_on_error, stored_tensors
from . import budget, masks, selection
from .analysis import analyse
from .analysis.coupling import Flags, Reach
from .analysis.running import Inputs, describe, run, trial
from .calibration.calibrator import Calibrator, Outcome
from .calibration.data import Data, blaming
from .calibration.session import Session
from .cuts import Round, cut_shape
from .explanations import explain_builtin_attention, rounding_layers
from .plans.config_inference import config_changes
from .plans.plan import Plan, apply_rounds, extend_history
from .plans.summary import Summary


def _marks(tensors: dict[str, Tensor]) -> list[Any]:
    """Differs after training. An optimizer may write through `data`, which no counter sees."""
    dense = [each.detach() for each in tensors.values() if each.layout == torch.strided]
    return [
        (
            each.dtype,
            each.device,
            each.sum().item(),
            each.abs().sum().item() if each.is_floating_point() else 0,
        )
        for each in dense
    ]


class _Last(NamedTuple):
    """A calibrated step, in whose place another may be tried with what it has measured."""

    items: Any
    calibrator: Calibrator
    originals: dict[str, Tensor]  # What its refit replaced.
    kept: Flags
    marks: list[Any]

    def holds(self, items: Any, tensors: dict[str, Tensor], kept: Flags) -> bool:
        return items is self.items and (kept == self.kept).all() and _marks(tensors) == self.marks


class Engine:
    """The structure of a model at one set of shapes. The choice of channels lives in its masks."""

    def __init__(
        self, model: nn.Module, inputs: Inputs, ignore: list[nn.Module], reach: tuple[bool, bool]
    ) -> None:
        self.model, self.inputs = model, inputs
        with masks.lifted(model):
            self.analysis = analyse(model, inputs, ignore, Reach(*reach))
        self.structure = self.analysis.structure
        self._shapes = self._current_shapes()
        self._difference: Difference | None = None
        self._last: _Last | None = None
        for name, reason in self._rounding_layers().items():
            warnings.warn(f"'{name}' stays whole, since {reason}", stacklevel=4)

    def _rounding_layers(self) -> dict[str, str]:
        """Leave out those whose float matrices are cut."""
        cut = [slot.tensor for slot in self.structure.slots]
        layers = rounding_layers(self.model).items()
        return {n: why for n, why in layers if not any(t.startswith(join(n, "")) for t in cut)}

    def is_current(self) -> bool:
        return self._shapes == self._current_shapes()

    def _tensors(self) -> dict[str, Tensor]:
        """The stored tensors, under the names they have without masks."""
        with masks.lifted(self.model):
            return {name: stored.tensor for name, stored in stored_tensors(self.model).items()}

    def _current_shapes(self) -> dict[str, torch.Size]:
        return {name: t.shape for name, t in self._tensors().items() if isinstance(t, nn.Parameter)}

    def _kept(self) -> Flags:
        """Read the choice from the masks, which may have come from a checkpoint."""
        structure, tensors, installed = self.structure, self._tensors(), masks.installed(self.model)
        kept = np.ones(structure.size, dtype=bool)
        for slot in structure.all_slots:
            mask = installed.get(tensors[slot.tensor])
            if mask is not None and slot.axis in mask.axes:
                flags = mask.masks()[slot.axis].cpu().numpy()
                kept[structure.unit[slot.labels[~flags]]] = False
        return kept

    def step(
        self,
        asked: tuple[Any, float | None, float | None, str],
        importance: str | selection.Score | None,
        round_to: int,
        data: Iterable[Any] | None,
    ) -> None:
        model, structure, tensors = self.model, self.structure, self._tensors()
        target = budget.Target(*asked)
        with masks.lifted(model):
            by_cost = data is not None and importance is None
            goal = budget.Goal(model, structure, target, round_to, by_cost)
        scores = selection.score_units(structure, tensors, importance or "l2")
        outcome, originals = None, {}
        if data is None:
            kept, fitted = goal.choose(scores, self._kept()), {}
        else:
            last = (
                self._last if self._last and self._last.holds(data, tensors, self._kept()) else None
            )
            originals = last.originals if last else {}
            calibrator, outcome = self._calibrated(goal, scores, importance is None, data, last)
            kept, fitted = outcome.kept, originals | outcome.tensors
            originals = {name: tensors[name].detach() for name in fitted} | originals
        for note in goal.notes:
            warnings.warn(note, stacklevel=3)
        with restored_on_error(model):
            holders = {id(each.tensor): each for each in stored_tensors(model).values()}
            for name, values in fitted.items():
                if isinstance(tensors[name], nn.Parameter):
                    tensors[name].data = values
                else:
                    holders[id(tensors[name])].replace(values)
            self._mask(tensors, kept)
        self._difference = outcome and outcome.difference
        self._last = outcome and _Last(data, calibrator, originals, kept, _marks(self._tensors()))

    def _calibrated(
        self,
        goal: budget.Goal,
        scores: selection.Scores,
        ranks: bool,
        items: Iterable[Any],
        last: "_Last | None",
    ) -> tuple[Calibrator, Outcome]:
        model, wanted, bound = self.model, goal.at_stake(), goal.target.max_error
        current = self._kept()
        with (
            masks.lifted(model),
            trial(model, False, None),
            torch.no_grad(),
            contextlib.ExitStack() as undo,
        ):
            if last:
                stored, calibrator = stored_tensors(model), last.calibrator
                for name, tensor in last.originals.items():
                    stored[name].replace(tensor)
                calibrator.extend(wanted)
            else:
                given = undo.enter_context(contextlib.closing(Batches.of(model, items)))
                undo.enter_context(blaming(model, given))
                calibrator = Calibrator(Data(model, given), current, wanted)
            session = Session(model, self.analysis, calibrator.data)
            if ranks:
                scores = calibrator.scores(session, scores, goal.weighs_groups)
            if bound is not None:
                return calibrator, calibrator.within(
                    session, goal.path(scores, calibrator.current), bound
                )
            return calibrator, calibrator.fit(session, goal.choose(scores, calibrator.current))

    def _mask(self, tensors: dict[str, Tensor], kept: Flags) -> None:
        structure = self.structure
        chosen: dict[Tensor, masks.AxisMasks] = {}
        for name, axis, labels in structure.slots:
            if isinstance(tensor := tensors[name], nn.Parameter):
                units = structure.unit[labels]
                flags = kept[units] | (structure.nonzero[units] & ~structure.columns[labels])
                chosen.setdefault(tensor, {})[axis] = torch.tensor(flags, device=tensor.device)
        norms = {}
        for path, (labels, axis, correction) in structure.channels.norms.items():
            if structure.cuttable(labels):
                near = [*self.model.get_submodule(path).parameters(), *chosen][0]
                kept_here = torch.tensor(kept[structure.unit[labels]], device=near.device)
                norms[path] = masks.Refill(axis, correction), kept_here
        masks.install(self.model, chosen, norms)

    def summary(self) -> Summary:
        structure, kept = self.structure, self._kept()
        cuts = structure.round(kept).tensors
        widths: dict[str, tuple[int, int]] = {}
        left_whole: dict[str, str] = {}
        for name, labels in structure.channels.outputs:
            if name in widths:  # A layer is described by its first use.
                continue
            widths[name] = (labels.size, structure.width(labels, kept))
            if (reason := structure.reason(labels)) is not None:
                left_whole[name] = reason
        left_whole |= structure.channels.idle
        shapes = self._shapes.items()
        parameters = (
            sum(shape.numel() for _, shape in shapes),
            sum(math.prod(cut_shape(shape, cuts.get(name, ()))) for name, shape in shapes),
        )
        work = structure.channels.work
        macs = (
            round(sum(scale * math.prod(axis.size for axis in axes) for axes, scale in work)),
            round(sum(s * math.prod(structure.width(a, kept) for a in axes) for axes, s in work)),
        )
        explain_builtin_attention(self.model, structure.channels.reach, left_whole)
        left_whole = self._rounding_layers() | left_whole
        found = self._difference
        accuracy = (found.error, found.agreement) if found else (None, None)
        return Summary(widths, parameters, macs, left_whole, *accuracy)

    def shrink(self, optimizers: list[torch.optim.Optimizer]) -> Plan:
        model, kept = self.model, self._kept()
        if not self.structure.allows(kept):
            raise ValueError("the model's masks were not made by this pruner: call step() again")
        cuts, summary = self.structure.round(kept), self.summary()
        self._verify(cuts, kept)
        with restored_on_error(model):
            masks.remove(model)
            cuts = cuts._replace(config=config_changes(model, self.inputs, cuts))
            plan = extend_history(model, [cuts])
            plan.summary = summary
            plan._remember_on(model)
            apply_rounds(model, [cuts], optimizers)
        self._last = None
        return plan

    def _verify(self, cuts: Round, kept: Flags) -> None:
        def compare(double: bool) -> str | None:
            masked = run(self.model, self.inputs, double=double).outputs
            if len(results := self.analysis.results) == len(masked):  # A cache loses its heads.
                pairs = zip(masked, results, strict=True)
                masked = [self.structure.narrow(output, each.axes, kept) for output, each in pairs]
            with masks.lifted(self.model):
                cut = run(self.model, self.inputs, cuts=cuts, double=double).outputs
            return mismatch(masked, cut)

        try:
            fault = compare(double=False)
        except Exception as error:
            raise RuntimeError(
                f"the model was left as it was: checking the cut raised {describe(error)}"
            ) from error
        if fault is not None:
            # A quantizer or a threshold can amplify rounding. A real fault shows in fp64 too.
            with contextlib.suppress(Exception):
                fault = compare(double=True) and fault
        if fault is not None:
            raise RuntimeError(
                "the model was left as it was: the cut model does not match the masked one "
                f"on example_inputs ({fault}). Pass the layers at fault in ignore"
            )
