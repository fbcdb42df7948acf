"""The building blocks of a cell, and the test of whether anything watches them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module

from . import rounding

GATES = ("input", "forget", "cell", "output")
ACTIVATIONS = {
    "input_gate": nn.Sigmoid,
    "forget_gate": nn.Sigmoid,
    "cell_gate": nn.Tanh,
    "output_gate": nn.Sigmoid,
}
ARITHMETIC = ("fgate_cx", "igate_cgate", "fgate_cx_igate_cgate", "ogate_cy")
MATRICES = ("igates", "hgates", "projection")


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
        with torch._C._DisableAutocast():
            scale = rounding.weight_scale(weight) if self.int8 else None
            result = rounding.product(input.float(), weight, scale)
        return (result if self.bias is None else result + self.bias).to(input.dtype)


def _parameter(tensor: Tensor, trainable: bool) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(memory_format=torch.contiguous_format), trainable)


def linear(kind: type[nn.Linear], weight: Tensor, bias: Tensor | None, part: slice) -> nn.Linear:
    """A Linear with copies of some rows. Making it draws no random numbers."""
    block = kind(1, 1, bias=False, device="meta")
    block.weight = _parameter(weight[part], weight.requires_grad)
    block.out_features, block.in_features = block.weight.shape
    if bias is not None:
        block.bias = _parameter(bias[part], bias.requires_grad)
    return block


def parts(block: Any) -> list[Any]:
    """A block, or those that it is split into."""
    return [block[gate] for gate in GATES] if isinstance(block, nn.ModuleDict) else [block]


def matrix(block: Any) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of a Linear, or of four that make one."""
    if not isinstance(block, nn.ModuleDict):
        return block.weight, block.bias
    weights, biases = zip(*map(matrix, parts(block)), strict=True)
    if all(bias is None for bias in biases):
        return torch.cat(weights), None
    pairs = zip(weights, biases, strict=True)
    return torch.cat(weights), torch.cat(
        [w.new_zeros(len(w)) if b is None else b for w, b in pairs]
    )


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def _forwards(linear: type[nn.Linear]) -> dict[str, Any]:
    kinds: dict[str, Any] = {**ACTIVATIONS, **dict.fromkeys(MATRICES, linear)}
    kinds |= dict.fromkeys(("gates", *ARITHMETIC), Arithmetic)
    return {name: kind.forward for name, kind in kinds.items()}


# By whether the cell is quantization-aware. Methods are compared rather than classes, because a
# parametrized Linear has a class of its own and is still only a weight and a bias.
_FORWARDS = {False: _forwards(nn.Linear), True: _forwards(QuantizationAwareLinear)}


def _is_plain(block: Any, forward: Any) -> bool:
    kind = type(block)
    if kind is nn.ModuleDict:
        return all(_is_plain(part, forward) for part in parts(block))
    if kind.forward is not forward or has_hooks(block):
        return False
    if forward is not Arithmetic.forward:
        return True
    observer = block._modules.get("activation_post_process")
    return kind is Arithmetic and type(observer) is nn.Identity and not has_hooks(observer)


def all_plain(cell: nn.Module, aware: bool) -> bool:
    """Whether no block of `cell` has a hook or an observer, or was replaced."""
    if (
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    ):
        return False
    forwards = _FORWARDS[aware]
    for name, block in cell._modules.items():
        if name in forwards and not _is_plain(block, forwards[name]):
            return False
    return True
