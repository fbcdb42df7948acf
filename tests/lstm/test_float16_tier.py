"""Calibration between int8, float16 and float32, and the checkpoints that hold float16."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mylib
from mylib.lstm.int8 import search
from tests.helpers import assert_same_bits
from tests.lstm.common import flat, in_precisions, loud_feature, sqnr

BYTES = {"int8": 1, "float16": 2, "float32": 4}


def matrix_bytes(module):
    return sum(module.get_buffer(name).nbytes for name in module.report()["precisions"])


@pytest.mark.filterwarnings("ignore:.*cannot reach")
@pytest.mark.parametrize("target", [5, 30, 50, 62, 75, 200])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_no_smaller_mix_meets_the_target(kind, target):
    source, x = loud_feature(kind, num_layers=2)
    module, expected = mylib.quantize_rnn(source, [x], mylib.QConfig(target)), source(x)[0]
    assert (
        module.report()["sqnr"] >= target and sqnr(module(x)[0], expected) >= min(target, 100) - 0.1
    )
    for mix in itertools.product(BYTES, repeat=4):
        other = in_precisions(source, *mix)
        assert matrix_bytes(other) >= matrix_bytes(module) or sqnr(other(x)[0], expected) < target


@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.floats(0, 10), st.floats(0, 0.1)), min_size=1, max_size=5
    ),
    st.floats(0, 20),
)
@pytest.mark.parametrize("halves", [False, True])
def test_the_search_is_optimal_where_noise_adds_up(halves, matrices, allowed):
    named = {str(n): each for n, each in enumerate(matrices)}
    tiers = (None, torch.float16, torch.float32)

    def noise(floats):
        return sum((*each[1:], 0)[tiers.index(floats.get(name))] for name, each in named.items())

    def size(floats):
        return sum(each[0] << tiers.index(floats.get(name)) for name, each in named.items())

    mixes = [
        dict(zip(named, mix, strict=True))
        for mix in itertools.product(tiers[:: 2 - halves], repeat=len(named))
    ]
    chosen = search.smallest_mix(
        {name: each[0] for name, each in named.items()}, noise, allowed, halves
    )
    assert noise(chosen) <= allowed
    assert size(chosen) == min(size(mix) for mix in mixes if noise(mix) <= allowed)


def test_weights_outside_float16_s_range_stay_in_float32():
    for factor in (1e7, 1e-7):
        source, x = loud_feature(nn.GRU)
        source.weight_ih_l0.data *= factor
        module = mylib.quantize_rnn(source, [x / factor], mylib.QConfig(35))
        assert module.report()["precisions"]["weight_ih_l0"] == "float32" and math.isfinite(
            module.report()["sqnr"]
        )
        assert sqnr(module(x / factor)[0], source(x / factor)[0]) > 34.9


def test_version_2_keeps_its_meaning():
    checkpoint = {
        "format_version": torch.tensor([2]),
        "weight_ih_l0": torch.tensor([[127], [0], [-50]], dtype=torch.int8),
        "scale_ih_l0": torch.tensor([0.01, 1.0, 0.02]),
        "weight_hh_l0": torch.tensor([[0.125], [0.25], [0.5]], dtype=torch.float16),
        "scale_hh_l0": torch.zeros(3),
        "bias_ih_l0": torch.tensor([0.0, 1.0, 0.5]),
        "bias_hh_l0": torch.tensor([0.3, -1.0, 0.7]),
        "calibration_power": torch.tensor([1.0, 0.001]),
    }
    module, expected = mylib.QuantizedGRU(1, 1), nn.GRU(1, 1)
    assert list(module.state_dict()) == list(checkpoint) and module.format_version == 2
    module.load_state_dict(checkpoint)
    floats = {name: checkpoint[name].float() for name in expected.state_dict()}
    expected.load_state_dict(floats | {"weight_ih_l0": torch.tensor([[1.27], [0], [-1]])})
    x = torch.randn(5, 1)
    torch.testing.assert_close(module.half()(x), expected(x))
    assert module.report()["precisions"] == {"weight_ih_l0": "int8", "weight_hh_l0": "float16"}


@pytest.mark.parametrize(("saved", "built"), list(itertools.product(BYTES, repeat=2)))
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_loader_that_casts_gives_the_saved_model_or_an_error(kind, saved, built):
    model, x = in_precisions(getattr(nn, kind)(8, 32), saved, "int8"), torch.randn(1, 1, 8)
    fresh = getattr(mylib, f"Quantized{kind}")(8, 32, precisions={"weight_ih_l0": built})
    fresh(x)
    for name, tensor in fresh.state_dict().items():
        tensor.copy_(model.state_dict()[name])
    if saved == built or (saved, built) == ("float16", "float32"):
        assert_same_bits(flat(fresh(x)), flat(model(x)))
    else:
        with pytest.raises(RuntimeError, match=f"saved in {saved} and has been cast"):
            fresh(x)
    fresh.load_state_dict(model.state_dict())
    assert_same_bits(flat(fresh(x)), flat(model(x)))
