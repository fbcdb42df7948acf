"""Exports a model and runs it in ONNX Runtime."""

from collections import Counter

import pytest
import torch

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def kinds_in(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


class Exported:
    """`stored` counts the file's nodes, and `running` those that the runtime makes of them."""

    def __init__(self, model, x, folder, dynamo, free=(), **options):
        path, axes = folder / f"{len(list(folder.iterdir()))}.onnx", {n: f"n{n}" for n in free}
        if dynamo:
            options |= {"dynamic_shapes": (axes,), "external_data": False, "verbose": False}
        else:
            options["dynamic_axes"] = {"x": axes}
        model = model.eval() if isinstance(model, torch.nn.Module) else model
        torch.onnx.export(model, (x,), path, dynamo=dynamo, input_names=["x"], **options)
        settings = onnxruntime.SessionOptions()
        settings.optimized_model_filepath, settings.log_severity_level = f"{path}.run", 3
        self.session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        self.stored, self.running = kinds_in(path), kinds_in(f"{path}.run")
        self.size = path.stat().st_size

    def __call__(self, x):
        return torch.from_numpy(self.session.run(None, {"x": x.numpy()})[0])
