"""Writing, reading and checking the JSON form of a plan."""

import itertools
import json
from typing import Any

from ..._model.pretrained import MAX_BYTES
from ..cuts import AxisCut, Round, Shape, cut_shape

FORMAT = "mylib.pruning.plan"
VERSION = 2

_KINDS = {dict: "an object", list: "a list", int: "an integer", str: "a string"}


def render(shapes: dict[str, Shape], rounds: list[Round]) -> str:
    """Return the JSON text, with a line for each tensor."""

    def table(entries: dict[str, Any], indent: str) -> str:
        lines = [f"\n{indent}  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()]
        return "{" + ",".join(lines) + f"\n{indent}}}" if lines else "{}"

    def one_round(each: Round) -> str:
        tensors = {name: [cut._asdict() for cut in cuts] for name, cuts in each.tensors.items()}
        config = f',\n    "config": {table(each.config, "    ")}'
        return (
            f'{{\n    "tensors": {table(tensors, "    ")},'
            f'\n    "attributes": {table(each.attributes, "    ")}{config}\n  }}'
        )

    return (
        f'{{\n  "format": "{FORMAT}",\n  "version": {VERSION},\n  "shapes": {table(shapes, "  ")},'
        f'\n  "rounds": [{", ".join(map(one_round, rounds))}]\n}}\n'
    )


def parse(content: bytes) -> tuple[dict[str, Shape], list[Round]]:
    """Return the dense shapes and the rounds, or raise `ValueError` naming the fault."""
    document = _expect(_decode(content), dict, "the file")
    if document.get("format") != FORMAT:
        raise ValueError(f'"format" must be "{FORMAT}", got {_brief(document.get("format"))}')
    version = document.get("version")
    if type(version) is not int or not 1 <= version <= VERSION:
        raise ValueError(f'"version" is {_brief(version)}, and this mylib reads 1 to {VERSION}')
    _fields(document, "the file", "format", "version", "shapes", "rounds")
    shapes = {
        name: tuple(_integers(shape, f"shapes['{name}']"))
        for name, shape in _expect(document["shapes"], dict, '"shapes"').items()
    }
    current = dict(shapes)
    rounds = [
        _parse_round(entry, current, f"rounds[{number}]", version)
        for number, entry in enumerate(_expect(document["rounds"], list, '"rounds"'))
    ]
    return shapes, rounds


def _decode(content: bytes) -> Any:
    if len(content) > MAX_BYTES:
        raise ValueError(f"the file is over the limit of {MAX_BYTES >> 20} MiB")
    if not content.strip():
        raise ValueError("the file is empty")
    try:
        # Given bytes, json detects UTF-8, -16 and -32, with or without a byte order mark.
        return json.loads(content, object_pairs_hook=_without_duplicates)
    except json.JSONDecodeError as error:
        raise ValueError(f"bad JSON: {error}") from None
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not JSON text: byte {error.start} is not Unicode") from None
    except RecursionError:
        raise ValueError("bad JSON: nested too deeply") from None


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f'the key "{key}" appears twice')
        result[key] = value
    return result


def _parse_round(entry: Any, shapes: dict[str, Shape], where: str, version: int) -> Round:
    """Parse one round and advance `shapes` past it."""
    _fields(entry, where, "tensors", "attributes", *["config"] * (version > 1))
    result = Round({}, {}, {})
    for name, entries in _expect(entry["tensors"], dict, f"{where}.tensors").items():
        place = f"{where}.tensors['{name}']"
        if name not in shapes:
            raise ValueError(f'{place} is not listed under "shapes"')
        cuts = [_parse_cut(cut, shapes[name], place) for cut in _expect(entries, list, place)]
        if len({cut.axis for cut in cuts}) != len(cuts):
            raise ValueError(f"{place} cuts an axis twice")
        result.tensors[name], shapes[name] = cuts, cut_shape(shapes[name], cuts)
    for name, pair in _expect(entry["attributes"], dict, f"{where}.attributes").items():
        place = f"{where}.attributes['{name}']"
        if len(_integers(pair, place)) != 2 or not pair[0] >= pair[1] >= 1:
            raise ValueError(f"{place} must be a width and a smaller one, got {_brief(pair)}")
        result.attributes[name] = (pair[0], pair[1])
    for name, pair in _expect(entry.get("config", {}), dict, f"{where}.config").items():
        place = f"{where}.config['{name}']"
        if len(_expect(pair, list, place)) != 2 or "config" not in name.split(".")[:-1]:
            raise ValueError(
                f"{place} must be a config's field with two values, got {_brief(pair)}"
            )
        for value in (value for value in pair if value is not None):
            _integers(value if type(value) is list else [value], place)
        result.config[name] = (pair[0], pair[1])
    return result


def _parse_cut(entry: Any, shape: Shape, where: str) -> AxisCut:
    _fields(entry, where, "axis", "keep")
    axis = _expect(entry["axis"], int, f"{where}.axis")
    if not 0 <= axis < len(shape):
        raise ValueError(f"{where}.axis is {axis}, out of range for shape {shape}")
    where += ".keep"
    rows = [_integers(row, f"a row of {where}") for row in _expect(entry["keep"], list, where)]
    if not rows or not all(rows):
        raise ValueError(f"{where} is empty: an axis must keep at least one index")
    if len(rows) > 1 and (axis == 0 or shape[0] % len(rows) or shape[0] == 0):
        raise ValueError(f"{where} has {len(rows)} rows, which are not groups of shape {shape}")
    for row in rows:
        if len(row) != len(rows[0]):
            raise ValueError(f"{where} has rows of different lengths")
        if max(row) >= shape[axis]:
            raise ValueError(f"{where} has index {max(row)}, out of range for size {shape[axis]}")
        for first, second in itertools.pairwise(row):
            if first >= second:
                raise ValueError(f"{where} must ascend without duplicates: {first}, {second}")
    return AxisCut(axis, rows)


def _brief(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 40 else text[:37] + "..."


def _expect(value: Any, kind: type, where: str) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{where} must be {_KINDS[kind]}, got {_brief(value)}")
    return value


def _fields(value: Any, where: str, *names: str) -> None:
    for name in names:
        if name not in _expect(value, dict, where):
            raise ValueError(f'{where} lacks the key "{name}"')
    for name in value:
        if name not in names:
            raise ValueError(f'{where} has the unknown key "{name}"')


def _integers(value: Any, where: str) -> list[int]:
    for item in _expect(value, list, where):
        if type(item) is not int or item < 0:
            raise ValueError(f"{where} must hold integers from 0 up, got {_brief(item)}")
    return value
