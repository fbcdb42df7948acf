"""Train a small CNN on scikit-learn's digits, prune it in steps, and plot accuracy against latency.

Each step masks channels, fine-tunes, cuts them out and fine-tunes again with the same optimizer.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn import functional

import mylib

Data = tuple[Tensor, Tensor]
BATCH = 64
TIMED_BATCH = 256


def digits() -> tuple[Data, Data]:
    """Training and test sets of (N, 1, 8, 8) images with their labels."""
    data = load_digits()
    images, labels = torch.tensor(data.images[:, None] / 16).float(), torch.tensor(data.target)
    parts = train_test_split(range(len(labels)), stratify=data.target, random_state=0)
    training, test = ((images[part], labels[part]) for part in parts)
    return training, test


def build() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    features = [*block(1, 64), *block(64, 64), nn.MaxPool2d(2), *block(64, 128), nn.MaxPool2d(2)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(128 * 2 * 2, 10))


def train(model: nn.Module, optimizer: torch.optim.Optimizer, data: Data, epochs: int) -> None:
    images, labels = data
    model.train()
    for _ in range(epochs):
        for batch in torch.randperm(len(labels)).tensor_split(len(labels) // BATCH):
            optimizer.zero_grad()
            functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()


@torch.no_grad()
def accuracy(model: nn.Module, data: Data) -> float:
    images, labels = data
    return 100 * (model.eval()(images).argmax(1) == labels).float().mean().item()


@torch.no_grad()
def latencies(models: list[nn.Module], images: Tensor) -> list[float]:
    """Each model's median milliseconds. They take turns, so that noise hits all alike."""
    times: list[list[float]] = [[] for _ in models]
    for _ in range(21):
        for model, own in zip(models, times, strict=True):
            started = time.perf_counter()
            model(images)
            own.append(1e3 * (time.perf_counter() - started))
    return [statistics.median(own) for own in times]


def plot(times: list[float], scores: list[float], sizes: list[int], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(times, scores, "o-")
    for *point, size in zip(times, scores, sizes, strict=True):
        axes.annotate(f"{size:,}", point, (6, -12), textcoords="offset points")
    axes.set(title="Digits CNN, labelled with its parameter count", ylabel="Test accuracy, %")
    axes.set(xlabel=f"Latency for {TIMED_BATCH} images, ms")
    axes.margins(0.15)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("out/gradual_pruning.png"))
    parser.add_argument("--steps", type=int, default=6, help="each removes 40%% of the channels")
    parser.add_argument("--epochs", type=int, default=6, help="at first, and in each step")
    options = parser.parse_args()
    if options.steps < 1 or options.epochs < 2:
        parser.error("--steps must be at least 1, and --epochs at least 2")
    options.output.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    training, test = digits()
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    train(model, optimizer, training, options.epochs)
    models = [copy.deepcopy(model).eval()]
    pruner = mylib.ChannelPruner(model, training[0][:1], round_to=2)
    for _ in range(options.steps):
        pruner.step(0.4)
        train(model, optimizer, training, options.epochs // 2)
        plan = pruner.shrink(optimizer)
        train(model, optimizer, training, options.epochs - options.epochs // 2)
        models.append(copy.deepcopy(model).eval())

    # The last plan covers every step, so it and the weights are all that a deployment needs.
    plan_file, weights_file = (options.output.with_suffix(suffix) for suffix in (".json", ".pt"))
    plan.save(plan_file)
    torch.save(model.state_dict(), weights_file)
    restored = mylib.Plan.load(plan_file).apply(build())
    restored.load_state_dict(torch.load(weights_file, weights_only=True))

    times = latencies(models, test[0][:TIMED_BATCH])
    scores = [accuracy(each, test) for each in models]
    sizes = [sum(parameter.numel() for parameter in each.parameters()) for each in models]
    print("step  parameters  accuracy   latency")
    for step, (size, score, latency) in enumerate(zip(sizes, scores, times, strict=True)):
        print(f"{step:4}  {size:10,}  {score:7.1f}%  {latency:5.1f} ms")
    print(f"restored from {plan_file} and {weights_file}: {accuracy(restored, test):.1f}%")
    plot(times, scores, sizes, options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
