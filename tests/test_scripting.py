"""What scripted before a module of mylib was swapped in still does. The rest is refused by name."""

import copy
import io

import pytest
import torch
from torch import nn

import mylib
from tests.lstm.common import EVERYTHING, loud_feature
from tests.releases import outputs_of, tensors_of


def scripted(module):
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(copy.deepcopy(module)), saved)
    return torch.jit.load(io.BytesIO(saved.getvalue()))


def int8(kind, **options):
    source, x = loud_feature(kind, 8, 6, **options)
    return mylib.quantize_rnn(source, [x if kind is nn.LSTM else x[0]])


def swapped():
    return mylib.swap_activations(nn.Sequential(nn.Linear(8, 8), nn.SiLU(True)), "output")


MODULES = {
    "in place": (swapped, [(3, 8)]),
    "sampler": (lambda: mylib.SpatialCorrelationSampler(patch_size=(1, 3)), [(1, 2, 3, 4)] * 2),
    "quantizer": (mylib.FakeQuantize, [(3, 8)]),
    "learnable": (lambda: mylib.FakeQuantize(3, axis=1, num_channels=8, learnable=True), [(3, 8)]),
    "int8": (lambda: int8(nn.LSTM), [(3, 2, 8)]),
    "int8 unbatched": (lambda: int8(nn.LSTM, batch_first=True), [(3, 8)]),
    "int8 stack": (lambda: int8(nn.LSTM, batch_first=True, **EVERYTHING), [(3, 2, 8)]),
    "int8 cell": (lambda: int8(nn.LSTMCell, bias=False), [(3, 8)]),
    "int8 cell unbatched": (lambda: int8(nn.LSTMCell), [(8,)]),
}


@pytest.mark.parametrize("name", MODULES)
def test_modules_script(name):
    make, shapes = MODULES[name]
    module = make()
    twin = scripted(module)
    for training in (False, True, True, False):
        inputs = [*map(torch.randn, shapes)]
        expected = module.train(training)(*inputs)
        torch.testing.assert_close(twin.train(training)(*inputs), expected)
    if "int8" in name:
        state = expected if "cell" in name else expected[1]
        torch.testing.assert_close(twin(*inputs, state), module(*inputs, state))


def test_a_scripted_int8_stack_drops_out_in_training():
    twin, x = scripted(int8(nn.LSTM, num_layers=2, dropout=1.0)), torch.randn(3, 2, 8)
    assert twin.train()(x)[0].equal(twin(-x)[0]) and not twin.eval()(x)[0].equal(twin(-x)[0])


def test_the_original_of_a_scripted_int8_model_is_still_one():
    model, x = nn.Sequential(int8(nn.LSTM)), torch.randn(3, 2, 8)
    expected, report = tensors_of(model(x)), model[0].report()
    torch.testing.assert_close(outputs_of(torch.jit.script(model), [x]), expected)
    torch.testing.assert_close(outputs_of(model, [x]), expected)
    assert isinstance(model[0], mylib.QuantizedLSTM) and model[0].report() == report


@pytest.mark.slow
def test_raft_scripts_with_mylibs_block():
    models = pytest.importorskip("torchvision.models.optical_flow")
    stock, ours = models.raft_small(), models.raft_small(corr_block=mylib.CorrBlock(radius=3))
    ours.load_state_dict(stock.state_dict())
    arguments = *torch.randn(2, 1, 3, 128, 128), 2
    ours.eval()(*arguments)
    actual = torch.jit.script(ours)(*arguments)
    torch.testing.assert_close(actual, stock.eval()(*arguments), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [n for n in mylib.__all__ if n.endswith(("_fwd", "_bwd"))])
def test_the_formulas_script(name):
    function, arguments = getattr(mylib, name), torch.randn(1 + name.endswith("_bwd"), 9)
    torch.testing.assert_close(torch.jit.script(function)(*arguments), function(*arguments))


class CallsAFunction(nn.Module):
    def forward(self, x):
        return mylib.fake_quantize(x, 0.1, 0, -8, 7)


def masked():
    layer = nn.Linear(2, 2)
    mylib.mask_layer(layer)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: mylib.StraightThroughEstimator(torch.round),
        lambda: mylib.LSTM.from_float(nn.LSTM(2, 2)),
        masked,
        CallsAFunction,
        lambda: mylib.swish_me,
        lambda: mylib.clamp_ste,
        lambda: mylib.spatial_correlation_sample,
        lambda: mylib.stereo_cost_volume,
    ],
)
def test_the_rest_gets_one_sentence(make):
    with pytest.raises(TypeError, match=r"^torch.jit.script cannot take [^\n]*torch.export[^\n]*$"):
        torch.jit.script(make())
