"""Reading what a module's tensors hold, which loaders and averagers change without telling it."""

import torch
from torch import Tensor

from . import compat
from .tracing import is_recording

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def has_values(tensor: Tensor) -> bool:
    """Whether Python may read `tensor`: it is real, and no graph would keep what was read."""
    if is_recording() or type(tensor) not in _PLAIN_TYPES:
        return False
    return compat.has_storage(tensor) and not tensor.is_meta


def is_at_hand(tensor: Tensor) -> bool:
    """Whether reading it also waits for no GPU, and hides nothing from a dispatch mode."""
    return tensor.is_cpu and has_values(tensor) and not compat.maybe_in_dispatch_mode()


def fingerprint(tensor: Tensor) -> object:
    """Differs once `tensor` has been replaced or changed in place, except through `.data`."""
    version = compat.version(tensor)
    return object() if version is None else (id(tensor), tensor.data_ptr(), version)


class Watch:
    """Sees whether a tensor is changed in place, without keeping its memory."""

    def __init__(self, tensor: Tensor) -> None:
        self._alias = tensor.detach()
        self._alias.data = tensor.new_empty(0)  # This keeps the counter that the two share.
        self.restart()

    @staticmethod
    def works_on(tensor: Tensor) -> bool:
        return compat.version(tensor) is not None

    def restart(self) -> None:
        self._count = compat.version(self._alias)

    def changed(self) -> bool:
        return compat.version(self._alias) != self._count
