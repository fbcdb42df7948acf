"""batch_norm_act and group_norm_act, beside torch's norms and activations in fp64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import mylib
from tests.helpers import LAYOUTS, assert_agree, assert_same_bits, poisoned_allocations, saved_bytes

TORCHS = {
    None: lambda z: z,
    "relu": functional.relu,
    "relu6": functional.relu6,
    "gelu": functional.gelu,
    "gelu_tanh": lambda z: functional.gelu(z, approximate="tanh"),
    "silu": functional.silu,
    "mish": functional.mish,
    "hard_sigmoid": lambda z: functional.relu6(z + 3) / 6,
    "hard_swish": lambda z: z * functional.relu6(z + 3) / 6,
    "hard_mish": lambda z: z * (z + 2).clamp(0, 2) / 2,
}


def results(norm, x, weight, bias, grad):
    leaves = [each.detach().requires_grad_() for each in (x, weight, bias)]
    y = norm(*leaves)
    return y, *torch.autograd.grad(y, leaves, grad.to(y))


def compare(x, mode, activation, slack=1):
    """`mode` is "train", "eval" or a number of groups."""
    wide = torch.promote_types(x.dtype, torch.float32)
    weight, bias, mean, variance = torch.randn(4, x.shape[1], dtype=wide, device=x.device)
    running, grad = [mean, variance.abs() + 0.5], torch.randn_like(x)
    exact = [each.double().clone() for each in running]

    def ours(x, weight, bias):
        if isinstance(mode, int):
            return mylib.group_norm_act(x, mode, weight, bias, 1e-3, activation)
        return mylib.batch_norm_act(
            x, *running, weight, bias, mode == "train", 0.3, 1e-3, activation
        )

    def theirs(x, weight, bias):
        if isinstance(mode, int):
            return TORCHS[activation](functional.group_norm(x, mode, weight, bias, 1e-3))
        z = functional.batch_norm(x, *exact, weight, bias, mode == "train", 0.3, 1e-3)
        return TORCHS[activation](z)

    with poisoned_allocations():
        actual = *results(ours, x, weight, bias, grad), *running
    doubles = (each.double().contiguous() for each in (x, weight, bias, grad))
    expected = *results(theirs, *doubles), *exact
    assert_agree(actual, [e.to(a.dtype) for a, e in zip(actual, expected, strict=True)], slack)
    return actual[0]


@pytest.mark.parametrize("activation", TORCHS)
@pytest.mark.parametrize("mode", ["train", "eval", 2])
def test_every_activation_equals_torchs(device, mode, activation):
    for layout in (torch.contiguous_format, torch.channels_last):
        x = (3 * torch.randn(3, 6, 5, 9, device=device)).contiguous(memory_format=layout)
        assert compare(x, mode, activation).stride() == x.stride()


@settings(max_examples=25)
@given(
    st.tuples(st.integers(2, 18), st.integers(1, 12), st.lists(st.integers(2, 6), max_size=3)),
    st.sampled_from(["train", "eval", 1, 3]),
    st.sampled_from([torch.clone, *LAYOUTS.values()]),
    st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16]),
)
# Several strips of columns, several parts of a column, and several pieces of a run.
@example((17, 23, [16]), "train", torch.clone, torch.float32)
@example((3, 400, [2, 2]), 3, LAYOUTS["channels_last"], torch.float32)
@example((3, 1, [61, 59]), "train", LAYOUTS["channels_last"], torch.float32)
@example((2, 1, [8300]), 1, torch.clone, torch.float32)
@example((2, 10, [300]), 1, torch.clone, torch.float32)
def test_any_shape_layout_and_dtype(device, sizes, mode, layout, dtype):
    batch, thirds, space = sizes
    torch.manual_seed(0)
    x = torch.randn(batch + 2, 3 * thirds, *space, device=device).to(dtype)
    # A group of one or two values has a gradient that is all cancellation.
    mode = "train" if isinstance(mode, int) and x[0].numel() < 8 * mode else mode
    compare(layout(x), mode, "silu", slack=4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("outlier", [0, 300])
def test_the_variance_survives_a_large_mean(device, layout, outlier):
    x = 1e5 + torch.randn(4, 3, 40, 40, device=device)
    x[0, :, 0, 0] += outlier
    mean, variance = torch.zeros(2, 3, device=device)
    y = mylib.batch_norm_act(
        x.contiguous(memory_format=layout), mean, variance, None, None, True, 1
    )
    torch.testing.assert_close(variance.double(), x.double().var((0, 2, 3)), rtol=2e-5, atol=0)
    torch.testing.assert_close(mean.double(), x.double().mean((0, 2, 3)), rtol=1e-7, atol=0)
    # The mean itself is rounded to fp32, by up to 0.004.
    exact = functional.batch_norm(x.double(), None, None, training=True)
    torch.testing.assert_close(y.double(), exact, rtol=0, atol=5e-3)


def test_zero_weights_and_constant_channels(device):
    x, grad = torch.randn(2, 4, 3, 5, 5, device=device)
    x[:, 0] = 7
    weight, bias = torch.tensor([[1.0, 0, 0], [1, 0, 1]], device=device)

    def ours(*args):
        return mylib.batch_norm_act(args[0], None, None, *args[1:], True, activation="relu")

    def theirs(*args):
        return functional.batch_norm(args[0], None, None, *args[1:], True).relu()

    assert_agree(results(ours, x, weight, bias, grad), results(theirs, x, weight, bias, grad), 5)


def test_a_nan_stays_in_its_channel(device):
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch.randn(2, 5, 3, 3, device=device).contiguous(memory_format=layout)
        x[1, 2, 1, 1] = torch.nan
        y = mylib.batch_norm_act(x, None, None, training=True, activation="relu")
        assert y.isnan().sum((0, 2, 3)).tolist() == [0, 0, 18, 0, 0]


@pytest.mark.parametrize("groups", [0, 1, 4])
def test_channels_last_has_the_same_bits_for_any_threads(groups, set_threads):
    x, grad = (
        t.contiguous(memory_format=torch.channels_last) for t in torch.randn(2, 3, 24, 50, 41)
    )
    weight, bias = torch.randn(2, 24)

    def norm(x, *affine):
        if groups:
            return mylib.group_norm_act(x, groups, *affine, activation="gelu")
        return mylib.batch_norm_act(x, None, None, *affine, True, activation="gelu")

    found = [set_threads(count) or results(norm, x, weight, bias, grad) for count in (1, 2, 3)]
    assert_same_bits(found[1] + found[2], found[0] * 2)


@pytest.mark.parametrize("groups", [0, 2])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_its_own_statistics_give_every_bit_again(device, dtype, groups, layout):
    """save_memory relies on this."""
    x = (3 * torch.randn(3, 6, 5, 9, device=device) + 1).to(dtype, memory_format=layout)
    affine, options = torch.randn(2, 6, device=device), (groups, 1e-5, "swish")
    result, *statistics = torch.ops.mylib.norm_act(x, *affine, None, None, *options)
    assert_same_bits(torch.ops.mylib.norm_act(x, *affine, *statistics, *options)[0], result)


def test_only_the_input_and_the_statistics_are_kept():
    x = torch.randn(4, 6, 5, 5, requires_grad=True)
    batch = saved_bytes(
        lambda: mylib.batch_norm_act(x, None, None, training=True, activation="mish")
    )
    assert batch == x.nbytes + 2 * 6 * 4
    assert (
        saved_bytes(lambda: mylib.group_norm_act(x, 3, activation="gelu")) == x.nbytes + 2 * 12 * 4
    )


@pytest.mark.parametrize("training", [True, False])
def test_second_derivatives(training):
    x = torch.randn(3, 4, 2, dtype=torch.float64, requires_grad=True)
    weight, bias = (torch.randn(4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    running = torch.rand(2, 4, dtype=torch.float64) + 0.5

    def norms(x, weight, bias):
        y = mylib.batch_norm_act(x, *running, weight, bias, training, 0, activation="silu")
        return mylib.group_norm_act(y, 2, weight, bias, activation="gelu")

    assert torch.autograd.gradgradcheck(norms, (x, weight, bias))


def test_evaluation_differentiates_with_the_statistics_that_it_used():
    x, running = torch.randn(8, 3, requires_grad=True), (torch.zeros(3), torch.ones(3))
    y = mylib.batch_norm_act(x, *running, eps=0)
    mylib.batch_norm_act(10 * x, *running, training=True)
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()


def test_running_statistics_of_another_dtype_or_an_empty_batch():
    x, ours, theirs = torch.randn(8, 3).bfloat16(), *torch.ones(2, 2, 3, dtype=torch.bfloat16)
    for batch in (x, x[:0]):
        mylib.batch_norm_act(batch, *ours, training=True)
        functional.batch_norm(batch, *theirs, training=True)
        assert_agree(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["compile", "export", "trace"])
def test_graphs_move_the_running_statistics(how):
    class Norm(torch.nn.BatchNorm1d):
        def forward(self, x):
            tensors = self.running_mean, self.running_var, self.weight, self.bias
            return mylib.batch_norm_act(x, *tensors, True, activation="relu")

    ours, theirs, x = Norm(3), torch.nn.BatchNorm1d(3), torch.randn(8, 3, 2)
    if how == "compile":
        graph = torch.compile(ours, fullgraph=True, backend="aot_eager")
    else:
        graph = (
            torch.jit.trace(ours, x) if how == "trace" else torch.export.export(ours, (x,)).module()
        )
    theirs.running_mean.copy_(graph.running_mean), theirs.running_var.copy_(graph.running_var)
    assert_agree(graph(x), theirs(x).relu())
    assert_agree((graph.running_mean, graph.running_var), (theirs.running_mean, theirs.running_var))


def test_bad_input_is_named_and_changes_nothing():
    x, mean, variance = torch.randn(4, 6), torch.zeros(6), torch.ones(6)
    for message, call in {
        "activation must be": lambda: mylib.batch_norm_act(x, mean, variance, activation="elu"),
        "running_var must have": lambda: mylib.batch_norm_act(x, mean, variance[:5], training=True),
        "both be tensors": lambda: mylib.batch_norm_act(x, mean, None, training=True),
        "unless training": lambda: mylib.batch_norm_act(x, None, None),
        "more than 1 value": lambda: mylib.batch_norm_act(x[:1], mean, variance, training=True),
        "weight must have": lambda: mylib.batch_norm_act(
            x, mean, variance, mean[:2], training=True
        ),
        "must divide": lambda: mylib.group_norm_act(x, 4),
        "num_groups must be positive": lambda: mylib.group_norm_act(x, 0),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not mean.any() and variance.eq(1).all()
