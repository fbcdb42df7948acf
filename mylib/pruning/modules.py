"""Parametrizations and hooks that mask the output channels of one layer."""

import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from .channel_set import KeptChannels, PrunedSet, as_integer
from .ops import widen_channels
from .reference import along

_MAX_OUTPUTS = 2**24
_USE_MASK_LAYER = "use mylib.pruning.mask_layer(module) instead"


class _ChannelParametrization(nn.Module):
    def __init__(self, original_outputs: int | Tensor) -> None:
        super().__init__()
        width = as_integer(original_outputs, "original_outputs")
        if not 0 <= width <= _MAX_OUTPUTS:
            raise ValueError(f"original_outputs must be from 0 to {_MAX_OUTPUTS}, got {width}")
        self.original_outputs = set(range(width))
        self.kept = KeptChannels(width)
        self._unfit_layer: str | None = None

    @property
    def _mask(self) -> Tensor:
        # Read on every forward pass, and several times quicker than `self.kept.mask`.
        return self._modules["kept"]._buffers["mask"]  # type: ignore[union-attr, return-value]

    @property
    def pruned_outputs(self) -> PrunedSet:
        """The pruned channels, as a live set backed by a mask buffer.

        Assigning another parametrization's `pruned_outputs` shares its mask. Assigning any other
        collection copies the indices.
        """
        return PrunedSet(self.kept)

    @pruned_outputs.setter
    def pruned_outputs(self, indices: Iterable[int]) -> None:
        if not isinstance(indices, PrunedSet):
            self.pruned_outputs.assign(indices)
        elif indices.kept.mask.shape == self._mask.shape:
            self.kept = indices.kept
        else:
            raise ValueError(
                f"cannot share pruned_outputs between {indices.kept.mask.numel()} "
                f"and {self._mask.numel()} outputs"
            )

    def right_inverse(self, weight: Tensor) -> Tensor:
        """Accept a full-width weight: called on registration and by `module.weight = ...`."""
        layer = _layer_being_parametrized()
        if layer is None:
            self._check_rows(weight)
        else:
            self._unfit_layer = self._describe_if_unfit(layer)
            self.to(weight.device)
        return weight

    def _describe_if_unfit(self, layer: nn.Module) -> str | None:
        return "a transposed convolution" if getattr(layer, "transposed", False) else None

    def _check_rows(self, weight: Tensor) -> None:
        if self._unfit_layer is not None:
            raise WiringError(
                f"{type(self).__name__} cannot prune {self._unfit_layer}: {_USE_MASK_LAYER}"
            )
        if weight.shape[:1] != self._mask.shape:
            raise ValueError(
                f"original_outputs is {self._mask.numel()}, "
                f"but the weight has shape {tuple(weight.shape)}"
            )

    def _zero_rows(self, weight: Tensor) -> Tensor:
        return torch.where(along(self._mask, 0, weight.dim()), weight, 0)

    def extra_repr(self) -> str:
        return f"original_outputs={self._mask.numel()}"


class PruningParametrization(_ChannelParametrization):
    """A weight parametrization that returns the kept rows: (C, ...) to (kept, ...), in order.

    Register it with `unsafe=True`, since it changes the shape, and widen the layer's output again
    with `ActivationReconstruction`. `mask_layer` does both.

    Args:
        original_outputs: C, as an int or a 0-d tensor. Kept as the set of all indices.
    """

    # Set by ActivationReconstruction, which takes the layer's output at either width.
    _reconstructed = False

    def _describe_if_unfit(self, layer: nn.Module) -> str | None:
        if isinstance(layer, _ConvNd) and layer.groups > 1:
            return "a grouped convolution"
        return super()._describe_if_unfit(layer)

    def forward(self, weight: Tensor) -> Tensor:
        self._check_rows(weight)
        if self._reconstructed and torch.compiler.is_compiling():
            return self._zero_rows(weight)  # Fixed shapes: one graph serves every mask.
        rows = self._mask.nonzero().flatten()
        if self._reconstructed and rows.numel() == 0:
            return self._zero_rows(weight)  # A convolution refuses to run with no filters.
        # Unlike index_select, indexing keeps a channels_last weight channels_last.
        return weight[rows]


