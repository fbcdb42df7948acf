"""The parametrizations and hooks that mask one layer."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from mylib.pruning import (
    ActivationReconstruction,
    BiasHook,
    PruningParametrization,
    ZeroesParametrization,
    mask_layer,
)
from mylib.pruning.layer_masks import modules


def wire_by_hand(module, prune_bias=True):
    width = getattr(module, "out_channels", len(module.weight))
    is_norm = isinstance(module, nn.BatchNorm2d)
    param = (ZeroesParametrization if is_norm else PruningParametrization)(torch.tensor(width))
    register_parametrization(module, "weight", param, unsafe=True)
    if module.bias is not None:
        module.register_parameter("_bias", nn.Parameter(module.bias.detach()))
        module.bias = None
    if not is_norm:
        module.register_forward_hook(ActivationReconstruction(param))
    module.register_forward_hook(BiasHook(param, prune_bias))
    return param


@pytest.fixture(params=[wire_by_hand, mask_layer])
def wire(request):
    return request.param


def small_linear(wire, pruned=(0,), prune_bias=True):
    layer = nn.Linear(1, 2)
    layer.weight.data, layer.bias.data = torch.tensor([[1.0], [2]]), torch.tensor([10.0, 20])
    param = wire(layer, prune_bias)
    param.pruned_outputs.update(pruned)
    return layer, param


ONES = torch.ones(1, 1)


@pytest.mark.parametrize(
    ("prune_bias", "output", "gradient"), [(True, [0, 22], [0, 1]), (False, [10, 22], [1, 1])]
)
def test_the_bias_trains(wire, prune_bias, output, gradient):
    layer, _ = small_linear(wire, prune_bias=prune_bias)
    result = layer(ONES)
    result.sum().backward()
    assert result.tolist() == [output]
    assert layer._bias.grad.tolist() == gradient
    assert layer.parametrizations.weight.original.grad.tolist() == [[0], [1]]


def test_clearing_the_set_brings_the_bias_back(wire):
    layer, param = small_linear(wire)
    layer(ONES)
    param.pruned_outputs.clear()
    assert layer(ONES).tolist() == [[11, 22]]


def test_a_mask_may_change_between_forward_and_backward(wire):
    layer, param = small_linear(wire)
    result = layer(ONES)
    param.pruned_outputs ^= {0, 1}
    result.sum().backward()
    assert layer._bias.grad.tolist() == [0, 1]


def test_reading_a_batch_norm_weight_keeps_it(wire):
    norm = nn.BatchNorm2d(2)
    wire(norm).pruned_outputs.add(0)
    norm.weight.sum().backward()
    original = norm.parametrizations.weight.original
    assert (norm.weight.tolist(), original.tolist()) == ([0, 1], [1, 1])
    assert original.grad.tolist() == [0, 1]


def test_rows_ascend():
    param = PruningParametrization(9)
    param.pruned_outputs = set(range(9)) - {1, 8}
    assert param(torch.arange(9.0)[:, None]).tolist() == [[1], [8]]
    assert param.original_outputs == set(range(9))


def test_a_linear_uses_its_last_axis(wire):
    layer, _ = small_linear(wire, pruned=())
    assert layer(torch.ones(1, 2, 1)).tolist() == [[[11, 22], [11, 22]]]


def test_the_mask_is_in_the_checkpoint(wire):
    fresh, param = small_linear(wire, pruned=())
    fresh.load_state_dict(small_linear(wire)[0].state_dict())
    assert fresh(ONES).tolist() == [[0, 22]]
    assert param.pruned_outputs == {0}


def test_a_grouped_convolution_keeps_its_groups():
    layer = nn.Conv2d(2, 4, 1, groups=2, bias=False)
    nn.init.ones_(layer.weight)
    mask_layer(layer).pruned_outputs.update({0, 1})
    assert layer(torch.tensor([1.0, 10]).view(1, 2, 1, 1)).flatten().tolist() == [0, 0, 10, 10]


# A layer with six outputs, an input shape and the output's channel axis.
LAYERS = {
    "linear": (lambda: nn.Linear(4, 6), (2, 3, 4), 2),
    "vector": (lambda: nn.Linear(4, 6), (4,), 0),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, bias=False), (2, 4, 5), 1),
    "unbatched": (lambda: nn.Conv2d(4, 6, 3), (4, 8, 8), 0),
    "conv3d": (lambda: nn.Conv3d(4, 6, 1), (2, 4, 2, 3, 2), 1),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 5, 5), 1),
    "depthwise": (lambda: nn.Conv2d(6, 6, 3, groups=6), (2, 6, 5, 5), 1),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3), (2, 4, 5, 5), 1),
    "grouped transposed": (lambda: nn.ConvTranspose1d(4, 6, 3, groups=2), (4, 5), 0),
    "batch norm": (lambda: nn.BatchNorm1d(6), (5, 6), 1),
    "instance norm": (lambda: nn.InstanceNorm1d(6, affine=True), (6, 5), 0),
    "group norm": (lambda: nn.GroupNorm(2, 6), (2, 6, 5), 1),
}


@pytest.mark.parametrize("pruned", [[], [1, 2, 5], list(range(6))], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_a_masked_layer_is_the_dense_one_with_zeroed_channels(name, pruned, real_device):
    build, shape, axis = LAYERS[name]
    dense, x = build().to(real_device).double(), torch.randn(shape, device=real_device).double()
    for parameter in dense.parameters():
        nn.init.normal_(parameter)
    masked = copy.deepcopy(dense)
    mask_layer(masked).pruned_outputs.update(pruned)
    expected = dense(x).index_fill(axis, torch.tensor(pruned, device=real_device).long(), 0)
    actual, grad = masked(x), torch.randn_like(expected)
    torch.testing.assert_close(actual, expected)
    originals = [masked.parametrizations.weight.original, getattr(masked, "_bias", None)]
    torch.testing.assert_close(
        torch.autograd.grad(actual, [each for each in originals if each is not None], grad),
        torch.autograd.grad(expected, list(dense.parameters()), grad),
    )


def test_every_channel_pruned_by_hand():
    layer = nn.Conv2d(3, 4, 1)
    wire_by_hand(layer).pruned_outputs.update(range(4))
    assert torch.equal(layer(torch.randn(2, 3, 5, 5)), torch.zeros(2, 4, 5, 5))


@pytest.mark.parametrize("pruned", [{0}, {0, 1}])
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Conv2d(4, 4, 1, groups=2),
        lambda: nn.Conv2d(4, 4, 1, groups=4),
        lambda: nn.ConvTranspose2d(4, 4, 1),
        lambda: nn.ConvTranspose2d(4, 6, 1),
    ],
)
def test_hand_wiring_that_cannot_be_right_points_to_mask_layer(build, pruned):
    layer = build()
    wire_by_hand(layer).pruned_outputs.update(pruned)
    with pytest.raises(ValueError, match="mask_layer"):
        layer(torch.ones(1, 4, 2, 2))


@pytest.mark.parametrize("pruned", [[1], [0, 1, 2], [0, 1, 2, 3]], ids=str)
def test_channels_last_is_kept(wire, pruned):
    layer = nn.Conv2d(3, 4, 3)
    wire(layer).pruned_outputs.update(pruned)
    output = layer(torch.randn(2, 3, 6, 6).to(memory_format=torch.channels_last))
    assert output.is_contiguous(memory_format=torch.channels_last)


def test_widening_and_bias_are_one_pass(wire, monkeypatch):
    layer, _ = small_linear(wire)
    assert "WidenChannels" in layer(ONES).grad_fn.name()
    seen = []
    monkeypatch.setattr(modules, "widen_channels", lambda *args: seen.append(args) or ONES)
    assert layer(ONES) is ONES
    assert [args[2] is layer._bias for args in seen] == [True]


def test_a_hook_between_the_two_sees_no_bias():
    layer, param = nn.Linear(1, 2, bias=False), PruningParametrization(2)
    nn.init.ones_(layer.weight)
    register_parametrization(layer, "weight", param, unsafe=True)
    layer._bias = nn.Parameter(torch.tensor([10.0, 20]))
    hooks = [ActivationReconstruction(param), lambda m, i, out: out * 2, BiasHook(param, True)]
    for hook in hooks:
        layer.register_forward_hook(hook)
    param.pruned_outputs.add(0)
    assert layer(ONES).tolist() == [[0, 22]]
    assert hooks[0].param is hooks[2].param is param


def test_earlier_hooks_still_see_the_full_output():
    layer, seen = nn.Linear(1, 2), []
    layer.register_forward_hook(lambda module, inputs, output: seen.append(output))
    mask_layer(layer).pruned_outputs.add(0)
    assert torch.equal(layer(ONES), seen[0])


def test_autocast_keeps_the_region_dtype(wire):
    layer, _ = small_linear(wire)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(ONES)
    output.sum().backward()
    assert (output.dtype, output.tolist()) == (torch.bfloat16, [[0, 22]])
    assert layer._bias.grad.tolist() == [0, 1]


@pytest.mark.slow
def test_the_mask_changes_ten_times_under_compile(wire):
    torch.compiler.reset()
    model = nn.Sequential(nn.Conv2d(3, 12, 1), nn.BatchNorm2d(12)).eval()
    param = wire(model[0])
    wire(model[1]).pruned_outputs = param.pruned_outputs
    graphs = []
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    compiled, x = torch.compile(model, fullgraph=True, backend=backend), torch.randn(2, 3, 4, 4)
    for channel in range(10):
        param.pruned_outputs.add(channel)
        torch.testing.assert_close(compiled(x), model(x))
        assert not compiled(x)[:, : channel + 1].any()
    assert len(graphs) == 1


def test_a_masked_layer_exports(wire):
    layer, _ = small_linear(wire)
    assert torch.export.export(layer, (ONES,)).module()(ONES).tolist() == [[0, 22]]


def test_assigning_shares_a_mask_and_copies_a_set():
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))
    mask_layer(model[1]).pruned_outputs = mask_layer(model[0]).pruned_outputs
    for each in (model, copy.deepcopy(model).double().to("meta").to_empty(device="cpu")):
        first, second = (layer.parametrizations.weight[0] for layer in each)
        first.pruned_outputs = plain = {1}
        plain.add(2)
        second.pruned_outputs.add(3)
        assert first.pruned_outputs == second.pruned_outputs == {1, 3}
    with pytest.raises(ValueError, match="between 5 and 4"):
        first.pruned_outputs = ZeroesParametrization(5).pruned_outputs


def test_copies_are_independent(wire):
    layer, param = small_linear(wire)
    twin, restored = copy.deepcopy(layer), pickle.loads(pickle.dumps(param))
    param.pruned_outputs.clear()
    assert twin(ONES).tolist() == [[0, 22]]
    assert restored.pruned_outputs == {0}
    assert "original_outputs=2" in repr(restored)


@pytest.mark.parametrize("indices", [torch.tensor([1, 3]), np.array([1, 3]), [torch.tensor(1), 3]])
def test_indices_of_any_integer_kind(indices):
    param = PruningParametrization(4)
    param.pruned_outputs.update(indices)
    assert param.pruned_outputs == {1, 3}
    assert torch.tensor(3) in param.pruned_outputs


@pytest.mark.parametrize(
    ("indices", "error"),
    [
        ([1, 4], ValueError),
        ([1, -1], IndexError),
        ([1, 2.0], TypeError),
        (torch.tensor([True, False]), TypeError),
        (2, TypeError),
    ],
)
@pytest.mark.parametrize("method", ["update", "__ior__", "__ixor__"])
def test_bad_indices_are_refused_at_once(indices, error, method):
    pruned = PruningParametrization(4).pruned_outputs
    with pytest.raises(error, match="channel"):
        getattr(pruned, method)(indices)
    assert pruned == set()


CHANGES = ["update", "difference_update", "intersection_update", "symmetric_difference_update"]
CHANGES += ["__ior__", "__iand__", "__isub__", "__ixor__"]
QUERIES = ["__or__", "__and__", "__sub__", "__rsub__", "__xor__", "__le__", "__gt__", "__eq__"]
QUERIES += ["union", "difference", "intersection", "issubset", "issuperset", "isdisjoint"]


@given(st.lists(st.tuples(st.sampled_from(CHANGES + QUERIES), st.sets(st.integers(0, 7)))))
def test_pruned_outputs_acts_as_a_set(operations):
    live, plain = PruningParametrization(8).pruned_outputs, set()
    for method, other in operations:
        assert getattr(live, method)(other) == getattr(plain, method)(other)
        assert (list(live), len(live)) == (sorted(plain), len(plain))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: PruningParametrization(2.5), TypeError, "original_outputs"),
        (lambda: ZeroesParametrization(-1), ValueError, "original_outputs"),
        (lambda: ZeroesParametrization(10**12), ValueError, "original_outputs"),
        (lambda: PruningParametrization(3)(torch.ones(2, 2)), ValueError, r"3, but .* \(2, 2\)"),
        (lambda: BiasHook(nn.Identity(), True), TypeError, "parametrization"),
        (lambda: mask_layer(nn.LSTM(2, 2)), TypeError, "got LSTM"),
        (lambda: mask_layer(nn.MultiheadAttention(2, 1).out_proj), TypeError, "out_proj"),
        (lambda: mask_layer(nn.BatchNorm2d(2, affine=False)), ValueError, "no initialised weight"),
        (lambda: mask_layer(nn.LazyLinear(2)), ValueError, "no initialised weight"),
        (lambda: mask_layer(small_linear(mask_layer)[0]), ValueError, "already masked"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_checkpoint_without_a_mask_loads_and_keeps_the_present_one():
    layer = nn.Linear(3, 4)
    wire_by_hand(layer).pruned_outputs.add(1)
    layer.load_state_dict(
        {"_bias": torch.zeros(4), "parametrizations.weight.original": torch.ones(4, 3)}
    )
    assert layer(torch.ones(3)).tolist() == [3, 0, 3, 3]


def test_the_hooks_take_a_users_own_parametrization():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.original_outputs, self.pruned_outputs = {0, 1, 2}, {1}

        def forward(self, weight):
            return weight[sorted(self.original_outputs - self.pruned_outputs)]

    layer, own, x = nn.Linear(2, 3), Own(), torch.randn(4, 2)
    expected = layer(x)
    nn.utils.parametrize.register_parametrization(layer, "weight", own, unsafe=True)
    layer._bias, layer.bias = layer.bias, None
    layer.register_forward_hook(ActivationReconstruction(own))
    layer.register_forward_hook(BiasHook(own, True))
    torch.testing.assert_close(layer(x), expected * torch.tensor([1, 0, 1]))
    own.pruned_outputs = {0, 2}
    torch.testing.assert_close(layer(x), expected * torch.tensor([0, 1, 0]))


def test_an_overridden_bias_hook_replaces_the_fused_one():
    class Doubled(BiasHook):
        def __call__(self, module, input, output):
            return output + 2 * module._bias

    layer, param = nn.Linear(2, 3, bias=False), PruningParametrization(3)
    nn.utils.parametrize.register_parametrization(layer, "weight", param, unsafe=True)
    layer._bias = torch.ones(3)
    layer.register_forward_hook(ActivationReconstruction(param))
    layer.register_forward_hook(Doubled(param, False))
    assert layer(torch.zeros(2)).tolist() == [2, 2, 2]
