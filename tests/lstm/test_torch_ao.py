"""The flow that torch.ao's users have, for as long as torch ships it."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import mylib
from tests.helpers import assert_agree, assert_same_bits, in_int8
from tests.lstm.common import EVERYTHING, flat, loud_feature, raised, sqnr

quantization = pytest.importorskip("torch.ao.quantization")
quantizable = pytest.importorskip("torch.ao.nn.quantizable")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

X = torch.randn(10, 4, 8, generator=torch.Generator().manual_seed(0))


def quantized(x):
    return torch.quantize_per_tensor(x, 1 / 16, 64, torch.quint8)


@pytest.mark.slow
def test_mylib_s_own_flow_needs_no_torch_ao():
    code = (
        "import sys, torch;"
        "sys.modules.update(dict.fromkeys(n for n in sys.modules if n.startswith('torch.ao')));"
        "import mylib; m = mylib.LSTM.from_float(torch.nn.LSTM(2, 3).eval());"
        "assert not isinstance(m, torch.ao.nn.quantizable.LSTM);"
        "torch.jit.script(mylib.quantize_rnn(m, [torch.ones(1, 2)])); torch.jit.script(m)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("split_gates", [False, True])
def test_the_tree_and_checkpoints_are_torch_ao_s(split_gates):
    theirs = quantizable.LSTM(8, 3, bidirectional=True, split_gates=split_gates)
    ours = mylib.LSTM(8, 3, bidirectional=True, split_gates=split_gates)
    assert list(dict(ours.named_modules())) == list(dict(theirs.named_modules()))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    other = mylib.LSTM(8, 3, bidirectional=True, split_gates=not split_gates)
    for module in (ours, other):
        module.load_state_dict(theirs.state_dict())
        assert_agree(flat(module(X)), flat(theirs(X)))


@pytest.mark.parametrize("split_gates", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.slow
def test_convert_gives_torch_ao_s_own_result(training, split_gates):
    source, results = nn.LSTM(8, 16, 2).train(training), []
    source.qconfig = quantization.default_qat_qconfig if training else quantization.default_qconfig
    for kind in (mylib.LSTM, quantizable.LSTM):
        observed = kind.from_float(copy.deepcopy(source), split_gates=split_gates)
        observed(X)
        results.append(quantization.convert(observed.eval())(quantized(X))[0].dequantize())
    assert_same_bits(*results)
    assert sqnr(results[0], source(X)[0]) > (5 if training else 12)


@pytest.mark.parametrize("packed", [False, True])
def test_convert_with_the_options_that_torch_ao_lacks(packed):
    def given(x):
        return pack_padded_sequence(x, [3, 10, 7, 7], enforce_sorted=False) if packed else x

    source = nn.LSTM(8, 16, **EVERYTHING).eval()
    observed = mylib.LSTM.from_float(source, quantization.default_qconfig)
    x = given(X)
    observed(x)
    static = quantization.convert(observed)
    assert static._recorder is None and observed._recorder.recordings
    result = static(x._replace(data=quantized(x.data)) if packed else quantized(x))
    for actual, expected in zip(flat(result), flat(source(x)), strict=True):
        assert sqnr(actual.dequantize(), expected) > 15


def test_a_quiet_direction_does_not_clip_a_loud_one():
    source = nn.LSTM(8, 16, bidirectional=True).eval()
    source.bias_ih_l0.data[48:] = -3
    observed = mylib.LSTM.from_float(source, quantization.default_qconfig)
    expected = flat(observed(X))
    for actual, wanted in zip(
        flat(quantization.convert(observed)(quantized(X))), expected, strict=True
    ):
        assert sqnr(actual.dequantize(), wanted) > 15


class Stubbed(nn.Module):
    def __init__(self, lstm):
        super().__init__()
        self.quant, self.lstm, self.dequant = (
            quantization.QuantStub(),
            lstm,
            quantization.DeQuantStub(),
        )
        self.qconfig = quantization.default_qconfig

    def forward(self, x):
        return self.dequant(self.lstm(self.quant(x))[0])


@pytest.mark.parametrize("kind", [nn.LSTM, mylib.LSTM, mylib.LSTMCell])
@pytest.mark.parametrize("to_mylib", [False, True])
def test_prepare_and_convert_a_whole_model(kind, to_mylib):
    x = X.flatten(0, 1) if kind is mylib.LSTMCell else X
    model = Stubbed(kind(8, 16)).eval()
    swap = {"float_to_observed_custom_module_class": {nn.LSTM: mylib.LSTM}}
    observed = quantization.prepare(model, prepare_custom_config_dict=swap)
    observed(x)
    classes = {mylib.LSTM: mylib.QuantizedLSTM, mylib.LSTMCell: mylib.QuantizedLSTMCell}
    swap = {"observed_to_quantized_custom_module_class": classes if to_mylib else {}}
    static = quantization.convert(observed, convert_custom_config_dict=swap)
    assert sqnr(static(x), model(x)) > (25 if to_mylib else 15)
    assert not list(static.parameters())


def test_the_argument_wins_and_the_source_is_left_alone():
    source = nn.LSTM(8, 16)
    source.weight_hh_l0.requires_grad_(False)
    source.qconfig, random = quantization.default_qconfig, torch.get_rng_state()
    module = mylib.LSTM.from_float(source, quantization.default_qat_qconfig)
    cell = module.layers[0].layer_fw.cell
    assert isinstance(cell.gates.activation_post_process, quantization.FakeQuantize)
    assert torch.equal(torch.get_rng_state(), random)
    module(X)[0].sum().backward()
    assert cell.igates.weight.grad.any() and cell.hgates.weight.grad is None
    assert source.qconfig is quantization.default_qconfig and source.weight_ih_l0.grad is None


def test_a_cell_follows_its_source_s_qconfig():
    source = nn.LSTMCell(8, 16).eval()
    source.qconfig = quantization.default_qconfig
    observed = mylib.LSTMCell.from_float(source)
    expected = observed(X[1], observed(X[0]))[0]
    static = quantization.convert(observed)
    assert sqnr(static(quantized(X[1]), static(quantized(X[0])))[0].dequantize(), expected) > 15


def test_the_quantized_initial_state():
    cell = mylib.LSTMCell(2, 3)
    cell.initial_cell_state_qparams, cell.cell_state_dtype = (0.25, 7), torch.qint32
    h, c = cell.initialize_hidden(5, is_quantized=True)
    assert (h.dtype, h.q_scale(), h.q_zero_point(), h.shape) == (torch.quint8, 1, 0, (5, 3))
    assert (c.dtype, c.q_scale(), c.q_zero_point()) == (torch.qint32, 0.25, 7)


def test_from_observed_takes_torch_ao_s_flow():
    source, x = loud_feature()
    source.qconfig = quantization.default_qconfig
    ours, theirs = mylib.LSTM.from_float(source), quantizable.LSTM.from_float(source)
    ours(x), theirs(x)
    assert raised(mylib.QuantizedLSTM.from_observed(ours)) == {"weight_ih_l0"}
    expected = in_int8(source)(x)[0]
    aware = mylib.LSTM.from_float(source.train(), quantization.default_qat_qconfig)
    for module in (theirs, aware):
        assert_same_bits(mylib.QuantizedLSTM.from_observed(module)(x)[0], expected)
    assert raised(mylib.quantize_rnn(theirs, [x])) == {"weight_ih_l0"}


@pytest.mark.parametrize("split_gates", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "bias": False}])
@pytest.mark.parametrize("route", ["from_observed", "convert"])
@pytest.mark.slow
def test_the_static_model_traces_and_scripts(route, options, split_gates):
    source = nn.LSTM(8, 16, batch_first=True, **options).eval()
    observed = mylib.LSTM.from_float(source, quantization.default_qconfig, split_gates)
    observed(X)
    assert isinstance(observed, quantizable.LSTM)
    theirs = torch.ao.nn.quantized.LSTM
    static = (theirs.from_observed if route == "from_observed" else quantization.convert)(observed)
    assert type(static) is (theirs if route == "from_observed" else mylib.LSTM)
    for module in (static, torch.jit.trace(static, quantized(X)), torch.jit.script(static)):
        assert sqnr(module(quantized(X))[0].dequantize(), source(X)[0]) > 12


class WithState(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(8, 16)

    def forward(self, x, h, c):
        y, (h, c) = self.lstm(x, (h, c))
        return y, h, c


@pytest.mark.parametrize("to_mylib", [False, True])
def test_the_fx_flow(to_mylib):
    from torch.ao.quantization.fx.custom_config import ConvertCustomConfig, PrepareCustomConfig
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    model, inputs = WithState().eval(), (X, *torch.rand(2, 1, 4, 16))
    mapping = quantization.QConfigMapping().set_global(quantization.default_qconfig)
    swap = PrepareCustomConfig().set_float_to_observed_mapping(nn.LSTM, mylib.LSTM)
    observed = prepare_fx(copy.deepcopy(model), mapping, inputs, swap)
    observed(*inputs)
    kind = mylib.QuantizedLSTM if to_mylib else torch.ao.nn.quantized.LSTM
    static = convert_fx(
        observed, ConvertCustomConfig().set_observed_to_quantized_mapping(mylib.LSTM, kind)
    )
    assert type(static.lstm) is kind
    for actual, expected in zip(static(*inputs), model(*inputs), strict=True):
        assert sqnr(actual, expected) > 15
