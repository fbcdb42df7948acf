"""The way out of mylib for an exported program."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .onnx import PLAIN_FORMS
from .operator import OPERATORS


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A table for `ExportedProgram.run_decompositions` that replaces every operator of mylib.

    The result holds only torch's own operators, so it loads and runs without mylib, as in C++ or
    ExecuTorch. It is for inference: it runs the slower plain formulas, and has no surrogate
    gradients. Merge the table into `torch.export.default_decompositions()` to get core ATen.

    Returns:
        A new dict from each `torch.ops.mylib` operator to its formula, with the same shapes.

    Example:
        >>> inputs = tuple(torch.randn(2, 1, 4, 6, 8))
        >>> program = torch.export.export(SpatialCorrelationSampler(patch_size=3), inputs)
        >>> plain = program.run_decompositions(mylib.decompositions())
        >>> ["ops.mylib" in each.graph_module.code for each in (program, plain)]
        [True, False]
    """
    table = {each.op: partial(each.decompose, for_inference=True) for each in OPERATORS.values()}
    return PLAIN_FORMS | table
