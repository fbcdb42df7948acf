"""Prunes, quantizes, fine-tunes and exports a pretrained resnet18, and runs it in ONNX Runtime.

It needs no labels: the dense model is the teacher. Agreement is the cosine between its centred
logits and each step's, on photographs that no step has seen.
"""

import argparse
import statistics
import timeit
import warnings
from pathlib import Path

import onnxruntime
import samples
import timm
import torch
from torch import Tensor, nn

import mylib


def fine_tune(model: nn.Module, images: Tensor, targets: Tensor, steps: int) -> None:
    """In eval mode, since a few small batches would spoil the norms' statistics."""
    optimizer = torch.optim.Adam(model.eval().parameters(), 3e-5)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-5, max(steps, 10))
    for batch in torch.randint(len(images), (steps, 8)):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(images[batch]), targets[batch]).backward()
        optimizer.step()
        schedule.step()


def row(label: str, model: nn.Module, unseen: Tensor, expected: Tensor, path: Path) -> str:
    torch.onnx.export(model, (unseen[:1],), path, input_names=["image"], dynamo=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feeds = [{"image": image.numpy()} for image in unseen.split(1)]
    logits = torch.cat([torch.from_numpy(session.run(None, feed)[0]) for feed in feeds])
    times = timeit.repeat(lambda: session.run(None, feeds[0]), number=1, repeat=30)
    centred = [each - each.mean(1, keepdim=True) for each in (logits, expected)]
    agreement = nn.functional.cosine_similarity(*centred).mean()
    size, milliseconds = path.stat().st_size / 1e6, statistics.median(times) * 1e3
    return f"{label:<12}{size:>8.1f}{milliseconds:>8.1f}{agreement:>12.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--macs", type=float, default=0.7, help="the share of multiply-adds kept")
    parser.add_argument("--images", type=int, default=240, help="crops to calibrate and train on")
    parser.add_argument("--steps", type=int, default=90, help="of fine-tuning")
    parser.add_argument("--output", type=Path, default=Path("out/resnet18.onnx"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    seen, unseen = samples.crops(samples.SEEN, options.images), samples.crops(samples.UNSEEN, 24)
    with torch.no_grad():
        targets, expected = torch.cat([model(x) for x in seen.split(8)]), model(unseen)
    batches, test = seen[:120].split(8), (unseen, expected, options.output)
    rows = [row("dense", model, *test)]

    # The channels that the residual sums share cost the most accuracy, so they stay.
    shared = [module for name, module in model.named_modules() if name.endswith("conv2")]
    mylib.prune(model, seen[:1], macs=options.macs, calibration=batches, ignore=shared)
    rows.append(row("pruned", model, *test))

    aware = mylib.calibrate(mylib.prepare_qat(model, seen[:1]), batches)
    rows.append(row("quantized", mylib.convert_qat(aware), *test))

    fine_tune(aware, seen, targets, options.steps)
    rows.append(row("fine-tuned", mylib.convert_qat(aware), *test))
    print(f"\n{'':<12}{'MB':>8}{'ms':>8}{'agreement':>12}", *rows, sep="\n")
    print(f"Saved as {options.output}")


if __name__ == "__main__":
    main()
