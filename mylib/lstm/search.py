"""Searches for the matrices' precisions, given a way to measure the noise of any choice."""

from collections.abc import Callable, Mapping

import torch

# The matrices that are not int8.
Floats = Mapping[str, torch.dtype]


def fewest_raised(
    sizes: dict[str, int], noise: Callable[[frozenset[str]], float], allowed: float
) -> frozenset[str]:
    """A small set of matrices whose raising brings the noise down to `allowed`.

    Noise from different matrices nearly adds up, so the loudest go first. Every choice is measured.
    """
    everything, raised = frozenset(sizes), frozenset[str]()
    if noise(raised) <= allowed:
        return raised
    alone = {name: noise(everything - {name}) for name in sizes}
    order = sorted(sizes, key=lambda name: -alone[name])
    for last in order:
        raised |= {last}
        if noise(raised) <= allowed:
            break
    # The last one may do more than is needed, so that a smaller matrix can take its place.
    for name in sorted(sizes, key=lambda name: sizes[name]):
        others = raised - {last} | {name}
        if name not in raised and sizes[name] < sizes[last] and noise(others) <= allowed:
            raised = others
            break
    for name in reversed(order):
        if name in raised and noise(raised - {name}) <= allowed:
            raised -= {name}
    return raised


def smallest_mix(sizes: dict[str, int], noise: Callable[[Floats], float], allowed: float) -> Floats:
    """The mix of int8, float16 and float32 with the fewest bytes whose noise is at most `allowed`.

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
        options: list[Floats] = [{}, {name: torch.float16}, {name: torch.float32}]
        costs = [(size << n, noise(others | dict(each)), each) for n, each in enumerate(options)]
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
