"""`compare`, against errors that are known by construction."""

import math
import types

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mylib
from mylib._model import progress


class Returns(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def forward(self, x, attention_mask=None):
        return self.make(x)


def compared(first, second, batches):
    return mylib.compare(Returns(first), Returns(second), batches)


@given(st.floats(0.001, 1), st.floats(-100, 100), st.integers(1, 40), st.integers(2, 9))
def test_the_error_is_relative_whatever_the_offset_and_the_batches(gain, offset, size, classes):
    x = torch.randn(40, classes, dtype=torch.float64)
    x -= x.mean(1, keepdim=True)
    result = compared(lambda x: x + offset, lambda x: x * (1 + gain) + offset, x.split(size))
    assert result.error == pytest.approx(gain, rel=1e-6) and result.agreement == 1


@pytest.mark.parametrize(
    "wrap",
    [
        lambda y: (y.sum(), y),
        lambda y: {"ids": y.long(), "maps": [y.view(-1, 2, 3, 2)]},
        lambda y: types.SimpleNamespace(y=y, past_key_values=[1 / y]),
        lambda y: y.flatten(),
        lambda y: y.reshape(-1, 1),
        lambda y: y.numpy(),
        lambda y: torch.complex(y, -y),
        lambda y: y.masked_fill(torch.arange(12) == 0, -math.inf),
    ],
)
def test_it_takes_any_outputs(wrap):
    result = compared(wrap, lambda x: wrap(1.1 * x), [torch.randn(500, 12)])
    assert result.error == pytest.approx(0.1, rel=0.1)


def test_agreement_counts_predictions_and_leaves_padding_out():
    x, mask = torch.randn(4, 10, 6), (torch.arange(10) < 5).expand(4, -1)

    def wrong_at(tokens):
        return lambda x: x.index_copy(1, tokens, -x[:, tokens])

    result = compared(torch.clone, wrong_at(torch.arange(5, 10)), [(x, mask)])
    assert (result.error, result.agreement) == (0, 1)
    assert compared(torch.clone, wrong_at(torch.arange(4, 10)), [(x, mask)]).agreement == 0.8
    labels = compared(
        lambda x: x.argmax(2), lambda x: wrong_at(torch.tensor([0]))(x).argmax(2), [x]
    )
    assert labels.agreement == 0.9


def test_logits_may_shift_and_their_likely_classes_count_most():
    x = torch.randn(64, 1000)
    x[:, :2] = 12
    assert compared(lambda x: {"logits": x}, lambda x: {"logits": x + 5}, [x]).error < 1e-3
    shift = torch.arange(1000) == 0
    divergence = nn.functional.kl_div(
        (x + shift).log_softmax(1), x.softmax(1), reduction="batchmean"
    )
    result = compared(lambda x: {"logits": x}, lambda x: {"logits": x + shift}, [x])
    assert result.error == pytest.approx(divergence.sqrt().item(), rel=1e-3)


def test_nan_and_missing_detections_are_errors():
    x = torch.randn(8, 4)
    assert compared(torch.clone, lambda x: x * math.nan, [x]).error == math.inf
    assert compared(torch.clone, lambda x: x[:4], [x]).error > 0.3


def test_it_prints_sizes_and_times_and_changes_nothing(capsys):
    model = nn.Sequential(nn.Linear(500, 500), nn.BatchNorm1d(500), nn.Dropout(), nn.ReLU(True))
    x = torch.randn(8, 500)
    result = mylib.compare(model, nn.ReLU(inplace=True), [kept := x.clone()])
    assert result.sizes == (4 * (500 * 505) + 8, 0) and min(result.times) > 0
    assert capsys.readouterr().out == f"{result}\n"
    assert model.training and model[1].num_batches_tracked == 0 and torch.equal(kept, x)


@pytest.mark.parametrize(
    ("second", "batches", "error", "text"),
    [
        (torch.clone, [], ValueError, "batches is empty"),
        (torch.clone, torch.ones(2), TypeError, "batches must be an iterable"),
        (lambda x: (x, x), [torch.ones(2)], ValueError, "returns 1 tensors, and the other 2"),
        (str, [torch.ones(2)], TypeError, "returns no numbers"),
    ],
)
def test_what_cannot_be_compared_is_named(second, batches, error, text):
    with pytest.raises(error, match=text):
        compared(torch.clone, second, batches)


def test_progress_shows_the_total_and_the_time_left(monkeypatch, capsys):
    clock = iter(range(0, 100, 5))
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    assert list(progress.Progress().over("working", "abcd")) == list("abcd")
    assert "mylib: working, 3 of 4, 10 s left\n" in capsys.readouterr().err


def test_boxes_count_beside_logits_and_hidden_states_do_not():
    def detector(name):
        return lambda x: {"logits": x, "pred_boxes": x, "last_hidden_state": x} | {name: 2 * x}

    x = [torch.randn(50, 40)]
    assert compared(detector("last_hidden_state"), detector("pred_boxes"), x).error > 0.9
    assert compared(detector("last_hidden_state"), detector("loss"), x).error == 0
