"""The module tree, and when its blocks are called."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode

import mylib
from tests.helpers import assert_agree, in_int8
from tests.lstm.common import flat, pair, sqnr, watched

X = torch.randn(4, 3, 2, generator=torch.Generator().manual_seed(0))


def block_names(split_gates):
    cell = mylib.LSTMCell(2, 3, split_gates=split_gates)
    return [(split_gates, n) for n, m in cell.named_modules() if not isinstance(m, nn.ModuleDict)]


def operators(module):
    names = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.append(operator.name())
            return operator(*args, **(kwargs or {}))

    with Watch():
        module(X)
    return names


@pytest.mark.parametrize(("split_gates", "name"), block_names(False) + block_names(True))
def test_a_hook_on_any_block_sees_every_step(split_gates, name):
    theirs, ours = pair(2, 3, split_gates=split_gates)
    seen = []
    block = ours.layers[0].layer_fw.cell.get_submodule(name)
    handle = block.register_forward_hook(lambda *_: seen.append(1))
    assert_agree(flat(ours(X)), flat(theirs(X)))
    assert len(seen) == len(X)
    handle.remove()
    assert operators(ours).count("mylib::lstm_layer") == 1


@pytest.mark.parametrize(
    "register",
    [
        lambda block, hook: block.register_forward_pre_hook(hook),
        lambda block, hook: block.register_full_backward_hook(hook),
        lambda block, hook: block.register_full_backward_pre_hook(hook),
        lambda block, hook: nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_every_kind_of_hook_counts(register):
    module, seen = mylib.LSTM(2, 3), []
    block = module.layers[0].layer_fw.cell.input_gate
    with register(block, lambda called, *_: seen.append(called)):
        module(X)[0].sum().backward()
    assert seen.count(block) == len(X)


def test_a_hook_reaches_a_streaming_cell():
    cell, seen = mylib.LSTMCell(2, 3), []
    state = cell(X[0], cell.initialize_hidden(3))
    cell.ogate_cy.register_forward_hook(lambda block, inputs, output: seen.append(output))
    assert cell(X[1], state)[0] is seen[0]


def test_only_the_watched_direction_is_stepped():
    module = mylib.LSTM(2, 3, 2, bidirectional=True)
    assert operators(module).count("mylib::lstm_layer") == 4
    watched(module.layers[1].layer_bw)
    assert operators(module).count("mylib::lstm_layer") == 3


@pytest.mark.parametrize(
    "change",
    [
        lambda cell: setattr(cell, "output_gate", nn.Threshold(torch.inf, 0)),
        lambda cell: setattr(cell.output_gate, "forward", torch.zeros_like),
        lambda cell: setattr(cell.ogate_cy, "activation_post_process", nn.Threshold(9, 0)),
        lambda cell: cell.output_gate.register_forward_hook(lambda block, x, y: y * 0),
    ],
)
def test_a_replaced_block_is_used(change):
    module = mylib.LSTM(2, 3)
    change(module.layers[0].layer_fw.cell)
    assert not module(X)[0].any()


def test_a_replaced_block_is_not_silently_converted():
    module = mylib.LSTM(2, 3)
    module.layers[0].layer_fw.cell.input_gate = nn.Hardsigmoid()
    for convert in (in_int8, mylib.LSTM.to_float, mylib.LSTM.from_float):
        with pytest.raises(TypeError, match=r"input_gate.*Hardsigmoid"):
            convert(module)


def test_parametrized_weights_stay_fused_and_pruned_ones_stay_right():
    theirs, ours = pair(2, 3)
    cell = ours.layers[0].layer_fw.cell
    for module, name in ((cell.hgates, "weight"), (theirs, "weight_hh_l0")):
        parametrize.register_parametrization(module, name, nn.ReLU())
    assert "mylib::lstm_layer" in operators(ours)
    for module, name in ((cell.igates, "weight"), (theirs, "weight_ih_l0")):
        prune.l1_unstructured(module, name, 0.5)
        getattr(module, f"{name}_orig").data *= 2
    converted = [mylib.LSTM.from_float(theirs), ours.to_float(), ours]
    for module in converted:
        assert_agree(flat(module(X)), flat(theirs(X)))


def test_a_watched_quantization_aware_module_still_rounds():
    source = nn.LSTM(2, 16, proj_size=8)
    aware = mylib.LSTM.from_float(source)
    fused, stepped = aware(X)[0], watched(copy.deepcopy(aware))(X)[0]
    assert sqnr(stepped, fused) > sqnr(source.double()(X.double())[0], fused) + 20


def test_sums_and_products_have_both_methods():
    block = mylib.LSTMCell(2, 3).gates
    assert (block.add(X, X + 1) == X + (X + 1)).all() and (block.mul(X, X) == X * X).all()
