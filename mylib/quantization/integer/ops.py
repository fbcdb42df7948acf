"""The operator of a linear layer on integer weights, and its backward."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core import checks
from ..._core.autotune.autotuner import Candidate
from ..._core.operator import Operator
from ..._core.selfcheck import Normal, Shortcut
from . import native, reference, storage


def _check_weight(weight: Tensor, scale: Tensor, inputs: int, group_size: int) -> None:
    if weight.dtype not in (torch.int8, torch.uint8) or weight.dim() != 2:
        raise TypeError(f"weight must be an int8 or uint8 matrix, got {weight.dtype}")
    if group_size < -1 or group_size == 0:
        raise ValueError(f"group_size must be at least 1, or -1, got {group_size}")
    bits = 4 if weight.dtype == torch.uint8 else 8
    expected = storage.shapes(weight.shape[0], inputs, bits, group_size)
    if inputs < 1 or tuple(weight.shape) != expected[0]:
        raise ValueError(
            f"x has {inputs} features, which weight {list(weight.shape)} does not take"
        )
    checks.require_float("scale", scale)
    if tuple(scale.shape) != expected[1]:
        raise ValueError(f"scale must have shape {expected[1]}, got {tuple(scale.shape)}")


def _require_beside(name: str, first: Tensor, **others: Tensor | None) -> None:
    for other, tensor in others.items():
        if tensor is not None:
            checks.require_same_device(other, tensor, name, first)


def _check(x: Tensor, weight: Tensor, scale: Tensor, bias: Any, size: int, input_size: int) -> None:
    checks.require_float("x", x)
    _check_weight(weight, scale, x.shape[-1] if x.dim() else 0, size)
    _require_beside("x", x, weight=weight, scale=scale, bias=bias)
    if input_size < -1:
        raise ValueError(f"input_group_size must be at least -1, got {input_size}")
    if bias is not None and not (bias.is_floating_point() and bias.shape == weight.shape[:1]):
        raise ValueError(f"bias must be {weight.shape[0]} floats, got shape {tuple(bias.shape)}")


def _check_backward(grad: Tensor, weight: Tensor, scale: Tensor, inputs: int, size: int) -> None:
    checks.require_float("grad", grad)
    _check_weight(weight, scale, inputs, size)
    _require_beside("grad", grad, weight=weight, scale=scale)
    if grad.shape[-1:] != weight.shape[:1]:
        raise ValueError(f"grad must have {weight.shape[0]} features, got {tuple(grad.shape)}")


def arguments(
    normal: Normal, rows: int, inputs: int, outputs: int, bits: int, size: int, input_size: int
) -> tuple[Any, ...]:
    """Random ones. Inputs to be rounded lie far from ties, so that every dtype rounds alike."""
    top, count = 2 ** (bits - 1), storage.shapes(outputs, inputs, bits, size)[1][1]
    values = (normal(outputs, inputs).float() * top / 2).round().clamp(-top, top - 1)
    scale = (normal(outputs, count).abs() + 0.5) / (top * inputs**0.5)
    x = normal(rows, inputs)
    if input_size:
        x = ((x * 40).round().clamp(-128, 127) + normal(rows, inputs).clamp(-1, 1) / 16).clamp(
            -128, 127
        )
        x[:, :: input_size if input_size > 0 else inputs] = -128
        x = x / 32
    bias = normal(outputs) if outputs % 2 else None
    return (
        x,
        storage.packed(values, bits),
        scale.to(checks.accumulator(x.dtype)),
        bias,
        size,
        input_size,
    )


def _samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for sizes in ((3, 37, 5, 8, -1, -1), (2, 64, 6, 4, 32, 32), (3, 21, 7, 4, 8, 0)):
        yield arguments(normal, *sizes)


def _variants(normal: Normal) -> Iterator[tuple[Any, ...]]:
    forms = (8, -1, -1), (8, -1, 0), (8, 16, 16), (4, 32, 32), (4, 64, 0), (4, -1, -1)
    return (arguments(normal, rows, 192, 35, *form) for form in forms for rows in (1, 7))


def _backward_samples(normal: Normal) -> Iterator[tuple[Any, ...]]:
    for x, weight, scale, _, size, _ in _samples(normal):
        yield normal(len(x), len(weight)), weight, scale, x.shape[1], size


def _trials(normal: Normal) -> Iterator[tuple[Any, ...]]:
    """From one token to a prompt, in layers of a small and of a large language model."""
    for width in (1024, 4096):
        for form in ((8, -1, -1), (4, 32, 32)):
            x, *rest = arguments(normal, 256, width, width, *form)
            yield from ((x[:rows], *rest) for rows in (1, 8, 32, 256))


def _size(x: Tensor, weight: Tensor, *rest: Any) -> tuple[int, ...]:
    return x.shape[:-1].numel(), x.shape[-1] * len(weight), 8 * weight.shape[1] // x.shape[-1]


def _save(ctx: Any, args: tuple[Any, ...], output: Tensor) -> None:
    x, weight, scale, bias, *ctx.sizes = args
    ctx.inputs, ctx.bias_dtype = x.shape[-1], None if bias is None else bias.dtype
    ctx.save_for_backward(weight, scale, x if scale.requires_grad else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (weight, scale, x), needs, (size, input_size) = (
        ctx.saved_tensors,
        ctx.needs_input_grad,
        ctx.sizes,
    )
    grad_x = linear_backward(grad, weight, scale, ctx.inputs, size) if needs[0] else None
    grad_scale = grad_bias = None
    if needs[2]:
        rounded = reference.rounded(x, input_size)
        grad_scale = reference.scale_gradient(grad, rounded, weight, size).to(scale.dtype)
    if needs[3]:
        grad_bias = checks.widened(grad).reshape(-1, len(weight)).sum(0).to(ctx.bias_dtype)
    return grad_x, None, grad_scale, grad_bias


# An `input_group_size` of -1 rounds each row of x to bytes, 0 leaves it, and any other each group.
linear = Operator(
    "integer_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, int group_size,"
    " int input_group_size) -> Tensor",
    family="quantization",
    check=_check,
    allocate=lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]),
    reference=reference.linear,
    portable=native.linear_in_tiles,
    candidate=Candidate(_trials, _size, ("rows", "weights", "bits")),
    native=native.linear,
    samples=_samples,
    variants=_variants,
    save=_save,
    backward=_backward,
    autocast=("x",),
)

linear_backward = Operator(
    "integer_linear_backward(Tensor grad, Tensor weight, Tensor scale, SymInt inputs,"
    " int group_size) -> Tensor",
    family="quantization",
    check=_check_backward,
    allocate=lambda grad, weight, scale, inputs, _: grad.new_empty(*grad.shape[:-1], inputs),
    reference=reference.linear_backward,
    portable=native.backward_in_tiles,
    native=lambda kernels, *args: native.backward_in_tiles(*args),
    samples=_backward_samples,
)


def _dequantize_natively(
    kernels: Any, x: Tensor, weight: Tensor, scale: Tensor, *rest: Any
) -> Tensor:
    result = x.new_empty(len(weight), x.shape[1])
    kernels.dequantize(weight, scale, result, x.shape[1], rest[1])
    return result


Shortcut(
    "dequantize",
    "quantization",
    samples=lambda normal: _samples(normal) if normal.dtype.itemsize <= 4 else (),
    native=_dequantize_natively,
    reference=lambda x, w, s, _, size, __: storage.dequantized(w, s, x.shape[1], size).to(x.dtype),
)
