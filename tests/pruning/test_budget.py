"""A share for each module, and a target of multiply-adds."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import mylib
from tests.pruning.models import Net, conv, fingerprint, image, mlp
from tests.pruning.transformer_models import text_inputs, text_model

X = torch.ones(2, 8)


def widths(model):
    return [layer.out_features for layer in model.modules() if isinstance(layer, nn.Linear)]


def test_amount_by_module_or_name():
    model = mlp(8, 32, 32, 32, 4)
    mylib.prune(model, X, {model[0]: 0.75, "2": 0.25}, importance="l2")
    assert widths(model) == [8, 32, 24, 4]


def test_the_innermost_entry_counts():
    model = nn.Sequential(mlp(8, 32, 32, 32), nn.Linear(32, 4))
    mylib.prune(model, X, {"0": 0.5, "0.1": 0.75, "0.2": 0}, importance="l2")
    assert widths(model) == [16, 8, 32, 4]


def test_coupled_layers_take_the_smaller_share():
    parts = {"a": nn.Linear(8, 32), "b": nn.Linear(8, 32), "z": nn.Linear(32, 4)}
    model = Net(lambda m, x: m.z(m.a(x) + m.b(x)), **parts)
    mylib.prune(model, X, {"a": 0.75, "b": 0.25}, importance="l2")
    assert widths(model) == [24, 24, 4]


def test_an_entry_that_cuts_nothing_is_reported():
    with pytest.warns(UserWarning, match="'1' makes no channels that can be cut"):
        mylib.prune(mlp(8, 32, 4), X, {"0": 0.5, "1": 0.5}, importance="l2")


def flops(model, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        model(*args, **kwargs)
    return counter.get_total_flops()


@pytest.mark.parametrize("scope", ["layer", "global"])
@pytest.mark.parametrize("macs", [0.2, 0.6, 0.9, 1])
def test_macs_is_met_from_below(macs, scope):
    model, x = nn.Sequential(conv(3, 64), conv(64, 128), conv(128, 96, groups=2)), image()
    model.append(conv(96, 4, 1))
    dense = flops(model, x)
    mylib.prune(model, x, macs=macs, scope=scope, importance="l2")
    assert macs - 0.05 <= flops(model, x) / dense <= macs


@pytest.mark.slow
@pytest.mark.parametrize("embedding", [False, True])
def test_macs_of_a_transformer_include_its_attention(embedding):
    model, x = text_model("bert", attn_implementation="eager"), text_inputs("bert")
    dense = flops(model, **x)
    mylib.prune(model, x, macs=0.6, heads=True, embedding=embedding, round_to=2, importance="l2")
    assert 0.55 <= flops(model, **x) / dense <= 0.6


def test_widths_too_coarse_for_macs_are_reported():
    with pytest.warns(UserWarning, match=r"macs=0.9 leaves 0.5"):
        mylib.prune(mlp(8, 16, 4), X, macs=0.9, importance="l2")


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({}, TypeError, "give amount"),
        ({"amount": 0.5, "macs": 0.5}, ValueError, "one of amount, macs and max_error"),
        ({"macs": 0}, ValueError, "above 0 and at most 1"),
        ({"macs": 60}, ValueError, "above 0 and at most 1"),
        ({"macs": float("nan")}, ValueError, "above 0 and at most 1"),
        ({"macs": "half"}, TypeError, "macs must be a number"),
        ({"macs": 0.1}, ValueError, "out of reach.* 0.25 of the multiply-adds remain"),
        ({"amount": {"9": 0.5}}, ValueError, "'9' is not a module"),
        ({"amount": {0: 0.5}}, TypeError, "modules or their names"),
        ({"amount": {"0": 1}}, ValueError, r"amount\['0'\] must be at least 0 and below 1"),
        ({"amount": {"0": 0.5}, "scope": "global"}, ValueError, "needs one amount"),
        ({"amount": 0.5, "heads": 2}, TypeError, "heads must be True or False"),
    ],
)
def test_a_bad_target_is_named_and_changes_nothing(options, kind, words):
    model = mlp(8, 32, 4)
    before = fingerprint(model)
    with pytest.raises(kind, match=words):
        mylib.prune(model, X, importance="l2", **options)
    assert fingerprint(model) == before
