"""More than 2^31 elements. Needs about 14 GB."""

import pytest
import torch

import mylib

pytestmark = pytest.mark.long


def test_an_activation(real_device):
    x = torch.zeros(2**31 + 77, dtype=torch.bfloat16, device=real_device)
    x[-3:] = torch.tensor([-5.0, 1.5, 5])
    y = mylib.hard_swish_me(x.requires_grad_(), save="output")
    (grad,) = torch.autograd.grad(y, x, y.new_ones(()).expand_as(y))
    assert (y[-4:].tolist(), grad[-4:].tolist()) == ([0, 0, 1.125, 5], [0.5, 0, 1, 1])


def test_a_cost_volume(real_device):
    first, second = torch.randint(-2, 3, (2, 1, 2, 2300, 2200), device=real_device).bfloat16()
    first = first.clone().requires_grad_()
    volume = mylib.spatial_correlation_sample(first, second, patch_size=21)
    assert volume.numel() > 2**31
    near, far = (..., slice(-10), slice(-10)), second[..., 10:, 10:]
    assert torch.equal(volume[:, -1, -1][near], (first[near] * far).sum(1))
    grad = volume.detach().zero_()
    grad[0, -1, -1] = 1
    assert torch.equal(torch.autograd.grad(volume, first, grad)[0][near], far)
