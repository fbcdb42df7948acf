"""Fused norms and save_memory, before and after mylib's other changes to a whole model."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

import mylib
from tests.activations.steps import Wired, chain, images, kept, operators_of, step
from tests.activations.test_save_memory import assert_same_step, saving
from tests.helpers import assert_agree, assert_same_bits


class Residual(nn.Module):
    """Its sum is in its own code, where `prepare_qat` catches it with a function mode."""

    def __init__(self):
        super().__init__()
        self.stem = chain()[:3]
        self.inner = nn.Sequential(nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU())
        self.last = nn.Sequential(nn.Conv2d(8, 4, 1), nn.BatchNorm2d(4))

    def forward(self, x):
        x = self.stem(x)
        return self.last(torch.cat([functional.relu(x + self.inner(x)), x]))


def lean(model, x):
    return mylib.save_memory(mylib.fuse_norm_activations(copy.deepcopy(model), x))


@pytest.mark.parametrize("saves_first", [False, True])
def test_quantization_aware_training_keeps_its_bits(saves_first):
    model, x = Residual(), images()
    aware = mylib.prepare_qat(model, x)
    twin = mylib.prepare_qat(saving(model), x) if saves_first else saving(aware)
    twin = pickle.loads(pickle.dumps(twin))
    for _ in range(3):
        assert_same_bits(step(twin, x), step(aware, x))
    assert kept(twin, x) < 0.7 * kept(aware, x)


def test_a_fused_model_is_quantized_as_the_plain_one_is(capsys):
    model, x = Residual().eval(), images()
    outputs, summaries = [], []
    for each in (model, lean(model, x)):
        aware = mylib.prepare_qat(each, x)
        summaries.append(capsys.readouterr().out)
        mylib.calibrate(aware, [x]), capsys.readouterr()
        outputs.append(mylib.convert_qat(aware)(x))
    assert summaries[0] == summaries[1] and "norms to fold: 3" in summaries[0]
    assert type(outputs[1]) is torch.Tensor
    # A value that differs in its last bit may round to the next of 256 levels.
    assert (outputs[1] - outputs[0]).norm() < 0.01 * outputs[0].norm()


@pytest.mark.slow
def test_pruning_and_onnx_export(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, x = chain(32), images()
    twin = lean(model, x)
    for each in (model, twin):
        mylib.prune(each, x, 0.5, importance="l2")
    assert twin[1].num_features < 32
    assert_agree(step(twin, x), step(model, x), 10)
    for dynamo in (False, True):
        path = tmp_path / f"{dynamo}.onnx"
        torch.onnx.export(twin.eval(), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
        (output,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
        assert_agree(torch.from_numpy(output), model.eval()(x), 10)
    # Last, since each model's own dropout then moves its running statistics.
    assert kept(twin.train(), x) < 0.6 * kept(model.train(), x)


class Rounding(TorchFunctionMode):
    """Changes what calls return, as a tool that imitates a narrow format does."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result.bfloat16().float() if func in (functional.batch_norm, torch.tanh) else result


def test_a_function_mode_around_the_model_still_changes_its_calls():
    model, x = Wired(lambda self, x: torch.tanh(self.norm(x).relu())), images()
    twin = lean(model, x)
    with Rounding():
        assert_same_bits(step(twin, x), step(model, x))


def test_a_default_device_around_or_inside_the_model_changes_nothing():
    def wiring(self, x):
        with torch.device("cpu"):
            return self.norm(x).relu()

    model, x = mylib.fuse_norm_activations(Wired(wiring), images()), images()
    with torch.device("cpu"):
        twin = assert_same_step(model, x)
        assert operators_of(lambda: twin(x))["mylib_cpu::normalize"] == 1
    assert not torch.overrides.has_torch_function((x,))


def test_under_autocast_each_kind_of_batch_norm_is_checked_for_itself():
    def gradient(saves):
        torch.manual_seed(0)
        norms = [nn.BatchNorm2d(16, affine=False, track_running_stats=bool(n)) for n in range(2)]
        blocks = [each for norm in norms for each in (nn.Conv2d(16, 16, 1), norm, nn.ReLU())]
        model = nn.Sequential(*blocks, nn.Conv2d(16, 4, 1))
        model[3].bias.data.fill_(8.0)
        with torch.autocast("cpu"):
            y = mylib.save_memory(model, saves)(torch.randn(4, 16, 16, 16))
        (y * torch.randn(y.shape)).sum().backward()
        return model[0].weight.grad

    assert torch.equal(gradient(False), gradient(True))
