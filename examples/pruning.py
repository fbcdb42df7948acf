"""Prune a pretrained sentiment classifier with and without calibration, and plot its accuracy.

Heads and MLP channels go, and nothing is trained. Calibration sees 64 reviews without their labels,
and accuracy is on 96 others; a language model wrote and labelled them all. This needs the `peers`
and `examples` extras, and downloads the model from the Hugging Face hub.
"""

import argparse
import copy
from pathlib import Path
from typing import Any, NamedTuple

import samples
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification

import mylib

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Point(NamedTuple):
    # Without the embeddings, which cost no arithmetic and are not cut.
    parameters: int
    accuracy: float
    # The relative error of the logits, against the dense model's.
    error: float


@torch.no_grad()
def measure(model: Any, batch: dict[str, Tensor], dense_logits: Tensor) -> Point:
    logits = model(**batch).logits
    reviews = Path(__file__).with_name("reviews.txt").read_text().splitlines()[-len(logits) :]
    favourable = torch.tensor([review.startswith("+") for review in reviews])
    return Point(
        model.num_parameters(exclude_embeddings=True),
        100 * (logits.argmax(1) == favourable).float().mean().item(),
        ((logits - dense_logits).norm() / dense_logits.norm()).item(),
    )


def pruned(dense: Any, example: Any, amount: float, calibration: list[Any] | None) -> nn.Module:
    model = copy.deepcopy(dense)
    choice = {"importance": "l2"} if calibration is None else {"calibration": calibration}
    mylib.prune(model, example, {model.base_model: amount}, heads=True, **choice)
    return model


def report(name: str, point: Point) -> Point:
    print(f"{name:24}{point.parameters:12,}{point.accuracy:9.1f}%{point.error:13.3f}", flush=True)
    return point


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        sizes = [point.parameters / 1e6 for point in points]
        axes.plot(sizes, [point.accuracy for point in points], "o-", label=name)
    axes.set(title="Heads and MLP channels cut, with no training", ylabel="Accuracy, %")
    axes.set(xlabel="Parameters without the embeddings, millions", xlim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a classifier whose label 1 is favourable")
    parser.add_argument("--amounts", type=float, nargs="+", default=[0.25, 0.5, 0.75])
    parser.add_argument("--batches", type=int, choices=range(1, 5), default=4, help="of 16 reviews")
    parser.add_argument("--output", type=Path, default=Path("out/pruning.png"))
    options = parser.parse_args()
    if not all(0 < amount < 1 for amount in options.amounts):
        parser.error("--amounts are the shares to remove, between 0 and 1")
    options.output.parent.mkdir(parents=True, exist_ok=True)

    dense = AutoModelForSequenceClassification.from_pretrained(options.model)
    batches, (held_out,) = samples.sentences(options.model)
    with torch.no_grad():
        logits = dense(**held_out).logits
    print(f"{'':24}{'parameters':>12}{'accuracy':>10}{'logit error':>13}")
    start = report("dense", measure(dense, held_out, logits))
    curves = {"uncalibrated": [start], "calibrated": [start]}
    for amount in sorted(options.amounts):
        for name, data in (("uncalibrated", None), ("calibrated", batches[: options.batches])):
            model = pruned(dense, batches[0], amount, data)
            curves[name].append(report(f"{amount:g} {name}", measure(model, held_out, logits)))
    plot(curves, options.output)

    folder = options.output.with_name(f"{options.output.stem}_model")
    model.save_pretrained(folder)
    restored = mylib.load_pruned(AutoModelForSequenceClassification, folder)
    report("saved and loaded", measure(restored, held_out, logits))
    print(f"saved {options.output} and {folder}")


if __name__ == "__main__":
    main()
