"""Finding the axis that holds attention's heads, and the heads that are tied to the embedding."""

from collections.abc import Hashable

import numpy as np
from torch import nn

from .call import Call
from .coupling import Coupling, Labels, components


def head_axes(scout: Coupling) -> dict[Hashable, int]:
    """Say for each reshape that splits channels which new axis ends as a batch axis of attention.

    `scout` is from a walk in which each such axis got labels of its own.
    """
    size = scout.count + len(scout.reasons)
    unit, is_head = components(size, scout.ties), np.zeros(size, dtype=bool)
    for labels in scout.heads:
        is_head[unit[labels[labels >= 0]]] = True
    chosen = {}
    for place, source, targets in reversed(scout.splits or []):
        if found := [axis for axis, labels in targets.items() if is_head[unit[labels]].any()]:
            chosen[place] = found[0]
            is_head[unit[source[source >= 0]]] = True
    return chosen


def embedding_links(calls: list[Call], wanted: np.ndarray) -> list[list[Labels]]:
    """Pair heads with the equally wide channels that go into and come out of their attention.

    Code such as `x.view(b, n, heads, c // heads)` needs each pair to keep the same fraction.
    `wanted` flags the labels of the heads to pair.
    """
    links, source = [], None
    for call in calls:
        for read, made in zip(call.read, call.made, strict=False):
            if source is None and wanted[made].all():
                source = read
            elif wanted[read].all():
                ends = [each for each in (source, made) if each is not None]
                links += [[read, each] for each in ends if each.size == read.size]
                source = None
    return links


def builtin_heads(calls: list[Call]) -> list[Labels]:
    """The heads of `nn.MultiheadAttention`, which are always tied to the embedding."""
    return [a for c in calls if isinstance(c.module, nn.MultiheadAttention) for a in c.heads]
