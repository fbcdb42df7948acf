"""Default calls that could silently ruin a recurrent model."""

import pytest
import torch
from torch import nn

import mylib
from tests.lstm.common import sqnr


def with_loud_and_quiet_inputs():
    """As the bands of a mel spectrogram, with weights that training has made up for that."""
    lstm, sizes = nn.LSTM(40, 64).eval(), torch.logspace(-3, 1, 40)
    lstm.weight_ih_l0.data /= sizes
    return lstm, torch.rand(100, 4, 40) * sizes


def test_without_data_the_result_is_accurate_unless_int8_is_asked_for():
    lstm, x = with_loud_and_quiet_inputs()
    assert sqnr(mylib.quantize_rnn(lstm)(x)[0], lstm(x)[0]) > 50
    int8 = mylib.quantize_rnn(lstm, qconfig=mylib.QConfig(0))
    assert set(int8.report()["precisions"].values()) == {"int8"}
    lstm.weight_ih_l0.data[0, 0] = 1e6
    assert mylib.quantize_rnn(lstm).report()["precisions"]["weight_ih_l0"] == "float32"


def test_frames_without_their_states_give_an_accurate_stream():
    lstm, x = with_loud_and_quiet_inputs()
    with pytest.warns(UserWarning, match="with their states"):
        small = mylib.quantize_rnn(lstm, x.split(1))
    assert small.report()["sqnr"] is None and sqnr(small(x)[0], lstm(x)[0]) > 50


def test_frames_without_their_states_get_float32_where_float16_drifts():
    torch.manual_seed(0)
    lstm, sizes = nn.LSTM(40, 64, 3).eval(), torch.logspace(-1.5, 0.5, 40)
    lstm.weight_ih_l0.data /= sizes
    for layer in range(3):
        getattr(lstm, f"weight_hh_l{layer}").data *= 4
        getattr(lstm, f"bias_hh_l{layer}").data[64:128] += 3  # A long memory.
    x = torch.randn(200, 4, 40) * sizes
    with pytest.warns(UserWarning):
        small = mylib.quantize_rnn(lstm, x.split(1))
    assert sqnr(small(x)[0], lstm(x)[0]) > 27


class Normalizing(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.mean, self.state = nn.LSTM(8, 16), 5, None
        self.rnn.register_forward_pre_hook(self.centre, with_kwargs=True)
        self.rnn.register_forward_hook(lambda module, args, y: (-y[0], y[1]))

    def centre(self, module, args, kwargs):
        return (args[0].sub_(self.mean) / 3,), kwargs

    def forward(self, x):
        y, self.state = self.rnn(x)
        return y


def test_hooks_and_kept_states_are_copied_and_the_batches_stay():
    model, x = Normalizing(), 5 + 3 * torch.randn(50, 4, 8)
    expected, given = model(x.clone()), x.clone()
    small = mylib.quantize_rnn(model, [given])
    model.mean = 0
    assert torch.equal(given, x) and sqnr(small(x), expected) > 29


def test_a_new_lstm_with_dropout_drops():
    lstm, x = mylib.LSTM(8, 16, 2, dropout=0.5), torch.randn(9, 4, 8)
    assert not torch.equal(lstm(x)[0], lstm(x)[0])


def test_torchscript_is_named():
    with pytest.raises(TypeError, match="TorchScript"):
        mylib.quantize_rnn(torch.jit.script(nn.LSTM(2, 3)))


def test_a_replaced_forward_and_a_hook_on_a_block_are_refused():
    patched, hooked = nn.LSTM(4, 4), mylib.LSTM(4, 4)
    patched.forward = lambda x: nn.LSTM.forward(patched, 2 * x)
    hooked.layers[0].layer_fw.cell.forget_gate.register_forward_hook(lambda _, x, y: 0 * y)
    for layer, words in ((patched, "forward replaced"), (hooked, "forget_gate.* has a hook")):
        with pytest.raises(TypeError, match=words):
            mylib.quantize_rnn(layer)


class Packing(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.rnn = kind(8, 16, num_layers=2, bidirectional=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths)
        return nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0])[0]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_packed_int8_layer_exports_for_any_lengths(kind, tmp_path):
    model, path = Packing(kind).eval(), tmp_path / "model.onnx"
    example = torch.randn(9, 2, 8), torch.tensor([9, 5])
    small = mylib.quantize_rnn(model, [example])
    torch.onnx.export(small, example, path, input_names=["x", "lengths"], dynamo=False)
    x, lengths = torch.randn(9, 2, 8), torch.tensor([9, 2])
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    (y,) = session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
    assert sqnr(torch.from_numpy(y), model(x, lengths)) > 35
