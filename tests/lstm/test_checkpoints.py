"""The int8 checkpoint format."""

import copy
import io

import pytest
import torch
from torch import nn

import mylib
from tests.helpers import assert_same_bits, in_int8
from tests.lstm.common import Tagger, loud_feature, raised


@pytest.mark.parametrize("assign", [False, True])
def test_any_precisions_load_into_a_fresh_model(assign):
    source, x = loud_feature(num_layers=2, bidirectional=True)
    models = [in_int8(Tagger(source), data) for data in ([x], None)]
    assert raised(models[0].lstm)
    fresh = in_int8(Tagger(nn.LSTM(8, 32, 2, bidirectional=True)))
    for model in models:
        file = io.BytesIO()
        torch.save(model.state_dict(), file)
        fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
        assert_same_bits(fresh(x), model(x))
        assert fresh.lstm.report() == model.lstm.report()


def test_version_1_keeps_its_meaning():
    checkpoint = {
        "format_version": torch.tensor([1]),
        "weight_ih_l0": torch.tensor([[127], [0], [-50], [100]], dtype=torch.int8),
        "scale_ih_l0": torch.tensor([0.01, 1.0, 0.02, 0.005]),
        "weight_hh_l0": torch.tensor([[0.1], [0.2], [0.3], [0.4]]),
        "scale_hh_l0": torch.ones(4),
        "bias_sum_l0": torch.tensor([0.0, 1.0, 0.5, -0.5]),
        "calibration_power": torch.tensor([1.0, 0.001]),
    }
    module, expected = mylib.QuantizedLSTM(1, 1), nn.LSTM(1, 1)
    assert list(module.state_dict()) == list(checkpoint)
    module.load_state_dict(checkpoint)
    values = [torch.tensor([[1.27], [0], [-1], [0.5]]), checkpoint["weight_hh_l0"]]
    values += [checkpoint["bias_sum_l0"], torch.zeros(4)]
    expected.load_state_dict(dict(zip(expected.state_dict(), values, strict=True)))
    x = torch.randn(5, 1)
    torch.testing.assert_close(module(x)[0], expected(x)[0])
    precisions = {"weight_ih_l0": "int8", "weight_hh_l0": "float32"}
    assert module.report() == {"precisions": precisions, "sqnr": pytest.approx(30)}


@pytest.mark.parametrize(
    ("name", "damage", "text"),
    [
        ("format_version", lambda t: t + 1, "format_version is 3.*Upgrade"),
        ("format_version", lambda t: t - 2, "format_version is damaged"),
        ("format_version", lambda t: "1", "format_version is damaged"),
        ("format_version", None, "not an int8 checkpoint"),
        ("scale_hh_l1", None, "lacks scale_hh_l1"),
        ("weight_hr_l1", lambda t: torch.ones(1), "has no weight_hr_l1"),
        ("weight_hh_l1", lambda t: t[1:], r"weight_hh_l1 must have shape \(128, 32\)"),
        ("weight_hh_l1", lambda t: t.short(), "weight_hh_l1 must be torch.int8 or"),
        ("weight_hh_l1", lambda t: t.float(), "weight_hh_l1.*cast"),
        ("weight_hh_l1", lambda t: t.tolist(), "weight_hh_l1.*list"),
        ("weight_hh_l1", lambda t: t.fill_(-128), "-128"),
        ("weight_ih_l0", lambda t: t / 0, "weight_ih_l0 holds NaN"),
        ("scale_hh_l1", lambda t: -t, "scale_hh_l1.*not positive"),
        ("scale_hh_l1", lambda t: t * (t > t.min()), "scale_hh_l1.*not positive"),
        ("scale_hh_l1", lambda t: t * 0, "weight_hh_l1 was saved in float16"),
        ("scale_hh_l1", lambda t: t.half(), "scale_hh_l1 must be torch.float32"),
        ("bias_sum_l1", lambda t: t * torch.nan, "bias_sum_l1 holds NaN"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_damaged_checkpoint_changes_nothing(name, damage, text, strict):
    source, x = loud_feature(num_layers=2)
    checkpoint = mylib.quantize_rnn(source, [x]).state_dict()
    value = checkpoint.pop(name, None)
    if damage:
        checkpoint[name] = damage(value)
    module = in_int8(nn.LSTM(8, 32, 2))
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(RuntimeError, match=text):
        module.load_state_dict(checkpoint, strict=strict)
    assert_same_bits(list(module.state_dict().values()), list(before.values()))


def test_a_checkpoint_without_the_lstm_follows_strict():
    model = in_int8(Tagger(nn.LSTM(2, 3)))
    head = {key: value for key, value in model.state_dict().items() if key.startswith("head")}
    assert "lstm.weight_ih_l0" in model.load_state_dict(head, strict=False).missing_keys
    with pytest.raises(RuntimeError, match="Missing"):
        model.load_state_dict(head)


def test_the_constructor_takes_a_reports_precisions():
    source, x = loud_feature(num_layers=2)
    report = mylib.quantize_rnn(source, [x]).report()
    for given in (report, report["precisions"]):
        assert raised(mylib.QuantizedLSTM(8, 32, 2, precisions=given)) == {"weight_ih_l0"}
    with pytest.raises(ValueError, match="names weight_ih_l1, weight_hh_l1, which"):
        mylib.QuantizedLSTM(8, 32, precisions=report)
    with pytest.raises(ValueError, match="got 'int4' for weight_ih"):
        mylib.QuantizedLSTMCell(8, 32, precisions={"weight_ih": "int4"})


def test_a_cast_matrix_is_refused_when_compiled_or_saved_again():
    source, x = loud_feature()
    module = mylib.QuantizedLSTM(8, 32)
    for name, tensor in mylib.quantize_rnn(source, [x]).state_dict().items():
        module.get_buffer(name).copy_(tensor)
    for call in (
        module.report,
        lambda: torch.compile(module, fullgraph=True, backend="aot_eager")(x),
        lambda: mylib.QuantizedLSTM(8, 32).load_state_dict(module.state_dict()),
    ):
        with pytest.raises(RuntimeError, match="cast to int8"):
            call()
