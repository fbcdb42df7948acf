"""Prune a pretrained sentiment classifier with and without calibration, and plot its accuracy.

Heads and MLP channels go, with no labels. Without `--data`, calibration sees 64 reviews and
accuracy is on 96 others; a language model wrote and labelled them all. This needs the `peers` and
`examples` extras, and downloads the model from the Hugging Face hub.
"""

import argparse
import copy
import random
from pathlib import Path
from typing import Any, NamedTuple

import samples
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import mylib

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Point(NamedTuple):
    # Without the embeddings, which cost no arithmetic and are not cut.
    parameters: int
    accuracy: float
    # The relative error of the logits, against the dense model's.
    error: float


def reviews(options: argparse.Namespace) -> tuple[list[Any], list[Any], Tensor]:
    """Batches to calibrate on, batches to score, and the labels of those."""
    if options.data is None:
        seen, unseen = samples.sentences(options.model)
        lines = Path(__file__).with_name("reviews.txt").read_text().splitlines()[-96:]
        return seen[: options.batches], unseen, torch.tensor([line[0] == "+" for line in lines])
    rows = [
        line.rpartition("\t") for line in options.data.read_text("utf-8-sig").splitlines() if line
    ]
    random.Random(0).shuffle(rows)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = ([row[0] for row in rows[start : start + 16]] for start in range(0, len(rows), 16))
    batches = [dict(tokenizer(part, padding=True, return_tensors="pt")) for part in texts]
    labels = torch.tensor([int(row[2]) for row in rows[16 * options.batches :]])
    return batches[: options.batches], batches[options.batches :], labels


@torch.no_grad()
def logits_of(model: Any, batches: list[Any]) -> Tensor:
    return torch.cat([model(**batch).logits for batch in batches])


def measure(model: Any, batches: list[Any], labels: Tensor, dense_logits: Tensor) -> Point:
    logits = logits_of(model, batches)
    return Point(
        model.num_parameters(exclude_embeddings=True),
        100 * (logits.argmax(1) == labels).float().mean().item(),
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
    axes.set(title="Heads and MLP channels cut, with no labels", ylabel="Accuracy, %")
    axes.set(xlabel="Parameters without the embeddings, millions", xlim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a classifier whose label 1 is favourable")
    parser.add_argument("--amounts", type=float, nargs="+", default=[0.25, 0.5, 0.75])
    parser.add_argument("--batches", type=int, default=8, help="of 16 reviews, to calibrate on")
    parser.add_argument(
        "--data", type=Path, help="lines of a review, a tab and 0 or 1, as in SST-2"
    )
    parser.add_argument("--output", type=Path, default=Path("out/pruning.png"))
    options = parser.parse_args()
    if not all(0 < amount < 1 for amount in options.amounts):
        parser.error("--amounts are the fractions to remove, between 0 and 1")
    options.output.parent.mkdir(parents=True, exist_ok=True)

    dense = AutoModelForSequenceClassification.from_pretrained(options.model)
    batches, *held_out = reviews(options)
    logits = logits_of(dense, held_out[0])
    print(f"{'':24}{'parameters':>12}{'accuracy':>10}{'logit error':>13}")
    start = report("dense", measure(dense, *held_out, logits))
    curves = {"uncalibrated": [start], "calibrated": [start]}
    for amount in sorted(options.amounts):
        for name, data in (("uncalibrated", None), ("calibrated", batches)):
            model = pruned(dense, batches[0], amount, data)
            curves[name].append(report(f"{amount:g} {name}", measure(model, *held_out, logits)))
    plot(curves, options.output)

    folder = options.output.with_name(f"{options.output.stem}_model")
    model.save_pretrained(folder)
    restored = mylib.load_pruned(AutoModelForSequenceClassification, folder)
    report("saved and loaded", measure(restored, *held_out, logits))
    print(f"saved {options.output} and {folder}")


if __name__ == "__main__":
    main()
