"""Fails if mylib uses a private name of another library outside the files that may.

A name with one leading underscore is foreign if mylib defines it nowhere, or if torch's base
classes have it too.
"""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

EXEMPT = ("_core/compat.py", "_build/compile_child.py", "_model/hf_quantizer.py")
# Documented despite the underscore: namedtuple's, and names that torch's own protocols ask for.
PUBLIC = {"_asdict", "_fields", "_make", "_replace", "_FLOAT_MODULE", "_init_weights"}
TORCHS = {*dir(torch.nn.LSTM(1, 1)), *dir(torch.Tensor), *dir(torch.ops.aten.add.Tensor)}


def is_private(name: str) -> bool:
    return name.startswith("_") and not name.endswith("__") and name not in {"_", *PUBLIC}


def defined(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield from [node.attr] * isinstance(node.ctx, ast.Store)


def foreign(node: ast.AST, ours: set[str]) -> list[str]:
    if isinstance(node, ast.Attribute):
        through_torch = ast.unparse(node).startswith(("torch.", "nn."))
        return [node.attr] * (through_torch or node.attr in TORCHS or node.attr not in ours)
    if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
        paths = [getattr(node, "module", ""), *(alias.name for alias in node.names)]
        return ".".join(paths).split(".")
    if isinstance(node, ast.FunctionDef):
        return [node.name] * hasattr(torch.nn.Module, node.name)
    return [node.value] if isinstance(node, ast.Constant) and node.value in TORCHS else []


def faults(package: Path) -> Iterator[str]:
    trees = {path: ast.parse(path.read_text("utf-8")) for path in sorted(package.rglob("*.py"))}
    checked = {path: tree for path, tree in trees.items() if not path.as_posix().endswith(EXEMPT)}
    # `_bias` is the attribute in which a masked layer keeps its bias.
    ours = {"_bias", *(name for tree in trees.values() for name in defined(tree))}
    for path, tree in checked.items():
        for node in ast.walk(tree):
            for name in filter(is_private, foreign(node, ours)):
                yield f"{path}:{node.lineno}: {name} is private; reach it through _core/compat.py"


if __name__ == "__main__":
    package = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "mylib"
    sys.exit("\n".join(faults(package)) or None)
