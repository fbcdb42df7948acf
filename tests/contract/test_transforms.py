"""The contract, part two: every operator under autograd's and torch.func's transforms."""

import pytest
import torch
from torch.autograd import forward_ad

import mylib
from mylib._core.selfcheck import as_tuple
from tests.contract.calls import (
    directions,
    floats,
    gradients,
    is_float,
    leaves,
    over_floats,
    samples,
)
from tests.helpers import assert_agree, value_and_gradient


@pytest.fixture(params=["function", "torch.ops"])
def called(request, operator):
    return operator if request.param == "function" else operator.op


@pytest.fixture
def args(operator):
    return samples(operator, torch.float64)[0]


def squares(outputs):
    return sum(output.square().sum() for output in outputs)


@pytest.mark.gradient
def test_double_backward(operator, called, args):
    def second_gradients(function):
        inputs = floats(leaves(args))
        first = gradients(
            [squares(over_floats(function, args)(*inputs))], inputs, create_graph=True
        )
        return gradients(first, inputs)

    assert_agree(second_gradients(called), second_gradients(operator.reference))


def test_vmap(operator, called, args):
    rows = (floats(args), tuple(tensor * 1.5 for tensor in floats(args)))
    stacked = [torch.stack(pair, 0) for pair in zip(*rows, strict=True)]
    each = [over_floats(operator, args)(*row) for row in rows]
    expected = [torch.stack(pair) for pair in zip(*each, strict=True)]
    assert_agree(torch.vmap(over_floats(called, args))(*stacked), expected)


@pytest.mark.gradient
def test_func_grad(operator, called, args):
    inputs = floats(leaves(args))
    loss = squares(over_floats(operator, args)(*inputs))
    expected = gradients([loss], inputs, [torch.ones_like(loss)])
    everything = tuple(range(len(inputs)))
    grad = torch.func.grad(lambda *xs: squares(over_floats(called, args)(*xs)), everything)
    assert_agree(grad(*floats(args)), expected)


@pytest.mark.gradient
def test_jvp_is_the_transpose_of_backward(operator, called, args):
    inputs, tangents = floats(leaves(args)), directions(floats(args))
    outputs = over_floats(operator, args)(*inputs)

    def dot(these, those):
        return sum((a * b).sum() for a, b in zip(these, those, strict=True) if a is not None)

    expected = dot(gradients(outputs, inputs), tangents)
    assert expected != 0
    _, pushed = torch.func.jvp(over_floats(called, args), floats(args), tangents)
    torch.testing.assert_close(dot(pushed, directions(outputs)), expected)
    with forward_ad.dual_level():
        duals = over_floats(called, args)(*map(forward_ad.make_dual, floats(args), tangents))
        pushed = [forward_ad.unpack_dual(dual).tangent for dual in duals]
    torch.testing.assert_close(dot(pushed, directions(outputs)), expected)


@pytest.mark.gradient
def test_batched_gradients(operator, args):
    inputs = floats(leaves(args))
    output = over_floats(operator, args)(*inputs)[0]
    grads = torch.randn(2, *output.shape, dtype=output.dtype)
    each = [torch.autograd.grad(output, inputs[0], grad, retain_graph=True)[0] for grad in grads]
    actual = torch.autograd.grad(output, inputs[0], grads, is_grads_batched=True)
    assert_agree(actual, torch.stack(each))


@pytest.mark.parametrize("region", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_follows_the_region(operator, case, called, real_device, region):
    args = samples(operator, device=real_device)[0]
    named = zip(operator.op._schema.arguments, args, strict=True)
    cast = [a.to(region) if f.name in case.autocast and is_float(a) else a for f, a in named]
    with torch.autocast(real_device.type, dtype=region):
        actual = called(*args)
    assert_agree(actual, operator(*cast))


def test_autocast_leaves_float64_alone():
    x = torch.randn(1, 2, 3, 4, dtype=torch.float64)
    with torch.autocast("cpu"):
        volume = mylib.spatial_correlation_sample(x, x)
    assert_agree(volume[:, 0, 0], x.square().sum(1))


def test_jagged_tensors_work_or_are_refused(operator, args):
    def on_jagged(values):
        offsets = torch.tensor([0, 1, len(values)])
        return operator(torch.nested.nested_tensor_from_jagged(values, offsets), *args[1:]).values()

    if operator.pointwise:
        expected = value_and_gradient(lambda x: operator(x, *args[1:]), args[0])
        assert_agree(value_and_gradient(on_jagged, args[0]), expected)
    else:
        with pytest.raises(TypeError, match="must be a dense local tensor, got a nested"):
            on_jagged(args[0])


def test_inference_mode(operator, called, args):
    with torch.inference_mode():
        actual = as_tuple(called(*leaves(args)))
    assert not any(tensor.requires_grad for tensor in actual)
    assert_agree(actual, operator(*args))