class ZeroesParametrization(_ChannelParametrization):
    """A weight parametrization that returns the weight, (C, ...), with pruned rows at zero.

    It suits layers that must keep their width, such as BatchNorm. The stored weight is unchanged.

    Args:
        original_outputs: C, as an int or a 0-d tensor. Kept as the set of all indices.
    """

    def forward(self, weight: Tensor) -> Tensor:
        self._check_rows(weight)
        return self._zero_rows(weight)


class _TransposedZeroes(ZeroesParametrization):
    """Zeroes the filters of a transposed convolution, whose weight is (in, out / groups, ...)."""

    def __init__(self, original_outputs: int, groups: int) -> None:
        super().__init__(original_outputs)
        self.groups = groups

    def right_inverse(self, weight: Tensor) -> Tensor:
        self.to(weight.device)
        return weight

    def forward(self, weight: Tensor) -> Tensor:
        mask = self._mask.view(self.groups, -1, *[1] * (weight.dim() - 2))
        return torch.where(mask.repeat_interleave(len(weight) // self.groups, 0), weight, 0)


class ActivationReconstruction:
    """A forward hook that widens a pruned layer's output again, with zeros in pruned channels.

    The channel axis is the layer's own: (..., kept) to (..., C) for a Linear, and
    ([N,] kept, ...) to ([N,] C, ...) for a convolution.

    Args:
        parametrization: the layer's weight parametrization, kept as `param`.
    """

    def __init__(self, parametrization: _ChannelParametrization) -> None:
        self.param = _checked(parametrization)
        if isinstance(parametrization, PruningParametrization):
            parametrization._reconstructed = True

    def __call__(self, module: nn.Module, input: Any, output: Tensor) -> Tensor:
        bias, prune_bias = None, True
        if isinstance(bias_hook := _neighbour(module, self, +1), BiasHook):
            bias, prune_bias = _bias_of(module), bool(bias_hook.prune_bias)
        if bias is not None and bias.dtype != output.dtype:
            bias = bias.to(output.dtype)  # Under autocast the bias is wider than the output.
        dim = _channel_dim(module, output)
        return widen_channels(output, self.param._mask, bias, dim, prune_bias)

    def __repr__(self) -> str:
        return f"ActivationReconstruction(original_outputs={self.param._mask.numel()})"


class BiasHook:
    """A forward hook, run last, that adds the module's full-width `_bias`, of shape (C,).

    Registered straight after an `ActivationReconstruction`, it shares that hook's single pass.

    Args:
        parametrization: the layer's weight parametrization, kept as `param`.
        prune_bias: whether pruned channels get zero rather than their bias.
    """

    def __init__(self, parametrization: _ChannelParametrization, prune_bias: bool) -> None:
        self.param = _checked(parametrization)
        self.prune_bias = prune_bias

    def __call__(self, module: nn.Module, input: Any, output: Tensor) -> Tensor:
        if isinstance(_neighbour(module, self, -1), ActivationReconstruction):
            return output
        if (bias := _bias_of(module)) is None:
            return output
        dim = _channel_dim(module, output)
        if output.size(dim) != bias.numel():
            raise WiringError(
                f"BiasHook got {output.size(dim)} channels for a bias of {bias.numel()}: "
                "register ActivationReconstruction before it"
            )
        if self.prune_bias:
            bias = torch.where(self.param._mask, bias, 0)
        return output + along(bias.to(output.dtype), dim, output.dim())

    def __repr__(self) -> str:
        return f"BiasHook(prune_bias={self.prune_bias})"


class WiringError(ValueError, RuntimeError):
    """The parametrization and hooks on a layer cannot give the right result."""


def mask_layer(
    module: nn.Module, prune_bias: bool = True
) -> PruningParametrization | ZeroesParametrization:
    """Make a layer's output channels prunable, in place, and return its weight parametrization.

    Add channels to the result's `pruned_outputs` to prune them. The layer's output keeps its shape.
    Its bias moves to the parameter `_bias`.

    Args:
        module: a Linear; a convolution (grouped, depthwise or transposed too); or a BatchNorm,
            InstanceNorm or GroupNorm with a weight.
        prune_bias: whether pruned channels give zero rather than their bias.
    """
    parametrization = _parametrization_for(module)
    parametrize.register_parametrization(module, "weight", parametrization, unsafe=True)
    if module.bias is not None:
        module._bias, module.bias = module.bias, None  # type: ignore[assignment]
    earlier = list(module._forward_hooks)
    module.register_forward_hook(ActivationReconstruction(parametrization))
    module.register_forward_hook(BiasHook(parametrization, prune_bias))
    # The user's hooks move behind these, to see the full output. `prepend=True` would do the same,
    # but torch.compile in 2.10 then mixes the hooks up.
    for key in earlier:
        module._forward_hooks[key] = module._forward_hooks.pop(key)
    return parametrization


def _parametrization_for(module: nn.Module) -> PruningParametrization | ZeroesParametrization:
    kind = type(module).__name__
    if not isinstance(module, nn.Linear | _ConvNd | _NormBase | nn.GroupNorm):
        raise TypeError(f"module must be a Linear, a convolution or a channel norm, got {kind}")
    if isinstance(module, NonDynamicallyQuantizableLinear):
        raise TypeError("module is MultiheadAttention's out_proj, which never runs its hooks")
    if parametrize.is_parametrized(module) or hasattr(module, "_bias"):
        raise ValueError(f"module is already masked or parametrized: {kind}")
    if not isinstance(module.weight, nn.Parameter) or nn.parameter.is_lazy(module.weight):
        raise ValueError(f"module has no initialised weight parameter to mask: {module}")
    if isinstance(module, _ConvNd) and module.transposed:
        return _TransposedZeroes(module.out_channels, module.groups)
    if isinstance(module, nn.Linear) or (isinstance(module, _ConvNd) and module.groups == 1):
        return PruningParametrization(len(module.weight))
    return ZeroesParametrization(len(module.weight))


def _checked(parametrization: _ChannelParametrization) -> _ChannelParametrization:
    if not isinstance(parametrization, _ChannelParametrization):
        raise TypeError(
            "parametrization must be a PruningParametrization or a ZeroesParametrization, "
            f"got {type(parametrization).__name__}"
        )
    return parametrization


def _layer_being_parametrized() -> nn.Module | None:
    """Find the module in the `register_parametrization` call under way, if there is one.

    torch shows a parametrization nothing but the weight, which does not tell a grouped or
    transposed convolution from an ordinary one, and those fail before any hook could explain.
    """
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code is not parametrize.register_parametrization.__code__:
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("module")


def _neighbour(module: nn.Module, hook: ActivationReconstruction | BiasHook, step: int) -> Any:
    """Return the forward hook next to `hook`, if both use the same mask."""
    if torch.compiler.is_compiling():
        return None  # The compiler fuses the two hooks itself.
    hooks = list(module._forward_hooks.values())
    position = hooks.index(hook) + step if hook in hooks else -1
    other = hooks[position] if 0 <= position < len(hooks) else None
    return other if getattr(other, "param", None) is hook.param else None


def _bias_of(module: nn.Module) -> Tensor | None:
    bias = module._parameters.get("_bias")
    return getattr(module, "_bias", None) if bias is None else bias


def _channel_dim(module: nn.Module, output: Tensor) -> int:
    if isinstance(module, _ConvNd):
        return output.dim() - len(module.kernel_size) - 1
    if isinstance(module, (nn.Linear, nn.LayerNorm)):
        return output.dim() - 1
    if isinstance(module, _InstanceNorm):
        return output.dim() - module._get_no_batch_dim()
    if parametrize.is_parametrized(module, "weight"):
        weight = module.parametrizations["weight"].original  # type: ignore[index, union-attr]
        if weight.dim() == 2:
            return output.dim() - 1
    return min(1, output.dim() - 1)
