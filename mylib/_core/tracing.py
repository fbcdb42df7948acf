"""Whether a graph is being recorded."""

import torch

from .compat import is_exporting as is_exporting

# Under this tracer sizes are tensors, and comparing them warns.
is_tracing = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_recording() -> bool:
    return torch.compiler.is_compiling() or is_tracing()


def is_exporting_to_onnx() -> bool:
    return is_recording() and torch.onnx.is_in_onnx_export()


def is_exporting_graph() -> bool:
    """To ONNX, or to a program that may go on to ONNX."""
    return is_exporting() or is_exporting_to_onnx()
