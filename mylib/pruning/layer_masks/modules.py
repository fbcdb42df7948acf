"""Parametrizations and hooks that mask the output channels of one layer."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from ..._core import compat
from ..._core.functions import refuse_scripting
from ..._core.layers import CONVOLUTIONS, INSTANCE_NORMS, RUNNING_NORMS
from .channel_set import KeptChannels, PrunedSet, as_integer
from .ops import widen_channels
from .reference import along

_MAX_OUTPUTS = 2**24
_USE_MASK_LAYER = "use mylib.pruning.mask_layer(module) instead"


class _ChannelParametrization(nn.Module):
    _is_registered = True

    def __init__(self, original_outputs: int | Tensor) -> None:
        super().__init__()
        width = as_integer(original_outputs, "original_outputs")
        if not 0 <= width <= _MAX_OUTPUTS:
            raise ValueError(f"original_outputs must be from 0 to {_MAX_OUTPUTS}, got {width}")
        self.original_outputs = set(range(width))
        self.kept = KeptChannels(width)
        self._unfit_layer: str | None = None
        self._is_registered = False
        _watch_registrations()

    @property
    def _mask(self) -> Tensor:
        # Read on every forward pass, and several times quicker than `self.kept.mask`.
        return compat.buffers_of(compat.children_of(self)["kept"])["mask"]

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
        if self._is_registered:
            self._check_rows(weight)
        else:
            self.to(weight.device)
        return weight

    def _meet(self, layer: nn.Module) -> None:
        self._is_registered, self._unfit_layer = True, self._describe_if_unfit(layer)

    def __prepare_scriptable__(self) -> NoReturn:
        refuse_scripting("a masked layer, whose hooks are Python objects")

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

    Raises:
        TypeError: if `original_outputs` is no integer.
        ValueError: if it is out of range, or the weight has another number of rows, or the layer
            is a grouped or transposed convolution.

    Example:
        >>> rows = PruningParametrization(4)
        >>> rows.pruned_outputs.add(1)
        >>> rows(torch.ones(4, 8)).shape
        torch.Size([3, 8])
    """

    # Set by ActivationReconstruction, which takes the layer's output at either width.
    _reconstructed = False

    def _describe_if_unfit(self, layer: nn.Module) -> str | None:
        if isinstance(layer, CONVOLUTIONS) and layer.groups > 1:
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

    Raises:
        TypeError: if `original_outputs` is no integer.
        ValueError: if it is out of range, or the weight has another number of rows.

    Example:
        >>> zeroes = ZeroesParametrization(4)
        >>> zeroes.pruned_outputs.add(1)
        >>> zeroes(torch.ones(4))
        tensor([1., 0., 1., 1.])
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
        parametrization: the layer's weight parametrization, kept as `param`. A user's own needs
            the sets `original_outputs` and `pruned_outputs`.

    Raises:
        TypeError: if `parametrization` has no `pruned_outputs`.

    Example:
        >>> layer, rows = nn.Linear(8, 4, bias=False), PruningParametrization(4)
        >>> _ = nn.utils.parametrize.register_parametrization(layer, "weight", rows, unsafe=True)
        >>> hook = layer.register_forward_hook(ActivationReconstruction(rows))
        >>> rows.pruned_outputs.add(1)
        >>> layer.weight.shape, layer(torch.ones(2, 8)).shape
        (torch.Size([3, 8]), torch.Size([2, 4]))
    """

    def __init__(self, parametrization: nn.Module) -> None:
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
        return widen_channels(output, _mask_of(self.param, output), bias, dim, prune_bias)

    def __repr__(self) -> str:
        return f"ActivationReconstruction(original_outputs={len(self.param.original_outputs)})"


class BiasHook:
    """A forward hook, run last, that adds the module's full-width `_bias`, of shape (C,).

    Registered straight after an `ActivationReconstruction`, it shares that hook's single pass.

    Args:
        parametrization: the layer's weight parametrization, kept as `param`.
        prune_bias: whether pruned channels get zero rather than their bias.

    Raises:
        TypeError: if `parametrization` has no `pruned_outputs`.
        ValueError: when the layer runs, if its output has not been widened to C channels.

    Example:
        >>> layer, zeroes = nn.Linear(8, 4, bias=False), ZeroesParametrization(4)
        >>> layer._bias = torch.ones(4)
        >>> hook = layer.register_forward_hook(BiasHook(zeroes, prune_bias=True))
        >>> zeroes.pruned_outputs.add(1)
        >>> layer(torch.zeros(8)).tolist()
        [1.0, 0.0, 1.0, 1.0]
    """

    def __init__(self, parametrization: nn.Module, prune_bias: bool) -> None:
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
            bias = torch.where(_mask_of(self.param, output, bias.numel()), bias, 0)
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

    Raises:
        TypeError: for any other kind of module.
        ValueError: if it is already masked or parametrized, or has no weight yet.

    Example:
        >>> layer = nn.Conv2d(3, 4, 1)
        >>> mask_layer(layer).pruned_outputs.update({0, 2})
        >>> layer(torch.randn(1, 3, 5, 5)).any((0, 2, 3))
        tensor([False,  True, False,  True])
    """
    parametrization = _parametrization_for(module)
    parametrize.register_parametrization(module, "weight", parametrization, unsafe=True)
    if module.bias is not None:
        module._bias, module.bias = module.bias, None  # type: ignore[assignment]
    hooks = compat.forward_hooks_of(module)
    earlier = list(hooks or ())
    ours: list[Any] = [
        ActivationReconstruction(parametrization),
        BiasHook(parametrization, prune_bias),
    ]
    for hook in reversed(ours) if hooks is None else ours:
        module.register_forward_hook(hook, prepend=hooks is None)
    # The user's hooks move behind these, to see the full output. `prepend=True` does the same,
    # but torch.compile in 2.10 then mixes the hooks up.
    for key in earlier:
        hooks[key] = hooks.pop(key)  # type: ignore[index, union-attr]
    return parametrization


