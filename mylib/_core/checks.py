"""Argument checks and dtype rules that every family shares."""

import numbers
from typing import Any

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def as_integer(name: str, value: Any) -> int:
    """`value` as a Python int, unless it is symbolic."""
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {value!r}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)  # type: ignore[return-value]


def require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def require_feature_map(name: str, tensor: Tensor) -> None:
    if tensor.dim() != 4:
        raise ValueError(f"{name} must be 4-D (B, C, H, W), got shape {tuple(tensor.shape)}")
    require_float(name, tensor)


def require_float(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float64, float32, float16 or bfloat16, got {tensor.dtype}")


def require_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} and {other_name} must be on one device, got {tensor.device} and {other.device}"
        )


def require_same_kind(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """Both must have one dtype and one device."""
    if tensor.dtype != other.dtype:
        raise TypeError(
            f"{name} and {other_name} must have one dtype, got {tensor.dtype} and {other.dtype}"
        )
    require_same_device(name, tensor, other_name, other)


def require_alike(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    """Both must have one shape, dtype and device."""
    if tensor.shape != other.shape:
        raise ValueError(
            f"{name} and {other_name} must have one shape, "
            f"got {tuple(tensor.shape)} and {tuple(other.shape)}"
        )
    if tensor.dtype is not other.dtype or not (tensor.is_cpu and other.is_cpu):
        require_same_kind(name, tensor, other_name, other)


def require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The dtype that `dtype` is computed and summed in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(accumulator(tensor.dtype))
