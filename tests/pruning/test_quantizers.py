"""Layers whose weights go through FakeQuantize, and models from prepare_qat."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import register_parametrization

import mylib
from tests.pruning.models import (
    Net,
    around,
    assert_same_outputs,
    conv,
    fingerprint,
    image,
    outputs,
    prune_and_check,
    small_cnn,
)
from tests.pruning.transformer_models import text_inputs, text_model

pytestmark = pytest.mark.slow

QUANTIZERS = {
    "observed rows": {"symmetric": True, "axis": 0},
    "observed whole": {},
    "learned rows": {"axis": 0, "learnable": True},
    "dynamic rows": {"symmetric": True, "axis": 0, "observer": "dynamic"},
    "dynamic whole": {"observer": "dynamic"},
    "dynamic groups": {"observer": "dynamic", "group_size": 4},
    "one group a row": {"observer": "dynamic", "group_size": -1},
    "a group longer than a row": {"observer": "dynamic", "group_size": 64},
}


def rows(batch):
    return torch.randn(batch, 8)


def quantized(bits=4, hidden=32, **options):
    model = nn.Sequential(nn.Linear(8, hidden), nn.ReLU(), nn.Linear(hidden, 4))
    for layer in model[::2]:
        register_parametrization(layer, "weight", mylib.FakeQuantize(bits, **options))
    return model


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_quantized_layer_is_cut_with_its_scales(name):
    model = quantized(**QUANTIZERS[name])
    model(rows(2))
    assert prune_and_check(model.eval(), rows).widths["0"] == (32, 16)
    assert model[0].weight.shape == (16, 8) and model[2].weight.shape == (4, 16)
    if name in ("observed rows", "learned rows"):
        assert model[0].parametrizations.weight[0].scale.shape == (16,)


def test_a_quantized_convolution_is_cut():
    model = small_cnn().eval()
    for layer in (model[0], model[3], model[8]):
        quantizer = mylib.FakeQuantize(4, symmetric=True, axis=0, observer="dynamic")
        register_parametrization(layer, "weight", quantizer)
    assert prune_and_check(model, image).widths["3"] == (32, 16)


@pytest.mark.parametrize(("hidden", "kept"), [(32, 16), (34, 18)])
def test_groups_go_whole_and_keep_their_levels(hidden, kept):
    model = quantized(hidden=hidden, observer="dynamic", group_size=4)
    before = model[2].weight.detach().split(4, 1)
    mylib.prune(model, rows(2), 0.5, round_to=1, importance="l2")
    assert model[2].in_features == kept
    for group in model[2].weight.split(4, 1):
        assert any(torch.equal(group, each) for each in before)


def test_stored_ranges_of_groups_keep_a_layer_whole():
    model = quantized(group_size=4).eval()
    with pytest.warns(UserWarning, match="holds a range for each group: prune first"):
        mylib.prune(model, rows(2), 0.5, importance="l2")
    assert model[0].out_features == 32


def test_a_quantizer_that_is_off_still_fits_afterwards():
    model = quantized(axis=0)
    quantizer = model[0].parametrizations.weight[0].disable_fake_quant()
    mylib.prune(model.eval(), rows(2), 0.5, importance="l2")
    assert not quantizer.quantizing
    assert quantizer.enable_fake_quant().scale.shape == (16,) and model(rows(2)).shape == (2, 4)


@pytest.mark.parametrize(("activation", "width"), [(torch.relu, 8), (torch.sigmoid, 16)])
def test_a_dynamic_range_of_activations_must_not_depend_on_the_cut(activation, width):
    quantizer = mylib.FakeQuantize(16, observer="dynamic")
    summary = prune_and_check(around(lambda m, x: m.q(activation(x)), q=quantizer), image)
    assert summary.widths["a"] == (16, width)
    assert width == 8 or "takes one range over all of them" in summary.left_whole["a"]


def called_by_hand():
    def forward(m, x):
        return F.linear(m.a(x).relu(), m.q(m.z.weight), m.z.bias)

    quantizer = mylib.FakeQuantize(axis=0, observer="dynamic")
    return Net(forward, a=nn.Linear(8, 32), z=nn.Linear(32, 4), q=quantizer)


@pytest.mark.parametrize("name", ["observed rows", "dynamic rows", "dynamic groups", "by hand"])
def test_a_quantized_layer_is_refitted(name):
    dense = called_by_hand() if name == "by hand" else quantized(8, **QUANTIZERS[name])
    x, errors = rows(200), []
    for calibration in (None, [rows(500)]):
        model = copy.deepcopy(dense.eval())
        mylib.prune(model, x, 0.5, importance="l2", calibration=calibration)
        errors.append((model(x) - dense(x)).norm())
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("converted", [False, True])
def test_a_model_from_prepare_qat_is_refused(converted):
    model = mylib.prepare_qat(nn.Sequential(conv(3, 16), nn.ReLU(), conv(16, 4)), image())
    model.train()(image())
    model = mylib.convert_qat(model) if converted else model
    before = fingerprint(model)
    with pytest.raises(ValueError, match=r"'0' comes from prepare_qat .* prune first"):
        mylib.prune(model, image(), 0.5, importance="l2")
    assert fingerprint(model) == before


@pytest.mark.parametrize("name", ["cnn", "gpt2"])
def test_a_pruned_model_goes_through_prepare_qat(name):
    model = small_cnn().eval() if name == "cnn" else text_model(name)
    x = image(16) if name == "cnn" else text_inputs(name)["input_ids"]
    before, after = mylib.prune(model, x, 0.5, heads=True, calibration=[x]).summary.parameters
    aware = mylib.prepare_qat(model, x)
    mylib.calibrate(aware, [x])
    assert after < before
    assert_same_outputs(outputs(mylib.convert_qat(aware), x)[:1], outputs(model, x)[:1], 0.2)
