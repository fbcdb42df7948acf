"""Prunes, quantizes and exports a pretrained classifier of timm, and runs it in ONNX Runtime.

It needs no labels. Agreement is the cosine between the dense model's centred
logits and each step's, on photographs that no step has seen.
"""

import argparse
import statistics
import time
import warnings
from pathlib import Path

import samples
import timm
import torch
from onnxruntime import InferenceSession, SessionOptions
from torch import Tensor, nn

import mylib


def in_runtime(model: nn.Module, image: Tensor, path: Path) -> tuple[InferenceSession, int]:
    """The exported model, and its size in bytes."""
    torch.onnx.export(model, (image,), path, input_names=["image"], dynamo=False)
    options = SessionOptions()
    # Or one session's idle threads would take time from the next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return InferenceSession(path, options, ["CPUExecutionProvider"]), path.stat().st_size


def report(
    steps: dict[str, tuple[InferenceSession, int]], images: Tensor, expected: Tensor
) -> None:
    logits, seconds = ({name: [] for name in steps} for _ in range(2))
    for image in images.split(1):
        for name, (session, _) in steps.items():  # In turns, so that noise falls on all alike.
            started = time.perf_counter()
            logits[name].append(torch.from_numpy(session.run(None, {"image": image.numpy()})[0]))
            seconds[name].append(time.perf_counter() - started)
    print(f"\n{'':<12}{'MB':>8}{'ms':>8}{'agreement':>12}")
    for name, (_, size) in steps.items():
        centred = [
            each - each.mean(1, keepdim=True) for each in (torch.cat(logits[name]), expected)
        ]
        agreement = nn.functional.cosine_similarity(*centred).mean()
        milliseconds = statistics.median(seconds[name]) * 1e3
        print(f"{name:<12}{size / 1e6:>8.1f}{milliseconds:>8.1f}{agreement:>12.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="timm/resnet18.a1_in1k", help="its name on the hub")
    parser.add_argument(
        "--macs", type=float, default=0.7, help="the fraction of multiply-adds kept"
    )
    parser.add_argument("--images", type=int, default=128, help="crops to calibrate on")
    parser.add_argument("--output", type=Path, default=Path("out/small.onnx"))
    options = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    options.output.parent.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)

    model = timm.create_model(f"hf_hub:{options.model}", pretrained=True).eval()
    seen, unseen = samples.crops(samples.SEEN, options.images), samples.crops(samples.UNSEEN, 24)
    with torch.no_grad():
        expected = model(unseen)
    batches, export = seen.split(8), (seen[:1], options.output)
    steps = {"dense": in_runtime(model, *export)}

    mylib.prune(model, seen[:1], macs=options.macs, calibration=batches)
    steps["pruned"] = in_runtime(model, *export)
    steps["quantized"] = in_runtime(mylib.quantize(model, batches), *export)
    report(steps, unseen, expected)
    print(f"Saved as {options.output}")


if __name__ == "__main__":
    main()
