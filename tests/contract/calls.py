"""Ways of calling any operator with any of its samples."""

import torch

from mylib._core.operator import Operator
from mylib._core.selfcheck import Normal, as_tuple

WITH_GRADIENTS = True


def samples(operator, dtype=torch.float32, device="cpu"):
    return list(operator.samples(Normal(dtype, device)))


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def floats(values):
    return tuple(filter(is_float, values))


def map_tensors(change, args):
    return tuple(change(value) if isinstance(value, torch.Tensor) else value for value in args)


def leaves(args):
    return map_tensors(lambda t: t.detach().requires_grad_(WITH_GRADIENTS and is_float(t)), args)


def over_floats(function, args):
    """`function` from its floating-point tensors to its floating-point outputs."""

    def call(*tensors):
        given = iter(tensors)
        return floats(as_tuple(function(*[next(given) if is_float(a) else a for a in args])))

    return call


class AsModule(torch.nn.Module):
    """Takes all the tensors among `args`, and keeps the rest as constants."""

    def __init__(self, function, args):
        super().__init__()
        self.function = function
        self.constants = [
            (isinstance(a, torch.Tensor), None if isinstance(a, torch.Tensor) else a) for a in args
        ]
        self.inputs = tuple(a for a in args if isinstance(a, torch.Tensor))

    def forward(self, *tensors):
        given = iter(tensors)
        return as_tuple(
            self.function(*[next(given) if taken else a for taken, a in self.constants])
        )


class Everything(torch.nn.Module):
    """Many (operator, args) calls side by side, so that one compile or export serves them all."""

    def __init__(self, calls):
        super().__init__()
        self.parts = torch.nn.ModuleList(AsModule(*call) for call in calls)
        self.inputs = tuple(tensor.clone() for part in self.parts for tensor in part.inputs)
        self.counts = [len(part.inputs) for part in self.parts]

    def forward(self, *tensors):
        outputs, start = (), 0
        for part, count in zip(self.parts, self.counts, strict=True):
            outputs, start = outputs + part(*tensors[start : start + count]), start + count
        return outputs


def directions(tensors):
    # Not the first numbers, which a sample's input has: a norm's gradient along that cancels.
    return tuple(Normal(t.dtype, t.device)(2, *t.shape)[1].clone() for t in tensors)


def gradients(outputs, inputs, grads=None, **options):
    """Zero for an input that the outputs do not depend on."""
    pairs = zip(outputs, grads or directions(outputs), strict=True)
    live = [(output, grad) for output, grad in pairs if output.requires_grad]
    if not live:
        return tuple(map(torch.zeros_like, inputs))
    outputs, grads = zip(*live, strict=True)
    return torch.autograd.grad(outputs, inputs, grads, materialize_grads=True, **options)


def values_and_gradients(function, args, make_grads=directions):
    inputs = leaves(args)
    outputs = as_tuple(function(*inputs))
    grads = gradients(floats(outputs), floats(inputs), make_grads(floats(outputs)))
    if isinstance(function, Operator) and not function.backward:
        # Asked for gradients, such an operator runs its reference, so call its kernel too.
        outputs = as_tuple(function(*map_tensors(torch.detach, args)))
    return outputs + grads
