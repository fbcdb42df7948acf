"""What the contract test needs to know about each operator, beyond its own samples."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Case:
    # Given a tensor maker, as the operator's samples are: arguments with no elements.
    empty: Callable
    # Given a tensor maker: (arguments, the name that the error must hold) for bad calls.
    bad: Callable
    # Given a tensor maker: arguments large enough to be shared between threads.
    large: Callable
    # False if it has no gradient. The tests then leave gradients out.
    differentiable: bool = True
    # The arguments that autocast casts to its region's dtype.
    autocast: tuple[str, ...] = ()
    # What its ONNX export computes, where that is not the operator itself.
    in_onnx: Callable | None = None
    # Test names that do not apply, each with its reason. The docs must list those users can meet.
    exempt: Mapping[str, str] = dataclasses.field(default_factory=dict)


def all_cases():
    """The `CASES` of every tests/<family>/contract_cases.py, by operator name."""
    cases = {}
    for path in sorted(Path(__file__).parents[1].glob("*/contract_cases.py")):
        cases |= importlib.import_module(f"tests.{path.parent.name}.contract_cases").CASES
    return cases
