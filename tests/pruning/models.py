"""Small models that exercise the channel rules, and the checks that tests share."""

import copy
import itertools

import torch
from torch import nn
from torch.nn.utils import parametrize

import mylib
from mylib.pruning.analysis.running import tensors_in


class Net(nn.Module):
    """A model from a function of (model, *inputs) and its named parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def conv(inputs, outputs, kernel=3, **options):
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)


def around(function, width=16, after=None, **parts):
    """A convolution `a`, then `function` of (model, its output), then a convolution `z`."""
    first, last = conv(3, width), conv(after or width, 5, 1)
    return Net(lambda m, x: m.z(function(m, m.a(x))), a=first, **parts, z=last)


def small_cnn():
    return nn.Sequential(
        *(conv(3, 16), nn.BatchNorm2d(16), nn.ReLU()),
        *(conv(16, 32, groups=2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 10)),
    )


def mlp(*widths):
    return nn.Sequential(*(nn.Linear(*pair) for pair in itertools.pairwise(widths)))


def train_step(model, optimizer, x):
    optimizer.zero_grad()
    loss = model(x).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def image(batch=2, size=8):
    return torch.randn(batch, 3, size, size)


@torch.no_grad()
def roughen(model):
    """Move biases, scales and statistics off the defaults that would hide a wrong cut."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
        elif tensor.dim() == 1 and tensor.is_floating_point():
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model.eval()


def outputs(model, *inputs):
    with torch.no_grad():
        return list(tensors_in(model(*inputs)))


def assert_same_outputs(actual, expected, tolerance=1e-4):
    for one, other in zip(actual, expected, strict=True):
        assert one.shape == other.shape
        assert (one - other).abs().max() <= tolerance * other.abs().max()


def prune_and_check(model, make_inputs, amount=0.5, **options):
    """Prune, hold the result to everything that `shrink` promises, and return the summary."""
    fresh = copy.deepcopy(model)

    def inputs(batch):
        made = make_inputs(batch)
        return made if isinstance(made, tuple) else (made,)

    pruner = mylib.ChannelPruner(model, inputs(2), **{"round_to": 1, **options})
    pruner.step(amount)
    other = inputs(3)
    masked = outputs(model, *other)
    plan = pruner.shrink()
    assert_same_outputs(outputs(model, *other), masked)
    assert list(model.state_dict()) == list(fresh.state_dict())
    assert [type(m) for m in model.modules() if not parametrize.is_parametrized(m)] == [
        type(m) for m in fresh.modules() if not parametrize.is_parametrized(m)
    ]
    assert plan.summary.parameters[1] == sum(p.numel() for p in model.parameters())
    plan.apply(fresh).load_state_dict(model.state_dict())
    assert repr(fresh) == repr(model)
    assert_same_outputs(outputs(fresh, *other), outputs(model, *other), 0)
    sum(output.sum() for output in tensors_in(model.train()(*other))).backward()
    model.eval()
    return plan.summary


def fingerprint(model):
    """Everything about a model that a refusal must leave as it was."""
    modules = [
        (name, type(m), m.training, m.extra_repr(), sorted(vars(m)), len(m._forward_hooks))
        for name, m in model.named_modules()
    ]
    tensors = [
        (name, id(t), t.shape, t.requires_grad, t.flatten().tolist())
        for name, t in (*model.named_parameters(), *model.named_buffers())
    ]
    return modules, tensors
