"""Structured pruning: whole models beside Torch-Pruning, and the widening kernel.

The tables of models need the `peers` extra. `pruning_accuracy.py` has pretrained models.
"""

import argparse
import copy
import importlib.util
import time
from collections.abc import Callable
from typing import Any

import timing
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

import mylib

MODELS = ("resnet18", "resnext50_32x4d", "mobilenet_v3_small", "efficientnet_b0", "densenet121")

# The full output's shape, its channel axis and its memory format.
WIDENINGS = (
    ("contiguous", (8, 256, 28, 28), 1, torch.contiguous_format),
    ("channels_last", (8, 256, 28, 28), 1, torch.channels_last),
    ("Linear", (8, 784, 256), 2, torch.contiguous_format),
    ("contiguous", (32, 1024, 7, 7), 1, torch.contiguous_format),
    ("channels_last", (8, 40, 112, 112), 1, torch.channels_last),
    ("Linear", (8, 197, 3072), 2, torch.contiguous_format),
)


def widening_row(
    shape: tuple[int, ...], dim: int, layout: torch.memory_format, options: argparse.Namespace
) -> list[str]:
    """Time a masked layer's two hooks, which is how users reach the kernel."""
    channels, device = shape[dim], options.device
    layer = (nn.Conv2d(1, channels, 1) if dim == 1 else nn.Linear(1, channels)).to(device)
    param = mylib.mask_layer(layer)
    param.pruned_outputs.update(torch.randperm(channels)[: channels // 2])
    kept = torch.tensor(sorted(param.original_outputs - param.pruned_outputs), device=device)
    grad = torch.randn(shape, device=device).contiguous(memory_format=layout)
    narrow = grad.index_select(dim, kept).contiguous(memory_format=layout)
    first, second = layer._forward_hooks.values()
    bias = layer._bias.detach().view(-1, *[1] * (len(shape) - 1 - dim))

    def hooks(x: Tensor = narrow) -> Tensor:
        return second(layer, (), first(layer, (), x))

    def plain_torch(x: Tensor = narrow) -> Tensor:
        return torch.zeros_like(grad).index_copy_(dim, kept, x + bias[kept])

    def backward_of(widen: Callable[[Tensor], Tensor]) -> timing.Work:
        leaf = narrow.detach().requires_grad_()
        result = widen(leaf)
        return lambda: torch.autograd.grad(result, leaf, grad, retain_graph=True)

    backward = backward_of(hooks)
    torch.testing.assert_close(hooks(), plain_torch())
    torch.testing.assert_close(backward(), backward_of(plain_torch)())
    contenders = {"copy": grad.clone, "mylib": hooks, "torch": plain_torch, "backward": backward}
    seconds = timing.race(contenders, options)
    ratios = [f"{seconds[name] / seconds['copy']:.2f}" for name in ("mylib", "backward")]
    return [*map(timing.milliseconds, seconds.values()), *ratios]


def widening(options: argparse.Namespace) -> None:
    rows = [[name, case[0], *widening_row(*case, options)] for name, *case in WIDENINGS]
    times = ["Copy, ms", "mylib, ms", "Plain torch, ms", "mylib backward, ms"]
    timing.print_table(["Layout", "Output", *times, "mylib / copy", "Backward / copy"], rows)


def build(name: str, device: torch.device) -> nn.Module:
    """A torchvision model with random scales and biases, and statistics that fit its inputs."""
    import torchvision

    model = torchvision.models.get_model(name).to(device)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.momentum = 1
        model(torch.randn(8, 3, 64, 64, device=device))
    return model.eval()


def peer_prune(model: nn.Module, example: Tensor) -> nn.Module | None:
    if importlib.util.find_spec("torch_pruning") is None:
        return None
    import torch_pruning

    classifier = [module for module in model.modules() if isinstance(module, nn.Linear)][-1]
    importance = torch_pruning.importance.GroupMagnitudeImportance(p=2)
    torch_pruning.pruner.BasePruner(
        model, example, importance, pruning_ratio=0.5, ignored_layers=[classifier]
    ).step()
    return model


def macs(model: nn.Module, example: Tensor) -> float:
    with FlopCounterMode(display=False) as counter:
        model(example)
    return counter.get_total_flops() / 2e6


def timed(work: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(*args), time.perf_counter() - started


def model_row(name: str, device: torch.device) -> list[str]:
    example, other = torch.randn(2, 1, 3, 224, 224, device=device)
    model = build(name, device)
    dense = macs(model, example)
    peer, peer_seconds = timed(peer_prune, copy.deepcopy(model), example)
    masked = copy.deepcopy(model)
    _, seconds = timed(lambda: mylib.prune(model, example, 0.5, round_to=1, importance="l2"))
    mylib.ChannelPruner(masked, example, round_to=1).step(0.5)
    with torch.no_grad():
        expected = masked(other)
        error = (model(other) - expected).abs().max() / expected.abs().max()
    assert error <= 1e-4, f"{name}: the shrunk model differs from the masked one by {error}"
    theirs = [f"{macs(peer, example):.1f}", f"{peer_seconds:.1f}"] if peer else ["", ""]
    ours = [f"{macs(model, example):.1f}", f"{seconds:.1f}"]
    return [name, f"{dense:.1f}", ours[0], theirs[0], f"{error:.0e}", ours[1], theirs[1]]


def models(options: argparse.Namespace) -> None:
    # Run alone, resnet50's time includes loading torch.export.
    rows = [model_row(name, options.device) for name in ("resnet50", *MODELS)]
    counts = ["Dense, M MACs", "mylib", "Torch-Pruning"]
    timing.print_table(["Model", *counts, "Error", "mylib, s", "Torch-Pruning, s"], rows)


def latency(options: argparse.Namespace) -> None:
    batch = torch.randn(8, 3, 224, 224, device=options.device)
    dense = build("resnet18", options.device)
    contenders = {"dense": dense, "mylib": copy.deepcopy(dense)}
    mylib.prune(contenders["mylib"], batch[:1], 0.5, round_to=1, importance="l2")
    if peer := peer_prune(copy.deepcopy(dense), batch[:1]):
        contenders["Torch-Pruning"] = peer
    rows = []
    for layout in (torch.contiguous_format, torch.channels_last):
        x = batch.contiguous(memory_format=layout)
        laid_out = {name: model.to(memory_format=layout) for name, model in contenders.items()}
        with torch.inference_mode():
            seconds = timing.race({n: lambda m=m, x=x: m(x) for n, m in laid_out.items()}, options)
        speedup = f"{seconds['dense'] / seconds['mylib']:.2f}"
        name = str(layout).removeprefix("torch.")
        rows.append([name, *map(timing.milliseconds, seconds.values()), speedup])
    times = [f"{name}, ms" for name in contenders]
    timing.print_table(["resnet18 at batch 8", *times, "dense / mylib"], rows)


def transformer(options: argparse.Namespace) -> None:
    """One layer of BERT-base, on 128 tokens a sequence."""
    from transformers import BertConfig, BertModel

    layer = BertModel(BertConfig(num_hidden_layers=1)).encoder.layer[0].to(options.device).eval()
    x = torch.randn(8, 128, 768, device=options.device)
    contenders = {"dense": layer}
    for name, heads in (("half the MLP", False), ("half the MLP and heads", True)):
        contenders[name], masked = copy.deepcopy(layer), copy.deepcopy(layer)
        mylib.prune(contenders[name], x[:1], 0.5, heads=heads, importance="l2")
        mylib.ChannelPruner(masked, x[:1], heads=heads).step(0.5)
        torch.testing.assert_close(contenders[name](x), masked(x), rtol=1e-3, atol=1e-3)
    rows = []
    for batch in (x[:1], x):
        with torch.inference_mode():
            work = {name: lambda m=m, x=batch: m(x) for name, m in contenders.items()}
            seconds = list(timing.race(work, options).values())
        ratios = [f"{seconds[0] / each:.2f}" for each in seconds[1:]]
        rows.append([len(batch), timing.milliseconds(seconds[0]), *ratios])
    ratios = [f"dense / {name}" for name in list(contenders)[1:]]
    timing.print_table(["BERT-base layer at batch", "dense, ms", *ratios], rows)


def main() -> None:
    needs = {
        transformer: ("transformers",),
        latency: ("torchvision",),
        models: ("torchvision",),
        widening: (),
    }
    parser = timing.command_line(__doc__)
    parser.add_argument("--only", choices=[table.__name__ for table in needs])
    options = parser.parse_args()
    timing.start(options)
    for table, packages in needs.items():
        if options.only not in (None, table.__name__):
            continue
        if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
            print(f"The {table.__name__} table needs {' and '.join(missing)}.")
        else:
            table(options)


if __name__ == "__main__":
    main()
