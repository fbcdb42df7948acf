"""Models from torchvision and timm."""

import pytest
import torch
from torch import nn

from mylib import prune
from tests.pruning.models import assert_same_outputs, image, outputs, prune_and_check, roughen

pytestmark = pytest.mark.slow

# The share of its MACs that each model keeps at 50% in Torch-Pruning 1.6.1, at 224 x 224, as
# benchmarks/pruning.py measures it.
PEER_SHARE = {
    "resnet18": 483.1 / 1814.1,
    "resnext50_32x4d": 1087.6 / 4230.5,
    "mobilenet_v3_small": 17.6 / 56.5,
    "efficientnet_b0": 108.1 / 385.8,
    "densenet121": 738.3 / 2834.2,
}


def calibrated(model, size=64):
    """Statistics that fit the data keep the signal alive, so that the output depends on it."""
    for module in roughen(model).modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train().momentum = 1
    outputs(model, image(8, size))
    return model.eval()


@pytest.mark.parametrize("name", PEER_SHARE)
def test_half_of_a_torchvision_classifier(name):
    model = calibrated(pytest.importorskip("torchvision.models").get_model(name))
    summary = prune_and_check(model, lambda batch: image(1, 224) if batch == 2 else image(2, 64))
    before, after = summary.macs
    assert after / before == pytest.approx(PEER_SHARE[name], rel=0.1)
    assert [summary.widths[layer] for layer in summary.left_whole] == [(1000, 1000)]


def test_resnet18_exports_to_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = calibrated(pytest.importorskip("torchvision.models").resnet18()), image(2, 64)
    prune(model, x, 0.5, importance="l2")
    torch.onnx.export(model, (x,), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    (result,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x.numpy()})
    assert_same_outputs([torch.from_numpy(result)], outputs(model, x))


@pytest.mark.parametrize(
    ("name", "most"),
    [("ghostnet_050", 0.4), ("resnest14d", 0.3), ("convnext_atto", 0.6), ("resnetblur18", 0.6)],
)
def test_timm_models(name, most):
    model = calibrated(pytest.importorskip("timm").create_model(name))
    before, after = prune_and_check(model, lambda batch: image(batch, 64)).macs
    assert after < most * before
