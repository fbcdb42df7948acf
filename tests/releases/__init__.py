"""Files written by each release, which every later one must open. `write.py` makes them."""

import inspect
from pathlib import Path

import torch

import mylib

FOLDER = Path(__file__).parents[1] / "stored"


def tensors_of(result):
    return [result] if torch.is_tensor(result) else [t for r in result for t in tensors_of(r)]


def outputs_of(module, inputs):
    if isinstance(module, mylib.CorrBlock):
        module.build_pyramid(*inputs[:2])
        return [module.index_pyramid(inputs[2])]
    if isinstance(module, mylib.CorrelationPyramid):
        return [module(inputs[2])]
    return tensors_of(module(*inputs))


def parameters_of(function):
    """Such as "x, inplace=False, *, save='input'": a signature without its annotations."""
    found = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in found]))[1:-1]


def public_interface():
    """Each public name, with the parameters of those that are called, and each schema."""
    names = {}
    for family in ("", ".activations", ".correlation", ".lstm", ".pruning", ".quantization"):
        module = getattr(mylib, family[1:], mylib)
        for name in module.__all__:
            names[f"mylib{family}.{name}"] = None
    for name in mylib.__all__:
        value = getattr(mylib, name)
        if not name.endswith(("Function", "AutoFn", "Error")):  # Users do not call these.
            names[f"mylib.{name}"] = parameters_of(value)
        ours = [kind for kind in getattr(value, "__mro__", ()) if "mylib" in kind.__module__]
        for member in {each for kind in ours for each in vars(kind)}:
            if member == "__call__" or not member.startswith("_"):
                found = (
                    value._plain
                    if member == "apply" and hasattr(value, "_plain")
                    else getattr(value, member)
                )
                names[f"mylib.{name}.{member}"] = parameters_of(found) if callable(found) else None
    operators = [name.split("::") for name in torch._C._dispatch_get_all_op_names()]
    schemas = [
        str(getattr(getattr(torch.ops, space), name).default._schema)
        for space, name in operators
        if space in ("mylib", "mylib_export")
    ]
    return {"names": dict(sorted(names.items())), "schemas": sorted(schemas)}
