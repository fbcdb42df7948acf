"""The activations as modules."""

import torch
from torch import Tensor, nn

from .ops import Save, activate, check_save
from .overwrite import activate_in_place


class Activation(nn.Module):
    __constants__ = ("kind", "overwrites")
    kind: str
    # Set by `swap_activations` where the model may rely on its input being overwritten.
    overwrites = False

    def __init__(self, inplace: bool = False, *, save: Save = "input") -> None:
        super().__init__()
        check_save(save)
        self.inplace = inplace
        self.save = save

    def forward(self, x: Tensor) -> Tensor:
        # torch.jit.script compiles only the branch that it takes.
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            return (activate_in_place if self.overwrites else activate)(x, self.kind, self.save)
        elif self.overwrites:
            return x.copy_(torch.ops.mylib.activation(x.clone(), self.kind))
        elif self.save == "output":
            return torch.ops.mylib.activation_with_bits(x, self.kind)[0]
        else:
            return torch.ops.mylib.activation(x, self.kind)

    def extra_repr(self) -> str:
        return f"save={self.save!r}" + (", overwrites=True" if self.overwrites else "")


class SwishMe(Activation):
    """`swish_me` as a module: x·σ(x), of x's shape, dtype and layout.

    Args:
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        ValueError: For any other `save`.
        TypeError: If it is called on anything but a floating-point tensor.

    Example:
        >>> SwishMe(save="output")(torch.tensor([-1.0, 2.0]))
        tensor([-0.2689,  1.7616])
    """

    kind = "swish"


class MishMe(Activation):
    """`mish_me` as a module: x·tanh(softplus(x)), of x's shape, dtype and layout.

    Args:
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        ValueError: For any other `save`.
        TypeError: If it is called on anything but a floating-point tensor.

    Example:
        >>> MishMe(save="output")(torch.tensor([-1.0, 2.0]))
        tensor([-0.3034,  1.9440])
    """

    kind = "mish"


class HardSigmoidMe(Activation):
    """`hard_sigmoid_me` as a module: clamp(x + 3, 0, 6) / 6, of x's shape, dtype and layout.

    Args:
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        ValueError: For any other `save`.
        TypeError: If it is called on anything but a floating-point tensor.

    Example:
        >>> HardSigmoidMe(save="output")(torch.tensor([-1.0, 2.0]))
        tensor([0.3333, 0.8333])
    """

    kind = "hard_sigmoid"


class HardSwishMe(Activation):
    """`hard_swish_me` as a module: x·clamp(x + 3, 0, 6) / 6, of x's shape, dtype and layout.

    Args:
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        ValueError: For any other `save`.
        TypeError: If it is called on anything but a floating-point tensor.

    Example:
        >>> HardSwishMe(save="output")(torch.tensor([-1.0, 2.0]))
        tensor([-0.3333,  1.6667])
    """

    kind = "hard_swish"


class HardMishMe(Activation):
    """`hard_mish_me` as a module: x·clamp(x + 2, 0, 2) / 2, of x's shape, dtype and layout.

    Args:
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        ValueError: For any other `save`.
        TypeError: If it is called on anything but a floating-point tensor.

    Example:
        >>> HardMishMe(save="output")(torch.tensor([-1.0, 2.0]))
        tensor([-0.5000,  2.0000])
    """

    kind = "hard_mish"


class GeluMe(Activation):
    """`gelu_me` as a module: x·Φ(x), the exact GELU, of x's shape, dtype and layout.

    Args:
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        ValueError: For any other `save`.
        TypeError: If it is called on anything but a floating-point tensor.

    Example:
        >>> GeluMe(save="output")(torch.tensor([-1.0, 2.0]))
        tensor([-0.1587,  1.9545])
    """

    kind = "gelu"


class GeluTanhMe(Activation):
    """`gelu_tanh_me` as a module: GELU's tanh approximation, of x's shape, dtype and layout.

    Args:
        inplace: Accepted as in timm. x is never overwritten.
        save: What backward keeps: the "input", or the "output" and one bit an element.

    Raises:
        ValueError: For any other `save`.
        TypeError: If it is called on anything but a floating-point tensor.

    Example:
        >>> GeluTanhMe(save="output")(torch.tensor([-1.0, 2.0]))
        tensor([-0.1588,  1.9546])
    """

    kind = "gelu_tanh"
