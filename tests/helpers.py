"""Comparisons and tensor layouts that tests share."""

import contextlib

import torch

import mylib
from mylib._core.selfcheck import as_tuple, difference


def assert_agree(actual, expected, slack=1):
    """Equal up to the rounding of their dtype. NaN never passes."""
    for one, other in zip(as_tuple(actual), as_tuple(expected), strict=True):
        found = difference(one.detach().cpu(), other.detach().cpu(), slack)
        assert found is None, found


def assert_same_bits(actual, expected):
    for one, other in zip(as_tuple(actual), as_tuple(expected), strict=True):
        torch.testing.assert_close(one.cpu(), other.cpu(), rtol=0, atol=0, equal_nan=True)


@contextlib.contextmanager
def poisoned_allocations():
    """Fills new tensors with NaN, so that an element that a kernel skips cannot pass by luck."""
    before = torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(before)


def _reversed_axes(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def _channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1) if tensor.dim() > 2 else tensor


def _offset(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


# Each keeps a tensor's values and changes how they lie in memory.
LAYOUTS = {
    "reversed_axes": _reversed_axes,
    "channels_last": _channels_last,
    "gaps": lambda tensor: torch.stack([tensor, tensor], -1)[..., 0],
    "misaligned": _offset,
}


def value_and_gradient(function, x, grad=None):
    x = x.detach().requires_grad_()
    y = function(x)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y) if grad is None else grad)[0]


def saved_bytes(run):
    """The size of the distinct storages that `run()` saves for backward."""
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for storage in storages.values())


def in_int8(model, calibration=None, qconfig=None):
    """`quantize_rnn`, with int8 rather than float16 where nothing was measured."""
    is_observed = any(getattr(each, "is_observed", False) for each in model.modules())
    unmeasured = calibration is None and qconfig is None and not is_observed
    return mylib.quantize_rnn(model, calibration, mylib.QConfig(0) if unmeasured else qconfig)
