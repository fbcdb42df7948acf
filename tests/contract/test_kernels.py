"""The contract, part one: every operator's kernels give the reference's results."""

import pytest
import torch

import mylib
from mylib._core.operator import OPERATORS
from mylib._core.selfcheck import Normal, as_tuple
from tests.contract import all_cases
from tests.contract.calls import directions, floats, map_tensors, samples, values_and_gradients
from tests.helpers import LAYOUTS, assert_agree, assert_same_bits, poisoned_allocations


def test_every_operator_has_a_case_and_samples():
    registered = torch._C._dispatch_get_all_op_names()
    names = {name.removeprefix("mylib::") for name in registered if name.startswith("mylib::")}
    assert names == set(OPERATORS) == set(all_cases())
    assert all(samples(operator) for operator in OPERATORS.values())


def test_native_equals_reference(operator, device, dtype):
    for args in samples(operator, dtype, device):
        with poisoned_allocations():
            actual = values_and_gradients(operator, args)
        assert_agree(actual, values_and_gradients(operator.reference, args))


def test_reference_backend_equals_reference(operator):
    for args in samples(operator, torch.float64):
        with mylib.backend("reference"):
            actual = values_and_gradients(operator, args)
        assert_agree(actual, values_and_gradients(operator.reference, args))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(operator, device, layout):
    def laid_out(outputs):
        return map_tensors(LAYOUTS[layout], directions(outputs))

    args = samples(operator, device=device)[0]
    strided = map_tensors(LAYOUTS[layout], args)
    actual = values_and_gradients(operator, strided, laid_out)
    # Packed bits follow the layout, so only the reference on the same layout can judge those.
    assert_agree(floats(actual), floats(values_and_gradients(operator, args)))
    assert_agree(actual, values_and_gradients(operator.reference, strided))
    promised = as_tuple(operator.allocate(*strided))
    assert [t.stride() for t in actual[: len(promised)]] == [t.stride() for t in promised]


@pytest.mark.parametrize("varying_axes", [0, 1])
def test_expanded_gradients(operator, device, varying_axes):
    def expanded(outputs):
        kept = [
            output[(0,) * (output.dim() - varying_axes)] if output.numel() else output
            for output in outputs
        ]
        return tuple(g.expand(o.shape) for g, o in zip(directions(kept), outputs, strict=True))

    args = samples(operator, device=device)[0]
    assert_agree(
        values_and_gradients(operator, args, expanded),
        values_and_gradients(operator.reference, args, expanded),
    )


def test_inputs_are_left_alone(operator, real_device):
    for args in samples(operator, device=real_device):
        copies = map_tensors(torch.clone, args)
        values_and_gradients(operator, args)
        assert_same_bits(*[[a for a in each if torch.is_tensor(a)] for each in (args, copies)])


def test_empty_tensors(operator, case, device):
    for args in case.empty(Normal(torch.float32, device)):
        with poisoned_allocations():
            actual = values_and_gradients(operator, args)
        assert_agree(actual, values_and_gradients(operator.reference, args))


def test_bad_input_is_named(operator, case):
    calls = list(case.bad(Normal(torch.float32, "cpu")))
    assert calls
    for args, name in calls:
        for function in (operator, operator.op):
            with pytest.raises((ValueError, TypeError), match=name):
                function(*args)


def test_other_things_than_dense_tensors_are_named(operator):
    first, *rest = samples(operator)[0]
    for wrong in (first.numpy(), None, first.to_sparse(), torch.nested.nested_tensor([first])):
        with pytest.raises(TypeError, match=operator.op._schema.arguments[0].name):
            operator(wrong, *rest)


def test_same_bits_for_any_thread_count(operator, case, real_device, set_threads):
    args = case.large(Normal(torch.float32, real_device))
    set_threads(1)
    expected = values_and_gradients(operator, args)
    for threads in (1, 2, 3, 7):
        set_threads(threads)
        assert_same_bits(values_and_gradients(operator, args), expected)


def test_a_device_without_kernels_runs_the_reference(operator):
    args = samples(operator)[0]
    on_meta = map_tensors(lambda tensor: tensor.to("meta"), args)
    actual, expected = as_tuple(operator(*on_meta)), as_tuple(operator(*args))
    assert all(tensor.is_meta for tensor in actual)
    assert [(t.shape, t.dtype) for t in actual] == [(t.shape, t.dtype) for t in expected]
