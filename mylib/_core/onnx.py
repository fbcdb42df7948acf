"""Particular nodes in an ONNX export, under either of torch's exporters."""

import functools
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._build.process import process_wide
from .tracing import is_exporting_to_onnx, is_tracing

Nodes = TypeVar("Nodes", bound=Callable[..., Any])
# What each operator from `exported` computes.
PLAIN_FORMS: dict[Any, Callable[..., Any]] = {}
# A namespace of their own, since they have no kernel and no gradient of their own.
_library = process_wide("export", lambda: torch.library.Library("mylib_export", "FRAGMENT"))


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
    # torch gives these results on the CPU, wherever the inputs are.
    device = inputs[0].device
    if len(results) == 1:
        found = torch.onnx.ops.symbolic(name, inputs, options, dtype=dtypes[0], shape=shapes[0])
        return found.to(device)
    several = torch.onnx.ops.symbolic_multi_out(name, inputs, options, dtypes=dtypes, shapes=shapes)
    return tuple(each.to(device) for each in several)


def exported(schema: str, plain: Callable[..., Any]) -> Callable[[Nodes], Nodes]:
    """For a function that makes nodes, to be called in any export.

    An exported program holds an operator with this schema. That runs `plain`, and still gives the
    nodes if the program is exported to ONNX.
    """

    def declare(nodes: Any) -> Any:
        name = schema.partition("(")[0]
        if not hasattr(torch.ops.mylib_export, name):  # torch allows no second one after a reload.
            _library.define(schema)
            _library.impl(
                name,
                lambda *args: (nodes if torch.onnx.is_in_onnx_export() else plain)(*args),
                "CompositeImplicitAutograd",
            )
        operator = getattr(torch.ops.mylib_export, name).default
        PLAIN_FORMS[operator] = plain

        @functools.wraps(nodes)
        def call(*args: Any) -> Any:
            return (nodes if is_exporting_to_onnx() else operator)(*args)

        return call

    return declare


def unfolded(matrix: Tensor) -> Tensor:
    """`matrix`, behind a node that only a runtime evaluates.

    An exporter would work out what is computed from narrow weights, and store that in float.
    """
    if is_tracing():
        return matrix.flatten(1)
    size = torch.full((1,), 2, device=matrix.device)
    zeros = node("ConstantOfShape", [size], torch.zeros, [(torch.float32, [2])])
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
