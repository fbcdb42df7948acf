"""The command line: `python -m mylib doctor | build | check | tune | key | clear`."""

import argparse
import hashlib
import sys
from pathlib import Path

import torch

from . import _doctor
from ._build import builder, cache, cache_location, gpu_targets, recipe, settings, vetting
from ._build.errors import NativeUnavailableError
from ._build.recipe import Recipe
from ._core import selfcheck
from ._core.autotune import autotuner, timings
from ._core.backend import backend
from ._core.operator import load


def _recipes(cuda_arch: str | None) -> list[Recipe]:
    """The CPU libraries, and the CUDA ones for the named, listed or visible GPUs."""
    targets: gpu_targets.Targets = ()
    if cuda_arch is not None:
        targets = gpu_targets.parse(cuda_arch)
        if not targets:
            raise ValueError(f"--cuda-arch {cuda_arch} names the visible GPUs, and there are none.")
    elif torch.version.cuda:
        targets = gpu_targets.ahead(gpu_targets.visible_gpus())
    recipes = [recipe.for_cpu(family) for family in recipe.families()]
    return recipes + [recipe.for_cuda(family, targets) for family in recipe.families() if targets]


def build(options: argparse.Namespace) -> int:
    """Build what the cache lacks, even if it failed before."""
    recipes = _recipes(options.cuda_arch)
    results: dict[str, builder.Result | None] = {each.name: cache.find(each) for each in recipes}
    if missing := [each for each in recipes if not results[each.name]]:
        if settings.building_forbidden():
            raise NativeUnavailableError("MYLIB_NO_BUILD forbids compiling. Unset it to build.")
        built = builder.build(missing, retry=True)
        results.update(zip((each.name for each in missing), built, strict=True))
    ready = [
        path for r in recipes if r.device == "cpu" and isinstance(path := results[r.name], Path)
    ]
    if fault := vetting.objection(ready, retry=True):
        raise NativeUnavailableError(f"the CPU kernels were built, but {fault}")
    for each in recipes:
        result = results[each.name]
        stream = sys.stderr if isinstance(result, Exception) else sys.stdout
        print(f"{each.family} for {each.device}: {result}", file=stream)
    return int(any(isinstance(result, Exception) for result in results.values()))


def _gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def check(options: argparse.Namespace) -> int:
    """Compare every native operator with its reference, on every device."""
    failures = 0
    for device in (torch.device("cpu"), *_gpus()):
        for operator in selfcheck.CHECKED.values():
            with backend("native"):
                kernels = load(operator.family, device)
            assert kernels
            if not selfcheck.serves(operator, device.type):
                continue
            problems = list(selfcheck.mismatches(operator, kernels, device))
            print(f"{device} {operator.name}: {'; '.join(problems) or 'ok'}")
            failures += len(problems)
    return int(failures > 0)


def tune(options: argparse.Namespace) -> int:
    """Time the kernels against torch's own operators anew, on each model of GPU."""
    if not (models := {timings.model_of(device): device for device in _gpus()}):
        raise ValueError("no GPU is visible, and on the CPU the kernels always run.")
    agree = True
    for model, device in models.items():
        shown: timings.Timings = {}
        notes: dict[Path, timings.Timings] = {}
        for tuner in autotuner.AUTOTUNERS.values():
            with backend("native"):
                kernels = load(tuner.family, device)
            assert kernels and kernels.entry
            kept = notes.setdefault(timings.note(kernels.entry, device), {})
            for name, rows, lasting in tuner.time_all(device):
                shown[name] = rows
                kept |= {name: rows} if lasting else {}
        print(f"{model}\n{timings.as_text(shown)}")
        for note, kept in notes.items():
            timings.write(note, kept)
        agree &= all(row.timing.agree for rows in shown.values() for row in rows)
    return int(not agree)


def key(options: argparse.Namespace) -> int:
    """Print one key for everything that `build` would make, to name a CI cache."""
    names = " ".join(each.name for each in _recipes(options.cuda_arch))
    print(hashlib.sha256(names.encode()).hexdigest()[:32])
    return 0


def clear(options: argparse.Namespace) -> int:
    """Remove mylib's builds from the cache, and nothing else."""
    in_use = [recipe.for_cpu(family) for family in recipe.families()]
    if torch.version.cuda:
        in_use += [recipe.for_cuda(family, ()) for family in recipe.families()]
    keep = frozenset(each.stem for each in in_use if options.unused)
    for root in filter(lambda folder: folder.is_dir(), cache_location.candidates()):
        with builder.locked(root):
            removed, loaded = cache.clear(root, keep)
        print(f"removed {len(removed)} items from {root}")
        if loaded:
            raise OSError(
                f"{len(loaded)} builds are in use, and stay. Stop what has imported mylib."
            )
    return 0


def doctor(options: argparse.Namespace) -> int:
    """Show what was found, what is wrong and how to cure it."""
    findings = _doctor.examine()
    print(_doctor.render(findings))
    return int(any(finding.problem for finding in findings))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m mylib", description="Manage mylib's kernels.")
    commands = parser.add_subparsers(dest="command", required=True)
    for run in (doctor, build, check, tune, key, clear):
        command = commands.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        if run in (build, key):
            command.add_argument("--cuda-arch", help='GPU architectures, such as "8.0;9.0+PTX"')
        if run is clear:
            command.add_argument("--unused", action="store_true", help="keep this install's builds")
    options = parser.parse_args()
    try:
        return options.run(options)
    except (NativeUnavailableError, OSError, ValueError) as error:
        print(f"mylib: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
