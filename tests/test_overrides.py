"""The public Functions are real ones: overrides run, and plain use keeps its guarantees."""

import pytest
import torch
from torch.nn import functional

import mylib
from tests.helpers import assert_agree, value_and_gradient

OTHER = torch.linspace(-2, 2, 24).view(1, 2, 3, 4)


def correlation(x):
    padded = functional.pad(OTHER, (1, 1))
    return torch.stack([(x * padded[..., n : n + 4]).sum(1) for n in range(3)], 1)[:, None]


# The arguments after x, and the same function in plain torch.
FUNCTIONS = {
    mylib.SwishAutoFn: ((), functional.silu),
    mylib.MishAutoFn: ((), functional.mish),
    mylib.HardSigmoidAutoFn: ((), functional.hardsigmoid),
    mylib.HardSwishAutoFn: ((), functional.hardswish),
    mylib.HardMishAutoFn: ((), lambda x: x * (x + 2).clamp(0, 2) / 2),
    mylib.STEFunction: ((OTHER, None), lambda x: x + (OTHER - x).detach()),
    mylib.SpatialCorrelationSamplerFunction: ((OTHER, 1, (1, 3)), correlation),
}
pytestmark = pytest.mark.parametrize("base", FUNCTIONS)


def results(kind, base, wrap=lambda function: function):
    (rest, plain), x = FUNCTIONS[base], 2 * torch.randn(1, 2, 3, 4)
    return value_and_gradient(wrap(lambda x: kind.apply(x, *rest)), x), value_and_gradient(plain, x)


def test_an_overridden_backward_runs(base):
    class Scaled(base):
        @staticmethod
        def backward(ctx, grad):
            return base.backward(ctx, 7 * grad)

    class Grandchild(Scaled):
        pass

    assert issubclass(base, torch.autograd.Function)
    for kind in (Scaled, Grandchild):
        actual, (value, gradient) = results(kind, base)
        assert_agree(actual, (value, 7 * gradient))


def test_an_overridden_forward_runs(base):
    class Shifted(base):
        @staticmethod
        def forward(ctx, *args):
            return base.forward(ctx, *args) + 1

    actual, (value, gradient) = results(Shifted, base)
    assert_agree(actual, (value + 1, gradient))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(strict):
    return lambda f: torch.export.export(Calling(f), (OTHER + 1,), strict=strict).module()


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


WRAPPERS = {
    "vmap": lambda f: lambda x: torch.vmap(f)(x[None])[0],
    "compile": compiled,
    "compiled vmap": lambda f: lambda x: compiled(torch.vmap(f))(x[None])[0],
    "export": exported(False),
    "strict export": exported(True),
    "trace": lambda f: torch.jit.trace(f, OTHER + 1),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.slow
def test_plain_use_keeps_its_gradient_everywhere(base, wrapper):
    assert_agree(*results(base, base, WRAPPERS[wrapper]))
