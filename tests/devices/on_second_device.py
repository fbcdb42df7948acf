"""Every whole-model call and export on the second device. test_second_device.py runs this."""

import collections
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mylib
from tests.devices import second_device
from tests.devices.second_device import GPU

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _without_kernels():
    with mylib.backend("auto"):
        yield


def cnn():
    features = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3)
    head = nn.GroupNorm(4, 16), nn.SiLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(576, 4)
    return nn.Sequential(*features, *head).eval(), torch.randn(8, 3, 16, 16)


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn, self.head = kind(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def rnn(kind=mylib.GRU):
    return Recurrent(kind).eval(), torch.randn(9, 8, 8)


def trained(model, x):
    model.train()(x).square().sum().backward()
    return model.eval()


def through_qat(model, x, **options):
    aware = mylib.calibrate(mylib.prepare_qat(model, x, **options), [x])
    return mylib.convert_qat(trained(aware, x))


def gradually(model, x):
    pruner, optimizer = (
        mylib.ChannelPruner(model, x),
        torch.optim.SGD(model.parameters(), 1e-5, 0.9),
    )
    pruner.step(0.5)
    trained(model, x), optimizer.step(), pruner.shrink(optimizer)
    return trained(model, x)


def in_place(function, *args, **options):
    return lambda model, x: (function(model, x, *args, **options), model)[1]


def refitted(model, x):
    return in_place(mylib.prune, 0.5, calibration=[x, x.flip(0) + 1])(model, x)


# The model, the call, and how far its result may be from that on the CPU.
CALLS = {
    "save_memory": (cnn, lambda model, x: trained(mylib.save_memory(model), x), 1e-4),
    "memory_report": (cnn, lambda model, x: in_place(mylib.memory_report)(model.train(), x), 1e-4),
    "fuse": (cnn, lambda model, x: trained(mylib.fuse_norm_activations(model, x), x), 1e-4),
    "swap": (cnn, lambda model, x: trained(mylib.swap_activations(model, "output", x), x), 1e-4),
    "quantize": (cnn, lambda model, x: mylib.quantize(model, [x]), 0.1),
    "compare": (cnn, lambda model, x: (mylib.compare(model, model, [x]), model)[1], 1e-4),
    "qat": (cnn, through_qat, 0.1),
    "4 bits": (cnn, lambda *a: through_qat(*a, weight_bits=4, activation_bits=4), 0.5),
    "prune": (cnn, in_place(mylib.prune, macs=0.6, round_to=2, importance="l2"), 1e-4),
    "refit": (cnn, refitted, 0.5),
    "gradual": (cnn, gradually, 1e-3),
    "refit a GRU": (rnn, refitted, 0.5),
    "quantize_rnn": (lambda: rnn(mylib.LSTM), lambda m, x: mylib.quantize_rnn(m, [x]), 0.02),
}


@pytest.mark.parametrize("setting", ["plain", "no float64", "the default device"])
@pytest.mark.parametrize("name", CALLS)
def test_a_call_gives_what_it_gives_on_the_cpu(name, setting, monkeypatch):
    build, call, tolerance = CALLS[name]
    model, x = build()
    expected = call(copy.deepcopy(model), x)(x)
    monkeypatch.setitem(second_device.settings, "has_float64", setting != "no float64")
    model, x = model.to(GPU), x.to(GPU)
    with GPU if setting == "the default device" else torch.device("cpu"):
        result = call(model, x)
        actual = result(x)
    assert {t.device for t in (actual, *result.parameters(), *result.buffers())} == {GPU}
    assert (actual.cpu() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize(
    ("build", "call", "node"),
    [
        (cnn, lambda model, x: mylib.quantize(model, [x], max_error=torch.inf), "QuantizeLinear"),
        (rnn, lambda model, x: model, "GRU"),
        (lambda: rnn(nn.LSTM), lambda model, x: mylib.quantize_rnn(model, [x]), "LSTM"),
    ],
)
def test_an_export_holds_the_same_nodes(build, call, node):
    def nodes(model, x):
        graph = torch.onnx.export(model, (x,), verbose=False).model_proto.graph
        return collections.Counter(each.op_type for each in graph.node)

    model, x = build()
    model = call(model, x)
    expected = nodes(model, x)
    assert expected[node] and nodes(model.to(GPU), x.to(GPU))[node] == expected[node]


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantization_aware_step_never_waits_for_the_host(bits):
    model, x = cnn()
    aware = mylib.calibrate(mylib.prepare_qat(model, x, activation_bits=bits), [x], max_error=1e9)
    aware, x = aware.to(GPU).train(), x.to(GPU)
    aware(x)
    second_device.host_transfers.clear()
    aware(x).sum().backward()
    assert not second_device.host_transfers


def test_the_backend_reaches_a_checkpoint_in_autograds_thread():
    def step(x):
        seen.append(mylib._core.backend.current())
        return x.sin()

    seen, x = [], torch.ones(3).to(GPU).requires_grad_()
    with mylib.backend("reference"):
        checkpoint(step, x, use_reentrant=False).sum().backward()
    assert seen == ["reference"] * 2
