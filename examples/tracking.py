"""Follows points through a clip by local correlation, coarse to fine, and draws their tracks.

With no arguments, a camera swings over scikit-image's astronaut photograph, so the truth is known.
"""

import argparse
from pathlib import Path

import numpy
import skimage
import torch
from matplotlib.figure import Figure
from stereo import Picture, features, read_image
from torch import Tensor

import mylib

RADIUS = 4
LEVELS = 3


def pyramid(frame: Picture) -> list[Tensor]:
    """Patch features at each scale, laid out once for all lookups."""
    sizes = (skimage.transform.downscale_local_mean(frame, (2**n, 2**n, 1)) for n in range(LEVELS))
    maps = (features(image, torch.device("cpu")) for image in sizes)
    return [level.contiguous(memory_format=torch.channels_last) for level in maps]


def best_match(template: Tensor, level: Tensor, at: Tensor) -> Tensor:
    """Where in the window around `at`, (1, 2, points), each template fits best."""
    size = 2 * RADIUS + 1
    best = mylib.local_correlation(template, level, at, radius=RADIUS)[:, 0].argmax(1)
    return at + torch.stack([best % size, best // size], 1) - RADIUS


def track(frames: list[Picture], starts: Tensor) -> Tensor:
    """(frames, points, 2) positions as (x, y), from the (points, 2) whole `starts`."""
    x, y = starts.T.long()
    templates = [level[:, :, y >> n, x >> n] for n, level in enumerate(pyramid(frames[0]))]
    tracks = [starts.T[None].float()]
    for frame in frames[1:]:
        at = tracks[-1]
        for n, level in reversed(list(enumerate(pyramid(frame)))):
            at = best_match(templates[n], level, (at / 2**n).floor()) * 2**n
        tracks.append(at)
    return torch.cat(tracks).mT


def swinging_camera(count: int = 16) -> tuple[list[Picture], Tensor]:
    """The frames, and how far the scene has moved in each."""
    photograph = skimage.img_as_float32(skimage.data.astronaut())
    angles = torch.linspace(0, 3, count)
    moves = torch.stack([angles.sin() * 45, angles.cos() * 25 - 25], 1)
    shifts = (skimage.transform.EuclideanTransform(translation=-move.numpy()) for move in moves)
    return [skimage.transform.warp(photograph, shift)[:-60, 50:] for shift in shifts], moves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", nargs="*", type=Path, metavar="FRAME", help="images, in order")
    parser.add_argument("--output", type=Path, default=Path("out/tracks.png"))
    options = parser.parse_args()
    frames, moves = (
        ([*map(read_image, options.frames)], None) if options.frames else swinging_camera()
    )
    if len(frames) < 2 or len({frame.shape for frame in frames}) > 1:
        parser.error(f"name two or more frames of one size, got {[f.shape[:2] for f in frames]}")

    strength = skimage.feature.corner_shi_tomasi(skimage.color.rgb2gray(frames[0]), 2)
    border = min(strength.shape) // 8
    corners = skimage.feature.corner_peaks(strength, 12, exclude_border=border, num_peaks=80)
    if not len(corners):
        raise SystemExit("the first frame has no corners to follow")
    tracks = track(frames, torch.from_numpy(numpy.flip(corners, 1).copy()))
    print(f"followed {len(corners)} points through {len(frames)} frames")
    if moves is not None:
        errors = (tracks - tracks[0] - moves[:, None]).norm(dim=2)[1:]
        print(f"{(errors < 2).float().mean():.1%} of positions are within 2 px of the truth")

    figure = Figure((7, 7), layout="constrained")
    panel = figure.subplots()
    panel.imshow(frames[0])
    panel.plot(*tracks.permute(2, 0, 1), linewidth=1)
    panel.scatter(*tracks[0].T, s=10, c="white")
    panel.set(title="Tracks from the first frame", xticks=[], yticks=[])
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(options.output, dpi=110, format=options.output.suffix[1:] or "png")
    except (OSError, RuntimeError, ValueError) as error:
        raise SystemExit(f"cannot save the picture as {options.output}: {error}") from None
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
