"""Frames: one native call, weights read in place, and the bits of the whole sequence."""

import copy
import gc
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, prune

import mylib
from mylib._core import operator
from mylib.lstm._interop import torch_lstm
from tests.helpers import assert_agree, assert_same_bits
from tests.lstm.common import EVERYTHING, arguments, flat, in_precisions, pair, parts, sqnr

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
MIXES = [("int8",), ("float16", "int8", "float32"), ("int8", "float16"), ("float32", "float16")]


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_streams_as_one_call(module, x, chunk=1):
    state, outputs = None, []
    for frames in x.split(chunk):
        y, state = module(frames, state)
        outputs.append(y)
    with torch.enable_grad():  # This goes layer by layer, through the operators.
        whole = flat(module(x.clone().requires_grad_()))
    assert_same_bits([torch.cat(outputs), *parts(state)], [each.detach() for each in whole])
    assert_same_bits(flat(module(x)), [each.detach() for each in whole])


@pytest.mark.parametrize("mix", MIXES, ids="-".join)
@pytest.mark.parametrize(("kind", "options"), [(nn.LSTM, {"proj_size": 21}), (nn.GRU, {})])
def test_a_stream_has_the_bits_of_one_call(device, kind, options, mix):
    source = kind(70, 37, 2, device=device, **options)
    module, x = in_precisions(source, *mix), torch.randn(7, 2, 70, device=device)
    x[3], x[4] = x[3].relu() + 3, -x[4].abs()  # Codes far from zero, of either sign.
    assert_streams_as_one_call(module, x)
    assert_streams_as_one_call(module, x[:, :1], 3)
    assert sqnr(module(x)[0], source(x)[0]) > (30 if "int8" in mix else 60)


@settings(max_examples=40)
@given(
    st.sampled_from([nn.LSTM, nn.GRU]),
    st.tuples(st.integers(1, 200), st.integers(1, 150), st.integers(1, 3)),
    st.sampled_from(MIXES),
    st.integers(1, 5),
    st.integers(1, 4),
)
def test_any_stream_has_the_bits_of_one_call(kind, sizes, mix, batch, chunk):
    module = in_precisions(kind(*sizes, bias=batch != 2), *mix)
    assert_streams_as_one_call(module, torch.randn(8, batch, sizes[0]), chunk)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_threads_share_a_large_frame(kind, set_threads):
    module, x = in_precisions(kind(500, 450), "int8", "float16"), torch.randn(6, 1, 500)
    set_threads(1)
    expected = module(x)
    set_threads(3)
    assert_streams_as_one_call(module, x)
    assert_same_bits(flat(module(x)), flat(expected))


def test_a_weight_of_minus_128_is_exact_too(device):
    module = mylib.quantize_rnn(nn.LSTM(70, 5, device=device), qconfig=mylib.QConfig(0))
    module.weight_ih_l0.data[:, ::2] = -128
    assert_streams_as_one_call(module, torch.randn(6, 1, 70, device=device))


@pytest.mark.parametrize("form", ["plain", "batch_first", "unbatched"])
@pytest.mark.parametrize("with_state", [False, True])
@pytest.mark.parametrize("options", [{"num_layers": 3, "bias": False}, EVERYTHING], ids=str)
def test_every_form_of_call(device, options, with_state, form):
    theirs, ours = pair(6, 19, batch_first=form == "batch_first", device=device, **options)
    leaves, call = arguments(theirs, form, with_state, device=device)
    assert_agree(flat(ours(*call(*leaves))), flat(theirs(*call(*leaves))))


MODULES = {
    "LSTM": lambda: mylib.LSTM(6, 9, 3),
    "GRU": lambda: mylib.GRU(6, 9, 3),
    "LSTMCell": lambda: mylib.LSTMCell(6, 9),
    "GRUCell": lambda: mylib.GRUCell(6, 9),
}


@pytest.fixture(params=[(name, int8) for name in MODULES for int8 in (False, True)], ids=str)
def module(request):
    name, int8 = request.param
    return (
        mylib.quantize_rnn(MODULES[name](), qconfig=mylib.QConfig(0)) if int8 else MODULES[name]()
    )


def frame(module):
    """A frame, and the state that it leaves."""
    x = torch.randn(1, 1, 6)
    return (x[0], module(x[0])) if "Cell" in type(module).__name__ else (x, module(x)[1])


def test_a_frame_is_one_native_call(module, monkeypatch):
    (x, state), calls = frame(module), []
    kernels = operator.eager_kernels("lstm", x)
    for name in ("lstm_stack", "lstm_forward"):
        real = getattr(kernels, name)
        monkeypatch.setattr(kernels, name, lambda *a, f=real, n=name: calls.append(n) or f(*a))
    module(x, state), module(input=x, hx=state), module(x)
    with torch.inference_mode():
        module(x, state)
    assert calls == ["lstm_stack"] * 4


