"""The kernels themselves: exact sums, tails, threads and raw calls."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mylib._build.loader import Kernels
from mylib._core.operator import OPERATORS
from mylib._core.selfcheck import Normal
from mylib.lstm._ops import reference, rounding, samples
from tests.contract.calls import values_and_gradients
from tests.helpers import assert_agree, assert_same_bits, poisoned_allocations

LAYER, INT8, BACKWARD = (OPERATORS[f"lstm_layer{name}"] for name in ("", "_int8", "_backward"))
MIXES = (("int8", "int8", "int8"), ("float", "int8", "float"), ("float", "float", "float"))


def assert_exact(levels, weight, rows, device):
    """The bias cancels the true sums, and a gate would show an error of one unit."""
    hidden = len(weight) // 4
    bias = -(weight.long() @ levels.long()).float()
    state, ones = torch.zeros(rows, hidden), torch.ones(4 * hidden)
    weight_hh = torch.zeros(4 * hidden, hidden, dtype=torch.int8)
    args = (levels.float().repeat(rows, 1), state, state, weight.to(torch.int8), weight_hh)
    args = [t if t is None else t.to(device) for t in (*args, None, bias, None, ones, ones, None)]
    gates = INT8(*args, (), False, True)[2][:, : 4 * hidden]
    at_zero = torch.tensor([0.5, 0.5, 0.0, 0.5]).repeat_interleave(hidden)
    assert_same_bits(gates, at_zero.expand(rows, -1))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    "pattern", [[255], [255, 255, 0, 0], [255, 0], [255, 255] + [0] * 30, [0, 0] + [255] * 30]
)
def test_extreme_weights_against_extreme_inputs_are_exact(device, pattern, sign):
    levels = sign * torch.tensor(pattern).repeat(131)[:131]
    weight = torch.tensor([[127, 127], [-127, -127], [127, -127], [-127, 127]]).repeat(2, 66)
    assert_exact(levels, weight[:, :131], 7, device)


def test_the_longest_row_is_exact(device):
    levels = torch.full((rounding.LONGEST_ROW,), 255)
    levels[:9000] = 0
    assert_exact(
        levels, torch.tensor([[127], [-127], [127], [1]]).expand(4, len(levels)), 1, device
    )


def assert_random_sums_exact(depth, hidden, rows, skew, seed, device):
    torch.manual_seed(seed)
    levels = (torch.rand(depth) ** skew * 256).floor().clamp(max=255)
    levels[seed % depth] = 255
    assert_exact(levels * (-1) ** seed, torch.randint(-127, 128, (4 * hidden, depth)), rows, device)


@given(
    st.integers(1, 300),
    st.integers(1, 40),
    st.integers(1, 14),
    st.floats(0.1, 8),
    st.integers(0, 99),
)
def test_any_sum_is_exact(depth, hidden, rows, skew, seed):
    assert_random_sums_exact(depth, hidden, rows, skew, seed, "cpu")


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("skew", [0.3, 1, 5])
def test_rows_with_several_runs_of_extras_are_exact(device, rows, skew):
    assert_random_sums_exact(531, 9, rows, skew, rows, device)


@pytest.mark.parametrize("rows", range(1, 8))
def test_every_height_of_tile_is_exact(device, rows):
    assert_random_sums_exact(29 * rows, 3 * rows, rows, 0.2 * rows**2, rows, device)


@st.composite
def layers(draw, most=70):
    hidden, steps = draw(st.integers(1, most)), draw(st.integers(1, 5))
    sizes = draw(st.integers(1, most)), hidden, draw(st.just(0) | st.integers(1, most))
    batches = sorted(draw(st.lists(st.integers(1, 14), min_size=steps, max_size=steps)))[::-1]
    rows = ((sum(batches),), batches) if draw(st.booleans()) else ((steps, batches[0]), ())
    return *rows, sizes, draw(st.booleans()), draw(st.booleans())


@given(layers(), st.sampled_from([torch.float32, torch.float64]))
def test_any_layer_equals_the_reference(layer, dtype):
    args = samples.layer_arguments(Normal(dtype, "cpu"), *layer)
    with poisoned_allocations():
        actual = values_and_gradients(LAYER, args)
    assert_agree(actual, values_and_gradients(LAYER.reference, args), slack=5)


@settings(max_examples=40)
@given(layers(), st.sampled_from(MIXES))
def test_any_int8_layer_equals_the_reference(layer, mix):
    args = samples.as_int8(samples.layer_arguments(Normal(torch.float32, "cpu"), *layer), mix)
    actual, expected = INT8(*args)[0], INT8.reference(*args)[0]
    # A last-bit difference in h now and then tips a rounding, which moves that sample by a step.
    errors = (actual - expected).abs()
    assert errors.max() < 2e-2
    assert errors.median() < 1e-5


@pytest.mark.parametrize("mix", MIXES[:2], ids="-".join)
def test_partial_tiles(device, mix):
    layer = (67,), (34, 33), (69, 17, 0), True
    args = samples.as_int8(samples.layer_arguments(Normal(torch.float32, device), *layer), mix)
    # The steps' first state is given, so no rounding can tip.
    assert_agree(INT8(*args)[0][34:], INT8.reference(*args)[0][34:])


def test_the_int8_samples_are_far_from_ties(monkeypatch):
    """Otherwise a GPU's last bits could fail its kernels in the check on first use."""
    distances, row_levels = [], rounding._row_integers

    def watch(rows):
        levels, step = row_levels(rows)
        # Rows that were given, not computed, round alike everywhere.
        computed = ~(rows.to(dtype) == rows).all(1) | (dtype.itemsize > 2)
        distances.extend(0.5 - (rows / step - levels)[computed].abs().flatten())
        return levels, step

    monkeypatch.setattr(rounding, "_row_integers", watch)
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        for args in samples.int8_layer(Normal(dtype, "cpu")):
            reference.int8_layer(*args)
    assert min(map(abs, distances)) > 2e-4, sorted(distances)[:5]


