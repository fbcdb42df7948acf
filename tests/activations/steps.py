"""A seeded training step, and small models to take it with."""

import torch
from torch import nn

from tests.helpers import saved_bytes


def step(model, *inputs, finish=lambda loss: loss.backward()):
    """The output, every gradient and buffer, and the random state afterwards."""
    torch.manual_seed(1)
    model.zero_grad()
    output = model(*inputs)
    weights = torch.linspace(-1, 2, output.numel(), device=output.device).view(output.shape)
    finish((output * weights).sum())
    gradients = [0 * p.detach() if p.grad is None else p.grad.clone() for p in model.parameters()]
    assert any(gradient.any() for gradient in gradients)
    return output.detach(), *gradients, *map(torch.clone, model.buffers()), torch.get_rng_state()


def kept(model, *inputs):
    return saved_bytes(lambda: model(*inputs)) - sum(each.nbytes for each in model.parameters())


class Wired(nn.Module):
    """A convolution, a norm, `wiring(self, x)` and another convolution."""

    def __init__(self, wiring, norm=None, **modules):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.LazyConv2d(4, 1)
        self.norm, self.wiring = norm or nn.BatchNorm2d(8), wiring
        for name, module in modules.items():
            self.add_module(name, module)
        for parameter in self.norm.parameters():
            nn.init.normal_(parameter)
        self(images())

    def forward(self, x):
        return self.last(self.wiring(self, self.first(x)))


def images():
    return torch.randn(4, 3, 12, 12)


def chain(width=8):
    def unit(inputs, norm, activation):
        return nn.Conv2d(inputs, width, 3, padding=1, bias=False), norm, activation

    return nn.Sequential(
        *unit(3, nn.BatchNorm2d(width), nn.SiLU(True)),
        *unit(width, nn.GroupNorm(2, width), nn.GELU()),
        nn.Dropout(0.2),
        *unit(width, nn.BatchNorm2d(width, momentum=None), nn.ReLU(True)),
        nn.Conv2d(width, 4, 1),
    )


def operators_of(run):
    """How often `run()` calls each operator. Unlike a dispatch mode, this changes no route."""
    with torch.autograd.profiler.profile() as profile:
        run()
    return {event.key: event.count for event in profile.key_averages()}
