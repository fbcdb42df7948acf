"""A training step's time and memory with fused norms and save_memory, beside their peers."""

import argparse
import copy
import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial

import timing
import torch
from networks import NETWORKS, Network
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import mylib

Inputs = tuple[Tensor, ...]


def fused(model: nn.Module, inputs: Inputs) -> nn.Module | None:
    if not any(isinstance(each, nn.BatchNorm2d | nn.GroupNorm) for each in model.modules()):
        return None
    return mylib.fuse_norm_activations(model, inputs)


def checkpointed(model: nn.Module, block: str) -> nn.Module:
    for module in model.modules():
        if type(module).__name__ == block:
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return model


VARIANTS: dict[str, Callable[[nn.Module, Inputs, Network], nn.Module | None]] = {
    "saving": lambda model, inputs, _: mylib.save_memory(model),
    "fused": lambda model, inputs, _: fused(model, inputs),
    "both": lambda model, inputs, _: fused(model, inputs) and mylib.save_memory(model),
    "checkpoint": lambda model, inputs, network: checkpointed(model, network.block),
    "compile": lambda model, inputs, _: torch.compile(model),
}


def step(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    torch.manual_seed(0)
    output = model(*inputs)
    (output * torch.linspace(-1, 1, output.shape[-1], device=output.device)).sum().backward()
    gradients = [each.grad for each in model.parameters() if each.grad is not None]
    model.zero_grad()
    return gradients


def require_agreement(models: dict[str, nn.Module], inputs: Inputs) -> None:
    gradients = {
        name: torch.cat([each.flatten() for each in step(model, inputs)])
        for name, model in models.items()
    }
    # cuDNN's own gradients need not repeat.
    for plain, saving in (("plain", "saving"), ("fused", "both")) * inputs[0].is_cpu:
        if plain in models and saving in models:
            assert torch.equal(gradients[plain], gradients[saving]), saving
    if "fused" in models:  # A ReLU's input that rounds across zero moves a gradient this far.
        assert (gradients["fused"] - gradients["plain"]).norm() < 0.05 * gradients["plain"].norm()


def time_ratios(
    models: dict[str, nn.Module], inputs: Inputs, options: argparse.Namespace
) -> tuple[float, dict[str, float]]:
    """The plain step's seconds, and the median over the rounds of each model's time over that."""
    times: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(options.rounds):
        for name, model in models.items():
            started = time.perf_counter()
            step(model, inputs)[0].flatten()[0].item()  # This waits for a GPU.
            times[name].append(time.perf_counter() - started)
    ratios = {
        name: statistics.median(a / b for a, b in zip(each, times["plain"], strict=True))
        for name, each in times.items()
    }
    return statistics.median(times["plain"]), ratios


def measure(name: str, options: argparse.Namespace) -> list[str]:
    network = NETWORKS[name]
    plain = network.build().to(options.device).train()
    inputs = tuple(x.to(options.device) for x in network.inputs(options.batch, options.scale))
    if options.channels_last:
        plain = plain.to(memory_format=torch.channels_last)
    made = {key: VARIANTS[key](copy.deepcopy(plain), inputs, network) for key in options.variants}
    models = {"plain": plain} | {key: model for key, model in made.items() if model is not None}
    require_agreement(models, inputs)
    seconds, ratios = time_ratios(models, inputs, options)
    kept = {key: timing.saved_bytes(partial(m, *inputs), m) for key, m in models.items()}
    peak = {
        k: timing.peak_bytes(partial(step, m, inputs), options.device) for k, m in models.items()
    }

    def cell(key: str) -> str:
        changes = [f"{sizes[key] / sizes['plain'] - 1:+.0%}" for sizes in (kept, peak)]
        return " / ".join([*changes, f"{ratios[key]:.2f}"])

    sizes = [f"{each['plain'] / 1e6:.0f}" for each in (kept, peak)]
    cells = [cell(key) if key in models else "-" for key in options.variants]
    return [name, " / ".join([*sizes, timing.milliseconds(seconds)]), *cells]


def main() -> None:
    parser = timing.command_line(__doc__)
    parser.add_argument("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--scale", type=float, default=1, help="of the images' side, or the length")
    parser.add_argument("--channels-last", action="store_true")
    options = parser.parse_args()
    timing.start(options)
    warnings.filterwarnings("ignore", "fuse_norm_activations")
    with mylib.backend("native"):
        rows = [measure(name, options) for name in options.models]
    timing.print_table(["Kept / peak / time", "plain, MB and ms", *options.variants], rows)


if __name__ == "__main__":
    main()
