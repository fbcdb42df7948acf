"""The promises that every call on a user's whole model keeps."""

import copy
import gc
import itertools
import random
import weakref

import numpy
import pytest
import torch
from torch import nn

import mylib

pytestmark = pytest.mark.filterwarnings("ignore")


class Result:
    def __init__(self, scores):
        self.scores = scores


class Spy:
    """Shared by a model's copies. It notes activations, and interrupts a chosen run."""

    def __init__(self):
        self.runs, self.fails_at, self.error, self.activations = 0, None, None, []

    def __deepcopy__(self, memo):
        return self

    def see(self, tensor):
        self.runs += 1
        if self.runs == self.fails_at:
            raise self.error
        if type(tensor) is torch.Tensor:
            self.activations.append(weakref.ref(tensor.untyped_storage()))


class Untidy(nn.Module):
    """It changes its input, draws from every generator, and keeps what it computes."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv1d(3, 16, 1), nn.BatchNorm1d(16), nn.SiLU()
        self.rnn, self.extra, self.head = nn.GRU(16, 16), nn.GRU(16, 16), nn.Linear(16, 4)
        self.spy, self.history, self.calls = Spy(), [], 0
        self.register_buffer("count", torch.zeros(()))
        self.head.register_forward_hook(lambda *_: None)

    def forward(self, x, gain=None):
        random.random(), numpy.random.rand(), torch.rand(1)
        y = self.act(self.norm(self.conv(x.mul_(2))))
        self.spy.see(y)
        if not torch.compiler.is_exporting():
            self.last, self.calls = y, self.calls + 1
            self.history.append(y), self.count.add_(1)
        y = self.extra(self.rnn(y.permute(2, 0, 1))[0])[0][-1]
        return Result(self.head(y if gain is None else y * gain[:, None]))


def prune(model, example, data, **options):
    return mylib.prune(model, example, 0.5, calibration=data, **options)


def step(model, example, data, **options):
    return mylib.ChannelPruner(model, example, **options).step(0.5, calibration=data)


CALLS = {
    "fuse_norm_activations": lambda m, x, data: mylib.fuse_norm_activations(m, x),
    "swap_activations": lambda m, x, data: mylib.swap_activations(m, "output", x),
    "memory_report": lambda m, x, data: mylib.memory_report(m, x),
    "prepare_qat": lambda m, x, data, **options: mylib.prepare_qat(m, x, **options),
    "calibrate": lambda m, x, data: mylib.calibrate(m, data),
    "quantize": lambda m, x, data, **options: mylib.quantize(m, data, **options),
    "quantize_rnn": lambda m, x, data, **options: mylib.quantize_rnn(m, data, **options),
    "compare": lambda m, x, data: mylib.compare(m, m, data),
    "prune": prune,
    "step": step,
}
SLOW = ("prune", "step")
each_call = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CALLS]
)


def setting(name):
    torch.manual_seed(0)
    model, data = Untidy(), [torch.randn(8, 3, 5) for _ in range(2)]
    model = mylib.prepare_qat(model, data[0]) if name == "calibrate" else model
    model.norm.eval()
    model.spy.runs = 0
    return model, data


def process_state():
    generators = random.getstate(), numpy.random.get_state()[1:3], torch.get_rng_state().tolist()
    modes = torch.is_grad_enabled(), torch.overrides.has_torch_function((torch.ones(1),))
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return (
        str(generators[:1]),
        generators[1][0].tolist(),
        generators[1][1],
        generators[2],
        modes,
        hooks,
    )


def habits(model):
    layers = model, model.conv, model.norm, model.rnn, model.head
    modes = [each.training for each in layers]
    kept = model.calls, len(model.history), model.count.item(), hasattr(model, "last")
    return modes, kept, len(model.head._forward_hooks), [p.grad for p in model.parameters()][:1]


def whole_state(model):
    tables = "_forward_hooks", "_forward_pre_hooks"
    modules = [
        (type(m), m.training, [len(getattr(m, table)) for table in tables]) for m in model.modules()
    ]
    return modules, {name: tensor.tolist() for name, tensor in model.state_dict().items()}


@each_call
def test_it_leaves_no_trace_and_keeps_no_activation(name):
    model, data = setting(name)
    before, given = (process_state(), habits(model)), copy.deepcopy(data)
    result = CALLS[name](model, data[0], data)
    assert (process_state(), habits(model)) == before
    assert all(map(torch.equal, data, given))
    gc.collect()
    assert model.spy.activations and not any(each() for each in model.spy.activations)
    del result


@each_call
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interruption_changes_nothing(name, error):
    model, data = setting(name)
    CALLS[name](model, data[0], data)
    total, failures = model.spy.runs, 0
    for run in sorted({1, 2, 3, *numpy.linspace(1, total, 7, dtype=int)} & {*range(total + 1)}):
        model, data = setting(name)
        model.spy.fails_at, model.spy.error = run, error()
        before = process_state(), whole_state(model), habits(model)
        try:
            CALLS[name](model, data[0], data)
        except (error, ValueError, RuntimeError):
            failures += 1
            assert (process_state(), whole_state(model), habits(model)) == before, run
        else:
            assert error is not KeyboardInterrupt, run
    assert failures


FORMS = {
    "tuple": lambda x: (x, torch.ones(len(x))),
    "list": lambda x: [x],
    "dict": lambda x: {"x": x},
}


def outcome(name, form=lambda x: x, kind=list, **options):
    model, data = setting(name)
    result = CALLS[name](model, form(data[0]), kind(map(form, data)), **options)
    result = result if isinstance(result, nn.Module) else model
    return result.eval()(data[1].clone()).scores


@each_call
def test_it_takes_every_form_of_input(name):
    expected = outcome(name)
    for form, kind in zip(FORMS.values(), itertools.cycle([iter, tuple])):
        torch.testing.assert_close(outcome(name, form, kind), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["prepare_qat", "quantize", "quantize_rnn", "prune", "step"])
def test_it_takes_every_form_of_ignore(name):
    path, kind = ("rnn", None) if name == "quantize_rnn" else ("conv", nn.Conv1d)
    expected = outcome(name, ignore=[path])
    assert not torch.equal(expected, outcome(name))
    for form in filter(None, (path, f"{path[:2]}*", kind)):
        torch.testing.assert_close(outcome(name, ignore=form), expected)
    with pytest.raises(ValueError, match="'absent' is not a module of the model"):
        outcome(name, ignore=["absent"])
