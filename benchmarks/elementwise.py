"""What the activation and quantization benchmarks share."""

from collections.abc import Callable

import timing
import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]


class Step:
    """Forward plus backward of any function, on one input and one output gradient."""

    def __init__(
        self, *shape: int, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self.x = torch.randn(shape, device=device).to(dtype).requires_grad_()
        self.grad = torch.randn_like(self.x)

    def of(self, function: Function, *parameters: Tensor) -> timing.Work:
        return lambda: torch.autograd.grad(function(self.x), (self.x, *parameters), self.grad)

    def require_agreement(self, one: Function, other: Function, tolerance: float) -> None:
        """By relative L2 error, since peers differ at kinks and in their own rounding."""
        pairs = [(one(self.x), other(self.x)), (self.of(one)()[0], self.of(other)()[0])]
        for actual, expected in pairs:
            error = (actual.float() - expected.float()).norm() / expected.float().norm()
            if not error <= tolerance:
                raise AssertionError(f"results differ by {error}")
