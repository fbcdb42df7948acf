"""RAFT's, RAFT-Stereo's and torchvision's interfaces to the pyramid lookup."""

import contextlib
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._core import backend, checks, compat, routes
from ..._core.tracing import is_exporting_to_onnx, is_tracing
from ..local.ops import local_correlation
from . import layout, native, ops, portable, trials


def _sizes(num_levels: int, radius: int) -> tuple[int, int]:
    sizes = checks.as_integer("num_levels", num_levels), checks.as_integer("radius", radius)
    layout.check_sizes(*sizes)
    return sizes


def _wants_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and compat.any_requires_grad(*tensors)


def _is_scattered(coords: Tensor) -> bool:
    """Whether neighbours' windows are mostly too far apart for the kernel to share their work."""
    sample = coords[:, :, ::4]
    return bool((sample[..., 1:] - sample[..., :-1]).abs().gt(4).float().mean() > 0.5)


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
    _volumes: portable.Volumes | None = None  # For `grid_sample`.
    _won = False  # Whether those were timed as quicker than the kernel.
    _stored: Tensor | None = None  # For the CPU's kernel.
    _laid_out: list[Tensor] | None = None

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = _sizes(num_levels, radius)
        checks.require_tensor("fmap1", fmap1)
        checks.require_tensor("fmap2", fmap2)
        if not is_tracing():
            checks.require_alike("fmap1", fmap1, "fmap2", fmap2)
            checks.require_feature_map("fmap1 and fmap2", fmap1)
        self._dtype = fmap1.dtype
        # Half types are widened once, since coordinates and pooled levels need the precision.
        # Always a copy, since a streaming caller may reuse its buffer for the next frame.
        wide = checks.accumulator(fmap1.dtype)
        self._first = fmap1.to(wide, memory_format=torch.contiguous_format, copy=True)
        self._pyramid = layout.build(checks.widened(fmap2), self.num_levels, self._planar)
        args = self._first, self._pyramid, self._first, *self._sizes()
        # On a GPU, `grid_sample` has no deterministic backward.
        may_sample = self._first.is_cpu or not torch.are_deterministic_algorithms_enabled()
        if is_exporting_to_onnx() or (
            ops.lookup.falls_back(args) and may_sample and self._may_store()
        ):
            self._store()
        elif ops.lookup.runs_eagerly(args) and self._storing_wins():
            with contextlib.suppress(torch.OutOfMemoryError):
                self._store()
                self._won = True

    def _store(self) -> None:
        with compat.without_autocast():
            self._volumes = portable.Volumes(self._first, self._pyramid, *self._sizes())

    def _storing_wins(self) -> bool:
        first, kernels = self._first, ops.lookup.eager_kernels(self._first)
        if not (kernels and kernels.entry and self._may_store()):
            return False
        training = _wants_gradient(first, self._pyramid)
        like = first.new_empty(0, dtype=self._dtype)
        wins = _RACES[self._planar].torch_wins(kernels, like, trials.size(first), training)
        # A backward pass holds the volume, its gradient, and one lookup's share of that.
        return wins and routes.has_room(first, self._stored_bytes() * (3 if training else 1))

    def _sizes(self) -> tuple[int, int, bool]:
        return self.num_levels, self.radius, self._planar

    def _stored_bytes(self) -> int:
        batch, _, height, width = self._first.shape
        points = self._pyramid.shape[2] // (1 if self._planar else max(1, height))
        return batch * height * width * points * self._first.element_size()

    def _may_store(self) -> bool:
        return self._first.numel() > 0 and self._stored_bytes() <= self.most_stored_bytes

    def _from_volumes(self, coords: Tensor) -> Tensor:
        assert self._volumes
        args = self._first, self._pyramid, coords, *self._sizes()
        ops.lookup.check(*args)
        return ops.FromVolumes.apply(self._volumes(coords), *args)  # type: ignore[no-any-return]

    def _look_up(self, coords: Tensor) -> Tensor:
        args = self._first, self._pyramid, coords, *self._sizes()
        if self._volumes is not None and is_exporting_to_onnx():
            if not is_tracing():
                ops.lookup.check(*args)
            return self._volumes(coords)
        if self._volumes is not None and ops.lookup.runs_eagerly(args):
            may_race = (
                backend.current() == "auto" and not torch.are_deterministic_algorithms_enabled()
            )
            if (self._won and may_race) or ops.lookup.falls_back(args):
                return self._from_volumes(coords)
        if self._dtype.itemsize == 2 and ops.lookup.runs_eagerly(args):
            kernels = ops.lookup.eager_kernels(self._first)
            if kernels and kernels.device == "cuda":
                return ops.lookup_widened(*args, (kernels, self._dtype))
        kernels = ops.lookup.direct_kernels(args)
        if kernels and self._first.numel() and not _wants_gradient(*args[:3]):
            ops.lookup.check(*args)
            scattered = self._planar and _is_scattered(coords)
            if self._may_store() and (scattered or not self._planar):
                if self._stored is None:
                    self._stored = native.stored_volume(*args[:2], self.num_levels, self._planar)
                return native.stored_lookup(kernels, self._first, self._stored, *args[2:])
            if scattered and min(self._first.shape[2:]) >> (self.num_levels - 1):
                return self._window_by_window(coords)
        return ops.lookup(*args)

    def _window_by_window(self, coords: Tensor) -> Tensor:
        """Windows that share nothing are read quicker from maps with all channels last."""
        if self._laid_out is None:
            levels = portable.levels(self._first, self._pyramid, self.num_levels, True)
            last = torch.channels_last
            self._laid_out = [m.contiguous(memory_format=last) for m in (self._first, *levels)]
        first, *maps = self._laid_out
        scale = first.shape[1] ** -0.5
        windows = [
            local_correlation(
                first, level, coords / 2**n, radius=self.radius, order="xy", scale=scale
            )
            for n, level in enumerate(maps)
        ]
        return torch.cat(windows, 2)[:, 0]

    def __call__(self, coords: Tensor) -> Tensor:
        checks.require_tensor("coords", coords)
        dtype = torch.promote_types(self._dtype, coords.dtype)
        return self._look_up(coords.to(self._first.dtype)).to(dtype)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_volumes": None, "_stored": None, "_laid_out": None}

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


def _race(name: str, kind: type[CorrelationPyramid]) -> routes.Race:
    def job(stored: bool, fmap1: Tensor, fmap2: Tensor, coords: Tensor) -> list[Tensor]:
        pyramid = kind(fmap1, fmap2)
        if stored:
            pyramid._store()
        look_up = pyramid._from_volumes if stored else pyramid._look_up
        coords = checks.widened(coords.detach())
        return [look_up(coords) for _ in range(trials.LOOKUPS)]

    rival = routes.Rival(trials.trials, trials.size, trials.AXES, partial(job, True), trains=True)
    return routes.Race(name, "correlation", partial(job, False), rival)


# By whether the levels are planar.
_RACES = _race("pyramid_1d", CorrelationPyramid1d), _race("pyramid", CorrelationPyramid)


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
