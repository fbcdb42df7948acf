"""RAFT's, RAFT-Stereo's and torchvision's interfaces to the pyramid lookup."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._core import checks
from ..._core.tracing import is_tracing
from . import layout, ops


def _sizes(num_levels: int, radius: int) -> tuple[int, int]:
    sizes = checks.as_integer("num_levels", num_levels), checks.as_integer("radius", radius)
    layout.check_sizes(*sizes)
    return sizes


def _require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


class CorrelationPyramid:
    """RAFT's `CorrBlock`, in memory that grows with the image rather than with its square.

    Build it from two (B, C, H, W) feature maps, then call it with (B, 2, H, W) coordinates:
    absolute (x, y) pixels in `fmap2`. It returns (B, num_levels * (2 * radius + 1) ** 2, H, W), the
    correlations around each coordinate at each level, with x as the slower index, over sqrt(C).
    """

    _planar = True

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = _sizes(num_levels, radius)
        _require_tensor("fmap1", fmap1)
        _require_tensor("fmap2", fmap2)
        if not is_tracing():
            checks.require_alike("fmap1", fmap1, "fmap2", fmap2)
            checks.require_feature_map("fmap1 and fmap2", fmap1)
        self._dtype = fmap1.dtype
        # Half types are widened once, since coordinates and pooled levels need the precision.
        # Always a copy, since a streaming caller may reuse its buffer for the next frame.
        wide = checks.accumulator(fmap1.dtype)
        self._first = fmap1.to(wide, memory_format=torch.contiguous_format, copy=True)
        self._pyramid = layout.build(checks.widened(fmap2), self.num_levels, self._planar)

    def __call__(self, coords: Tensor) -> Tensor:
        _require_tensor("coords", coords)
        dtype = torch.promote_types(self._dtype, coords.dtype)
        sizes = self.num_levels, self.radius, self._planar
        return ops.lookup(self._first, self._pyramid, coords.to(self._first.dtype), *sizes).to(
            dtype
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_levels={self.num_levels}, radius={self.radius})"


class CorrelationPyramid1d(CorrelationPyramid):
    """RAFT-Stereo's form: levels pool the width alone, and each pixel looks along its own row.

    Build it from two (B, C, H, W) feature maps, then call it with (B, 2, H, W) or (B, 1, H, W)
    coordinates, of which it reads x. It returns (B, num_levels * (2 * radius + 1), H, W).
    """

    _planar = False

    def __call__(self, coords: Tensor) -> Tensor:
        if isinstance(coords, Tensor) and coords.dim() == 4 and coords.shape[1] == 1:
            coords = coords.expand(-1, 2, -1, -1)
        return super().__call__(coords)


class CorrBlock(nn.Module):
    """`CorrelationPyramid` with the interface that torchvision's RAFT takes as `corr_block`.

    `build_pyramid` takes two (B, C, H, W) feature maps. `index_pyramid` takes (B, 2, H, W)
    coordinates and returns (B, out_channels, H, W).
    """

    # Once scripted: the first map, the pyramid, and an empty tensor of the maps' dtype.
    _scripted: list[Tensor]

    def __init__(self, *, num_levels: int = 4, radius: int = 4) -> None:
        super().__init__()
        self.num_levels, self.radius = _sizes(num_levels, radius)
        self.out_channels = self.num_levels * (2 * self.radius + 1) ** 2
        self._pyramid: CorrelationPyramid | None = None

    def build_pyramid(self, fmap1: Tensor, fmap2: Tensor) -> None:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self._pyramid = CorrelationPyramid(fmap1, fmap2, self.num_levels, self.radius)
        else:
            wide = torch.float64 if fmap1.dtype == torch.float64 else torch.float32
            first = fmap1.to(wide).clone(memory_format=torch.contiguous_format)
            self._scripted = [first, layout.build(fmap2.to(wide), self.num_levels, True), fmap1[:0]]

    def index_pyramid(self, centroids_coords: Tensor) -> Tensor:
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            if self._pyramid is not None:
                return self._pyramid(centroids_coords)
        elif len(self._scripted) == 3:
            first, pyramid, like = self._scripted
            coords, sizes = centroids_coords.to(first.dtype), (self.num_levels, self.radius, True)
            volume = torch.ops.mylib.pyramid_lookup(first, pyramid, coords, *sizes)
            return volume.to(torch.promote_types(like.dtype, centroids_coords.dtype))
        raise RuntimeError("call build_pyramid(fmap1, fmap2) before index_pyramid")

    def __prepare_scriptable__(self) -> "CorrBlock":
        self._scripted = []
        return self

    def __getstate__(self) -> dict[str, Any]:
        # The last pair's features are not part of the model, and may hold an autograd graph.
        return super().__getstate__() | {"_pyramid": None}

    def extra_repr(self) -> str:
        return f"num_levels={self.num_levels}, radius={self.radius}"
