"""The formulas of the docs, in fp64 and in other terms than mylib's own."""

import functools

import torch

import mylib


def ours(kind, save="input"):
    return functools.partial(getattr(mylib, f"{kind}_me"), save=save)


def value_and_slope(kind, x):
    x = x.detach().cpu().double()
    sigma, t = x.sigmoid(), torch.logaddexp(x, torch.zeros(())).tanh()
    on_ramp = (x >= -3) & (x <= 3)
    return {
        "swish": (x * sigma, sigma * (1 + x * (1 - sigma))),
        "mish": (x * t, t + x * sigma * (1 - t * t)),
        "hard_sigmoid": ((x + 3).clamp(0, 6) / 6, on_ramp.double() / 6),
        "hard_swish": (x * (x + 3).clamp(0, 6) / 6, torch.where(on_ramp, x / 3 + 0.5, x > 3)),
        "hard_mish": (x * (x + 2).clamp(0, 2) / 2, torch.where((x >= -2) & (x <= 0), x + 1, x > 0)),
    }[kind]
