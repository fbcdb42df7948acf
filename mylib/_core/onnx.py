"""Particular nodes in an ONNX export, under either of torch's exporters."""

import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .tracing import is_tracing


class _Traced(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, compute: Any, count: int, attributes: Any, *inputs: Tensor
    ) -> Any:
        # The tracer does not follow another thread. It would trip over what it found in here.
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(torch.no_grad()(compute), *inputs).result()
        return found.detach().clone() if count == 1 else tuple(t.detach().clone() for t in found)

    @staticmethod
    def symbolic(g: Any, name: str, compute: Any, count: int, attributes: Any, *inputs: Any) -> Any:
        return g.op(name, *inputs, outputs=count, **{f"{k}_i": v for k, v in attributes.items()})


def node(
    name: str,
    inputs: Sequence[Tensor],
    compute: Callable[..., Any],
    results: Sequence[tuple[torch.dtype | int, Sequence[Any]]],
    **attributes: int,
) -> Any:
    """A standard node's output, or a tuple of several.

    The older exporter goes on with the values that `compute(*inputs)` gives. The newer one needs
    each result's dtype, which may be ONNX's number for it, and shape.
    """
    if is_tracing():
        return _Traced.apply(name, compute, len(results), attributes, *inputs)
    dtypes, shapes = zip(*results, strict=True)
    options: Any = attributes
    if len(results) == 1:
        return torch.onnx.ops.symbolic(name, inputs, options, dtype=dtypes[0], shape=shapes[0])
    return torch.onnx.ops.symbolic_multi_out(name, inputs, options, dtypes=dtypes, shapes=shapes)


def unfolded(matrix: Tensor) -> Tensor:
    """`matrix`, behind a node that only a runtime evaluates.

    An exporter would work out what is computed from narrow weights, and store that in float.
    """
    if is_tracing():
        return matrix.flatten(1)
    zeros = node("ConstantOfShape", [torch.full((1,), 2)], torch.zeros, [(torch.float32, [2])])
    return node("Expand", [matrix, zeros.long() + 1], Tensor.expand, [(matrix.dtype, matrix.shape)])


def has_opset(version: int) -> bool:
    """Whether the newer exporter is running, and was asked for at least this opset.

    torch tells a model nothing of that, so this reads the argument of the call that is under way.
    """
    if is_tracing() or torch.compiler.is_dynamo_compiling():
        return False
    frame, export = inspect.currentframe(), inspect.unwrap(torch.onnx.export).__code__
    while frame and frame.f_code is not export:
        frame = frame.f_back
    return frame is not None and (frame.f_locals.get("opset_version") or 0) >= version
