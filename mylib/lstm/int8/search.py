"""Searches for the matrices' precisions, given a way to measure the noise of any choice."""

from collections.abc import Callable, Mapping

import torch

# The matrices that are not int8.
Floats = Mapping[str, torch.dtype]


def smallest_mix(
    sizes: dict[str, int], noise: Callable[[Floats], float], allowed: float, halves: bool
) -> Floats:
    """The mix of int8, float32 and perhaps float16 in the fewest bytes, within `allowed` noise.

    Adding up each matrix's own noise predicts that of every mix. The promising ones are then
    measured, from the smallest up.
    """
    if noise({}) <= allowed:
        return {}
    exact = dict.fromkeys(sizes, torch.float32)
    # (bytes, predicted noise, mix), each larger and quieter than the one before.
    best: list[tuple[int, float, Floats]] = [(0, 0.0, {})]
    for name, size in sizes.items():
        others = {other: dtype for other, dtype in exact.items() if other != name}
        options: dict[int, Floats] = {1: {}, 2: {name: torch.float16}, 4: {name: torch.float32}}
        tried = [(width, each) for width, each in options.items() if halves or width != 2]
        costs = [(size * width, noise(others | dict(each)), each) for width, each in tried]
        grown = [(a + b, p + q, {**mix, **own}) for a, p, mix in best for b, q, own in costs]
        best = []
        for each in sorted(grown, key=lambda each: each[:2]):
            if each[1] <= 2 * allowed and (not best or each[1] < best[-1][1]):
                best.append(each)
    error = 0.5  # Measured over predicted noise. It starts low, to miss no mix that is good enough.
    for _, predicted, mix in best:
        if predicted * error <= allowed:
            if noise(mix) <= allowed:
                return mix
            error = max(error, 0.9 * noise(mix) / predicted) if predicted else error
    return exact
