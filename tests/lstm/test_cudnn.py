"""The route of float layers on a GPU. On the CPU, torch's own operator stands in for cuDNN."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mylib
from mylib.lstm._interop import cudnn
from mylib.lstm._ops import vendor
from tests.helpers import assert_agree
from tests.lstm.common import FORMS, arguments, flat, loss_of, results_and_gradients

DEEP = {"num_layers": 2, "bidirectional": True}
LAYERS = [
    ("LSTM", {}),
    ("LSTM", {"bias": False, "num_layers": 2}),
    ("LSTM", DEEP | {"proj_size": 3}),
    ("GRU", {"bias": False}),
    ("GRU", DEEP),
]
EACH_LAYER = pytest.mark.parametrize(("kind", "options"), LAYERS, ids=str)


class Once(torch.autograd.Function):
    """As cuDNN's node: it takes missing gradients for zeros, and its own have no derivative."""

    @staticmethod
    def forward(ctx, *tensors):
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx, *grads):
        return tuple(Refusal.apply(grad.detach().requires_grad_()) for grad in grads)


class Refusal(torch.autograd.Function):
    forward = staticmethod(lambda ctx, tensor: tensor.clone())


@pytest.fixture
def calls(monkeypatch, real_device):
    """The tensors of each call of torch's operator, under the default backend."""
    found, run = [], vendor.run

    def watched(layout, tensors):
        found.append(tensors)
        return run(layout, tensors if real_device.type == "cuda" else Once.apply(*tensors))

    monkeypatch.setattr(vendor, "run", watched)
    monkeypatch.setattr(cudnn, "serves", lambda x: True)
    with mylib.backend("auto"):
        yield found


def twins(kind, device, dtype=torch.float64, **options):
    """torch's module on the CPU, and mylib's on `device`."""
    theirs = getattr(nn, kind)(2, 5, dtype=dtype, **options)
    ours = getattr(mylib, kind)(2, 5, dtype=dtype, **options)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours.to(device).train()


@EACH_LAYER
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.filterwarnings("error:RNN module weights")
def test_one_call_equals_torchs_module(calls, real_device, kind, options, form, with_state):
    theirs, ours = twins(kind, real_device, batch_first=form == "batch_first", **options)
    leaves, call = arguments(ours, form, with_state, dtype=torch.float64)
    actual = results_and_gradients(ours, [leaf.to(real_device) for leaf in leaves], call)
    assert_agree(actual, results_and_gradients(theirs, leaves, call))
    assert len(calls) == 1


@EACH_LAYER
@pytest.mark.parametrize("form", ["plain", "packed_unsorted"])
def test_double_backward(calls, real_device, kind, options, form):
    def penalty_gradients(module, leaves):
        wanted = [*leaves, *module.parameters()]
        loss = loss_of([each.square() for each in flat(module(*call(*leaves)))])
        grads = torch.autograd.grad(loss, wanted, create_graph=True)
        found = torch.autograd.grad(sum(grad.square().sum() for grad in grads), wanted)
        return [*found[: len(leaves)], torch.cat([g.flatten() for g in found]).sort().values]

    theirs, ours = twins(kind, real_device, **options)
    leaves, call = arguments(ours, form, dtype=torch.float64)
    actual = penalty_gradients(ours, [leaf.to(real_device) for leaf in leaves])
    assert_agree(actual, penalty_gradients(theirs, leaves))
    assert calls


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_dropout_comes_between_calls(calls, real_device, kind):
    theirs, ours = twins(kind, real_device, dropout=1.0, **DEEP)
    leaves, call = arguments(ours, "plain", dtype=torch.float64)
    actual = results_and_gradients(ours, [leaf.to(real_device) for leaf in leaves], call)
    assert_agree(actual, results_and_gradients(theirs, leaves, call))
    assert len(calls) == 2


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_weights_lie_in_one_buffer_with_the_biases_last(calls, real_device, kind):
    twins(kind, real_device, **DEEP)[1](torch.randn(4, 3, 2, device=real_device).double())
    weights = calls[0][-16:]
    place = weights[0].untyped_storage().data_ptr()
    for weight in [w for w in weights if w.dim() == 2] + [w for w in weights if w.dim() == 1]:
        assert weight.data_ptr() == place
        place += weight.nbytes


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_stays_on_the_route(calls, real_device, kind, autocast):
    theirs, ours = twins(kind, real_device, torch.float32)
    x = torch.randn(4, 3, 2)
    with torch.autocast(real_device.type, torch.bfloat16, enabled=autocast):
        y = ours(x.to(real_device)) if autocast else ours.bfloat16()(x.to(real_device).bfloat16())
    assert_agree(y[0], theirs(x)[0].bfloat16(), slack=2)
    assert {tensor.dtype for tensor in calls[0]} == {torch.bfloat16}


