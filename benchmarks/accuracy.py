"""Quantizes pretrained models with default settings, and scores them on your labelled data.

Give any of the four kinds of data; `tasks.py` has their formats. Classifiers are scored and timed
in ONNX Runtime, beside that runtime's own quantizer. It needs the `peers` and `test` extras, and
downloads the models from the Hugging Face hub.
"""

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime
import tasks
import timing
import torch
from onnxruntime import quantization
from tasks import Batch
from torch import Tensor, nn

import mylib

MODELS = {
    "images": [
        "timm/resnet18.a1_in1k",
        "timm/resnet50.a1_in1k",
        "timm/efficientnet_b0.ra_in1k",
        "timm/mobilenetv3_large_100.ra_in1k",
        "timm/mobilenetv3_small_100.lamb_in1k",
        "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    ],
    "text": ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"],
    "sentences": [
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "google/flan-t5-small",
    ],
    "speech": ["openai/whisper-tiny", "facebook/wav2vec2-base-960h"],
}


def feed(batch: Batch) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


class Exported:
    def __init__(self, path: Path, threads: int) -> None:
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        settings.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])

    def __call__(self, **batch: Tensor) -> Tensor:
        return torch.from_numpy(self.session.run(None, feed(batch))[0])


class Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[Batch]) -> None:
        self.rest = map(feed, batches)

    def get_next(self) -> Any:
        return next(self.rest, None)


def export(model: nn.Module, batch: Batch, path: Path) -> Path:
    free = {n: dict(enumerate(["batch", "tokens"][: 1 + (x.dim() == 2)])) for n, x in batch.items()}
    torch.onnx.export(
        model, tuple(batch.values()), path, input_names=list(batch), dynamic_axes=free, dynamo=False
    )
    return path


def by_peer(source: Path, batches: Sequence[Batch]) -> Path:
    """With 7-bit weights, since 8 would saturate without VNNI."""
    path, options = source.with_name("peer.onnx"), {"per_channel": True, "reduce_range": True}
    if "x" in batches[0]:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, path, Reader(batches), activation_type=unsigned, **options
        )
    else:
        quantization.quantize_dynamic(source, path, **options)
    return path


def measure(task: tasks.Task, folder: Path, options: argparse.Namespace) -> list[str]:
    started = time.perf_counter()
    small = mylib.quantize(task.model, task.calibration, options.bits)
    seconds = time.perf_counter() - started
    before, after = mylib.compare(task.model, small, task.calibration[:1]).sizes
    runs: dict[str, Any] = {"float": task.model, "mylib": small}
    speeds = {"mylib": ""}
    if example := task.example:
        paths = {
            name: export(each, example, folder / f"{name}.onnx") for name, each in runs.items()
        }
        if options.bits == 8 and options.peer:
            paths["peer"] = by_peer(paths["float"], task.calibration)
        runs = {name: Exported(path, options.threads) for name, path in paths.items()}
        times = timing.race({n: lambda run=run: run(**example) for n, run in runs.items()}, options)
        speeds = {name: f"{times['float'] / each:.2f}×" for name, each in times.items()}
    scores = {name: task.score(run) for name, run in runs.items()}
    same = (scores["mylib"][1] == scores["float"][1]).float().mean()
    peer = f"{scores['peer'][0]:.1f} at {speeds['peer']}" if "peer" in scores else ""
    figures = [f"{scores[name][0]:.1f}" for name in ("float", "mylib")]
    return [
        task.measure,
        *figures,
        f"{same:.1%}",
        f"{before / after:.2f}×",
        speeds["mylib"],
        f"{seconds:.0f}",
        peer,
    ]


def main() -> None:
    parser = timing.command_line(__doc__)
    for kind in MODELS:
        parser.add_argument(f"--{kind}", type=Path, help=getattr(tasks, kind).__doc__)
    parser.add_argument("--models", nargs="+", help="others on the hub, or parts of listed names")
    parser.add_argument("--bits", type=int, default=8, help="of the weights")
    parser.add_argument("--no-peer", dest="peer", action="store_false")
    parser.set_defaults(rounds=25)
    options, rows = parser.parse_args(), []
    if not (kinds := [kind for kind in MODELS if getattr(options, kind)]):
        parser.error("give data, with one of " + ", ".join(f"--{kind}" for kind in MODELS))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    timing.start(options)
    for kind in kinds:
        wanted = options.models or [""]
        names = [name for name in MODELS[kind] if any(part in name for part in wanted)]
        for name in dict.fromkeys(names + [name for name in wanted if "/" in name]):
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                task = getattr(tasks, kind)(name, getattr(options, kind))
                rows.append([name.partition("/")[2], *measure(task, Path(folder), options)])
                print(*rows[-1], "\n", flush=True)
    header = "Model", "Measure", "Float", "mylib", "Same answer", "Smaller", "Speed", "Seconds"
    timing.print_table([*header, "ONNX Runtime's quantizer"], rows)


if __name__ == "__main__":
    main()
