"""RAFT's, RAFT-Stereo's and torchvision's interfaces to the pyramid lookup."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._core import checks
from ..._core.tracing import is_tracing
from . import layout, strategies


def _sizes(num_levels: int, radius: int) -> tuple[int, int]:
    sizes = checks.as_integer("num_levels", num_levels), checks.as_integer("radius", radius)
    layout.check_sizes(*sizes)
    return sizes


class CorrelationPyramid:
    """RAFT's `CorrBlock`, in memory that grows with the image rather than with its square.

    Build it from two (B, C, H, W) feature maps, then call it with (B, 2, H, W) coordinates:
    absolute (x, y) pixels in `fmap2`. It returns (B, num_levels * (2 * radius + 1) ** 2, H, W), the
    correlations around each coordinate at each level, with x as the slower index, over sqrt(C).

    Args:
        fmap1: (B, C, H, W) features, whose pixels look.
        fmap2: The features that they look at, of the same shape, dtype and device. Both are copied.
        num_levels: From 1 to 16. Each level averages 2 x 2 points of the one before.
        radius: From 0 to 32, in points of each level.

    Attributes:
        most_stored_bytes: Where a stored volume is quicker and takes no more than this, it is built
            once for all lookups. Set it on the class; 0 never stores one.

    Raises:
        TypeError: If the maps are not floating-point tensors of one dtype, or a size is no int.
        ValueError: If a size is out of range, or the maps or a call's coordinates have another
            shape or device.

    Example:
        >>> lookup = CorrelationPyramid(*torch.randn(2, 1, 16, 24, 32), num_levels=4, radius=4)
        >>> lookup(20 * torch.rand(1, 2, 24, 32)).shape
        torch.Size([1, 324, 24, 32])
    """

    most_stored_bytes = 512 << 20

    _planar = True

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = _sizes(num_levels, radius)
        checks.require_tensor("fmap1", fmap1)
        checks.require_tensor("fmap2", fmap2)
        if not is_tracing():
            checks.require_alike("fmap1", fmap1, "fmap2", fmap2)
            checks.require_feature_map("fmap1 and fmap2", fmap1)
        self._prepare(strategies.Maps.of(fmap1, fmap2, self._sizes()))

    def _sizes(self) -> tuple[int, int, bool]:
        return self.num_levels, self.radius, self._planar

    def _prepare(self, maps: strategies.Maps) -> None:
        self._strategy = strategies.choose(maps, self.most_stored_bytes)

    def __call__(self, coords: Tensor) -> Tensor:
        checks.require_tensor("coords", coords)
        maps = self._strategy.maps
        dtype = torch.promote_types(maps.dtype, coords.dtype)
        return self._strategy(coords.to(maps.first.dtype)).to(dtype)

    def __getstate__(self) -> dict[str, Any]:
        """Without the strategy, which may hold a volume, and suits only this machine."""
        state = dict(vars(self))
        first, pyramid, _, dtype = state.pop("_strategy").maps
        return state | {"_first": first, "_pyramid": pyramid, "_dtype": dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        first, pyramid, dtype = map(vars(self).pop, ("_first", "_pyramid", "_dtype"))
        self._prepare(strategies.Maps(first, pyramid, self._sizes(), dtype))

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_levels={self.num_levels}, radius={self.radius})"


class CorrelationPyramid1d(CorrelationPyramid):
    """RAFT-Stereo's form: levels pool the width alone, and each pixel looks along its own row.

    Build it from two (B, C, H, W) feature maps, then call it with (B, 2, H, W) or (B, 1, H, W)
    coordinates, of which it reads x. It returns (B, num_levels * (2 * radius + 1), H, W).
    The arguments and errors are `CorrelationPyramid`'s.

    Example:
        >>> lookup = CorrelationPyramid1d(*torch.randn(2, 1, 16, 24, 32), num_levels=4, radius=4)
        >>> lookup(30 * torch.rand(1, 1, 24, 32)).shape
        torch.Size([1, 36, 24, 32])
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

    Args:
        num_levels: From 1 to 16.
        radius: From 0 to 32. `out_channels` is `num_levels * (2 * radius + 1) ** 2`.

    Raises:
        TypeError, ValueError: As `CorrelationPyramid` does.
        RuntimeError: If `index_pyramid` comes before `build_pyramid`.

    Example:
        >>> block = CorrBlock(num_levels=4, radius=3)
        >>> block.build_pyramid(*torch.randn(2, 1, 16, 24, 32))
        >>> block.index_pyramid(20 * torch.rand(1, 2, 24, 32)).shape
        torch.Size([1, 196, 24, 32])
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
