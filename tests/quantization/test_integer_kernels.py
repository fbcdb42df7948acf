"""The kernels of converted layers, against NumPy's arithmetic on the same integers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mylib
from mylib._core.operator import kernels_for
from mylib._core.selfcheck import Normal
from mylib.quantization.integer import convolution, ops, storage
from tests.helpers import assert_agree, assert_same_bits, saved_bytes
from tests.quantization.networks import distance

FORMS = st.tuples(
    st.sampled_from([8, 4]), st.sampled_from([-1, 1, 5, 16, 32, 64, 128]), st.booleans()
)
WIDTHS = st.one_of(st.integers(1, 300), st.sampled_from([64, 128, 192, 576, 1024]))


def problem(rows, inputs, outputs, form, seed):
    """The operator's arguments, and its result in float64."""
    bits, size, rounds = form
    random, top = np.random.default_rng(seed), 2 ** (bits - 1)
    group = np.arange(inputs) // (inputs if size < 0 else size)
    values = random.integers(-top, top, (outputs, inputs))
    scale = random.uniform(0.5, 2, (outputs, group[-1] + 1)).astype(np.float32) / top
    bias = random.normal(size=outputs).astype(np.float32) if seed % 2 else None
    # Whole steps of each group's own size, and then noise that rounding takes away.
    steps = random.integers(-127, 128, (rows, inputs)).astype(np.float64)
    steps[:, np.unique(group, return_index=True)[1]] = -128
    unit = 2.0 ** random.integers(-9, -3, (rows, group[-1] + 1))[:, group]
    noise = random.uniform(-0.3, 0.3, steps.shape) * (np.abs(steps) < 127) * rounds
    expected = (steps * unit) @ (values * scale[:, group]).T + (0 if bias is None else bias)
    tensors = [((steps + noise) * unit).astype(np.float32), values, scale, bias]
    x, values, scale, bias = (None if t is None else torch.from_numpy(t) for t in tensors)
    arguments = x, storage.packed(values, bits), scale, bias, size, size if rounds else 0
    return arguments, torch.from_numpy(expected)


@given(st.integers(1, 40), WIDTHS, st.integers(1, 70), FORMS, st.integers(0, 99))
def test_a_linear_layer_gives_the_exact_product(device, rows, inputs, outputs, form, seed):
    arguments, expected = problem(rows, inputs, outputs, form, seed)
    moved = [each.to(device) if torch.is_tensor(each) else each for each in arguments]
    actual = ops.linear(*moved).cpu().double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5 * (1 + expected.abs().max()))


@given(st.integers(2, 70), WIDTHS, FORMS, st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_row_depends_on_no_other_row_and_not_on_the_threads(rows, inputs, form, dtype):
    (x, *rest), _ = problem(rows, inputs, 150, form, 1)
    x, threads = torch.randn_like(x).to(dtype), torch.get_num_threads()
    together = ops.linear(x, *rest)
    try:
        torch.set_num_threads(1 if threads > 1 else 3)
        assert_same_bits(ops.linear(x, *rest), together)
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(torch.cat([ops.linear(row, *rest) for row in x.split(1)]), together)


def test_the_largest_sums_do_not_overflow():
    x, weight = torch.full((9, 140_000), -1.0), torch.full((3, 140_000), -128, dtype=torch.int8)
    for rows in (1, 9):
        found = ops.linear(x[:rows], weight, torch.ones(3, 1), None, -1, -1)
        torch.testing.assert_close(found, torch.full((rows, 3), 128 * 140_000.0))


@given(
    st.tuples(st.integers(1, 40), st.integers(1, 40), st.booleans()),
    st.tuples(*[st.integers(1, 3)] * 4, st.integers(0, 2)),
    st.tuples(st.integers(1, 3), st.integers(7, 20), st.integers(7, 37)),
    st.sampled_from([8, None]),
)
def test_a_convolution_gives_what_its_prepared_form_does(channels, window, sizes, bits):
    (inputs, outputs, depthwise), (height, width, stride, dilation, padding) = channels, window
    outputs, groups = (inputs, inputs) if depthwise else (outputs, 1)
    layer = nn.Conv2d(inputs, outputs, (height, width), stride, padding, dilation, groups)
    x = torch.randn(sizes[0], inputs, *sizes[1:]) + 0.5
    aware = mylib.prepare_qat(layer, x, activation_bits=bits)
    with torch.no_grad():
        aware.train()(x)
        small = mylib.convert_qat(aware)
        assert distance(small(x), aware.eval()(x)) < (0.01 if bits else 1e-5)
        # With a gradient to record, torch's own convolution runs.
        with torch.enable_grad():
            assert distance(small(x), small(x.clone().requires_grad_())) < (0.005 if bits else 1e-5)


@pytest.mark.parametrize("bits", [8, 4])
def test_backward_keeps_no_float_weights(bits):
    layer, x = nn.Linear(512, 512), torch.randn(2, 512, requires_grad=True)
    small = mylib.convert_qat(mylib.prepare_qat(layer, x, bits))
    assert saved_bytes(lambda: small(x)) < 1.3 * 512 * 512 * bits / 8
    (grad,) = torch.autograd.grad(small(x).sum(), x)
    torch.testing.assert_close(grad[0], small.weight.sum(0), atol=1e-4, rtol=0)


@given(
    st.tuples(st.sampled_from([3, 8, 16, 40]), st.integers(1, 40), st.booleans()),
    st.tuples(*[st.integers(1, 3)] * 3, st.integers(0, 2)),
    st.tuples(st.integers(3, 12), st.integers(3, 37)),
    st.tuples(st.sampled_from([4, 7, 8]), st.sampled_from([0.0, 0.03125])),
)
def test_the_convolution_kernel_gives_torch_s_result(device, channels, window, sizes, form):
    kernels = kernels_for("quantization", torch.empty(1, device=device))
    if kernels.device != "cpu":
        pytest.skip("on a GPU, torch's convolution runs")
    (inputs, outputs, depthwise), (height, width, stride, padding) = channels, window
    outputs, groups, step = (inputs, inputs, 0.0) if depthwise else (outputs, 1, form[1])
    window = [height, width, stride, stride, padding, padding, 1, 1, groups]
    normal, shape = Normal(torch.float32, "cpu"), (2, inputs, *sizes)
    arguments = convolution.arguments(normal, shape, outputs, window, form[0], step)
    assert_agree(convolution.convolve(kernels, *arguments), convolution.reference(*arguments))
