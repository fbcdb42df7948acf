"""swap_activations."""

import copy

import pytest
import torch
from torch import nn

import mylib
from tests.helpers import assert_agree, assert_same_bits, saved_bytes, value_and_gradient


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


def test_an_activation_keeps_its_input_where_an_in_place_module_follows():
    head = nn.Sequential(nn.Identity(), nn.Flatten(), nn.Dropout(inplace=True), nn.ReLU(True))
    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), head, nn.Linear(4, 4), nn.Mish())
    mylib.swap_activations(model, "output")
    assert (model[1].save, model[4].save, head[2].inplace) == ("input", "output", True)
    model(torch.randn(3, 4)).sum().backward()


class Relying(nn.Module):
    """Reads tensors that in-place modules have overwritten."""

    def __init__(self, how):
        super().__init__()
        self.stem, self.act, self.relu = nn.Linear(8, 8), nn.SiLU(inplace=True), nn.ReLU(True)
        self.head, self.how = nn.Linear(8, 8), how
        self.relu = self.relu if how == "follower" else nn.Identity()

    def forward(self, x):
        x = self.stem(x)
        if self.how == "view":
            self.act(x[:, ::2])
            return self.head(x)
        if self.how == "transposed":
            self.act(x.T)
            return self.head(x)
        y = self.act(x)
        return self.head(self.relu(y)) + x + y


@pytest.mark.filterwarnings("ignore:swap_activations saves no memory")
@pytest.mark.parametrize("how", ["residual", "view", "transposed", "follower"])
@pytest.mark.parametrize("example", [False, True])
def test_code_that_relies_on_inplace_keeps_its_function(
    real_device, either_backend, how, example, save
):
    model, x = Relying(how).to(real_device), torch.randn(4, 8, device=real_device)
    swapped = mylib.swap_activations(copy.deepcopy(model), save, x if example else None)
    assert type(swapped.act) is mylib.SwishMe
    assert_agree(value_and_gradient(swapped, x), value_and_gradient(model, x), slack=20)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_agree(swapped(x), model(x))


@pytest.mark.slow
def test_an_in_place_site_under_transforms_and_the_pruner():
    model, x = Relying("residual"), torch.randn(4, 8)
    swapped = mylib.swap_activations(copy.deepcopy(model))
    compiled = torch.compile(swapped, fullgraph=True, backend="aot_eager")
    for twin in (compiled, torch.export.export(swapped, (x,)).module(), torch.vmap(swapped)):
        assert_agree(value_and_gradient(twin, x), value_and_gradient(model, x))
    assert torch.autograd.gradgradcheck(swapped.double(), x.double().requires_grad_())
    chain = nn.Sequential(nn.Linear(8, 16), nn.SiLU(True), nn.Linear(16, 2))
    mylib.prune(mylib.swap_activations(chain), x, 0.5, importance="l2")
    assert chain[2].in_features == 8


def test_an_in_place_site_counts_as_a_change_of_its_input():
    act, x = (
        mylib.swap_activations(nn.Sequential(nn.SiLU(True))),
        torch.randn(3, requires_grad=True),
    )
    y = x.exp()
    with torch.no_grad():
        act(y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def mlp(activation):
    return nn.Sequential(nn.Linear(8, 32), activation, nn.Linear(32, 8))


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), act := nn.SiLU(), nn.Linear(8, 8), act)

    def forward(self, x):
        return self.body(x).add_(x)


@pytest.mark.parametrize(
    ("build", "example", "reason"),
    [
        (lambda: mlp(nn.ELU()), False, "swapped nothing.*only ELU"),
        (lambda: mlp(nn.SiLU()).requires_grad_(False), False, "no memory.*frozen"),
        (lambda: mlp(nn.SiLU()).requires_grad_(False), True, "no memory.*bytes.*frozen"),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.SiLU()), True, "no later layer keeps"),
        (Shared, True, "overwritten.*a module of its own"),
    ],
)
def test_saving_nothing_warns_with_the_reason(build, example, reason):
    x = torch.randn(64, 8, requires_grad=True)
    with pytest.warns(UserWarning, match=reason):
        mylib.swap_activations(build(), "output", x if example else None)


@pytest.mark.filterwarnings("error:swap_activations")
@pytest.mark.slow
def test_a_transformer_with_keyword_inputs_saves_memory():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 64, "num_attention_heads": 2}
    model = transformers.LlamaModel(
        transformers.LlamaConfig(num_hidden_layers=1, vocab_size=9, **sizes)
    )
    inputs = {"attention_mask": torch.ones(2, 7), "input_ids": torch.randint(9, (2, 7))}
    swapped = mylib.swap_activations(copy.deepcopy(model), "output", inputs)
    assert_agree(swapped(**inputs)[0], model(**inputs)[0])
    assert saved_bytes(lambda: swapped(**inputs)) < saved_bytes(lambda: model(**inputs))


def test_a_model_that_takes_one_dict_still_gets_it():
    class Batched(Residual):
        def forward(self, batch):
            return super().forward(batch["x"])

    model = mylib.swap_activations(Batched(), "output", {"x": torch.randn(3, 4)})
    assert model.block[2].save == "input"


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


@pytest.mark.slow
def test_every_librarys_gelu_keeps_its_function(save):
    layers, theirs = (
        pytest.importorskip("timm.layers"),
        pytest.importorskip("transformers.activations"),
    )
    gelus = [nn.GELU(), nn.GELU("tanh"), layers.GELU(), layers.GELUTanh()]
    gelus += [
        theirs.ACT2FN[name] for name in ("gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
    ]
    x = torch.linspace(-4, 4, 200)
    for gelu in gelus:
        swapped = mylib.swap_activations(
            nn.Sequential(copy.deepcopy(gelu), nn.Linear(200, 1)), save
        )
        assert type(swapped[0]) in (mylib.GeluMe, mylib.GeluTanhMe)
        # The two forms are 5e-4 apart.
        torch.testing.assert_close(swapped[0](x), gelu(x), rtol=0, atol=2e-6)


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
@pytest.mark.slow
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
@pytest.mark.slow
def test_compiled_real_blocks_save_no_more_than_before(name, blocks):
    model = pytest.importorskip("torchvision.models").get_model(name).features[:blocks]
    x = torch.randn(4, 3, 64, 64)

    def saved(network):
        torch.compiler.reset()
        # Inductor's choice of what to save, without its code generation.
        compiled = torch.compile(network, fullgraph=True, backend="aot_eager_decomp_partition")
        return saved_bytes(lambda: compiled(x))

    assert saved(mylib.swap_activations(copy.deepcopy(model), "output")) <= saved(model)


def test_a_module_with_a_forward_of_its_own_stays():
    patched = nn.SiLU()
    patched.forward = torch.neg
    assert mylib.swap_activations(nn.Sequential(patched, nn.Mish()), "output")[0] is patched


def test_a_module_that_ignores_inplace_still_leaves_its_input_alone():
    layers = pytest.importorskip("timm.layers.activations_me")
    model = mylib.swap_activations(nn.Sequential(layers.SwishMe(inplace=True)), "output")
    x = torch.ones(3)
    assert isinstance(model[0], mylib.SwishMe) and model(x).lt(1).all() and x.eq(1).all()


def test_trial_runs_teach_an_observer_nothing():
    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.Linear(4, 4), mylib.FakeQuantize())
    mylib.swap_activations(model, "output", example_inputs=torch.randn(2, 4))
    assert not any(buffer.any() for buffer in model.buffers())
