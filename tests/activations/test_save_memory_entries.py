"""The ways into a model with save_memory, and what its wrappers do to the model's life."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import mylib
from mylib.activations.memory import saving
from tests.activations.steps import chain, images, kept, step
from tests.helpers import assert_same_bits, saved_bytes


class Task(nn.Module):
    """It has no forward."""

    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"encoder": chain()})
        self.norm, self.act, self.head = nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 1, 1)

    def training_step(self, x):
        return self.parts["encoder"](x).mean()

    def score(self, x):
        return self.head(self.act(self.norm(x)))


ENTRIES = {
    "training_step": lambda task: task.training_step(images()),
    "a method of layers": lambda task: task.score(torch.randn(4, 4, 16, 16)),
    "a part": lambda task: task.parts["encoder"](images()),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_it_saves_however_training_enters(entry):
    def bytes_of(task):
        return saved_bytes(lambda: ENTRIES[entry](task))

    plain, task = Task(), mylib.save_memory(Task())
    for each in (task, copy.deepcopy(task), pickle.loads(pickle.dumps(task))):
        assert bytes_of(each) < 0.6 * bytes_of(plain)
    assert bytes_of(mylib.save_memory(task, enabled=False)) == bytes_of(plain)
    assert [*map(set, map(vars, task.modules()))] == [*map(set, map(vars, plain.modules()))]


class Scan(torch.Tensor):
    pass


def test_a_plain_subclass_saves_as_much_and_keeps_its_class():
    model, x = chain(), images()
    twin = mylib.save_memory(copy.deepcopy(model))
    assert_same_bits(step(twin, x.as_subclass(Scan)), step(model, x.as_subclass(Scan)))
    assert type(twin(x.as_subclass(Scan))) is Scan
    assert kept(twin, x.as_subclass(Scan)) <= 1.05 * kept(twin, x) < 0.6 * kept(model, x)


def test_del_frees_the_weights_at_once_and_a_kept_method_still_works():
    model, x = chain().eval(), images()
    expected, weight = model(x).detach(), weakref.ref(model[0].weight)
    gc.disable()
    try:
        forward = mylib.save_memory(model).forward
        del model
        assert torch.equal(forward(x), expected)
        del forward
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("quantized", [False, True])
def test_a_copy_after_accelerates_mixed_precision_runs_its_own_weights(quantized):
    accelerator = pytest.importorskip("accelerate").Accelerator(mixed_precision="bf16", cpu=True)
    model, x = chain(), images()
    model = mylib.calibrate(mylib.prepare_qat(model, x), [x]) if quantized else model
    model = accelerator.prepare(mylib.save_memory(model)).eval()
    twin, expected = copy.deepcopy(model), model(x)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.mul_(0) if tensor.dim() > 1 else None
    assert torch.equal(twin(x), expected) and not torch.equal(model(x), expected)
    accelerator.state._reset_state(True)


@pytest.mark.parametrize("order", ["backward first", "step first", "by hand"])
def test_under_autocast_an_update_before_a_backward_pass_changes_no_gradient(order):
    def gradient(saves):
        torch.manual_seed(0)
        critic = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64))
        x, weights = torch.randn(64, 64, requires_grad=True), [*critic.parameters()]
        with torch.autocast("cpu"):
            score, other = (mylib.save_memory(critic, saves)(x).float().mean() for _ in range(2))
        (other if order == "step first" else score).backward(retain_graph=True)
        if order == "by hand":
            weights[0].data += 1
        else:
            torch.optim.Adam(weights, 0.1).step()
        return torch.autograd.grad(score, x)

    assert_same_bits(gradient(True), gradient(False))


def test_calls_on_another_stream_keep_their_tensors(monkeypatch):
    class Stream:
        device = "cuda:0"

    streams, model, x = [Stream()], nn.Sequential(chain(), nn.Conv2d(4, 3, 1), chain()), images()
    monkeypatch.setattr(saving, "_current_stream", lambda: streams[-1])
    plain, on_one = kept(model, x), kept(mylib.save_memory(model), x)
    model[2].register_forward_pre_hook(lambda *_: streams.append(Stream()))
    assert kept(model, x) == pytest.approx((plain + on_one) / 2, rel=0.05)
