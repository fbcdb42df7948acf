"""The masks that `ChannelPruner.step` puts on a model's parameters."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._core import compat
from .cuts import refresh_rnn_weights
from .sandbox import Snapshot, stored_tensors

# For each masked axis of a tensor, which positions are kept: (groups, size), as in `AxisCut`.
AxisMasks = dict[int, Tensor]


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


def _masked_modules(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    for path, module in list(model.named_modules()):
        chains: Any = module.parametrizations if parametrize.is_parametrized(module) else {}
        ours = [isinstance(link, ChannelMask) for chain in chains.values() for link in chain]
        if any(ours) and not all(ours):
            raise ValueError(f"'{path}' was given another parametrization on top of its masks")
        if any(ours):
            yield module, chains


def installed(model: nn.Module) -> dict[Tensor, ChannelMask]:
    """Return the mask of each masked parameter."""
    return {
        chain.original: chain[0]
        for _, chains in _masked_modules(model)
        for chain in chains.values()
    }


def install(model: nn.Module, masks: dict[Tensor, AxisMasks]) -> None:
    """Mask exactly these parameters."""
    current = installed(model)
    if {id(p): m.axes for p, m in current.items()} == {id(p): sorted(m) for p, m in masks.items()}:
        # Only buffers change, so a compiled model is not compiled again.
        for parameter, mask in current.items():
            for axis, flags in masks[parameter].items():
                setattr(mask, f"axis{axis}", flags)
    else:
        remove(model)
        for parameter, owners in stored_tensors(model).values():
            if parameter in masks:
                mask = ChannelMask(masks[parameter])
                for module, attribute in owners:
                    _attach(module, attribute, mask)
    refresh_rnn_weights(model)


def _attach(module: nn.Module, attribute: str, mask: ChannelMask) -> None:
    first, order = not parametrize.is_parametrized(module), list(compat.parameters_of(module))
    parametrize.register_parametrization(module, attribute, mask, unsafe=True)
    if first:
        chains: Any = module.parametrizations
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
        parameters = table | {name: chain.original for name, chain in chains.items()}
        object.__setattr__(module, "__class__", type(module).__bases__[0])
        del module.parametrizations
        table.clear()
        table.update({n: parameters[n] for n in chains.parameter_order} | parameters)
        for key in [key for key, hook in hooks.items() if hook is _release_weights]:
            del hooks[key]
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
