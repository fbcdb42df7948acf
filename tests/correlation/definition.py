"""Local correlation, written another way than mylib's reference: as a weight for every point.

It costs a pass over the whole map for each tap, so it suits small maps only.
"""

import itertools

import torch


def window(radius, dilation, order, axes):
    """(K, axes) offsets as (x, y, z)."""
    each = [
        list(v)[::-1] if isinstance(v, tuple | list) else [v] * axes for v in (radius, dilation)
    ]
    steps = {name: range(-r * d, r * d + 1, d) for name, r, d in zip("xyz", *each, strict=False)}
    order = order or "zyx"[3 - axes :]
    taps = [dict(zip(order, tap, strict=True)) for tap in itertools.product(*map(steps.get, order))]
    return torch.tensor([[tap[name] for name in "xyz"[:axes]] for tap in taps])


def weights(position, size, padding, mode):
    """Of each of an axis's cells: a tent around the position."""
    position = position.round() if mode == "nearest" else position
    position = position.clamp(0, size - 1) if padding == "border" else position
    return (1 - (position[..., None] - torch.arange(size, device=position.device)).abs()).relu()


def local_correlation(
    queries, features, coords=None, *, radius=0, dilation=1, offsets=None, groups=1, index=None,
    padding="zeros", mode="linear", metric="dot", scale=1.0, order=None,
):  # fmt: skip
    (batch, _, *sizes), axes = queries.shape, features.dim() - 2
    if coords is None:
        coords = torch.stack(torch.meshgrid(*map(torch.arange, sizes), indexing="ij")[::-1])[None]
    if offsets is None:
        offsets = window(radius, dilation, order, axes)
    if offsets.dim() == 2:
        offsets = offsets.view(1, -1, axes, *[1] * len(sizes))
    positions = (coords.to(queries)[:, None] + offsets.to(queries)).expand(batch, -1, -1, *sizes)
    positions = positions[..., None].flatten(3)
    tents = [
        weights(positions[:, :, a], features.shape[-1 - a], padding, mode) for a in range(axes)
    ]
    names = "xyz"[:axes]
    formula = f"bc{names[::-1]},{','.join('bkq' + name for name in names)}->bckq"
    keys = torch.einsum(formula, features if index is None else features[index], *tents)
    own = queries[..., None].flatten(2)[:, :, None]
    terms = own * keys if metric == "dot" else (own - keys) ** 2
    return (terms.unflatten(1, (groups, -1)).sum(2) * scale).reshape(batch, groups, -1, *sizes)


def volume_lookup(volume, position, radius):
    positions = position + torch.arange(-radius, radius + 1, device=position.device).view(-1, 1, 1)
    tents = weights(positions, volume.shape[2], "zeros", "linear")
    return torch.einsum("bgdyx,bkyxd->bgkyx", volume, tents)