def _parametrization_for(module: nn.Module) -> PruningParametrization | ZeroesParametrization:
    kind = type(module).__name__
    if not isinstance(module, (nn.Linear, *CONVOLUTIONS, *RUNNING_NORMS, nn.GroupNorm)):
        raise TypeError(f"module must be a Linear, a convolution or a channel norm, got {kind}")
    if isinstance(module, NonDynamicallyQuantizableLinear):
        raise TypeError("module is MultiheadAttention's out_proj, which never runs its hooks")
    if parametrize.is_parametrized(module) or hasattr(module, "_bias"):
        raise ValueError(f"module is already masked or parametrized: {kind}")
    if not isinstance(module.weight, nn.Parameter) or nn.parameter.is_lazy(module.weight):
        raise ValueError(f"module has no initialised weight parameter to mask: {module}")
    if isinstance(module, CONVOLUTIONS) and module.transposed:
        return _TransposedZeroes(module.out_channels, module.groups)
    if isinstance(module, nn.Linear) or (isinstance(module, CONVOLUTIONS) and module.groups == 1):
        return PruningParametrization(len(module.weight))
    return ZeroesParametrization(len(module.weight))


def _checked(parametrization: Any) -> Any:
    if not hasattr(parametrization, "pruned_outputs"):
        raise TypeError(
            "parametrization must have the sets original_outputs and pruned_outputs, as a "
            f"PruningParametrization does, got {type(parametrization).__name__}"
        )
    return parametrization


def _mask_of(parametrization: Any, output: Tensor, width: int | None = None) -> Tensor:
    """True for each kept channel. A user's own parametrization has just the two sets."""
    if isinstance(parametrization, _ChannelParametrization):
        return parametrization._mask
    kept = KeptChannels(len(parametrization.original_outputs) if width is None else width)
    PrunedSet(kept).assign(parametrization.pruned_outputs)
    return kept.mask.to(output.device)


@functools.cache
def _watch_registrations() -> None:
    """Lets each parametrization meet the layer that it is registered on.

    torch shows a parametrization nothing but the weight, which does not tell a grouped or
    transposed convolution from an ordinary one, and those fail before any hook could explain.
    """
    layers: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()

    def introduce(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if name == "parametrizations" and child is not None:
            layers[child] = weakref.ref(parent)
        elif isinstance(child, parametrize.ParametrizationList) and parent in layers:
            layers[child] = layers[parent]
            for each in child:
                introduce(child, "", each)
        elif isinstance(child, _ChannelParametrization) and parent in layers:
            child._meet(layers[parent]())

    nn.modules.module.register_module_module_registration_hook(introduce)


def _neighbour(module: nn.Module, hook: ActivationReconstruction | BiasHook, step: int) -> Any:
    """Return the forward hook next to `hook`, if both use the same mask."""
    if torch.compiler.is_compiling():
        return None  # The compiler fuses the two hooks itself.
    hooks = list((compat.forward_hooks_of(module) or {}).values())
    position = hooks.index(hook) + step if hook in hooks else -1
    other = hooks[position] if 0 <= position < len(hooks) else None
    # A subclass's own `__call__` must run, and only once.
    plain = {type(hook).__call__, type(other).__call__} == _PLAIN_CALLS
    return other if plain and other.param is hook.param else None  # type: ignore[union-attr]


_PLAIN_CALLS = {ActivationReconstruction.__call__, BiasHook.__call__}


def _bias_of(module: nn.Module) -> Tensor | None:
    bias = compat.parameters_of(module).get("_bias")
    return getattr(module, "_bias", None) if bias is None else bias


def _channel_dim(module: nn.Module, output: Tensor) -> int:
    if isinstance(module, CONVOLUTIONS):
        return output.dim() - len(module.kernel_size) - 1
    if isinstance(module, (nn.Linear, nn.LayerNorm)):
        return output.dim() - 1
    for kind, unbatched_axes in INSTANCE_NORMS.items():
        if isinstance(module, kind):
            return output.dim() - unbatched_axes
    if parametrize.is_parametrized(module, "weight"):
        weight = module.parametrizations["weight"].original  # type: ignore[index, union-attr]
        if weight.dim() == 2:
            return output.dim() - 1
    return min(1, output.dim() - 1)
