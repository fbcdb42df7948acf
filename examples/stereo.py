"""Disparity from a rectified stereo pair, by normalised correlation of 5 x 5 patches.

With no arguments it uses the Middlebury 2014 motorcycle pair that scikit-image ships.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy
import skimage
import torch
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional

import mylib

PATCH = 5
WINDOW = 7
Picture = numpy.ndarray


def read_image(path: Path) -> Picture:
    """(H, W, 3) from 0 to 1, as a viewer shows it."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise SystemExit(f"cannot read the image {path}: {error}") from None
    # Pillow would clip deep grey images on their way to RGB.
    if white := {"I": 65535, "F": 1}.get(image.mode[0]):
        return numpy.asarray(image, numpy.float32)[..., None].repeat(3, 2) / white
    return numpy.asarray(image.convert("RGB"), numpy.float32) / 255


def features(image: Picture, device: torch.device) -> Tensor:
    """(1, 25, H, W): each pixel's grey patch, with zero mean and unit length."""
    grey = torch.from_numpy(skimage.color.rgb2gray(image)).float().to(device)[None, None]
    patches = functional.unfold(functional.pad(grey, [PATCH // 2] * 4, "replicate"), PATCH)
    patches = patches.view(1, PATCH**2, *grey.shape[2:])
    return functional.normalize(patches - patches.mean(1, keepdim=True), dim=1, eps=1e-3)


def scores_with_mylib(left: Tensor, right: Tensor, disparities: int) -> Tensor:
    """(disparities, H, W): how well left[x] matches right[x - d], summed over a window."""
    # The sampler's shifts are centred on zero, so move the right image to the middle disparity.
    middle, width = disparities // 2, left.shape[3]
    left, moved = functional.pad(left, (0, middle)), functional.pad(right, (middle, 0))
    volume = mylib.spatial_correlation_sample(
        left, moved, kernel_size=WINDOW, patch_size=(1, disparities), padding=WINDOW // 2
    )
    return volume[0, 0, :, :, :width].flip(0)


def scores_with_torch(left: Tensor, right: Tensor, disparities: int) -> Tensor:
    width = left.shape[3]
    padded = functional.pad(right, (disparities, 0))
    planes = [
        (left * padded[..., disparities - d :][..., :width]).sum(1) for d in range(disparities)
    ]
    return functional.avg_pool2d(torch.cat(planes), WINDOW, 1, WINDOW // 2, divisor_override=1)


def timed(work: Callable[[], Tensor]) -> tuple[Tensor, float]:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        result = work()
        result[0, 0, 0].item()  # Waits for a GPU.
        times.append(time.perf_counter() - started)
    return result, statistics.median(times)


def bad_fraction(disparity: Picture, truth: Picture) -> float:
    """The fraction of pixels with known truth that are more than 2 px off."""
    known = numpy.isfinite(truth)
    return float((numpy.abs(disparity - truth)[known] > 2).mean())


def save_picture(path: Path, image: Picture, maps: dict[str, Picture], largest: int) -> None:
    height, width = image.shape[:2]
    figure = Figure((5 * (1 + len(maps)), 5 * min(2, height / width) + 0.3), layout="constrained")
    panels = figure.subplots(1, 1 + len(maps))
    panels[0].imshow(image)
    for panel, values in zip(panels[1:], maps.values(), strict=True):
        shown = panel.imshow(numpy.ma.masked_invalid(values), vmin=0, vmax=largest, cmap="turbo")
    for panel, title in zip(panels, ["Left image", *maps], strict=True):
        panel.set(title=title, xticks=[], yticks=[])
    figure.colorbar(shown, ax=panels, label="disparity, px", shrink=0.8)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=110, format=path.suffix[1:].lower() or "png")
    except (OSError, RuntimeError) as error:
        raise SystemExit(f"cannot save the picture as {path}: {error}") from None


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("images", nargs="*", type=Path, metavar="IMAGE", help="left, then right")
    parser.add_argument("--max-disparity", type=int, default=64)
    parser.add_argument("--output", type=Path, default=Path("out/stereo.png"))
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    if len(options.images) not in (0, 2):
        parser.error(f"name two images or none, not {len(options.images)}")
    if options.max_disparity < 1:
        parser.error(f"--max-disparity must be at least 1, got {options.max_disparity}")
    endings = FigureCanvasBase.get_supported_filetypes()
    if options.output.is_dir() or (options.output.suffix[1:].lower() or "png") not in endings:
        parser.error(
            f"--output must be a file ending in {', '.join(endings)}, got {options.output}"
        )

    if options.images:
        left, right, truth = *map(read_image, options.images), None
    else:
        left, right, truth = skimage.data.stereo_motorcycle()
    if left.shape != right.shape:
        parser.error(f"the images must have one size, got {left.shape[:2]} and {right.shape[:2]}")
    options.left, options.right, options.truth = left, right, truth
    options.max_disparity = min(options.max_disparity, left.shape[1] - 1)
    return options


def compare(options: argparse.Namespace) -> dict[str, tuple[float, float | None]]:
    """Saves the picture. Returns each way's seconds, and its bad pixels if the truth is known."""
    pair = [features(image, options.device) for image in (options.left, options.right)]
    truth, largest, found, maps = options.truth, options.max_disparity, {}, {}
    for name, score in (("mylib", scores_with_mylib), ("plain PyTorch", scores_with_torch)):
        scores, seconds = timed(lambda score=score: score(*pair, largest + 1))
        maps[name] = scores.argmax(0).cpu().numpy()
        found[name] = seconds, None if truth is None else bad_fraction(maps[name], truth)
    shown = {"Disparity from mylib": maps["mylib"]}
    if truth is not None:
        shown["Ground truth"] = truth
    save_picture(options.output, options.left, shown, largest)
    return found


def main() -> None:
    options = parse_arguments(__doc__)
    height, width = options.left.shape[:2]
    print(f"{width} x {height} pixels, disparities 0 to {options.max_disparity}\n{mylib.status()}")
    for name, (seconds, wrong) in compare(options).items():
        verdict = "" if wrong is None else f"   {wrong:.1%} of pixels more than 2 px off"
        print(f"{name:<14}{seconds * 1e3:8.1f} ms{verdict}")
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
