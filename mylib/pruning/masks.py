"""The masks that `ChannelPruner.step` puts on a model's parameters."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._core import compat
from .._model.state import Snapshot, stored_tensors
from ..quantization import FakeQuantize
from .cuts import refresh_rnn_weights

# For each masked axis of a tensor, which positions are kept: (groups, size), as in `AxisCut`.
AxisMasks = dict[int, Tensor]

_KEPT = "kept_channels"


class ChannelMask(nn.Module):
    """A parametrization that zeroes whole slices. It has a buffer `axis<n>` for each axis."""

    def __init__(self, masks: AxisMasks) -> None:
        super().__init__()
        self.axes = sorted(masks)
        for axis, mask in masks.items():
            self.register_buffer(f"axis{axis}", mask)

    def reset_parameters(self) -> None:
        """Keep every position."""
        for mask in self.buffers():
            mask.fill_(True)

    def masks(self) -> AxisMasks:
        return {axis: getattr(self, f"axis{axis}") for axis in self.axes}

    def forward(self, weight: Tensor) -> Tensor:
        for axis, mask in self.masks().items():
            shape = [1] * weight.dim()
            if len(mask) > 1:
                mask, shape[0] = mask.repeat_interleave(len(weight) // len(mask), 0), len(weight)
            shape[axis] = -1
            weight = weight * mask.view(shape)
        return weight

    def extra_repr(self) -> str:
        return f"axes={self.axes}"


class Refill:
    """A hook that makes a normalisation take its statistics over the kept channels alone.

    It gives the masked channels of the input the mean and variance of the kept ones, which takes
    at least two of them. The mask is the module's buffer `kept_channels`.
    """

    def __init__(self, axis: int, correction: float) -> None:
        self.axis, self.correction = axis, correction

    def __call__(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if args:
            return (self._refilled(args[0], getattr(module, _KEPT)), *args[1:]), kwargs
        name = next(name for name, value in kwargs.items() if isinstance(value, Tensor))
        return args, kwargs | {name: self._refilled(kwargs[name], getattr(module, _KEPT))}

    def _refilled(self, x: Tensor, kept: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        kept = kept.view(-1, *[1] * (-1 - self.axis))
        count, masked = kept.sum(), (~kept).sum().to(dtype)
        mean = torch.where(kept, x.to(dtype), 0).sum(self.axis, keepdim=True) / count
        squares = torch.where(kept, x - mean, 0).square().sum(self.axis, keepdim=True)
        spread = (squares / (count - self.correction)).clamp(min=torch.finfo(dtype).tiny).sqrt()
        # Evenly spaced numbers with mean 0 and variance 1.
        ramp = ((~kept).cumsum(0) - (masked + 1) / 2) * (12 / (masked**2 - 1).clamp(min=1)).sqrt()
        return torch.where(kept, x, (mean + spread * ramp).to(x.dtype))


def _masked_modules(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for path, module in list(model.named_modules()):
        chains: Any = module.parametrizations if parametrize.is_parametrized(module) else {}
        links = [link for chain in chains.values() for link in chain]
        if any(isinstance(link, ChannelMask) for link in links):
            if not all(isinstance(link, ChannelMask | FakeQuantize) for link in links):
                raise ValueError(f"'{path}' was given another parametrization on top of its masks")
            yield module, chains


def _refills(model: nn.Module) -> Iterator[tuple[str, nn.Module, int]]:
    for path, module in model.named_modules():
        if _KEPT in compat.buffers_of(module):
            hooks = compat.forward_pre_hooks_of(module, "Masking a normalisation")
            for key in [key for key, hook in hooks.items() if isinstance(hook, Refill)]:
                yield path, module, key


def installed(model: nn.Module) -> dict[Tensor, ChannelMask]:
    """Return the mask of each masked parameter."""
    return {
        chain.original: chain[0]
        for _, chains in _masked_modules(model)
        for chain in chains.values()
        if isinstance(chain[0], ChannelMask)
    }


def install(
    model: nn.Module, masks: dict[Tensor, AxisMasks], norms: dict[str, tuple[Refill, Tensor]]
) -> None:
    """Mask exactly these parameters, and these normalisations by their paths."""
    current = installed(model)
    same = {id(p): m.axes for p, m in current.items()} == {
        id(p): sorted(m) for p, m in masks.items()
    }
    if same and {path for path, *_ in _refills(model)} == norms.keys():
        # Only buffers change, so a compiled model is not compiled again.
        for parameter, mask in current.items():
            for axis, flags in masks[parameter].items():
                setattr(mask, f"axis{axis}", flags)
    else:
        remove(model)
        layers = {
            chain: (module, name)
            for module in filter(parametrize.is_parametrized, model.modules())
            for name, chain in module.get_submodule("parametrizations").named_children()
        }
        for parameter, owners in stored_tensors(model).values():
            if parameter in masks:
                mask = ChannelMask(masks[parameter])
                for module, attribute in owners:
                    _attach(*layers.get(module, (module, attribute)), mask)
        for path, (hook, _) in norms.items():
            model.get_submodule(path).register_forward_pre_hook(hook, with_kwargs=True)
    for path, (_, flags) in norms.items():
        model.get_submodule(path).register_buffer(_KEPT, flags)
    refresh_rnn_weights(model)


def _own_class(module: nn.Module, without: Iterable[str] = ()) -> None:
    """Give a parametrized module a class of its own: its deep copies share the present one."""
    kind = type(module)
    members = {name: value for name, value in vars(kind).items() if name not in without}
    object.__setattr__(module, "__class__", type(kind.__name__, kind.__bases__, members))


def _attach(module: nn.Module, attribute: str, mask: ChannelMask) -> None:
    order, quantized = list(compat.parameters_of(module)), parametrize.is_parametrized(module)
    if quantized:
        _own_class(module)
    if parametrize.is_parametrized(module, attribute):
        # Before the quantizer, which then observes what it will see after the cut.
        module.parametrizations[attribute].insert(0, mask)  # type: ignore[index, union-attr, operator]
    else:
        parametrize.register_parametrization(module, attribute, mask, unsafe=True)
    chains: Any = module.parametrizations
    if not hasattr(chains, "parameter_order"):
        chains.parameter_order = order  # An optimizer's checkpoint goes by this order.
        if isinstance(module, nn.RNNBase):
            module.register_forward_hook(_release_weights)


def _release_weights(module: nn.RNNBase, inputs: Any, output: Any) -> None:
    """Keep a recurrent layer copyable: it caches its masked weights, with their grad_fn."""
    compat.detach_rnn_cache(module)


def remove(model: nn.Module) -> None:
    """Take all masks off, leaving the stored values.

    torch's `remove_parametrizations` edits a class that deep copies of the model share, which
    would break those copies.
    """
    for module, chains in _masked_modules(model):
        table, hooks = compat.parameters_of(module), compat.forward_hooks_of(module) or {}
        for chain in chains.values():
            if isinstance(chain[0], ChannelMask):
                del chain[0]
        freed = {name: chains.pop(name).original for name in list(chains) if not len(chains[name])}
        order, parameters = vars(chains).pop("parameter_order"), table | freed
        if len(chains):
            _own_class(module, without=freed)
        else:
            object.__setattr__(module, "__class__", type(module).__bases__[0])
            del module.parametrizations
        table.clear()
        table.update({name: parameters[name] for name in order if name in parameters} | parameters)
        for key in [key for key, hook in hooks.items() if hook is _release_weights]:
            del hooks[key]
    for _, module, key in list(_refills(model)):
        del compat.forward_pre_hooks_of(module, "Masking a normalisation")[key]
        delattr(module, _KEPT)
    refresh_rnn_weights(model)


@contextlib.contextmanager
def lifted(model: nn.Module) -> Iterator[None]:
    """Show the body the model without its masks."""
    snapshot = Snapshot(model)
    try:
        remove(model)
        yield
    finally:
        snapshot.restore()
