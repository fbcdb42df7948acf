"""Quantizers and converted models in ONNX Runtime."""

import io
import math

import pytest
import torch
from torch import nn

import mylib
from mylib import FakeQuantize
from tests.quantization.networks import Flat, Residual, Unusual, distance, prepared, tied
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
    # Rounding what is rounded already gives ties, and at six bits a step is large.
    assert distance(exported(x), small(x)) < (0.01 if "activation_bits" in options else 0.001)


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
        ({"weight_bits": 4}, 5.5),
        ({"weight_bits": 4, "group_size": -1}, 6),
    ],
    ids=str,
)
def test_files_hold_integer_weights(options, smaller, dynamo, tmp_path):
    layers = nn.Embedding(500, 256), nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)
    model, x = nn.Sequential(*layers), torch.randint(500, (2, 7))
    small = mylib.convert_qat(mylib.prepare_qat(model, x, **options))
    exported = Exported(small, x, tmp_path, dynamo, free=[0, 1])
    assert exported.size * smaller < 4 * sum(p.numel() for p in model.parameters())
    assert exported.running["MatMulInteger"] == 2 * (not options)
    assert exported.running["MatMulNBits"] == 2 * ("weight_bits" in options)
    other = torch.randint(500, (3, 5))
    # MatMulNBits rounds its input in its own way.
    rounds_input = "weight_bits" in options and "activation_bits" not in options
    assert distance(exported(other), small(other)) < (0.015 if rounds_input else 0.005)


def test_four_bits_are_standard_nodes_from_opset_21(tmp_path):
    model, x = nn.Linear(80, 64), torch.randn(16, 80)
    small = mylib.quantize(model, [x], 4)
    exported = Exported(small, x, tmp_path, True, opset_version=21)
    assert (exported.stored["MatMulNBits"], exported.running["MatMulNBits"]) == (0, 1)
    assert distance(exported(x), small(x)) < 0.015


@exporters
@pytest.mark.parametrize("bits", [8, 4])
def test_unusual_convolutions_run_in_integers(bits, dynamo, tmp_path):
    _, aware, x = prepared(Unusual, weight_bits=bits)
    small = mylib.convert_qat(mylib.calibrate(aware, [x], max_error=math.inf))
    exported = Exported(small, x, tmp_path, dynamo)
    assert (exported.running["QLinearConv"], exported.running["ConvTranspose"]) == (6, 1)
    assert distance(exported(x), small(x)) < 0.01


@exporters
def test_a_tied_weight_is_in_the_file_once(dynamo, tmp_path):
    model, ids = tied(4000, 64), torch.randint(4000, (8, 8))
    small = mylib.quantize(model, [ids])
    exported = Exported(small, ids, tmp_path, dynamo)
    assert exported.size < 1.4 * 4000 * 64
    assert distance(exported(ids), small(ids)) < 0.005


@pytest.mark.parametrize("bits", [8, 4])
def test_an_exported_program_runs_and_still_exports_in_integers(bits, tmp_path):
    _, aware, x = prepared(Residual, weight_bits=bits)
    small = mylib.convert_qat(mylib.calibrate(aware, [x], max_error=math.inf))
    torch.export.save(torch.export.export(small, (x,)), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    plain = program.run_decompositions(mylib.decompositions())
    assert "mylib" not in plain.graph_module.code
    exported = Exported(program, x, tmp_path, True)
    assert exported.running["QLinearConv"] == 5
    assert exported.running["MatMulInteger" if bits == 8 else "MatMulNBits"] == 1
    for each in (program.module(), plain.module(), exported):
        assert distance(each(x), small(x)) < 0.015


@exporters
def test_what_calibration_chose_is_exported(dynamo, tmp_path):
    """The bound is out of reach, so layers end in all the forms that there are."""
    model, _, x = prepared(Residual)
    for bound in (0.004, 1e-6):
        small = mylib.quantize(model, [x], max_error=bound)
        assert distance(Exported(small, x, tmp_path, dynamo)(x), small(x)) < 0.004


def test_eight_bit_weights_do_not_saturate_beside_integer_inputs(tmp_path):
    model, x = nn.Linear(256, 256, bias=False), torch.rand(8, 256) / 8 + 1
    nn.init.ones_(model.weight)
    aware = mylib.prepare_qat(model, x)
    aware.choose(aware.precision()._replace(weight_bits=8))
    exported = Exported(mylib.convert_qat(aware), x, tmp_path, False)
    assert exported.running["MatMulInteger"] == 1 and distance(exported(x), model(x)) < 0.01


def test_a_detection_transform_that_traces_another_path_exports(tmp_path):
    pytest.importorskip("torchvision")
    from torchvision.models.detection.transform import GeneralizedRCNNTransform

    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.transform = GeneralizedRCNNTransform(32, 32, [0.5] * 3, [0.2] * 3)
            self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3))

        def forward(self, image):
            return self.body(self.transform([image])[0].tensors)

    small = mylib.quantize(Detector(), [x := torch.rand(3, 32, 32)])
    exported = Exported(small, x, tmp_path, False)
    assert exported.running["QLinearConv"] == 2 and distance(exported(x), small(x)) < 0.01


def test_pretrained_resnet18_is_as_close_to_float_as_the_runtime_s_own_quantizer(tmp_path):
    timm = pytest.importorskip("timm")
    from onnxruntime import InferenceSession, quantization

    from examples import samples

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    batches, x = samples.crops(samples.SEEN, 12).split(6), samples.crops(samples.UNSEEN, 8)
    small = mylib.convert_qat(
        mylib.calibrate(mylib.prepare_qat(model, x[:1]), batches, max_error=math.inf)
    )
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
