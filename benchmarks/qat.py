"""Pretrained models, calibrated and exported, beside ONNX Runtime's own quantizers.

It needs the `peers` and `test` extras, and downloads the models from the Hugging Face hub.
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import timing
import torch
from onnxruntime import quantization
from torch import Tensor, nn

import mylib

sys.path.append(str(Path(__file__).parents[1]))
from examples import samples

Batch = dict[str, Tensor]


def session_of(path: Path, threads: int, exact: bool = False) -> onnxruntime.InferenceSession:
    """With `exact`, it runs no kernel that saturates, as on a processor with VNNI."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    if exact:
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    else:
        settings.optimized_model_filepath = f"{path}.run"
    return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])


def feed(batch: Batch) -> dict[str, Any]:
    return {name: tensor.numpy() for name, tensor in batch.items()}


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


def by_peer(source: Path, batches: Sequence[Batch], reduce_range: bool) -> Path:
    path = source.with_name(f"peer{reduce_range}.onnx")
    options = {"per_channel": True, "reduce_range": reduce_range}
    if "x" in batches[0]:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source, path, Reader(batches), activation_type=unsigned, **options
        )
    else:
        quantization.quantize_dynamic(source, path, **options)
    return path


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids, attention_mask=attention_mask).logits


def task(name: str) -> tuple[nn.Module, list[Batch], Batch]:
    """The model, its calibration batches and held-out inputs."""
    if name == "distilbert":
        from transformers import AutoModelForSequenceClassification

        name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        model = Logits(AutoModelForSequenceClassification.from_pretrained(name))
        seen, unseen = samples.sentences(name)
        batches = [{key: b[key] for key in ("input_ids", "attention_mask")} for b in seen + unseen]
        return model.eval(), batches[:-1], batches[-1]
    import timm

    model = timm.create_model(f"hf_hub:timm/{name}.a1_in1k", pretrained=True)
    batches = [{"x": x} for x in samples.crops(samples.SEEN, 48).split(8)]
    return model.eval(), batches, {"x": samples.crops(samples.UNSEEN, 24)}


def compare(name: str, folder: Path, options: argparse.Namespace) -> None:
    model, batches, held_out = task(name)
    expected = model(**held_out)
    small = mylib.convert_qat(mylib.calibrate(mylib.prepare_qat(model, batches[0]), batches))
    source = export(model, batches[0], folder / "float.onnx")
    paths = {
        "Float": source,
        "mylib": export(small, batches[0], folder / "mylib.onnx"),
        "Peer, 8-bit weights": by_peer(source, batches, False),
        "Peer, 7-bit weights": by_peer(source, batches, True),
    }
    sessions = {label: session_of(path, options.threads) for label, path in paths.items()}
    one = feed({key: tensor[:1] for key, tensor in held_out.items()})
    times = timing.race({n: lambda s=s: s.run(None, one) for n, s in sessions.items()}, options)

    def error(session: onnxruntime.InferenceSession) -> str:
        found = torch.from_numpy(session.run(None, feed(held_out))[0])
        return f"{(found - expected).norm() / (expected - expected.mean()).norm():.3f}"

    rows = []
    for label, path in paths.items():
        nodes = Counter(node.op_type for node in onnx.load(f"{path}.run").graph.node)
        integer = [kind for kind in nodes if "Integer" in kind or "QuantizeMatMul" in kind]
        counts = nodes["QLinearConv"], sum(nodes[kind] for kind in [*integer, "QGemm"])
        errors = error(sessions[label]), error(session_of(path, options.threads, exact=True))
        size = f"{path.stat().st_size / 1e6:.1f}"
        rows.append([label, size, timing.milliseconds(times[label]), *errors, *counts])
    header = "MB", "ms", "Error", "Without saturation", "Integer convolutions", "Integer products"
    timing.print_table([name, *header], rows)


def main() -> None:
    parser, names = timing.command_line(__doc__), ["resnet18", "resnet50", "distilbert"]
    parser.add_argument("--models", nargs="+", choices=names, default=names)
    parser.set_defaults(rounds=25)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    timing.start(options)
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            compare(name, Path(folder), options)


if __name__ == "__main__":
    main()
