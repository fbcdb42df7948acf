"""The sampler's arguments, errors and module."""

import copy
import pickle

import numpy
import pytest
import torch

import mylib
from mylib import spatial_correlation_sample as sample
from mylib._build.loader import Kernels
from tests.helpers import assert_agree, assert_same_bits

IMAGE = torch.ones(1, 2, 4, 5)


@pytest.mark.parametrize(
    ("input1", "input2", "error", "message"),
    [
        (IMAGE, IMAGE[..., :4], ValueError, r"\(1, 2, 4, 5\) and \(1, 2, 4, 4\)"),
        (IMAGE, IMAGE.half(), TypeError, "float32 and torch.float16"),
        (IMAGE, IMAGE.to("meta"), ValueError, "cpu and meta"),
        (IMAGE[0], IMAGE[0], ValueError, r"4-D.*\(2, 4, 5\)"),
        (IMAGE, IMAGE[0], ValueError, r"\(1, 2, 4, 5\) and \(2, 4, 5\)"),
        (IMAGE.int(), IMAGE.int(), TypeError, "input1 and input2.*int32"),
        (IMAGE, [1.0], TypeError, "input2.*list"),
    ],
)
def test_bad_inputs(input1, input2, error, message):
    with pytest.raises(error, match=message):
        sample(input1, input2)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        *[(name, 0, ValueError) for name in ("kernel_size", "patch_size", "stride", "dilation")],
        ("dilation_patch", (1, 0), ValueError),
        ("padding", -1, ValueError),
        ("stride", (1, 1, 1), ValueError),
        ("stride", 10**30, ValueError),
        ("patch_size", 10**6, ValueError),
        ("patch_size", 3.0, TypeError),
        ("patch_size", (3, "3"), TypeError),
        ("patch_size", True, TypeError),
        ("padding", None, TypeError),
    ],
)
def test_bad_parameters(name, value, error):
    with pytest.raises(error, match=name):
        sample(IMAGE, IMAGE, **{name: value})
    with pytest.raises(error, match=name):
        mylib.SpatialCorrelationSampler(**{name: value})


@pytest.mark.parametrize("options", [{"kernel_size": 5}, {"kernel_size": 3, "dilation": 2}])
def test_kernel_larger_than_the_padded_image(options):
    with pytest.raises(ValueError, match=r"kernel_size.*padded image \(4, 5\)"):
        sample(IMAGE, IMAGE, **options)
    assert sample(IMAGE, IMAGE, **options, padding=1).shape == (1, 1, 1, 2, 3)


@pytest.mark.parametrize(
    "patch",
    [
        [3, 3],
        numpy.int64(3),
        (numpy.int32(3), 3),
        numpy.array([3, 3]),
        torch.tensor(3),
        torch.Size([3, 3]),
    ],
    ids=repr,
)
def test_other_spellings_of_a_parameter(patch):
    assert_same_bits(sample(IMAGE, IMAGE, patch_size=patch), sample(IMAGE, IMAGE, patch_size=3))


def test_function_module_and_apply_agree():
    inputs, values = torch.randn(2, 1, 2, 9, 8), ((2, 1), 3, (1, 2), 1, 2, (2, 1))
    expected = sample(*inputs, *values)
    assert_same_bits(mylib.SpatialCorrelationSampler(*values)(*inputs), expected)
    assert_same_bits(mylib.SpatialCorrelationSamplerFunction.apply(*inputs, *values), expected)


def test_module_keeps_prints_and_copies_its_parameters():
    module = mylib.SpatialCorrelationSampler(patch_size=(1, 3), dilation_patch=2)
    assert (module.patch_size, module.dilation_patch, module.stride) == ((1, 3), 2, 1)
    assert "patch_size=(1, 3), stride=1" in repr(module)
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same_bits(twin(IMAGE, IMAGE), module(IMAGE, IMAGE))
    module.patch_size = 5
    assert module(IMAGE, IMAGE).shape == (1, 5, 5, 4, 5)


@pytest.mark.parametrize("dynamic", [True, None])
@pytest.mark.slow
def test_one_compiled_graph_serves_many_sizes(dynamic):
    torch.compiler.reset()
    module = mylib.SpatialCorrelationSampler(3, (3, 5), 2, 1)
    compiled = torch.compile(module, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for number, shape in enumerate([(2, 3, 8, 9), (4, 5, 11, 12), (3, 6, 17, 10)]):
        inputs = [torch.randn(shape, requires_grad=True) for _ in range(2)]
        with torch.compiler.set_stance("fail_on_recompile" if number == 2 else "default"):
            assert_agree(compiled(*inputs), module(*inputs))


def test_fx_traces_through_the_module():
    module = mylib.SpatialCorrelationSampler(patch_size=3)
    assert_same_bits(torch.fx.symbolic_trace(module)(IMAGE, IMAGE), module(IMAGE, IMAGE))


@pytest.mark.parametrize(
    ("volume", "y", "message"),
    [
        (torch.empty(19), (0, 1, 4, 0, 1, 1), "volume has the wrong number"),
        (torch.empty(20).half(), (0, 1, 4, 0, 1, 1), "volume has the wrong dtype"),
        (torch.empty(1).expand(20), (0, 1, 4, 0, 1, 1), "volume must be contiguous"),
        (torch.empty(20), (1, 1, 4, 0, 1, 1), "leaves the image"),
        (torch.empty(20), (0, 0, 4, 0, 1, 1), "positive"),
    ],
)
def test_the_raw_kernel_checks_for_itself(volume, y, message):
    with pytest.raises(ValueError, match=message):
        Kernels("cpu").products(IMAGE, IMAGE, volume, (*y, 0), (0, 1, 5, 0, 1, 1, 0), 1.0, False)
