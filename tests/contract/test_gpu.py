"""The contract, part four: what only a real GPU can show."""

import pytest
import torch

from mylib._core.selfcheck import Normal
from tests.contract.calls import (
    directions,
    floats,
    map_tensors,
    samples,
    values_and_gradients,
)
from tests.helpers import assert_agree, assert_same_bits

pytestmark = pytest.mark.gpu


def without_host_copies(operator, args):
    """A call of `operator`, forward and backward, whose output gradients are made beforehand."""
    made = []

    def make_once(outputs):
        made[:] = made or directions(outputs)
        return made

    values_and_gradients(operator, args, make_once)
    return lambda: values_and_gradients(operator, args, make_once)


def test_runs_on_the_current_stream(operator, case):
    args = case.large(Normal(torch.float32, "cuda"))
    expected = values_and_gradients(operator, args)
    late = map_tensors(torch.clone, args)
    run = without_host_copies(operator, late)
    for tensor in floats(late):
        tensor.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during this wait, and read zeros.
        torch.cuda._sleep(100_000_000)
        for target, source in zip(floats(late), floats(args), strict=True):
            target.copy_(source)
        actual = run()
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


def test_a_cuda_graph_captures_it(operator):
    for args in samples(operator, device="cuda"):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            run = without_host_copies(operator, args)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = run()
        for tensor in floats(args):
            tensor.mul_(0.75)
        graph.replay()
        assert_same_bits(captured, run())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second CUDA device")
def test_runs_on_the_tensors_device(operator):
    args = samples(operator, device="cuda:1")[0]
    with torch.cuda.device(0):
        actual = values_and_gradients(operator, args)
        assert torch.cuda.current_device() == 0
    assert {tensor.device.index for tensor in actual} == {1}
    assert_agree(actual, values_and_gradients(operator.reference, args))
