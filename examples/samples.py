"""Inputs for pretrained models that need no download, for the examples and benchmarks."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

SEEN = ("astronaut", "chelsea", "coffee", "rocket", "china.jpg", "flower.jpg")
UNSEEN = ("stereo_motorcycle", "camera", "coins", "immunohistochemistry")


def crops(names: Iterable[str], count: int) -> Tensor:
    """Random crops of scikit-image's and scikit-learn's photographs, for ImageNet's models."""
    from skimage import data
    from sklearn.datasets import load_sample_image
    from torchvision import transforms

    def photograph(name: str) -> Tensor:
        pixels = load_sample_image(name) if name.endswith(".jpg") else getattr(data, name)()
        pixels = torch.tensor(pixels[0] if isinstance(pixels, tuple) else pixels) / 255
        return pixels.expand(3, -1, -1) if pixels.dim() == 2 else pixels.permute(2, 0, 1)

    photographs, crop = list(map(photograph, names)), transforms.RandomResizedCrop(224)
    images = torch.stack([crop(photographs[n % len(photographs)]) for n in range(count)])
    return transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(images)


def sentences(name: str) -> tuple[list[Any], list[Any]]:
    """Model-written reviews for the model `name`: four batches of 16, and one of the other 96."""
    from transformers import AutoTokenizer

    lines = Path(__file__).with_name("reviews.txt").read_text().splitlines()
    texts, tokenizer = [line[2:] for line in lines[1:]], AutoTokenizer.from_pretrained(name)
    parts = [*(texts[start : start + 16] for start in range(0, 64, 16)), texts[64:]]
    batches = [dict(tokenizer(part, padding=True, return_tensors="pt")) for part in parts]
    return batches[:-1], batches[-1:]
