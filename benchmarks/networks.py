"""Ten models to train, with their inputs and the blocks that a user would checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


def _unit(inputs: int, outputs: int, size: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True))


class SplitBlock(nn.Module):
    """Half the channels go through residual pairs, and every step's output is joined."""

    def __init__(self, inputs: int, outputs: int, pairs: int) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _unit(inputs, outputs), _unit((2 + pairs) * half, outputs)
        self.pairs = nn.ModuleList(
            nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(pairs)
        )

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for pair in self.pairs:
            parts.append(parts[-1] + pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """A YOLO-style backbone and top-down neck, as wide as the smallest published ones."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _unit(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(width // 2, width, 3, 2), SplitBlock(width, width, pairs))
            for width, pairs in ((32, 1), (64, 2), (128, 2), (256, 1))
        )
        self.neck = nn.ModuleList(SplitBlock(3 * width, width, 1) for width in (128, 64))
        self.head = nn.Conv2d(64, 84, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        x = maps.pop()
        for block in self.neck:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), maps.pop()], 1))
        return self.head(x)


class TimedBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(32, inputs), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2, self.conv2 = (
            nn.GroupNorm(32, outputs),
            nn.Conv2d(outputs, outputs, 3, padding=1),
        )
        self.time, self.drop = nn.Linear(64, outputs), nn.Dropout(0.1)
        self.skip = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = self.conv1(functional.silu(self.norm1(x))) + self.time(time)[..., None, None]
        return self.skip(x) + self.conv2(self.drop(functional.silu(self.norm2(h))))


class UNet(nn.Module):
    """A diffusion model's U-Net: group norms, SiLU, dropout and skip connections."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 64, 3, padding=1), nn.Conv2d(64, 3, 3, padding=1)
        self.down = nn.ModuleList(TimedBlock(*each) for each in ((64, 64), (64, 128), (128, 128)))
        self.up = nn.ModuleList(TimedBlock(*each) for each in ((256, 128), (192, 64)))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        maps = [self.down[0](self.first(x), time)]
        for block in self.down[1:]:
            maps.append(block(functional.avg_pool2d(maps[-1], 2), time))
        x = maps.pop()
        for block in self.up:
            x = block(torch.cat([functional.interpolate(x, scale_factor=2), maps.pop()], 1), time)
        return self.last(x)


class Encoder(nn.Module):
    """A model of transformers, from tokens to its last hidden state."""

    def __init__(self, name: str, **sizes: Any) -> None:
        import transformers

        super().__init__()
        sizes = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0, **sizes}
        config = transformers.AutoConfig.for_model(name, use_cache=False, **sizes)
        self.body = transformers.AutoModel.from_config(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(tokens)[0]


def _torchvision(name: str) -> Callable[[], nn.Module]:
    return lambda: __import__("torchvision").models.get_model(name)


def _images(side: int) -> Callable[[int, float], tuple[Tensor, ...]]:
    return lambda batch, scale: (torch.randn(batch, 3, int(side * scale), int(side * scale)),)


def _tokens(batch: int, scale: float) -> tuple[Tensor, ...]:
    return (torch.randint(1000, (batch, int(128 * scale))),)


class Network(NamedTuple):
    build: Callable[[], nn.Module]
    inputs: Callable[[int, float], tuple[Tensor, ...]]  # From the batch, and a share of the size.
    block: str  # The name of a class.


_LLAMA = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
NETWORKS = {
    "efficientnet_b0": Network(_torchvision("efficientnet_b0"), _images(224), "MBConv"),
    "mobilenetv3": Network(_torchvision("mobilenet_v3_large"), _images(224), "InvertedResidual"),
    "resnet50": Network(_torchvision("resnet50"), _images(224), "Bottleneck"),
    "convnext_tiny": Network(_torchvision("convnext_tiny"), _images(224), "CNBlock"),
    "vit_small": Network(
        lambda: __import__("timm").create_model("vit_small_patch16_224", dynamic_img_size=True),
        _images(224),
        "Block",
    ),
    "yolo": Network(Detector, _images(320), "SplitBlock"),
    "unet": Network(UNet, lambda n, s: (*_images(64)(n, s), torch.randn(n, 64)), "TimedBlock"),
    "bert": Network(lambda: Encoder("bert", num_hidden_layers=4), _tokens, "BertLayer"),
    "gpt2": Network(lambda: Encoder("gpt2", n_layer=4), _tokens, "GPT2Block"),
    "llama": Network(
        lambda: Encoder("llama", num_hidden_layers=4, **_LLAMA), _tokens, "LlamaDecoderLayer"
    ),
}
