"""fuse_norm_activations."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import mylib
from tests.activations.steps import Wired, chain, images, kept, operators_of, step
from tests.helpers import assert_agree, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error:fuse_norm_activations")
QUIET = pytest.mark.filterwarnings("ignore:fuse_norm_activations")


def fused(model, x=None):
    return mylib.fuse_norm_activations(copy.deepcopy(model), images() if x is None else x)


def kinds(model):
    return [m.mylib_activation for m in model.modules() if hasattr(m, "mylib_activation")]


def assert_same_step(changed, model, x=None, slack=10):
    x = images() if x is None else x
    assert_agree(step(changed, x), step(model, x), slack)


def ignoring_the_result(self, x):
    y = self.norm(x)
    y.relu_()
    return y


class Casting(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


def after(activation, norm=None):
    return lambda: Wired(
        lambda self, x: self.act(self.norm(x)), copy.deepcopy(norm), act=activation
    )


PAIRS = {
    "function": (lambda: Wired(lambda self, x: functional.mish(self.norm(x))), "mish"),
    "method in place": (lambda: Wired(ignoring_the_result), "relu"),
    "shared": (
        lambda: Wired(lambda self, x: self.act(self.act(self.norm(x)) - x), act=nn.ReLU(True)),
        "relu",
    ),
    "relu6": (after(nn.ReLU6(True)), "relu6"),
    "hardswish": (after(nn.Hardswish(True)), "hard_swish"),
    "hardsigmoid": (after(nn.Hardsigmoid()), "hard_sigmoid"),
    "tanh": (after(nn.GELU("tanh"), nn.GroupNorm(4, 8)), "gelu_tanh"),
    "casts": (after(nn.SiLU(), Casting(4, 8)), "swish"),
    "bare": (after(nn.GELU(), nn.BatchNorm2d(8, affine=False, track_running_stats=False)), "gelu"),
    "ours": (after(mylib.HardMishMe()), "hard_mish"),
    "ours from the output": (after(mylib.SwishMe(save="output")), "swish"),
    "ours in place": (lambda: mylib.swap_activations(after(nn.SiLU(True))()), "swish"),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_pair_becomes_one_kernel(name):
    model = PAIRS[name][0]()
    twin = fused(model)
    assert kinds(twin) == [PAIRS[name][1]]
    calls = operators_of(lambda: copy.deepcopy(twin)(images()))
    assert calls["mylib_cpu::normalize"] == 1
    assert not {"aten::batch_norm", "aten::group_norm", "mylib_cpu::activate"} & set(calls)
    for training in (True, True, False):
        assert_same_step(twin.train(training), model.train(training))
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_agree(twin(x := images()), model(x), 10)


def test_a_chain_trains_alike_on_any_kernels(device):
    model, x = chain().to(device), images().to(device)
    twin = fused(model, x)
    assert kinds(twin) == ["swish", "gelu", "relu"]
    assert_same_step(twin, model, x)
    assert kept(twin, x) < 0.8 * kept(model, x)


def test_modules_state_and_pickles_stay():
    model, x = chain(), images()
    modules, state, seed = (
        [*model.modules()],
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
    )
    types = [*map(type, modules)]
    for _ in range(2):
        assert mylib.fuse_norm_activations(model, {"input": x}) is model
    assert [*model.modules()] == modules and [*map(type, modules)] == types
    assert list(model.state_dict()) == list(state) and len(model[1]._forward_pre_hooks) == 1
    assert_same_bits([*model.state_dict().values(), torch.get_rng_state()], [*state.values(), seed])
    twin = pickle.loads(pickle.dumps(model))
    assert operators_of(lambda: twin(x))["mylib_cpu::normalize"] == 3


@pytest.mark.parametrize("hooked", [0, 1])
def test_hooks_see_what_they_saw(hooked):
    def seen_by_hooks(model):
        seen, module = [], model[1 + hooked]
        module.register_forward_hook(lambda _, inputs, output: seen.extend([inputs[0], output]))
        module.register_full_backward_hook(lambda _, *grads: seen.extend(g[0] for g in grads))
        return (*step(model, x), *seen)

    model, x = chain(), images()
    model[2].inplace = False
    assert_agree(seen_by_hooks(fused(model)), seen_by_hooks(model), 10)


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


def scripted_sine(x):
    return x.sin()


DETOURS = {
    "another activation": lambda y: functional.gelu(y),
    "a second reader": lambda y: functional.silu(y) + y,
    "an earlier reader": lambda y: y.mean() + functional.silu(y),
    "twice": lambda y: functional.silu(y).add_(1) * functional.silu(y),
    "in a list": lambda y: torch.stack([y, y]).sum(0),
    "overwritten": lambda y: (y.mul_(2), functional.silu(y))[1],
    "a Function": lambda y: Doubling.apply(y) + functional.silu(y),
    "TorchScript": lambda y: torch.jit.script(scripted_sine)(y),
    "checkpoint": lambda y: checkpoint(functional.silu, y, use_reentrant=False),
    "reentrant": lambda y: checkpoint(functional.silu, y, use_reentrant=True),
    "no_grad": lambda y: torch.no_grad()(functional.silu)(y) * y,
}


@pytest.mark.parametrize("detour", DETOURS)
@pytest.mark.parametrize("saving", [False, True])
@pytest.mark.filterwarnings("ignore:save_memory")
def test_a_path_that_the_example_did_not_take_is_still_right(detour, saving):
    model = Wired(lambda self, x: functional.silu(self.norm(x)))
    twin = mylib.save_memory(fused(model), saving)
    model.wiring = twin.wiring = lambda self, x: DETOURS[detour](self.norm(x))
    assert_same_step(twin, model)


@pytest.mark.parametrize(
    "wiring",
    [
        lambda self, x: [y := self.norm(x), x.add_(1), y * 2][-1],
        lambda self, x: [y := self.norm(x), functional.silu(y, True), Doubling.apply(y)][-1],
    ],
)
def test_the_detours_that_cannot_be_followed_raise(wiring):
    twin = fused(Wired(lambda self, x: functional.silu(self.norm(x))))
    twin.wiring = wiring
    with pytest.raises(RuntimeError, match="fused norm has been modified"):
        twin(images())


def test_it_says_what_it_left():
    shared = Wired(lambda self, x: (y := self.norm(x)).relu() + y)
    others = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.SyncBatchNorm(4), nn.ReLU()
    model = nn.Sequential(shared, *others, nn.BatchNorm2d(4), nn.ReLU()).eval()
    model[6].register_forward_hook(lambda *_: None)
    shared.spare = nn.GroupNorm(1, 1)
    with pytest.warns(UserWarning, match="fused 0 of 5") as caught:
        twin = fused(model)
    assert str(caught[0].message).splitlines()[1:] == [
        "  left '0.norm': something other than one activation reads the norm's output",
        "  left '0.spare': the example did not take its input straight to torch's norm function",
        "  left '2': leaky_relu has no fused form",
        "  left '4': SyncBatchNorm has no fused form",
        "  left '6': a hook reads the norm's output",
    ]
    assert_same_step(twin, model)


def test_a_failure_leaves_the_model_as_it_was():
    model = chain()
    with pytest.raises(RuntimeError, match="channels"):
        mylib.fuse_norm_activations(model, torch.ones(2, 5, 8, 8))
    with pytest.raises(TypeError, match="example_inputs"):
        mylib.fuse_norm_activations(model, None)
    assert not kinds(model) and not model[1]._forward_pre_hooks
    with pytest.raises(ValueError, match="more than 1 value"):
        fused(model)(torch.ones(1, 3, 1, 1))


def test_without_kernels_torchs_own_norms_run():
    model, x = chain(), images()
    with mylib.backend("reference"):
        assert_same_bits(step(fused(model), x), step(model, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    model, x = chain(), images().requires_grad_()
    for each in (twin := fused(model), model):
        torch.manual_seed(0)
        checkpoint(each, x, use_reentrant=reentrant).square().sum().backward()
    assert_agree(twin[0].weight.grad, model[0].weight.grad, 10)


def test_autocast_and_double_backward():
    model, x = chain(), images().requires_grad_()
    twin = fused(model)

    def penalised(loss):
        torch.autograd.grad(loss, x, create_graph=True)[0].square().sum().backward()

    assert_agree(step(twin, x, finish=penalised), step(model, x, finish=penalised), 50)
    with torch.autocast("cpu"):
        assert_agree(twin.eval()(x), model.eval()(x), 2)


@pytest.mark.slow
def test_graphs_and_the_pruner_see_torchs_own_operators():
    model, x, saved = chain(32).eval(), images(), io.BytesIO()
    twin = fused(model)
    torch.jit.save(torch.jit.script(twin), saved)
    program = torch.export.export(twin, (x,))
    assert "mylib" not in program.graph_module.code
    compiled = torch.compile(twin, fullgraph=True, backend="eager")
    graphs = torch.jit.load(io.BytesIO(saved.getvalue())), program.module(), compiled
    for graph in (*graphs, torch.jit.trace(twin, x), torch.fx.symbolic_trace(twin)):
        assert_agree(graph(x), model(x))
    assert_agree(torch.vmap(twin)(x[None])[0], model(x))
    for each in (mylib.swap_activations(twin), model):
        mylib.prune(each, x, 0.5, importance="l2")
    assert twin[1].num_features < 32
    assert_same_step(twin.train(), model.train())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "name", "pairs"),
    [
        ("torchvision", "resnet18", 9),
        ("torchvision", "mobilenet_v3_small", 23),
        ("timm", "test_efficientnet", 9),
        ("timm", "test_efficientnet_gn", 9),
    ],
)
def test_published_models(library, name, pairs):
    package = pytest.importorskip(library)
    model = (package.create_model if library == "timm" else package.models.get_model)(name).double()
    x = torch.randn(3, 3, 64, 64, dtype=torch.float64)
    twin = fused(model, x)
    assert sum(kind != "none" for kind in kinds(twin)) == pairs
    actual, expected = (
        torch.cat([t.flatten() for t in step(each, x)[:-1]]) for each in (twin, model)
    )
    assert_agree(actual, expected, 1e3)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.act, self.conv = nn.Conv2d(3, 8, 1), nn.SiLU(), nn.Conv2d(8, 8, 1)
        self.inner, self.keeps = nn.Sequential(nn.BatchNorm2d(8)), False

    def forward(self, x):
        x = self.stem(x)
        y = self.inner(x)
        if self.keeps:
            self.features = y
        y = self.conv(self.act(y))
        return x + y if torch.is_grad_enabled() else x.add_(y)


WATCHERS = {
    "the block": lambda m, keep: m.inner.register_forward_hook(lambda _, x, y: keep(y)),
    "the activation": lambda m, keep: m.act.register_forward_hook(lambda _, x, y: keep(x[0])),
    "before it": lambda m, keep: m.act.register_forward_pre_hook(lambda _, x: keep(x[0])),
    "before the norm": lambda m, keep: m.inner[0].register_forward_pre_hook(lambda _, x: keep(*x)),
    "everywhere": lambda m, keep: nn.modules.module.register_module_forward_hook(
        lambda module, x, y: keep(y) if module is m.inner else None
    ),
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_hook_gets_a_real_tensor_with_its_own_values_and_gradient(watcher):
    def observed(model):
        seen = []
        with WATCHERS[watcher](model, seen.append):
            with torch.inference_mode():
                model(x)
            score = model(x).square().sum()
        assert [type(each) for each in seen] == [torch.Tensor] * 2
        return *seen, *torch.autograd.grad(score, seen[1])

    model, x = Block().eval(), images()
    twin = pickle.loads(pickle.dumps(fused(model)))
    assert_agree(observed(twin), observed(model), 10)
    assert "aten::silu" not in operators_of(lambda: twin(x))  # Fused again without the hook.


def test_an_output_that_the_model_keeps_is_real_or_raises():
    model, x = Block().eval(), images()
    late = fused(model)
    model.keeps = late.keeps = True
    with pytest.warns(UserWarning, match="something other than one activation"):
        early = fused(model)
    assert not hasattr(early, "features")
    with torch.inference_mode():
        model(x), early(x), late(x)
        assert_agree(early.features, model.features, 10)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            late.features + 1
    late(x)
    with pytest.raises(RuntimeError, match="no gradient"):
        late.features.retain_grad()


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_checkpoint_runs_again_on_the_backend_of_its_forward_pass(elsewhere):
    model, x = chain(), images()
    twin = fused(model)
    for each in (twin, model):
        torch.manual_seed(0)
        with mylib.backend("reference"):
            loss = checkpoint(each, x, use_reentrant=False).sum()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(loss.backward).result() if elsewhere else loss.backward()
    assert_same_bits(twin[0].weight.grad, model[0].weight.grad)
