"""swap_activations."""

import copy

import pytest
import torch
from torch import nn

import mylib
from tests.helpers import assert_agree, assert_same_bits, saved_bytes


class Residual(nn.Module):
    def __init__(self, only_in_training=False):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.SiLU(), nn.Dropout(0.0))
        self.last = nn.Mish()
        self.only_in_training = only_in_training

    def forward(self, x):
        result = self.block(x)
        if self.training or not self.only_in_training:
            result += x
        return self.last(result)


def test_types_hooks_modes_and_sharing_carry_over():
    class Subclass(nn.SiLU):
        pass

    shared, calls = nn.SiLU(inplace=True).eval(), []
    shared.register_forward_hook(lambda module, *_: calls.append(module))
    model = nn.Sequential(shared, nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), Subclass(), shared)
    assert mylib.swap_activations(model, "output") is model
    kinds = [mylib.SwishMe, mylib.MishMe, mylib.HardSwishMe, mylib.HardSigmoidMe, Subclass]
    assert [type(module) for module in model] == [*kinds, mylib.SwishMe]
    model(torch.ones(2))
    assert calls == [model[0], model[5]] and model[0] is model[5] and not model[0].training
    assert mylib.swap_activations(model, "input")[1].save == "input"


def test_an_in_place_follower_is_turned_off():
    head = nn.Sequential(nn.Identity(), nn.Flatten(), nn.Dropout(inplace=True), nn.ReLU(True))
    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), head, nn.Linear(4, 4), nn.ReLU(True))
    assert mylib.swap_activations(copy.deepcopy(model))[2][2].inplace
    mylib.swap_activations(model, "output")
    assert (head[2].inplace, head[3].inplace, model[4].inplace) == (False, False, True)
    model(torch.randn(3, 4)).sum().backward()


@pytest.mark.parametrize("only_in_training", [False, True])
def test_example_inputs_find_overwritten_outputs_and_change_nothing(only_in_training):
    model, x = Residual(only_in_training).train(not only_in_training), torch.randn(3, 4)
    state, seed = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    mylib.swap_activations(model, "output", x)
    assert (model.block[2].save, model.last.save) == ("input", "output")
    assert {module.training for module in model.modules()} == {not only_in_training}
    assert_same_bits([*model.state_dict().values(), torch.get_rng_state()], [*state.values(), seed])
    model.train()(x).sum().backward()


def test_a_batch_of_one_serves_a_model_in_training_mode():
    assert mylib.swap_activations(Residual(), "output", torch.randn(1, 4)).block[2].save == "input"


def test_a_failure_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.SiLU(), nn.ReLU(True), nn.Linear(4, 4))
    with pytest.raises(RuntimeError, match="shapes"):
        mylib.swap_activations(model, "output", torch.ones(1, 5))
    with pytest.raises(ValueError, match="save must be"):
        mylib.swap_activations(model, "bits")
    assert (type(model[0]), model[1].inplace, model[0]._forward_hooks) == (nn.SiLU, True, {})
    with pytest.raises(ValueError, match="itself a SiLU"):
        mylib.swap_activations(nn.SiLU())


def test_timms_modules():
    layers = pytest.importorskip("timm.layers")
    names = ("Swish", "Mish", "HardSigmoid", "HardSwish", "HardMish")
    theirs = [getattr(layers.activations, name)() for name in names]
    theirs += [getattr(layers.activations_me, f"{name}Me")() for name in names]
    model = mylib.swap_activations(nn.Sequential(*theirs))
    assert [type(module).__name__ for module in model] == [f"{name}Me" for name in names] * 2
    assert all(type(module).__module__.startswith("mylib") for module in model)


@pytest.mark.parametrize(
    ("name", "needs_inputs", "saving"),
    [
        ("efficientnet_b0", False, 0.25),
        ("mobilenet_v3_large", False, 0.12),
        ("efficientnet_v2_s", True, 0.2),
    ],
)
def test_real_models_train_with_less_memory(name, needs_inputs, saving):
    model = pytest.importorskip("torchvision.models").get_model(name)
    x = torch.randn(2, 3, 128, 128)
    swapped = mylib.swap_activations(copy.deepcopy(model), "output", x if needs_inputs else None)
    assert list(swapped.state_dict()) == list(model.state_dict())

    def step(network):
        torch.manual_seed(0)
        outputs = []
        size = saved_bytes(lambda: outputs.append(network(x)))
        outputs[0].square().sum().backward()
        weights = sum(parameter.nbytes for parameter in network.parameters())
        return size - weights, outputs[0], next(network.parameters()).grad

    (before, *expected), (after, *actual) = step(model), step(swapped)
    assert after <= (1 - saving) * before
    assert_agree(actual, expected, slack=1000)


@pytest.mark.parametrize(("name", "blocks"), [("efficientnet_b0", 3), ("mobilenet_v3_small", 6)])
def test_compiled_real_blocks_save_no_more_than_before(name, blocks):
    model = pytest.importorskip("torchvision.models").get_model(name).features[:blocks]
    x = torch.randn(4, 3, 64, 64)

    def saved(network):
        torch.compiler.reset()
        # Inductor's choice of what to save, without its code generation.
        compiled = torch.compile(network, fullgraph=True, backend="aot_eager_decomp_partition")
        return saved_bytes(lambda: compiled(x))

    assert saved(mylib.swap_activations(copy.deepcopy(model), "output")) <= saved(model)
