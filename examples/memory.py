"""Shows who holds a torchvision model's training memory, and takes most of it back in two calls."""

import argparse
import time

import torch
from torch import Tensor, nn
from torchvision.models import get_model

import mylib


def training_step(model: nn.Module, images: Tensor) -> tuple[Tensor, float]:
    """All gradients as one vector, and the seconds that the step took."""
    torch.manual_seed(0)  # The same dropout every time.
    model.zero_grad()
    started = time.perf_counter()
    loss = model(images).square().mean()
    loss.backward()
    gradients = torch.cat([each.grad.flatten() for each in model.parameters()]).cpu()
    return gradients, time.perf_counter() - started


def timed(label: str, model: nn.Module, images: Tensor) -> Tensor:
    gradients, times = zip(*(training_step(model, images) for _ in range(3)), strict=True)
    print(f"{label:<28}{min(times) * 1e3:6.0f} ms a step")
    return gradients[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="efficientnet_b0")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--size", type=int, default=224, help="the side of an image")
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    try:
        model = get_model(options.model).to(options.device)
    except ValueError as error:
        parser.error(str(error))
    images = torch.randn(options.batch, 3, options.size, options.size, device=options.device)

    before = mylib.memory_report(model, images).plain
    print()
    plain = timed("plain", model, images)
    saving = timed("save_memory", mylib.save_memory(model), images)
    timed("fused norms and save_memory", mylib.fuse_norm_activations(model, images[:1]), images)
    difference = (saving - plain).abs().max().item()  # A GPU's convolutions need not repeat.
    verdict = f"within {difference:.1e} of" if difference else "equal to"
    print(f"The gradients with save_memory are {verdict} the plain ones.\n\nWith fused norms:")
    after = mylib.memory_report(model, images).saving
    print(f"\nBoth together keep {1 - after.kept / before.kept:.1%} less for backward.")


if __name__ == "__main__":
    main()
