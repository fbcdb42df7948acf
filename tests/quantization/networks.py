"""Small networks with the structures that whole-model quantization must follow."""

import torch
from torch import nn
from torch.nn import functional

import mylib


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(16, 16, 3, padding=1, bias=False) for _ in "ab")
        self.first_norm, self.second_norm = nn.BatchNorm2d(16), nn.BatchNorm2d(16)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.second_norm(self.second(self.relu(self.first_norm(self.first(x)))))
        y += x
        return self.relu(y)


class Residual(nn.Module):
    """With modules for everything, and one ReLU that is called twice."""

    def __init__(self, channels=3):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.block, self.side = Block(), nn.Conv2d(16, 16, 3, padding=1, groups=16)
        self.join, self.head = nn.Conv2d(32, 16, 1), nn.Linear(16, 10)

    def forward(self, x, gain=None):
        x = self.stem(x)
        x = self.join(torch.cat([self.block(x), self.side(x)], 1))
        return self.head(x.mean((2, 3))) * (gain or 1)


class Flat(nn.Module):
    """With functions for everything but the layers."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1)
        self.c, self.head = nn.Conv2d(16, 8, 1), nn.Linear(8, 10)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.a(x)), 2)
        y = (x + self.b(x)).relu()
        y = functional.dropout(self.c(torch.cat([x, y], 1)), 0.1, self.training)
        return self.head(y.mean((2, 3)))


class Padded(nn.Conv2d):
    """As timm's Conv2dSame."""

    def forward(self, x):
        return functional.conv2d(
            functional.pad(x, (0, 1, 0, 1)), self.weight, self.bias, self.stride
        )


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Unusual(nn.Module):
    """With convolutions that are subclassed, weight-normed, run twice and transposed."""

    def __init__(self):
        super().__init__()
        self.stem, self.padded = nn.Conv2d(3, 8, 3), Padded(8, 8, 2, bias=False)
        self.norm, self.normed = nn.BatchNorm2d(8), nn.utils.weight_norm(nn.Conv2d(8, 8, 1))
        self.twice, self.up = nn.Conv2d(8, 8, 1), nn.ConvTranspose2d(8, 12, 2, 2, groups=2)
        self.last, self.head = nn.Conv2d(12, 8, 1), Doubled(8, 10)

    def forward(self, x):
        x = self.stem(x).relu()
        x = x + self.normed(self.norm(self.padded(x)).relu())
        x = self.twice(self.twice(x).relu())
        return self.head(self.last(self.up(x)).mean((2, 3)))


def tied(words=9, width=40):
    model = nn.Sequential(nn.Embedding(words, width), nn.Linear(width, width), nn.Tanh())
    model.append(nn.Linear(width, words, bias=False))[3].weight = model[0].weight
    return model.eval()


def with_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight), nn.init.normal_(module.bias, std=0.3)
            module.running_mean.normal_(0, 0.3), module.running_var.uniform_(0.3, 2)
            module.weight.data[0] = 0
    return model.eval()


def prepared(network, **options):
    """The float model, its calibrated copy, and inputs."""
    model, x = with_statistics(network()), torch.randn(16, 3, 12, 12)
    return model, mylib.calibrate(mylib.prepare_qat(model, x[:1], **options), [x]), x


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
