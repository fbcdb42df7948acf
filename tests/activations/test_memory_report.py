"""memory_report."""

import copy
import types

import pytest
import torch
from torch import nn

import mylib
from tests.activations.steps import chain, images, step
from tests.helpers import assert_same_bits


def test_it_names_who_holds_the_bytes(capsys):
    pairs = [m for _ in range(4) for m in (nn.GELU(), nn.Linear(64, 64))]
    x = torch.randn(1000, 64)
    report = mylib.memory_report(nn.Sequential(nn.Linear(64, 64), *pairs), x)
    assert report.plain.holders == {str(n): x.nbytes for n in range(9)}
    assert report.saving.holders == dict.fromkeys("01357", x.nbytes)
    assert (report.plain.kept, report.saving.kept) == (9 * x.nbytes, 5 * x.nbytes)
    assert report.saving.kept < report.saving.peak < report.plain.peak < 13 * x.nbytes
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1] == ["Kept", "for", "backward", "2.30", "1.28", "-44%"]
    assert ["GELU", "1.02", "1.02", "+0%"] in lines and ["Linear", "1.28", "0.26", "-80%"] in lines


def test_it_leaves_no_trace_and_does_not_depend_on_save_memory():
    def state():
        tensors = *model.state_dict().values(), *(each.grad for each in model.parameters())
        return copy.deepcopy([*tensors, torch.get_rng_state()])

    model, x = chain(), images()
    step(model, x)
    before, report = state(), mylib.memory_report(model, {"input": x})
    assert_same_bits(state(), before)
    again = mylib.memory_report(mylib.save_memory(model), x)
    assert (again.plain.holders, again.saving.holders) == (
        report.plain.holders,
        report.saving.holders,
    )
    assert (
        mylib.memory_report(mylib.fuse_norm_activations(model, x), x).plain.kept < report.plain.kept
    )


def test_saving_nothing_warns_and_no_gradient_raises():
    model, x = nn.Linear(64, 64), torch.ones(64, 64)
    with pytest.warns(UserWarning, match="saves nothing"):
        mylib.memory_report(model, x)
    with pytest.raises(ValueError, match="no output of the model requires a gradient"):
        mylib.memory_report(model.requires_grad_(False), x)


def test_a_result_inside_a_plain_object_counts():
    model, x = chain(), images()
    bare = mylib.memory_report(model, x)
    model.register_forward_hook(lambda module, args, y: types.SimpleNamespace(y=y))
    assert mylib.memory_report(model, x).plain.holders == bare.plain.holders
