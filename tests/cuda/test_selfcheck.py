"""The check that a new CUDA library must pass: what it reaches, and what it leaves alone."""

import contextlib
import itertools

import pytest
import torch

from mylib import NativeUnavailableError
from mylib._build import recipe
from mylib._build.loader import Kernels
from mylib._core import selfcheck
from mylib._core.operator import OPERATORS
from tests import simulator


@pytest.mark.slow
@pytest.mark.parametrize("family", recipe.families())
def test_it_launches_every_variant_of_every_kernel(family, monkeypatch):
    monkeypatch.setattr(simulator, "ORDERS", ["ascending"])
    kernels = simulator.kernels(family)
    kernels.launched.clear()
    selfcheck.require_agreement(family, kernels, torch.device("cpu"))
    assert kernels.variants
    assert kernels.launched == set(kernels.variants.values())


@pytest.mark.parametrize(
    ("name", "is_real"),
    [
        ("spatial_correlation", lambda args: args[3] == (9, 9)),
        ("spatial_correlation", lambda args: args[3] == (21, 21) and args[7] == (2, 2)),
        ("stereo_cost_volume", lambda args: args[2] == 48),
        ("pyramid_lookup", lambda args: args[3:] == (4, 4, True)),
        ("pyramid_lookup", lambda args: args[3:] == (4, 4, False)),
        ("local_correlation", lambda args: args[5] == [3, 3]),
    ],
)
def test_a_fault_at_real_settings_alone_is_caught(monkeypatch, name, is_real):
    operator = OPERATORS[name]
    native = operator.native
    monkeypatch.setattr(operator, "native", lambda k, *args: native(k, *args) + is_real(args))
    assert next(selfcheck.mismatches(operator, Kernels("cpu"), "cpu"), None)


@pytest.mark.parametrize("kernel", ["fake_quantize_by_numbers", "fit_and_quantize"])
def test_a_fault_in_a_call_that_no_operator_makes_is_caught(kernel):
    kernels, cpu = Kernels("cpu"), torch.device("cpu")
    sound = getattr(kernels, kernel)

    def faulty(x, *rest):
        is_operators = kernel == "fit_and_quantize" and not rest[3]
        return sound(x if is_operators else 2 * x, *rest)

    selfcheck.require_agreement("quantization", kernels, cpu)
    setattr(kernels, kernel, faulty)
    with pytest.raises(NativeUnavailableError, match=r"by_numbers|observe_and_quantize"):
        selfcheck.require_agreement("quantization", kernels, cpu)


SETTINGS = (torch.backends, torch.backends.cudnn, torch.backends.cuda.matmul)


@contextlib.contextmanager
def precisions(*values):
    try:
        for setting, value in zip(SETTINGS, values, strict=True):
            setting.fp32_precision = value
        yield
    finally:
        for setting in SETTINGS:
            setting.fp32_precision = "none"


@pytest.mark.parametrize("values", list(itertools.product(["none", "tf32"], repeat=3)), ids=str)
def test_tf32_is_off_inside_and_as_it_was_afterwards(monkeypatch, values):
    def while_turned_off():
        """What products use as the user turns each setting off, the most general first."""
        for setting in SETTINGS:
            yield torch.backends.cuda.matmul.fp32_precision
            setting.fp32_precision = "ieee"

    operator, inside = OPERATORS["volume_lookup"], set()
    native = operator.native
    monkeypatch.setattr(
        operator, "native", lambda *args: inside.add(SETTINGS[2].fp32_precision) or native(*args)
    )
    with precisions(*values):
        expected = list(while_turned_off())
    with precisions(*values):
        assert not list(selfcheck.mismatches(operator, Kernels("cpu"), "cpu"))
        assert list(while_turned_off()) == expected
    assert inside in ({"none"}, {"ieee"})


def test_autocast_does_not_fail_sound_kernels():
    with torch.autocast("cpu"):
        assert not list(selfcheck.mismatches(OPERATORS["lstm_layer"], Kernels("cpu"), "cpu"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_large_element_hides_no_error_in_small_ones(dtype):
    expected = torch.tensor([1000, 0.5, 0.25, 1], dtype=dtype)
    assert selfcheck.difference(expected * torch.tensor([1, 1, 0, 1], dtype=dtype), expected)
    assert not selfcheck.difference(expected * (1 + torch.finfo(dtype).eps), expected)
