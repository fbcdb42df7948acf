"""Runs each of mylib's five jobs beside plain PyTorch, on real data and with no download.

Small networks learn scikit-learn's handwritten digits (UCI, Alpaydin and Kaynak), and are scored on
397 that nothing was fitted to. The arguments are those of stereo.py, whose picture is saved.
"""

import contextlib
import copy
import io
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import stereo
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import mylib

SEEN = 1400


class Result(NamedTuple):
    score: float | None
    bytes: int | None
    seconds: float


class Digits(NamedTuple):
    images: Tensor
    labels: Tensor

    def accuracy(self, model: nn.Module) -> float:
        with torch.no_grad():
            answers = model.eval()(self.images[SEEN:]).argmax(1)
        return (answers == self.labels[SEEN:]).float().mean().item()

    def train(self, model: nn.Module, steps: int, rate: float) -> float:
        """Returns a step's median seconds."""
        optimizer, times = torch.optim.Adam(model.train().parameters(), rate), []
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for batch in torch.randint(SEEN, (steps, 64), generator=torch.Generator().manual_seed(0)):
            started = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(self.images[batch]), self.labels[batch]).backward()
            optimizer.step(), schedule.step()
            times.append(time.perf_counter() - started)
        return statistics.median(times)


def convolutional() -> nn.Module:
    layers = []
    for inputs, outputs, stride in ((1, 32, 1), (32, 64, 1), (64, 128, 2), (128, 128, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


class RowReader(nn.Module):
    """Reads an image as a stream of its rows."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(16, 192, batch_first=True), nn.Linear(192, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.gru(images[:, 0])[0][:, -1])

    def stream(self, image: Tensor) -> None:
        state = None
        for row in image.split(1, 1):
            state = self.gru(row, state)[1]


def size(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())


@torch.no_grad()
def inference(digits: Digits, models: list[nn.Module], run: Callable[..., object]) -> list[Result]:
    times: list[list[float]] = [[] for _ in models]
    for _ in range(21):  # In turns, so that noise falls on both alike.
        for model, own in zip(models, times, strict=True):
            started = time.perf_counter()
            run(model.eval())
            own.append(time.perf_counter() - started)
    pairs = zip(models, map(statistics.median, times), strict=True)
    return [Result(digits.accuracy(model), size(model), seconds) for model, seconds in pairs]


def model_jobs(digits: Digits) -> dict[str, list[Result]]:
    batch, batches = digits.images[:64], digits.images[:512].split(64)
    plain = convolutional()
    lean = mylib.fuse_norm_activations(copy.deepcopy(plain), batch)
    kept = (
        mylib.memory_report(plain, batch).plain.kept,
        mylib.memory_report(lean, batch).saving.kept,
    )
    training = []
    for model, count in zip((plain, mylib.save_memory(lean)), kept, strict=True):
        seconds = digits.train(model, 90, 1e-2)
        training.append(Result(digits.accuracy(model), count, seconds))

    pruned = copy.deepcopy(plain.eval())
    mylib.prune(pruned, batch[:1], macs=0.5, calibration=batches)
    small, reader = mylib.quantize(plain, batches), RowReader()
    digits.train(reader, 300, 1e-2)
    readers = [reader, mylib.quantize_rnn(reader.eval(), batches)]
    return {
        "Train in less memory (a step)": training,
        "Prune to half (64 images)": inference(digits, [plain, pruned], lambda m: m(batch)),
        "Quantize (64 images)": inference(digits, [plain, small], lambda m: m(batch)),
        "Stream a GRU in int8 (16 rows)": inference(digits, readers, lambda m: m.stream(batch[0])),
    }


def print_table(jobs: dict[str, list[Result]]) -> None:
    def cells(result: Result) -> str:
        score = "-" if result.score is None else f"{result.score:.1%}"
        megabytes = "-" if result.bytes is None else f"{result.bytes / 1e6:.2f}"
        return f"{score:>11}{megabytes:>7}{result.seconds * 1e3:9.2f}"

    print(f"\n{'':32}{'plain PyTorch':>27}{'mylib':>27}")
    print(f"{'':32}" + f"{'right':>11}{'MB':>7}{'ms':>9}" * 2)
    for name, results in jobs.items():
        print(f"{name:32}{''.join(map(cells, results))}")
    print(
        "\nRight: of the digits, or of the pixels within 2 px. MB: kept for backward, or weights."
    )


def main() -> None:
    options = stereo.parse_arguments(__doc__)
    print(f"{mylib.status()}\nThis trains three small networks, which takes about half a minute.")
    found = stereo.compare(options)
    torch.manual_seed(0)
    data = load_digits()
    images = torch.tensor(data.images[:, None] / 16, dtype=torch.float32)
    digits = Digits(
        nn.functional.interpolate(images, 16, mode="bilinear"), torch.tensor(data.target)
    )
    with contextlib.redirect_stdout(io.StringIO()):  # Each call prints a report of its own.
        jobs = model_jobs(digits)
    jobs["Stereo cost volume (a pair)"] = [
        Result(None if wrong is None else 1 - wrong, None, seconds)
        for seconds, wrong in (found["plain PyTorch"], found["mylib"])
    ]
    print_table(jobs)
    print(f"The disparity map is in {options.output}")


if __name__ == "__main__":
    main()
