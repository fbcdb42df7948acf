"""save_memory beside in-place edits, hooks, checkpoints, threads, ranks and graphs."""

import copy
import gc
import inspect
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import mylib
from tests.activations.steps import Wired, chain, images, kept, step
from tests.activations.test_save_memory import assert_same_step, saving
from tests.helpers import assert_agree, assert_same_bits
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:save_memory saves nothing")


def quietly(edit):
    return torch.no_grad()(edit)


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.add_(1)

    backward = staticmethod(lambda ctx, grad: grad)


EDITS = {
    "plainly": lambda t: t.mul_(2),
    "no_grad": quietly(lambda t: t.mul_(2)),
    "a view": quietly(lambda t: t[..., 1].zero_()),
    "an index": quietly(lambda t: t.__setitem__(0, 3)),
    "detached": lambda t: t.detach().add_(1),
    "out": quietly(lambda t: torch.add(t, 1, out=t)),
    "foreach": quietly(lambda t: torch._foreach_add_([t], 1)),
    "a Function": Overwriting.apply,
    "data": lambda t: t.data.mul_(2),
    "numpy": lambda t: t.detach().numpy().fill(1),
}


@pytest.mark.parametrize(
    ("edit", "target"),
    [
        (edit, target)
        for edit in EDITS
        for target in ("input", "normed", "activated", "bias")
        if target != "bias" or edit not in ("plainly", "a Function")
    ],
)
@pytest.mark.parametrize("late", [False, True])
def test_an_edit_gives_the_plain_models_gradient_or_its_error(edit, target, late):
    def wiring(self, x):
        def at(name, tensor):
            if name == target:
                later.append(tensor) if late else EDITS[edit](tensor)
            return tensor

        later = []
        y = at("normed", self.norm(x))
        at("input", x), at("bias", self.norm.bias)
        y = self.mix(at("activated", functional.gelu(y)))
        for tensor in later:
            EDITS[edit](tensor)
        return y

    model, x = Wired(wiring, mix=nn.Conv2d(8, 8, 1)), images()
    twin = saving(model)
    try:
        expected = step(model, x)
    except RuntimeError:
        # Where torch refuses, a recipe may still have the value from before the edit.
        try:
            actual = step(twin, x)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
        else:
            assert late
            model.wiring = lambda self, x: self.mix(functional.gelu(self.norm(x)))
            assert_same_bits(actual[:7], step(model, x)[:7])
    else:
        assert_same_bits(step(twin, x), expected)


def test_new_data_reaches_later_layers_and_not_earlier_ones():
    def wiring(self, x, swaps_input):
        y = self.norm(x).sigmoid()
        y.data = y.round()
        if swaps_input:
            x.data = torch.ones_like(x)
        return y

    model, x = Wired(lambda *args: wiring(*args, False)), images()
    twin = saving(model)
    twin.wiring = lambda *args: wiring(*args, True)
    assert_same_bits(step(twin, x), step(model, x))


@pytest.mark.parametrize("hooks", [torch.enable_grad, torch.autograd.graph.save_on_cpu])
def test_an_edit_between_forward_and_backward_raises(hooks):
    model, x = saving(chain()[1:]), torch.randn(4, 8, 12, 12)
    with hooks():
        loss = model(x).sum()
    x[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_outer_hooks_get_what_is_kept_and_may_change_its_layout():
    model, x = chain().to(memory_format=torch.channels_last), images()
    expected, twin = step(copy.deepcopy(model), x), saving(model)

    def pack(tensor):
        return tensor if isinstance(tensor, nn.Parameter) else tensor.detach().contiguous().clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        assert_agree(step(twin, x), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
def test_checkpoints_inside_and_outside(reentrant, fuse):
    def wiring(self, x):
        return checkpoint(self.inner, self.norm(x).relu(), use_reentrant=reentrant).relu()

    model, x = Wired(wiring, inner=chain()[3:]), images().requires_grad_()
    assert_same_step(mylib.fuse_norm_activations(model, x) if fuse else model, x)
    outer = Wired(wiring, inner=model.inner)
    twin = copy.deepcopy(outer)
    mylib.save_memory(twin.inner)
    assert_same_bits(step(twin, x), step(outer, x))


@pytest.mark.parametrize("checkpointed", [False, True])
def test_mylibs_other_families(checkpointed):
    def wiring(self, x):
        def inner(y):
            volume = mylib.spatial_correlation_sample(y, self.quantizer(y)).flatten(1, 2)
            volume = volume + self.gru(y[0])[0]
            return self.lstm(y.flatten(0, 1))[0].view(y.shape) + self.cell(y[0, 0])[0] + volume

        y = self.norm(x).relu()
        return checkpoint(inner, y, use_reentrant=False) if checkpointed else inner(y)

    parts = {"lstm": mylib.LSTM(12, 12), "cell": mylib.LSTMCell(12, 12), "gru": mylib.GRU(12, 12)}
    assert_same_step(Wired(wiring, quantizer=mylib.FakeQuantize(), **parts), images())


def test_a_model_that_differentiates_inside_its_forward():
    def wiring(self, x):
        y = functional.silu(self.norm(x))
        (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return slope + y * torch.func.grad(lambda z: z.sin().sum())(x.detach())

    assert_same_step(Wired(wiring), images())


def test_threads_share_a_model():
    model, batches = chain().eval(), [images() for _ in range(8)]
    twin = saving(model)

    def gradient(model, x):
        return torch.autograd.grad(model(x).square().sum(), model[0].weight)[0]

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(gradient, [twin] * 8, batches))
        assert_same_bits(actual, list(pool.map(gradient, [model] * 8, batches)))


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt, "backward"])
@pytest.mark.parametrize("fuse", [False, True])
def test_nothing_leaks(ending, fuse):
    memory = []

    def wiring(self, x):
        y = functional.dropout(functional.silu(self.norm(x))).relu()
        memory.append(weakref.ref(x.untyped_storage()))
        if armed and isinstance(ending, type):
            raise ending
        return y

    armed = False
    model = Wired(wiring)
    model = mylib.fuse_norm_activations(model, images()) if fuse else model
    step(mylib.save_memory(model), images())
    armed = True
    gc.collect()
    gc.disable()
    try:
        try:
            output = model(images())
            output.sum().backward() if ending == "backward" else (output := None)
        except (ValueError, KeyboardInterrupt):
            pass
        assert memory[-1]() is None
    finally:
        gc.enable()
    assert not torch.overrides.has_torch_function((torch.ones(1),))
    assert not torch._C._len_torch_dispatch_stack()
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def test_the_memory_is_really_freed():
    outputs = []
    model = saving(chain())
    model[2].register_forward_hook(
        lambda *args: outputs.append(weakref.ref(args[2].untyped_storage()))
    )
    loss = model(images()).sum()
    assert loss.grad_fn and outputs[0]() is None


