"""Checks an int8 module's checkpoint before any of it is loaded."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

VERSION = 1


def scale_name(weight_name: str) -> str:
    return weight_name.replace("weight", "scale", 1)


def _version_faults(version: Any) -> Iterator[str]:
    if version is None:
        yield (
            "it has no format_version, so it is not an int8 checkpoint. Load float weights into "
            "the float model, and then quantize that"
        )
    elif not (isinstance(version, Tensor) and version.numel() == 1 and version.item() >= 1):
        yield f"format_version is damaged: {version!r}"
    elif version.item() != VERSION:
        yield (
            f"its format_version is {version.item()}, and this mylib reads only {VERSION}. "
            "Upgrade mylib"
        )


def _form_faults(given: Mapping[str, Any], own: Mapping[str, Tensor]) -> Iterator[str]:
    if missing := sorted(own.keys() - given.keys()):
        yield f"it lacks {', '.join(missing)}"
    if unexpected := sorted(given.keys() - own.keys()):
        yield f"the module has no {', '.join(unexpected)}"
    for name, buffer in own.items():
        tensor = given[name]
        dtypes = (torch.int8, torch.float32) if name.startswith("weight") else (buffer.dtype,)
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            yield f"{name} must be a dense tensor with values, got {type(tensor).__name__}"
        elif tensor.shape != buffer.shape:
            yield f"{name} must have shape {tuple(buffer.shape)}, got {tuple(tensor.shape)}"
        elif tensor.dtype not in dtypes:
            yield f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}"


def _value_faults(given: Mapping[str, Tensor]) -> Iterator[str]:
    for name, tensor in given.items():
        if tensor.is_floating_point() and not tensor.isfinite().all():
            yield f"{name} holds NaN or infinity"
        elif name.startswith("scale") and tensor.min() <= 0:
            yield f"{name} holds a number that is not positive"
        elif name == "calibration_power" and tensor.min() < 0:
            yield f"{name} holds a negative number"
        elif tensor.dtype == torch.int8 and tensor.min() < -127:
            yield f"{name} holds -128, outside the range of -127 to 127"
    yield from cast_faults(given)


def _is_one(scale: Tensor) -> bool:
    return bool(((scale - 1).abs() < 1e-4).all())  # An average of ones may be off by rounding.


def is_blank(tensors: Mapping[str, Tensor]) -> bool:
    """Whether no quantization has filled these tensors."""
    scales = [tensor for name, tensor in tensors.items() if name.startswith("scale")]
    others = [tensor for name, tensor in tensors.items() if name.startswith(("bias", "calib"))]
    return all(map(_is_one, scales)) and not any(tensor.any() for tensor in others)


CURE = (
    "Loaders that fill a model's own tensors, such as from_pretrained and "
    "torch.distributed.checkpoint, cast to its dtypes. Build the module with "
    "precisions=saved.report()['precisions'] and load again, or use load_state_dict on the file's "
    "own tensors"
)


def cast_faults(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """A float32 matrix is saved with scales of one, and an int8 one reaches 127 in every row."""
    for name, weight in tensors.items():
        if not name.startswith("weight"):
            continue
        unscaled = _is_one(tensors[scale_name(name)])
        if weight.dtype != torch.int8:
            if not unscaled and torch.equal(weight, weight.round()) and weight.any():
                yield f"{name} was saved in int8 and has been cast to {weight.dtype}. {CURE}"
        elif unscaled and not (weight.abs().amax(1) == 127).all() and not is_blank(tensors):
            yield f"{name} was saved in float32 and has been cast to int8, which lost it. {CURE}"


def validate(given: Mapping[str, Any], own: Mapping[str, Tensor], label: str) -> None:
    """Raises RuntimeError, as `load_state_dict` does, unless `given` can replace `own`."""
    version = given.get("format_version")
    for faults in (_version_faults(version), _form_faults(given, own), _value_faults(given)):
        for fault in faults:
            raise RuntimeError(f"cannot load the checkpoint of {label}: {fault}")
