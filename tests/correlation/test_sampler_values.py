"""The sampler's results, against recordings and against the formula written out."""

import itertools
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import mylib
from mylib import spatial_correlation_sample as sample
from mylib.correlation.sampler import geometry, native, reference
from tests.helpers import LAYOUTS, assert_agree, assert_same_bits, poisoned_allocations

# Recorded from spatial-correlation-sampler 0.5.0 on random small integers.
RECORDED = numpy.load(Path(__file__).with_name("recorded.npz"))


def integers(*shape, **options):
    """Values whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(**{"dtype": torch.float32, **options})


def run(function, input1, input2, parameters, grad=None):
    inputs = [tensor.detach().requires_grad_() for tensor in (input1, input2)]
    with poisoned_allocations():
        output = function(*inputs, *parameters)
        if grad is None:
            generator = torch.Generator().manual_seed(0)
            grad = torch.randint(-2, 3, output.shape, generator=generator)
        return output, *torch.autograd.grad(output, inputs, grad.to(output))


def term_by_term(input1, input2, parameters, grad):
    """The output and both gradients, one term of the definition at a time."""
    (height, width), (y, x) = input1.shape[2:], geometry.axes(parameters)
    output, grad1, grad2 = map(torch.zeros_like, (grad, input1, input2))
    for i, j, oy, ox, u, v in itertools.product(*map(range, (*grad.shape[1:], y.kernel, x.kernel))):
        row = oy * y.stride - y.padding + u * y.dilation
        column = ox * x.stride - x.padding + v * x.dilation
        far_row = row + (i - (y.patch - 1) // 2) * y.patch_dilation
        far_column = column + (j - (x.patch - 1) // 2) * x.patch_dilation
        if {row, far_row} <= set(range(height)) and {column, far_column} <= set(range(width)):
            near, far = input1[..., row, column], input2[..., far_row, far_column]
            output[:, i, j, oy, ox] += (near * far).sum(1)
            grad1[..., row, column] += grad[:, i, j, oy, ox, None] * far
            grad2[..., far_row, far_column] += grad[:, i, j, oy, ox, None] * near
    return output, grad1, grad2


def assert_equals_reference(shape, values, device, dtype=torch.float32):
    inputs = integers(2, *shape, dtype=dtype, device=device)
    parameters = geometry.as_pairs(*values)
    assert_same_bits(run(sample, *inputs, parameters), run(reference.sample, *inputs, parameters))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_inside_of_a_flow_networks_level(device, dtype):
    assert_equals_reference((1, 6, 11, 43), (1, 9, 1, 0, 1, 1), device, dtype)


@pytest.mark.parametrize("number", range(24))
def test_recorded_cases_match_exactly(device, either_backend, number):
    def recorded(*names):
        return [torch.tensor(RECORDED[f"{number}/{name}"], device=device).float() for name in names]

    input1, input2, grad = recorded("input1", "input2", "grad_output")
    actual = run(sample, input1, input2, RECORDED[f"{number}/args"].reshape(6, 2), grad)
    assert_same_bits(actual, recorded("output", "grad1", "grad2"))


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@settings(max_examples=80)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 70), st.integers(1, 14), st.integers(1, 70)),
    st.tuples(
        st.just((1, 1)) | pairs(1, 4),
        pairs(1, 6) | st.tuples(st.integers(1, 11), st.integers(1, 21)),
        st.just((1, 1)) | pairs(1, 4),
        st.just((0, 0)) | pairs(0, 4),
        pairs(1, 3),
        st.just((1, 1)) | pairs(1, 5),
    ),
    st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
)
def test_any_parameters_equal_the_reference(device, shape, values, dtype):
    assume(min(geometry.output_shape(shape, values)) > 0)
    assert_equals_reference(shape, values, device, dtype)


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        ((1, 300, 25, 70), (1, 21, 1, 0, 1, 2)),
        ((1, 40, 12, 1500), (1, (9, 5), 1, 0, 1, 1)),
        ((1, 8, 56, 128), (1, 9, 1, 0, 1, 1)),
        ((1, 9, 31, 131), (1, 7, 2, 0, 1, 2)),
        ((1, 130, 5, 200), (1, (1, 81), 1, 0, 1, 1)),
    ],
    ids=["strips and slabs", "very wide", "streamed", "stride 2", "stereo"],
)
@pytest.mark.slow
def test_shapes_that_are_cut_into_blocks(real_device, set_threads, shape, values):
    set_threads(3)
    assert_equals_reference(shape, values, real_device)


@pytest.mark.parametrize("patch", [(1, 81), (21, 21), (10, 17), (2, 26)])
def test_every_arrangement_of_shifts(device, patch):
    assert_equals_reference((1, 3, 12, 45), (1, patch, 1, 0, 1, 1), device)


@settings(max_examples=25)
@given(
    st.tuples(st.just(1), st.integers(1, 9), st.integers(1, 5), st.integers(20, 210)),
    st.tuples(st.integers(1, 2), st.integers(6, 100)),
    st.just((1, 1)) | pairs(1, 2),
    st.tuples(st.integers(1, 2), st.sampled_from([1, 1, 2, 4, 16])),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_long_rows_of_shifts(device, shape, patch, stride, step, dtype):
    assert_equals_reference(shape, (1, patch, stride, 0, 1, step), device, dtype)


@pytest.mark.parametrize(
    "values",
    [
        (1, 3, 1, 0, 1, 2**24),
        (1, 3, 2**24, 2**24, 1, 1),
        (2, 2, 2**23, 2**23, 2**23 + 1, 3),
        (1, 1, 9, 4, 1, 1),
    ],
)
def test_huge_steps_cost_nothing(device, values):
    parameters, inputs = geometry.as_pairs(*values), integers(2, 1, 2, 4, 5)
    grad = integers(*geometry.output_shape(inputs[0].shape, parameters))
    actual = run(sample, *inputs.to(device), parameters, grad)
    assert_same_bits(actual, term_by_term(*inputs, parameters, grad))


@pytest.mark.parametrize("room", [1, 700, 3000])
def test_large_kernels_work_in_pieces(device, monkeypatch, room):
    monkeypatch.setattr(native, "_SMALL_VOLUME", room)
    assert_equals_reference((3, 1, 9, 10), ((8, 9), (3, 7), 1, 0, 1, 1), device)


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        ((1, 2, 6, 7), (1, 4, 1, 0, 1, 1)),
        ((1, 2, 6, 7), (1, 3, 2, 1, 1, 1)),
        ((1, 2, 6, 7), (3, 3, 1, 1, 1, 2)),
        ((1, 2, 6, 7), (2, 3, 3, 0, 1, 1)),
        ((1, 2, 1, 53), (1, (1, 27), 1, 0, 1, (1, 2))),
    ],
)
@pytest.mark.parametrize("poisoned", ["input1", "input2", "grad"])
def test_infinity_reaches_only_the_terms_that_hold_it(
    device, either_backend, shape, values, poisoned
):
    parameters = geometry.as_pairs(*values)
    tensors = {name: integers(*shape).abs() + 1 for name in ("input1", "input2")}
    tensors["grad"] = integers(*geometry.output_shape(shape, parameters)).abs() + 1
    tensors[poisoned].view(-1)[::17] = torch.inf
    input1, input2, grad = tensors.values()
    actual = run(sample, input1.to(device), input2.to(device), parameters, grad)
    assert_same_bits(actual, term_by_term(input1, input2, parameters, grad))
    assert not any(tensor.isnan().any() for tensor in actual)


def test_even_patch_shifts(device):
    ones = torch.ones(1, 1, 1, 9, device=device)
    positions = torch.arange(9.0, device=device).view(1, 1, 1, 9)
    output = sample(ones, positions, patch_size=(1, 4), dilation_patch=2)
    assert (output[0, 0, :, 0, 4] - 4).tolist() == [-2, 0, 2, 4]


def test_kernel_sums_without_normalising(device):
    ones = torch.ones(1, 1, 3, 3, device=device)
    assert sample(ones, ones, kernel_size=3).tolist() == [[[[[9]]]]]


def test_two_runs_give_the_same_bits(device):
    inputs = torch.randn(2, 1, 32, 11, 11, device=device)
    assert_same_bits(run(sample, *inputs, (1, 3)), run(sample, *inputs, (1, 3)))


@pytest.mark.parametrize(
    ("shape", "patch"), [((1, 2, 1, 6), 3), ((1, 2, 3, 2), 9), ((2, 0, 3, 4), 3), ((0, 2, 3, 4), 3)]
)
def test_degenerate_shapes(device, shape, patch):
    results = run(sample, *torch.randn(2, *shape, device=device), (1, patch))
    assert [r.shape for r in results] == [(shape[0], patch, patch, *shape[2:]), shape, shape]
    assert all(result.isfinite().all() for result in results)


@pytest.mark.parametrize(
    "view",
    [lambda t: t[:, 1:4], lambda t: t.mT, LAYOUTS["channels_last"]],
    ids=["slice", "mT", "cl"],
)
def test_views_equal_contiguous_copies(device, view):
    views = [view(tensor) for tensor in torch.randn(2, 2, 5, 6, 7, device=device)]
    copies = [tensor.contiguous() for tensor in views]
    assert_same_bits(run(sample, *views, (1, 3)), run(sample, *copies, (1, 3)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kernel", [1, 2])
def test_half_types_accumulate_in_fp32(device, dtype, kernel):
    # Summed in its own type, a run of ones stalls at 2048 or at 256.
    ones = torch.ones(1, 4096, 2, 2, dtype=dtype, device=device)
    output = sample(ones, ones, kernel)
    assert output.dtype == dtype
    assert output.unique().tolist() == [4096 * kernel**2]


def test_a_convolutions_output_under_autocast(real_device):
    convolution = torch.nn.Conv2d(3, 8, 1).to(real_device)
    image, other = torch.randn(1, 3, 5, 6, device=real_device), torch.randn(1, 8, 5, 6)
    with torch.autocast(real_device.type, dtype=torch.bfloat16):
        features = convolution(image)
        output = sample(features, other.to(real_device), patch_size=3)
    assert_agree(output, sample(features.cpu(), other.bfloat16(), patch_size=3))
    output.sum().backward()
    assert convolution.weight.grad.abs().sum() > 0


def test_one_tensor_as_both_inputs(device):
    image = integers(1, 3, 5, 6, device=device).requires_grad_()
    grad = integers(1, 3, 3, 5, 6, device=device)
    sample(image, image, patch_size=3).backward(grad)
    _, grad1, grad2 = run(sample, image, image, (1, 3), grad)
    assert_same_bits(image.grad, grad1 + grad2)


@pytest.mark.parametrize("which", [0, 1])
def test_only_the_needed_gradient_is_computed(device, which):
    inputs = list(integers(2, 1, 3, 5, 6, device=device))
    grad = integers(1, 3, 3, 5, 6, device=device)
    expected = run(sample, *inputs, (1, 3), grad)[1 + which]
    inputs[which].requires_grad_()
    output = sample(*inputs, patch_size=3)
    computed = output.grad_fn.apply(grad)
    assert computed[1 - which] is None
    assert_same_bits(computed[which], expected)


def test_gradcheck():
    inputs = [torch.randn(1, 2, 4, 5, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    module = mylib.SpatialCorrelationSampler(2, (2, 3), (1, 2), 1, 1, (2, 1))
    assert torch.autograd.gradcheck(module, inputs)
    assert torch.autograd.gradgradcheck(module, inputs)


@settings(max_examples=30)
@given(
    st.tuples(
        st.integers(1, 2), st.sampled_from([2, 8, 16, 35]), st.integers(5, 12), st.integers(5, 70)
    ),
    st.tuples(pairs(1, 3), pairs(1, 10), pairs(1, 4), pairs(0, 2), pairs(1, 2), pairs(1, 2)),
    st.sampled_from([torch.channels_last, torch.contiguous_format]),
)
def test_strides_and_channels_last(either_backend, shape, values, layout):
    inputs = [integers(*shape).contiguous(memory_format=layout) for _ in range(2)]
    parameters = geometry.as_pairs(*values)
    with poisoned_allocations():
        assert sample(*inputs, *parameters).equal(reference.sample(*inputs, *parameters))


@pytest.mark.parametrize("stride", [1, 4])
def test_channels_last_and_strides_in_every_dtype(dtype, stride):
    inputs = [integers(1, 16, 9, 80, dtype=dtype).sign() for _ in range(2)]
    parameters = geometry.as_pairs(3, 9, stride, 1, 1, 1)
    last = [maps.contiguous(memory_format=torch.channels_last) for maps in inputs]
    assert sample(*last, *parameters).equal(reference.sample(*inputs, *parameters))