def test_it_replaces_nothing_pickles_and_can_be_undone():
    model, x = chain(), images()
    before = kept(model, x), set(vars(model)), inspect.signature(model.forward)
    modules, keys = list(model.modules()), list(model.state_dict())
    assert mylib.save_memory(mylib.save_memory(model)) is model and type(model) is nn.Sequential
    assert (list(model.modules()), list(model.state_dict())) == (modules, keys)
    assert inspect.signature(model.forward) == before[2]
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert kept(twin, x) < before[0] / 2
        step(twin, x)
        assert model[0].weight.grad is None
    replica = model._replicate_for_data_parallel()
    replica._modules["10"] = nn.Identity()
    assert replica(x).shape[1] == 8
    assert mylib.save_memory(model, enabled=False) is model
    assert (kept(model, x), set(vars(model)), inspect.signature(model.forward)) == before
    with pytest.raises(TypeError, match="model must be"):
        mylib.save_memory(model.forward)


def test_saving_nothing_warns_once(recwarn):
    model = mylib.save_memory(nn.Linear(64, 64))
    with torch.no_grad():
        model(torch.ones(64, 64))
    copy.deepcopy(model).requires_grad_(False)(torch.ones(64, 64))
    assert not recwarn
    model(torch.ones(64, 64)), model(torch.ones(64, 64))
    assert ["saves nothing" in str(each.message) for each in recwarn] == [True]


@pytest.mark.slow
def test_it_stands_aside_for_graphs_and_transforms():
    model, x = chain().eval(), images()
    twin = saving(model)
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    assert_agree(step(compiled, x), step(model, x))
    programs = [torch.export.export(twin, (x,), strict=strict).module() for strict in (False, True)]
    for graph in (*programs, torch.jit.trace(twin, x), torch.jit.script(twin)):
        assert_agree(graph(x), model(x))
    assert_same_bits(*(torch.func.grad(lambda x, m=m: m(x).sum())(x) for m in (twin, model)))


@pytest.mark.slow
def test_a_compiled_part_inside():
    model = Wired(lambda self, x: self.inner(self.norm(x).relu()).relu(), inner=chain()[3:6])
    twin, x = saving(model), images()
    for each in (model, twin):
        each.inner = torch.compile(each.inner, fullgraph=True, backend="aot_eager")
    assert_same_bits(step(twin, x), step(model, x))


def _reducing(self, x):
    y = functional.silu(self.norm(x))
    if distributed.is_initialized():
        distributed.all_reduce(y.detach())
    return y


def _on_a_rank(rank):
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
        for part in (*model.children(), model):
            fully_shard(part, mesh=mesh)
        return model

    def gradients(model):
        torch.manual_seed(rank)
        for autocast in (False, True):
            with torch.autocast("cpu", enabled=autocast):
                output = model(images())
            output.square().sum().backward()
        return [getattr(p.grad, "to_local", p.grad.clone)() for p in model.parameters()]

    torch.manual_seed(0)
    # Each part ends in a recipe that the next one reads, after the part's weights have been freed.
    plain = nn.Sequential(chain()[:3], chain()[3:7], chain()[7:])
    for model in (plain, mylib.fuse_norm_activations(copy.deepcopy(plain), images())):
        for wrap in (nn.parallel.DistributedDataParallel, sharded):
            expected = gradients(wrap(copy.deepcopy(model)))
            for twin in (wrap(saving(model)), mylib.save_memory(wrap(copy.deepcopy(model)))):
                assert_same_bits(gradients(twin), expected)
    model = Wired(_reducing)
    assert_same_bits(gradients(saving(model)), gradients(model))


@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_ranks(tmp_path):
    on_two_ranks(_on_a_rank, tmp_path)