@pytest.mark.parametrize("reentrant", [False, True])
def test_frozen_weights_and_checkpoints(calls, real_device, reentrant):
    theirs, ours = twins("GRU", real_device)
    x, found = torch.randn(4, 3, 2, dtype=torch.float64), []
    for module, leaf in ((theirs, x.clone()), (ours, x.to(real_device))):
        module.weight_hh_l0.requires_grad_(False)
        y = checkpoint(
            lambda x, run=module: run(x)[0], leaf.requires_grad_(), use_reentrant=reentrant
        )
        loss_of([y]).backward()
        found.append([leaf.grad, module.weight_ih_l0.grad])
    assert_agree(*found)
    assert [tensor.requires_grad for tensor in calls[-1]] == [True, False, True, False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("form", ["plain", "packed_unsorted"])
def test_compiled_training_stays_on_the_route(calls, real_device, kind, form):
    torch.compiler.reset()
    theirs, ours = twins(kind, real_device, **DEEP)
    ours.compile(backend="aot_eager")
    leaves, call = arguments(ours, form, dtype=torch.float64)
    actual = results_and_gradients(ours, [leaf.to(real_device) for leaf in leaves], call)
    assert_agree(actual, results_and_gradients(theirs, leaves, call))
    assert len(calls) == 1


@pytest.mark.slow
@pytest.mark.parametrize("where", ["fullgraph", "error_on_graph_break", "checkpoint"])
def test_a_graph_that_may_not_break_holds_the_operator(calls, real_device, where):
    torch.compiler.reset()
    (theirs, ours), x = twins("LSTM", real_device), torch.randn(4, 3, 2, dtype=torch.float64)
    graphs = []

    def model(x):
        return (checkpoint(ours, x, use_reentrant=False) if where == "checkpoint" else ours(x))[0]

    def keep(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    whole = torch.compile(model, fullgraph=where == "fullgraph", backend=keep)
    with torch._dynamo.error_on_graph_break(where == "error_on_graph_break"):
        assert_agree(whole(x.to(real_device)), theirs(x)[0])
    assert ["mylib.lstm_layer" in graph for graph in graphs] == [True]


def test_a_hook_or_a_new_weight_is_seen_after_a_call(calls, real_device):
    (theirs, ours), x = twins("LSTM", real_device), torch.randn(4, 3, 2, dtype=torch.float64)
    ours(x.to(real_device))
    cell, seen = ours.layers[0].layer_fw.cell, []
    theirs.weight_ih_l0.data.neg_()
    cell.igates.weight = nn.Parameter(-cell.igates.weight)
    assert_agree(ours(x.to(real_device))[0], theirs(x)[0])
    cell.cell_gate.register_forward_hook(lambda *_: seen.append(1))
    ours(x.to(real_device))
    assert (len(calls), len(seen)) == (2, 4)


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_last_state_may_be_changed_in_place(calls, real_device, kind):
    x = torch.randn(4, 3, 2, dtype=torch.float64, device=real_device)
    y, *state = flat(twins(kind, real_device)[1](x))
    before = y.clone()
    for part in state:
        part.detach_().zero_()
    assert torch.equal(y, before)


def test_another_dtype_is_named(calls, real_device):
    with pytest.raises(TypeError, match="one dtype"):
        twins("LSTM", real_device)[1](torch.randn(4, 3, 2, device=real_device))


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_more_steps_than_cudnn_takes_run_on_the_kernel(calls, real_device, kind, monkeypatch):
    monkeypatch.setattr(vendor, "MOST_STEPS", 6)
    (theirs, ours), x = twins(kind, real_device), torch.randn(7, 1, 2, dtype=torch.float64)
    assert_agree(ours(x.to(real_device))[0], theirs(x)[0])
    assert not calls and ours(x[:6].to(real_device)) and calls


def test_the_output_may_be_changed_in_place(calls, real_device, monkeypatch):
    def saving_its_output(layout, tensors):
        y, *last = run(layout, tensors)
        return y.log1p().expm1(), *last

    run = vendor.run
    monkeypatch.setattr(vendor, "run", saving_its_output)
    (theirs, ours), x = twins("GRU", real_device), torch.randn(7, 1, 2, dtype=torch.float64)
    ours(x.to(real_device))[0].mul_(2).sum().backward()
    (2 * theirs(x)[0]).sum().backward()
    assert_agree(ours.weight_ih_l0.grad, theirs.weight_ih_l0.grad, 100)


def test_weights_that_only_lie_side_by_side_are_no_flat_buffer():
    memory, layout = bytearray(64), vendor.Layout(True, 1, 1, False, ())
    apart = [torch.frombuffer(memory, dtype=torch.float32, count=4, offset=n) for n in (0, 16)]
    assert not vendor._are_flattened(layout, [*map(nn.Parameter, apart)])
    assert vendor._are_flattened(layout, [*map(nn.Parameter, torch.zeros(8).chunk(2))])
