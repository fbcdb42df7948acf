"""Prunes pretrained models with no training, and scores and times them beside Torch-Pruning.

Give any of the three kinds of labelled data; `tasks.py` has their formats. It needs the `peers`
extra, and downloads the models from the Hugging Face hub.
"""

import argparse
import copy
import functools
import time
import warnings
from pathlib import Path
from typing import Any

import tasks
import timing
import torch
import torch_pruning
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import mylib

BUDGETS = [{"macs": 0.85}, {"macs": 0.7}]
# Each model's kind of data, and its budgets.
CASES = {
    "timm/resnet18.a1_in1k": ("images", BUDGETS),
    "timm/resnet50.a1_in1k": ("images", BUDGETS[1:]),
    "timm/mobilenetv3_large_100.ra_in1k": ("images", BUDGETS),
    "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k": ("images", BUDGETS),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("sentences", [{"amount": 0.5}]),
    "distilbert/distilgpt2": ("text", [{"amount": 0.25}]),
}


def flops(model: nn.Module, example: tasks.Batch) -> int:
    with FlopCounterMode(display=False) as counter:
        model(**example)
    return counter.get_total_flops()


def by_peer(dense: nn.Module, example: tasks.Batch, most_flops: int) -> nn.Module:
    """By magnitude. It cuts only a transformer's MLPs, since heads need code for each model."""

    def cut(ratio: float) -> nn.Module:
        model = copy.deepcopy(dense)
        mlps = [each for n, each in model.named_modules() if n.endswith(("mlp.fc1", "ffn.lin1"))]
        with torch.enable_grad():
            torch_pruning.pruner.BasePruner(
                model,
                example,
                torch_pruning.importance.GroupMagnitudeImportance(p=2),
                pruning_ratio=0 if mlps else ratio,
                pruning_ratio_dict=dict.fromkeys(mlps, ratio),
                ignored_layers=[[m for m in model.modules() if isinstance(m, nn.Linear)][-1]],
                forward_fn=lambda model, batch: model(**batch),
            ).step()
        return model

    low, high = 0.0, 0.95
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (middle, high) if flops(cut(middle), example) > most_flops else (low, middle)
    return cut(high)


def measure(name: str, options: argparse.Namespace) -> list[list[str]]:
    kind, budgets = CASES[name]
    task, rows = getattr(tasks, kind)(name, getattr(options, kind)), []
    dense, example = task.model, task.example or task.calibration[0]
    dense(**example)
    started = time.perf_counter()
    for batch in task.calibration:
        dense(**batch)
    one_pass, score = time.perf_counter() - started, task.score(dense)[0]
    masked, started = copy.deepcopy(dense), time.perf_counter()
    # A classifier's own head is too small to matter.
    ignore: Any = ["*pre_classifier"] if kind == "sentences" else []
    pruner = mylib.ChannelPruner(
        masked, example, heads=True, calibration=task.calibration, ignore=ignore
    )
    for budget in budgets:
        pruner.step(**budget)
        passes, summary = (time.perf_counter() - started) / one_pass, pruner.summary()
        models = {"dense": dense, "mylib": copy.deepcopy(masked)}
        mylib.ChannelPruner(models["mylib"], example, heads=True, ignore=ignore).shrink()
        if kind != "text":  # Torch-Pruning does not know GPT-2's layers.
            models["peer"] = by_peer(dense, example, flops(models["mylib"], example))
        times = timing.race(
            {n: functools.partial(m, **example) for n, m in models.items()}, options
        )
        results = [
            f"{task.score(models[n])[0]:.1f} at {times['dense'] / times[n]:.2f}×"
            if n in models
            else ""
            for n in ("mylib", "peer")
        ]
        asked = ", ".join(f"`{key}={value}`" for key, value in budget.items())
        rows.append([name.partition("/")[2], asked, task.measure, f"{score:.1f}", *results])
        rows[-1] += [f"{summary.error:.2f}, {summary.agreement:.0%}", f"{passes:.0f}"]
        print(*rows[-1], flush=True)
        started = time.perf_counter()
    return rows


def main() -> None:
    parser = timing.command_line(__doc__)
    kinds = sorted({kind for kind, _ in CASES.values()})
    for kind in kinds:
        parser.add_argument(f"--{kind}", type=Path, help=getattr(tasks, kind).__doc__)
    parser.add_argument("--models", nargs="+", default=[""], help="parts of the models' names")
    options = parser.parse_args()
    names = [name for name, (kind, _) in CASES.items() if getattr(options, kind)]
    if not names:
        parser.error("give data, with one of " + ", ".join(f"--{kind}" for kind in kinds))
    warnings.simplefilter("ignore")
    timing.start(options)
    with torch.no_grad():
        chosen = [name for name in names if any(part in name for part in options.models)]
        rows = [row for name in chosen for row in measure(name, options)]
    header = "Model", "Budget", "Measure", "Dense", "mylib", "Torch-Pruning", "Reported", "Passes"
    timing.print_table(header, rows)


if __name__ == "__main__":
    main()
