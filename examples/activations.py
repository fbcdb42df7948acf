"""Swaps a torchvision model's activations, and prints memory and step time before and after."""

import argparse
import statistics
import time

import torch
from torch import Tensor, nn
from torchvision.models import get_model

import mylib


def training_step(model: nn.Module, images: Tensor) -> tuple[float, float]:
    """The megabytes saved for backward, parameters aside, and the seconds that the step took."""
    storages = {}

    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    started = time.perf_counter()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(images).square().mean()
    loss.backward()
    loss.item()  # Waits for a GPU.
    seconds = time.perf_counter() - started
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storages.values()) / 1e6, seconds


def report(label: str, model: nn.Module, images: Tensor) -> float:
    sizes, times = zip(*(training_step(model, images) for _ in range(3)), strict=True)
    milliseconds = statistics.median(times) * 1e3
    print(f"{label:<8}{sizes[0]:8.0f} MB saved for backward{milliseconds:8.0f} ms a step")
    return sizes[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="efficientnet_b0")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    model = get_model(options.model).to(options.device)
    images = torch.randn(options.batch, 3, 224, 224, device=options.device)
    before = report("before", model, images)
    mylib.swap_activations(model, save="output", example_inputs=images[:1])
    after = report("after", model, images)
    print(f"{1 - after / before:.1%} less")


if __name__ == "__main__":
    main()
