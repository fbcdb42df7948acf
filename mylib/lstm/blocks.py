"""The building blocks of a cell, and the test of whether anything watches them."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core import compat
from .._core.compat import children_of, maybe_hooked, parameters_of
from ._ops import rounding

GATES = ("input", "forget", "cell", "output")
ACTIVATIONS = {
    "input_gate": nn.Sigmoid,
    "forget_gate": nn.Sigmoid,
    "cell_gate": nn.Tanh,
    "output_gate": nn.Sigmoid,
}
ARITHMETIC = ("fgate_cx", "igate_cgate", "fgate_cx_igate_cgate", "ogate_cy")
MATRICES = ("igates", "hgates", "projection")
_OBSERVED = ("gates", *ARITHMETIC)


class Arithmetic(nn.Module):
    """A sum or product of two tensors, seen by its hooks and by `activation_post_process`."""

    def __init__(self) -> None:
        super().__init__()
        self.activation_post_process = nn.Identity()

    def forward(self, x: Tensor, y: Tensor, multiply: bool = False) -> Tensor:
        return self.activation_post_process(x * y if multiply else x + y)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self(x, y)

    def mul(self, x: Tensor, y: Tensor) -> Tensor:
        return self(x, y, multiply=True)


class QuantizationAwareLinear(nn.Linear):
    """A Linear over (N, in) that computes in 8 bits if `int8`, with straight-through gradients."""

    int8 = True

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.float()
        with compat.without_autocast():
            scale = rounding.weight_scale(weight) if self.int8 else None
            result = rounding.product(input.float(), weight, scale)
        return (result if self.bias is None else result + self.bias).to(input.dtype)


def parameter(tensor: Tensor, trainable: bool) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format), trainable)


def linear(kind: type[nn.Linear], weight: Tensor, bias: Tensor | None, part: slice) -> nn.Linear:
    """A Linear with copies of some rows. Making it draws no random numbers."""
    block = kind(1, 1, bias=False, device="meta")
    block.weight = parameter(weight[part], weight.requires_grad)
    block.out_features, block.in_features = block.weight.shape
    if bias is not None:
        block.bias = parameter(bias[part], bias.requires_grad)
    return block


def parts(block: Any) -> list[Any]:
    """A block, or those that it is split into."""
    return [block[gate] for gate in GATES] if isinstance(block, nn.ModuleDict) else [block]


def matrix(block: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a Linear, or of four that make one."""
    own = parameters_of(block)
    if type(block) is nn.Linear and "weight" in own and "bias" in own:
        return own["weight"], own["bias"]  # Several times quicker than the attributes.
    if not isinstance(block, nn.ModuleDict):
        return block.weight, block.bias
    weights, biases = zip(*map(matrix, parts(block)), strict=True)
    if all(bias is None for bias in biases):
        return torch.cat(weights), None
    pairs = zip(weights, biases, strict=True)
    return torch.cat(weights), torch.cat(
        [w.new_zeros(len(w)) if b is None else b for w, b in pairs]
    )


def _classes(linear: type[nn.Linear]) -> dict[str, type[nn.Module]]:
    return {
        **ACTIVATIONS,
        **dict.fromkeys(MATRICES, linear),
        **dict.fromkeys(_OBSERVED, Arithmetic),
    }


_AS_BUILT = [nn.Linear, nn.Linear, Arithmetic, *ACTIVATIONS.values(), *[Arithmetic] * 4]
# By whether the cell is quantization-aware.
_CLASSES = {False: _classes(nn.Linear), True: _classes(QuantizationAwareLinear)}


def all_plain(cell: nn.Module, aware: bool) -> bool:
    """Whether no block of `cell` has a hook or an observer, or was replaced."""
    if compat.maybe_hooked_globally():
        return False
    children = children_of(cell)
    if not aware and list(map(type, children.values())) == _AS_BUILT:
        # The usual cell, at half the cost of the general test below.
        observers = [
            children_of(children[name]).get("activation_post_process") for name in _OBSERVED
        ]
        return set(map(type, observers)) == {nn.Identity} and not maybe_hooked(
            *children.values(), *observers
        )
    found = []
    for name, expected in _CLASSES[aware].items():
        if name not in children:
            continue
        child = children[name]
        for block in parts(child) if type(child) is nn.ModuleDict else (child,):
            kind = type(block)
            # A parametrized Linear has a class of its own, and is still a weight and a bias.
            if kind is not expected and (
                expected is Arithmetic or kind.forward is not expected.forward
            ):
                return False
            found.append(block)
            if kind is Arithmetic:
                found.append(children_of(block).get("activation_post_process"))
                if type(found[-1]) is not nn.Identity:
                    return False
    return not maybe_hooked(*found)