@pytest.mark.parametrize("edit", ["in place", "new data", "new tensor"])
def test_the_next_frame_sees_any_edit(module, edit):
    given = frame(module)
    for name, tensor in module.state_dict(keep_vars=True).items():
        if name in ("format_version", "calibration_power"):
            continue
        before = module(*given)
        changed = tensor.data.flip(0)
        if edit == "in place":
            tensor.data.copy_(changed)
        elif edit == "new data":
            tensor.data = changed
        else:
            path, _, leaf = name.rpartition(".")
            new = nn.Parameter(changed) if isinstance(tensor, nn.Parameter) else changed
            setattr(module.get_submodule(path), leaf, new)
        after = module(*given)
        torch.testing.assert_close(after, copy.deepcopy(module)(*given), rtol=0, atol=0)
        assert not torch.equal(after[0], before[0]), name


def doubled(block, inputs, output):
    return 2 * output


class DoubledSigmoid(nn.Sigmoid):
    def forward(self, x):
        return 2 * x.sigmoid()


CHANGES = {
    "hook": lambda cell: cell.forget_gate.register_forward_hook(doubled),
    "observer": lambda cell: setattr(cell.ogate_cy, "activation_post_process", nn.ReLU()),
    "block": lambda cell: setattr(cell, "cell_gate", nn.ReLU()),
    "class": lambda cell: setattr(cell.input_gate, "__class__", DoubledSigmoid),
    "forward": lambda cell: setattr(cell.output_gate, "forward", torch.tanh),
    "bias": lambda cell: setattr(cell.igates, "bias", nn.Parameter(torch.ones(36))),
    "pruning": lambda cell: prune.l1_unstructured(cell.igates, "weight", 0.5),
    "parametrization": lambda cell: parametrizations.orthogonal(cell.igates),
    "start": lambda cell: setattr(cell, "initialize_hidden", lambda *_: (torch.ones(1, 9),) * 2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("layers", [0, 2])
def test_the_next_frame_sees_any_change_to_the_blocks(layers, change):
    module = mylib.LSTM(6, 9, layers, bias=False) if layers else mylib.LSTMCell(6, 9, bias=False)
    x, state = frame(module)
    given = (x,) if change == "start" else (x, state)
    before = module(*given)
    CHANGES[change](module.layers[1].layer_fw.cell if layers else module)
    with mylib.backend("reference"):
        expected = module(*given)
    assert not torch.allclose(expected[0], before[0])
    torch.testing.assert_close(module(*given), expected)


def test_a_global_hook_is_seen():
    module, seen = mylib.LSTM(6, 9), []
    given = frame(module)
    with nn.modules.module.register_module_forward_hook(lambda block, *_: seen.append(block)):
        module(*given)
    assert nn.Tanh in map(type, seen)


def test_a_frame_takes_strided_tensors_and_leaves_them_alone(module):
    x, state = frame(module)
    expected, before = module(x, state), copy.deepcopy((x, state))
    strided = [torch.stack([t, t], -1)[..., 0] for t in (x, *parts(state))]
    given = strided[1] if torch.is_tensor(state) else strided[1:]
    torch.testing.assert_close(module(strided[0], given), expected)
    torch.testing.assert_close((x, state), before, rtol=0, atol=0)


def test_a_module_that_has_streamed_is_freed():
    module = mylib.LSTM(6, 9)
    frame(module)
    alive = [weakref.ref(each) for each in (module, module.weight_ih_l0)]
    del module
    gc.collect()
    assert [each() for each in alive] == [None, None]


@pytest.mark.parametrize("autocast", [False, True])
def test_bfloat16_goes_to_torch_where_the_processor_multiplies_it(autocast, monkeypatch):
    theirs, ours = pair(6, 9, 2, bidirectional=True)
    x, calls, lstm = torch.randn(5, 3, 6), [], torch.lstm
    expected = theirs(x)[0]
    ours, x = (ours, x) if autocast else (ours.bfloat16(), x.bfloat16())
    monkeypatch.setattr(torch, "lstm", lambda *args: calls.append(args) or lstm(*args))
    for has_instructions, backend, count in (
        (False, "auto", 0),
        (True, "native", 0),
        (True, "auto", 2),
    ):
        monkeypatch.setattr(torch_lstm, "_multiplies_bfloat16", lambda has=has_instructions: has)
        with mylib.backend(backend), torch.autocast("cpu", enabled=autocast), torch.enable_grad():
            y = ours(x)[0]
            grad = torch.autograd.grad(y.sum(), ours.weight_hh_l0)[0]
        assert len(calls) == count and y.dtype == torch.bfloat16
        assert sqnr(y, expected) > 30 and grad.any()