# Threads share out hidden units, samples or both; 130 steps take several chunks of inputs.
@pytest.mark.parametrize(
    "layer",
    [
        ((130, 1), (), (40, 300, 0)),
        ((9, 40), (), (8, 10, 0)),
        ((7, 24), (), (600, 40, 0), True),
        ((171,), (37, 37, 30, 29, 20, 9, 4, 4, 1), (30, 150, 70), True),
        ((171,), (37, 37, 30, 29, 20, 9, 4, 4, 1), (30, 20, 0), False),
    ],
)
def test_same_bits_for_any_thread_count(device, request, layer, set_threads):
    if request.node.callspec.params["device"] in ("simulator", "cuda"):
        pytest.skip("only the CPU kernels use threads")
    normal = Normal(torch.float32, "cpu")
    args = samples.layer_arguments(normal, *layer)
    calls = [(LAYER, args), (BACKWARD, samples.as_backward(normal, args))]
    calls += [(INT8, samples.as_int8(args, mix)) for mix in MIXES]
    set_threads(1)
    expected = [operator(*each) for operator, each in calls]
    assert_agree(expected[0], LAYER.reference(*args))
    assert_agree(expected[1], BACKWARD.reference(*calls[1][1]))
    for threads in (2, 3, 8):
        set_threads(threads)
        for (operator, each), result in zip(calls, expected, strict=True):
            with poisoned_allocations():
                assert_same_bits(operator(*each), result)


def test_many_callers_at_once(set_threads):
    set_threads(4)
    args = samples.layer_arguments(Normal(torch.float32, "cpu"), (20, 1), (), (64, 256, 0))
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: LAYER(*args), range(8)):
            assert_same_bits(result, LAYER(*args))


def test_gates_are_accurate_and_saturate(device):
    sums = torch.tensor([0, 1e-30, 1e-6, 0.01, 0.3, 1, 5, 20, 90, 1e4, 3e38, torch.inf])
    sums = torch.cat([sums, -sums, torch.linspace(-9, 9, 37)]).to(device)
    zeros = torch.zeros(len(sums), 1, device=device)
    weight = torch.ones(4, 1, device=device)
    saved = LAYER(sums[:, None], zeros, zeros, weight, weight, None, None, None, (), False, True)[2]
    torch.testing.assert_close(saved[:, 0], sums.sigmoid(), rtol=2e-6, atol=1e-17)
    torch.testing.assert_close(saved[:, 2], sums.tanh(), rtol=1e-6, atol=0)


def test_raw_calls_are_checked():
    args = samples.layer_arguments(Normal(torch.float32, "cpu"), (2, 3), (), (4, 5, 0))
    good = [*args[:8], None, None, None, *LAYER(*args), [], False, False, True]
    Kernels("cpu").lstm_forward(*good)
    wrong = [(n, tensor[1:].clone()) for n, tensor in enumerate(good) if torch.is_tensor(tensor)]
    wrong += [(14, [3, 4]), (14, [3, 2]), (14, [3, -1, 4]), (5, args[4])]
    wrong += [
        (3, args[3].half()),
        (3, args[3].to(torch.int8)),
        (3, args[3].T.contiguous()),
        (16, True),
    ]
    for index, value in wrong:
        with pytest.raises(ValueError):
            Kernels("cpu").lstm_forward(*good[:index], value, *good[index + 1 :])


def test_a_fading_gradient_ends_before_it_is_subnormal(device):
    normal = Normal(torch.float32, device)
    args = samples.as_backward(normal, samples.layer_arguments(normal, (12, 1), (), (1, 3, 0)))
    grad_y, grad_c = torch.zeros_like(args[0]), args[1] * 1e-26
    grad_gates = BACKWARD(grad_y, grad_c, *args[2:])[0]
    expected = BACKWARD.reference(grad_y, grad_c, *args[2:])[0]
    torch.testing.assert_close(grad_gates, expected, rtol=1e-4, atol=1e-29)
    faded = expected.abs() < 2.0**-101
    assert expected[faded].any() and not grad_gates[faded].any()
