"""Keeps tensors for later without holding their memory."""

import os
import tempfile
import threading
from typing import NamedTuple

import torch
from torch import Tensor

_IN_MEMORY = 32 * 2**20


class Spooled(NamedTuple):
    start: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Spool:
    """A temporary file, once it outgrows a small buffer. Dense tensors come back contiguous."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY)  # noqa: SIM115
        self._lock = threading.Lock()  # Backward has a thread for each device.

    def put(self, tensor: Tensor) -> Spooled | Tensor:
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
            return tensor.detach().clone()
        content = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        content.view(tensor.shape).copy_(tensor.detach())
        with self._lock:
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(content.view(torch.uint8).numpy().data)
        return Spooled(start, tensor.shape, tensor.dtype, tensor.device)

    def get(self, place: Spooled | Tensor) -> Tensor:
        if isinstance(place, Tensor):
            return place.clone()
        with self._lock:
            self._file.seek(place.start)
            content = bytearray(self._file.read(place.shape.numel() * place.dtype.itemsize))
        return torch.frombuffer(content, dtype=place.dtype).view(place.shape).to(place.device)

    def close(self) -> None:
        self._file.close()
