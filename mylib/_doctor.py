"""Examines the installation for `python -m mylib doctor`. Compiles and writes nothing."""

import platform
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from . import __version__
from ._build import (
    builder,
    cache,
    cache_location,
    cuda_toolkit,
    gpu_targets,
    isa,
    loader,
    recipe,
    settings,
    toolchain,
)
from ._build.compiling import Tools
from ._build.errors import NativeUnavailableError
from ._core import compat
from ._core.autotune import timings


class Finding(NamedTuple):
    subject: str
    text: str
    problem: bool = False


def _compiler() -> str:
    command = toolchain.compiler()
    answer = subprocess.run([*command, "--version"], capture_output=True, text=True, timeout=30)
    if answer.returncode:
        said = answer.stderr.strip().partition("\n")[0]
        raise NativeUnavailableError(
            f"`{' '.join(command)} --version` fails ({said}). Name a working compiler in CXX."
        )
    version = answer.stdout.partition("\n")[0]
    return f"{' '.join(command)}: {version}"


def _build_folder() -> Path:
    obstacles = {folder: cache_location.obstacle(folder) for folder in cache_location.candidates()}
    for folder, obstacle in obstacles.items():
        if obstacle is None:
            return folder
    raise NativeUnavailableError(
        f"{'; '.join(map(str, obstacles.values()))}. Set MYLIB_CACHE_DIR to a folder of your own."
    )


def _toolkit() -> str:
    toolkit = cuda_toolkit.find()
    return f"{toolkit.nvcc}: version {toolkit.version}"


def _builds(recipes: list[recipe.Recipe], gpus: list[int]) -> str:
    found = [loader.find_for_gpus(each, gpus) for each in recipes]
    missing = [each for each, library in zip(recipes, found, strict=True) if not library]
    if not missing:
        return f"built, in {', '.join({str(path.parents[1]) for path in found if path})}"
    names = ", ".join(each.family for each in missing)
    if settings.building_forbidden():
        raise NativeUnavailableError(
            f"not built ({names}), and MYLIB_NO_BUILD is set. "
            "Unset it and run `python -m mylib build`."
        )
    try:
        toolkit = cuda_toolkit.find() if gpus else None
        tools, root = Tools(toolchain.compiler(), toolchain.ninja(), toolkit), _build_folder()
    except NativeUnavailableError:
        raise NativeUnavailableError(
            f"not built ({names}). Cure the above, then run `python -m mylib build`."
        ) from None
    for each in missing:
        if failure := builder.remembered_failure(root / each.name, tools.fingerprint(each.device)):
            raise NativeUnavailableError(f"{each.family}: {failure}")
    return f"not built yet ({names}); first use or `python -m mylib build` builds them"


def _routes(recipes: list[recipe.Recipe], gpus: list[int]) -> list[Finding]:
    models: dict[str, timings.Timings] = {}
    for library in filter(None, (loader.find_for_gpus(each, gpus) for each in recipes)):
        for model, note in timings.notes(library.parent):
            models.setdefault(model, {}).update(timings.read(note))
    return [
        Finding(
            "routes",
            f"{model}\n{timings.as_text(found)}",
            problem=not all(row.timing.agree for rows in found.values() for row in rows),
        )
        for model, found in models.items()
    ] or [Finding("routes", "not timed yet; first use or `python -m mylib tune` times them")]


def _finding(subject: str, look: Callable[[], object], needed: bool = True) -> Finding:
    try:
        return Finding(subject, str(look()))
    except (NativeUnavailableError, OSError, ValueError, subprocess.TimeoutExpired) as error:
        return Finding(subject, str(error), problem=needed)


def examine() -> list[Finding]:
    versions = f"{__version__}, torch {torch.__version__}, Python {platform.python_version()}"
    findings = [
        Finding("mylib", f"{versions}, {platform.system()} {platform.machine()}"),
        *(
            Finding("fallback", f"torch lacks {name}: {compat.COSTS[name]}")
            for name in compat.MISSING
        ),
        _finding("backend", settings.default_backend),
        _finding("cpu", lambda: f"{isa.selected()} (supports {', '.join(isa.supported())})"),
    ]
    if findings[-1].problem:
        return findings
    cpu = [recipe.for_cpu(family) for family in recipe.families()]
    # An image with a warm cache needs neither a compiler nor a folder to write in.
    must_build = not all(map(cache.find, cpu))
    findings += [
        _finding("compiler", _compiler, must_build),
        _finding("ninja", toolchain.ninja, must_build),
        _finding("cache", _build_folder, must_build),
        _finding("cpu kernels", lambda: _builds(cpu, [])),
    ]
    if torch.version.cuda is None:
        return [*findings, Finding("gpus", f"none: {cuda_toolkit.why_no_cuda()}")]
    gpus = gpu_targets.visible_gpus()
    cuda = [recipe.for_cuda(family, gpu_targets.wanted(gpus)) for family in recipe.families()]
    findings.append(Finding("gpus", " ".join(f"sm{gpu}" for gpu in gpus) or "none visible"))
    kernels = [_finding("cuda kernels", lambda: _builds(cuda, gpus))] if gpus else []
    findings += [_finding("nvcc", _toolkit, any(each.problem for each in kernels)), *kernels]
    return findings + (_routes(cuda, gpus) if gpus else [])


def render(findings: list[Finding]) -> str:
    lines = [f"{f.subject:<13}{'PROBLEM: ' if f.problem else ''}{f.text}" for f in findings]
    problems = sum(finding.problem for finding in findings)
    return "\n".join([*lines, "", f"Problems found: {problems}" if problems else "All is well."])
