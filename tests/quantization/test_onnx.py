"""Quantizers and converted models in ONNX Runtime."""

import pytest
import torch
from torch import nn

import mylib
from mylib import FakeQuantize
from tests.quantization.networks import Flat, Residual, distance, prepared
from tests.quantization.runtime import Exported

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
exporters = pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])


@exporters
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"bits": 4, "symmetric": True, "axis": 1},
        {"bits": 6, "learnable": True},
        {"observer": "dynamic"},
        {"observer": "dynamic", "group_size": -1},
        {"bits": 4, "observer": "dynamic", "group_size": 16},
    ],
    ids=str,
)
def test_a_quantizer_exports_as_its_nodes(options, dynamo, tmp_path):
    module, x = FakeQuantize(**options), torch.randn(3, 5, 32)
    module(x)
    exported, other = Exported(module, x, tmp_path, dynamo, free=[0]), 2 * torch.randn(4, 5, 32)
    assert exported.stored["QuantizeLinear"] + exported.stored["DynamicQuantizeLinear"] == 1
    assert exported.stored["DequantizeLinear"] == 1
    # ONNX divides by the scale where torch multiplies, so a tie may go the other way.
    assert (~exported(other).isclose(module(other), atol=1e-5)).sum() <= 2


@pytest.mark.parametrize(
    "options",
    [
        {"bits": 4, "group_size": 16, "observer": "dynamic", "symmetric": True},
        {"bits": 4, "group_size": 12},
        {"bits": 16},
    ],
    ids=str,
)
def test_opset_21_has_blocks_and_more_types(options, tmp_path):
    module, x = FakeQuantize(**options), torch.randn(6, 32)
    module(x)
    exported = Exported(module, x, tmp_path, True, opset_version=21)
    assert exported.stored["QuantizeLinear"] == exported.stored["DequantizeLinear"] == 1
    torch.testing.assert_close(exported(x), module(x))


@exporters
def test_a_grid_that_onnx_lacks_exports_as_arithmetic(dynamo, tmp_path):
    module, x = FakeQuantize(12), torch.randn(6, 32)
    module(x)
    torch.testing.assert_close(Exported(module, x, tmp_path, dynamo)(x), module(x))


@exporters
@pytest.mark.parametrize("network", [Residual, Flat])
def test_convolutions_sums_and_concatenations_run_in_integers(network, dynamo, tmp_path):
    model, aware, x = prepared(network)
    small = mylib.convert_qat(aware)
    exported = Exported(small, x[:2], tmp_path, dynamo, free=[0])
    convolutions = sum(isinstance(module, nn.Conv2d) for module in model.modules())
    counts = [exported.running[f"QLinear{kind}"] for kind in ("Conv", "Add", "Concat")]
    assert counts == [convolutions, 1, 1]
    assert not {"Conv", "FusedConv", "BatchNormalization", "Gemm", "MatMul"} & set(exported.running)
    assert distance(exported(x), small(x)) < 0.01


class Blur(nn.Module):
    def forward(self, x):
        return nn.functional.conv2d(x, torch.linspace(0, 0.2, 72).view(8, 1, 3, 3), groups=8)


class OverPixels(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return (
            self.linear(x.permute(0, 2, 3, 1).reshape(-1, 8)).view(4, 6, 6, 8).permute(0, 3, 1, 2)
        )


@exporters
@pytest.mark.parametrize(
    ("middle", "options"),
    [
        (lambda: nn.Conv2d(8, 8, 3), {"ignore": "1"}),
        (lambda: nn.Sequential(nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8), nn.ReLU6()), {"ignore": "1"}),
        (lambda: nn.Sequential(nn.ConvTranspose2d(8, 8, 2, 2), nn.MaxPool2d(2)), {}),
        (Blur, {}),
        (OverPixels, {"ignore": "1"}),
        (OverPixels, {"group_size": 4}),
        (OverPixels, {"activation_bits": 6}),
        (lambda: nn.AvgPool2d(4, ceil_mode=True), {}),
    ],
    ids=["ignored", "with_norm", "transposed", "function", "linear", "groups", "six_bits", "pool"],
)
def test_the_runtime_keeps_a_float_layer_between_grids(middle, options, dynamo, tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), middle(), nn.Conv2d(8, 8, 1)).eval()
    x = torch.randn(4, 3, 8, 8)
    small = mylib.convert_qat(mylib.calibrate(mylib.prepare_qat(model, x, **options), [x]))
    exported = Exported(small, x, tmp_path, dynamo)
    assert exported.running["QLinearConv"] == 2
    assert distance(exported(x), small(x)) < 0.001


def test_the_default_does_not_saturate_without_vnni(tmp_path):
    """The largest weights beside the largest inputs, which is where 16-bit pair sums overflow."""
    model, x = nn.Sequential(nn.Conv2d(32, 16, 1, bias=False)), torch.rand(2, 32, 4, 4) / 8 + 1
    nn.init.ones_(model[0].weight)
    small = mylib.convert_qat(mylib.calibrate(mylib.prepare_qat(model, x), [x]))
    assert 2 * 255 * small[0].levels.abs().max().item() < 2**15
    assert distance(Exported(small, x, tmp_path, False)(x), model(x)) < 0.01


@exporters
@pytest.mark.parametrize(
    ("options", "smaller"),
    [
        ({}, 3.5),
        ({"activation_bits": None}, 3.5),
        ({"weight_bits": 4, "activation_bits": None, "group_size": 32}, 5),
        ({"weight_bits": 4}, 6),
    ],
    ids=str,
)
def test_files_hold_integer_weights(options, smaller, dynamo, tmp_path):
    layers = nn.Embedding(500, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)
    model, x = nn.Sequential(*layers), torch.randint(500, (2, 7))
    small = mylib.convert_qat(mylib.prepare_qat(model, x, **options))
    exported = Exported(small, x, tmp_path, dynamo, free=[0, 1])
    assert exported.size * smaller < 4 * sum(p.numel() for p in model.parameters())
    assert exported.running["DynamicQuantizeMatMul"] == 2 * ("activation_bits" not in options)
    other = torch.randint(500, (3, 5))
    assert distance(exported(other), small(other)) < 0.005


def test_pretrained_resnet18_is_as_close_to_float_as_the_runtime_s_own_quantizer(tmp_path):
    timm = pytest.importorskip("timm")
    from onnxruntime import InferenceSession, quantization

    from examples import samples

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    batches, x = samples.crops(samples.SEEN, 12).split(6), samples.crops(samples.UNSEEN, 8)
    small = mylib.convert_qat(mylib.calibrate(mylib.prepare_qat(model, x[:1]), batches))
    plain, ours = (Exported(each, x[:1], tmp_path, False, free=[0]) for each in (model, small))
    assert ours.running["QLinearConv"] == 20 and plain.size > 3.7 * ours.size

    class Reader(quantization.CalibrationDataReader):
        rest = iter(batches)

        def get_next(self):
            return next(({"x": batch.numpy()} for batch in self.rest), None)

    peer = tmp_path / "peer.onnx"
    quantization.quantize_static(tmp_path / "0.onnx", peer, Reader(), per_channel=True)
    theirs = torch.from_numpy(InferenceSession(peer).run(None, {"x": x.numpy()})[0])
    assert distance(ours(x), plain(x)) <= distance(theirs, plain(x))
