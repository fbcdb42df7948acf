"""Checks an int8 module's checkpoint before any of it is loaded."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

# Version 2 added float16 matrices and GRUs, so version 1 needs no migration.
VERSION = 2
PRECISIONS = {"int8": torch.int8, "float16": torch.float16, "float32": torch.float32}


def scale_name(weight_name: str) -> str:
    return weight_name.replace("weight", "scale", 1)


def no_scale(weight: Tensor) -> Tensor:
    """What stands for a float matrix's scales: ones, or zeros for float16, so that a cast shows."""
    return weight.new_full(weight.shape[:1], weight.dtype != torch.float16, dtype=torch.float32)


def _version_faults(version: Any) -> Iterator[str]:
    if version is None:
        yield (
            "it has no format_version, so it is not an int8 checkpoint. Load float weights into "
            "the float model, and then quantize that"
        )
    elif not (isinstance(version, Tensor) and version.numel() == 1 and version.item() >= 1):
        yield f"format_version is damaged: {version!r}"
    elif version.item() not in range(1, VERSION + 1):
        yield (
            f"its format_version is {version.item()}, and this mylib reads up to {VERSION}. "
            "Upgrade mylib"
        )


def _form_faults(given: Mapping[str, Any], own: Mapping[str, Tensor]) -> Iterator[str]:
    if missing := sorted(own.keys() - given.keys()):
        yield f"it lacks {', '.join(missing)}"
    if unexpected := sorted(given.keys() - own.keys()):
        yield f"the module has no {', '.join(unexpected)}"
    for name, buffer in own.items():
        tensor = given[name]
        dtypes = PRECISIONS.values() if name.startswith("weight") else (buffer.dtype,)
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
        elif name.startswith("scale") and tensor.min() <= 0 and tensor.any():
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
    return all(_is_one(scale) or not scale.any() for scale in scales) and not any(
        tensor.any() for tensor in others
    )


CURE = (
    "Loaders that fill a model's own tensors, such as from_pretrained and "
    "torch.distributed.checkpoint, cast to its dtypes. Build the module with "
    "precisions=saved.report()['precisions'] and load again, or use load_state_dict on the file's "
    "own tensors"
)


def cast_faults(tensors: Mapping[str, Tensor]) -> Iterator[str]:
    """A float matrix is saved with `no_scale`, and an int8 one reaches 127 in every row."""
    for name, weight in tensors.items():
        if not name.startswith("weight"):
            continue
        scale, now = tensors[scale_name(name)], str(weight.dtype).removeprefix("torch.")
        saved = "float32" if _is_one(scale) else "int8" if scale.any() else "float16"
        if saved == now:
            continue
        if saved == "int8":
            if torch.equal(weight, weight.round()) and weight.any():
                yield f"{name} was saved in int8 and has been cast to {weight.dtype}. {CURE}"
        elif now != "float32" and not is_blank(tensors):
            steps_of_one = saved == "float32" and (weight.abs().amax(1) == 127).all()
            if not steps_of_one:
                yield f"{name} was saved in {saved} and has been cast to {now}. {CURE}"


def validate(given: Mapping[str, Any], own: Mapping[str, Tensor], label: str) -> None:
    """Raises RuntimeError, as `load_state_dict` does, unless `given` can replace `own`."""
    version = given.get("format_version")
    for faults in (_version_faults(version), _form_faults(given, own), _value_faults(given)):
        for fault in faults:
            raise RuntimeError(f"cannot load the checkpoint of {label}: {fault}")
