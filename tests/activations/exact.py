"""The formulas of the docs, in fp64 and in other terms than mylib's own."""

import functools
import math

import torch

import mylib


def ours(kind, save="input"):
    return functools.partial(getattr(mylib, f"{kind}_me"), save=save)


def value_and_slope(kind, x):
    x = x.detach().cpu().double()
    sigma, t = x.sigmoid(), torch.logaddexp(x, torch.zeros(())).tanh()
    on_ramp = (x >= -3) & (x <= 3)
    normal, bell = torch.special.log_ndtr(x).exp(), (-x * x / 2).exp() / math.sqrt(2 * math.pi)
    u = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    gate, rate = (2 * u).sigmoid(), math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x**2)
    return {
        "gelu": (x * normal, normal + x * bell),
        "gelu_tanh": (x * gate, gate + x * rate / (2 * u.cosh() ** 2)),
        "swish": (x * sigma, sigma * (1 + x * (1 - sigma))),
        "mish": (x * t, t + x * sigma * (1 - t * t)),
        "hard_sigmoid": ((x + 3).clamp(0, 6) / 6, on_ramp.double() / 6),
        "hard_swish": (x * (x + 3).clamp(0, 6) / 6, torch.where(on_ramp, x / 3 + 0.5, x > 3)),
        "hard_mish": (x * (x + 2).clamp(0, 2) / 2, torch.where((x >= -2) & (x <= 0), x + 1, x > 0)),
    }[kind]


def magnifier(kind, x):
    """How much the left tail magnifies a rounding of x. It matters only for the GELUs."""
    size = (-x.detach().cpu().double()).clamp(min=0)
    return 1 + {"gelu": size**2 / 4, "gelu_tanh": size**2 / 4 + size**3 / 50}.get(kind, 0 * size)


def assert_relative(actual, exact, bound):
    """GELU's tail leaves the range of any dtype, so values near its end are not judged."""
    floor = torch.finfo(actual.dtype).tiny * 1e-3
    assert ((actual.cpu().double() - exact).abs() <= bound * exact.abs() + floor).all()
