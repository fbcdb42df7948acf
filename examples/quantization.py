"""Trains a small network on scikit-learn's digits with 2-bit and with binary weights."""

import copy
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

import mylib

Data = tuple[Tensor, Tensor]


class Binary(nn.Module):
    """Each row's signs, times its mean magnitude."""

    def forward(self, weight: Tensor) -> Tensor:
        return mylib.binarize_ste(weight) * weight.abs().mean(1, keepdim=True)


def with_weights(model: nn.Module, quantizer: Callable[[], nn.Module]) -> nn.Module:
    """A copy of `model` whose weights pass through a quantizer."""
    model = copy.deepcopy(model).train()
    for layer in model.children():
        if isinstance(layer, nn.Linear):
            register_parametrization(layer, "weight", quantizer())
    return model


def trained(model: nn.Module, data: Data, epochs: int = 40) -> nn.Module:
    optimizer = torch.optim.Adam(model.train().parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(data[0])).split(128):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(data[0][batch]), data[1][batch]).backward()
            optimizer.step()
        schedule.step()
    return model


def accuracy(model: nn.Module, data: Data) -> float:
    return (model.eval()(data[0]).argmax(1) == data[1]).float().mean().item()


def main() -> None:
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split((pixels / 8 - 1).astype("float32"), labels, random_state=0)
    tensors = [torch.from_numpy(part) for part in parts]
    train, test = (tensors[0], tensors[2]), (tensors[1], tensors[3])
    model = trained(nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10)), train)
    quantizers = {"2-bit": lambda: mylib.FakeQuantize(2, axis=0, learnable=True), "binary": Binary}

    print(f"{'weights':<10}{'rounded after training':>24}{'trained quantized':>20}")
    print(f"{'float':<10}{accuracy(model, test):>24.1%}")
    for name, quantizer in quantizers.items():
        rounded = accuracy(with_weights(model, quantizer), test)
        aware = accuracy(trained(with_weights(model, quantizer), train), test)
        print(f"{name:<10}{rounded:>24.1%}{aware:>20.1%}")


if __name__ == "__main__":
    main()
