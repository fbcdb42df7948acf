"""The CUDA paths that large batches and small maps take, and the report that counts them."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import mylib
from mylib._core.operator import OPERATORS
from mylib._core.selfcheck import Normal
from mylib.correlation.sampler.geometry import as_pairs
from mylib.lstm._ops.samples import layer_arguments
from tests import simulator
from tests.helpers import assert_agree, assert_same_bits
from tests.lstm.common import flat, results_and_gradients


@pytest.mark.parametrize(
    ("kind", "hidden", "options"),
    [("LSTM", 37, {}), ("LSTM", 11, {"proj_size": 6, "bidirectional": True}), ("GRU", 131, {})],
)
def test_a_large_batch_equals_torchs_module(device, kind, hidden, options):
    theirs, ours = (getattr(each, kind)(3, hidden, **options) for each in (nn, mylib))
    ours.load_state_dict(theirs.state_dict())
    # Two tiles of rows, one, and too few for any.
    lengths, x = [3] * 5 + [2] * 8 + [1] * 21, torch.randn(3, 34, 3)

    def call(x):
        return (nn.utils.rnn.pack_padded_sequence(x, lengths),)

    actual = results_and_gradients(ours.to(device), [x.to(device)], call)
    assert_agree(actual, results_and_gradients(theirs, [x], call))


@pytest.mark.parametrize(
    ("kind", "hidden", "options"), [("GRU", 19, {}), ("LSTM", 517, {"proj_size": 7})]
)
def test_int8_has_the_same_bits_in_any_batch(device, kind, hidden, options):
    module = mylib.quantize_rnn(
        getattr(nn, kind)(3, hidden, **options), qconfig=mylib.QConfig(0)
    ).to(device)
    x = torch.randn(2, 9, 3, device=device)
    parts = zip(*(flat(module(part)) for part in x.split(8, 1)), strict=True)
    assert_same_bits(flat(module(x)), [torch.cat(each, 1) for each in parts])


def launches(name, *args):
    kernels = simulator.CountingKernels(OPERATORS[name].family)
    OPERATORS[name].native(kernels, *args)
    return kernels.launches


@pytest.mark.slow
def test_a_batch_of_64_fills_a_large_gpu_with_one_launch_a_step():
    args = layer_arguments(Normal(torch.float32, "cpu"), (3, 64), (), (8, 512, 0))
    assert [("tiled" in name, blocks) for name, blocks in launches("lstm_layer", *args)] == [
        (True, 128)
    ] * 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "blocks"), [((196, 7, 16), 14), ((96, 28, 64), 64), ((32, 112, 256), 112)]
)
def test_small_maps_split_their_channels(shape, blocks):
    args = *torch.randn(2, 1, *shape), *as_pairs(1, 9, 1, 0, 1, 1)
    assert [count for _, count in launches("spatial_correlation", *args)] == [blocks]


PTX = """
    .reg .f32 %f<9>;
$L__BB0_1:
    fma.rn.f32 %f1, %f1, %f1, %f1;
$L__BB0_2:
    .pragma "nounroll";
    ld.shared.f32 %f2, [%r1];
    fma.rn.f32 %f3, %f2, %f2, %f3;
    @%p3 bra $L__BB0_3;
    dp4a.s32.s32 %r2, %r2, %r2, %r2;
$L__BB0_3:
    @%p1 bra $L__BB0_2;
    @%p2 bra $L__BB0_1;
"""


def test_the_report_counts_the_innermost_loop(monkeypatch):
    monkeypatch.setenv("MYLIB_BACKEND", "native")  # The script sets it.
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "kernel_resources.py"))
    assert script["inner_loop"](PTX) == (2, 5)
