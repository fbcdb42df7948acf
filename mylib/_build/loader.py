"""Loads each family's library once per process, building it first if the cache lacks it."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from . import cache, gpu_targets, recipe, settings, vetting
from .errors import NativeUnavailableError
from .process import process_wide
from .recipe import Recipe


_ERRORS = {"ValueError": ValueError, "MemoryError": MemoryError}


def with_error_types(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A library can only make torch raise RuntimeError. Its message starts with the real type."""

    def call(*arguments: Any) -> Any:
        try:
            return kernel(*arguments)
        except RuntimeError as error:
            kind, _, message = str(error).partition(": ")
            if kind in _ERRORS:
                raise _ERRORS[kind](message) from None
            raise

    return call


class Kernels:
    """The kernels of one device's libraries, as attributes. They write into tensors passed in."""

    # A GPU's library in the cache, beside which the timings of its kernels lie.
    entry: Path | None = None

    def __init__(self, device: str, namespace: str | None = None) -> None:
        self.device = device
        self._operators = getattr(torch.ops, namespace or f"mylib_{device}")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        # The operator's C++ entry, without the Python frame around it.
        kernel = with_error_types(getattr(self._operators, name).default.op)
        setattr(self, name, kernel)
        return kernel


class _State:
    def __init__(self) -> None:
        # All keyed by (family, device). A GPU's library is "cuda", and each GPU is "cuda:<index>".
        self.loaded: dict[tuple[str, str], Path] = {}
        self.trusted: dict[tuple[str, str], Kernels] = {}
        self.failed: dict[tuple[str, str], str] = {}
        self.warned: set[str] = set()  # Each a kind of device and a reason.
        self._new_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self.lock = threading.RLock()


state = process_wide("loader", _State)

Verifier = Callable[[str, Kernels], None]


def _build(recipes: Sequence[Recipe]) -> list[Path | NativeUnavailableError]:
    if settings.building_forbidden():
        refusal = NativeUnavailableError(
            "the cache has no usable build and MYLIB_NO_BUILD forbids compiling. "
            "Unset it and run `python -m mylib build`."
        )
        return [refusal] * len(recipes)
    from . import builder  # The warm path does without filelock and the rest.

    return builder.build(recipes)


def _open(family: str, device: str, library: Path | NativeUnavailableError) -> None:
    if isinstance(library, Exception):
        state.failed[family, device] = str(library)
        return
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        state.failed[family, device] = (
            f"{library} does not load ({error.__cause__ or error}). "
            "Run `python -m mylib clear` to build it anew."
        )
    else:
        state.loaded[family, device] = library


def _cuda_recipes_to_prebuild() -> list[Recipe]:
    """What the visible GPUs lack. Any trouble is left for the first CUDA tensor to report."""
    with contextlib.suppress(NativeUnavailableError):
        if not settings.building_forbidden() and (gpus := gpu_targets.visible_gpus()):
            wanted = (recipe.for_cuda(f, gpu_targets.wanted(gpus)) for f in recipe.families())
            return [each for each in wanted if not find_for_gpus(each, gpus)]
    return []


def find_for_gpus(wanted: Recipe, gpus: Sequence[int]) -> Path | None:
    """Any cached build of `wanted` that runs on `gpus`, such as one made ahead for several."""
    return cache.find(wanted, lambda targets: gpu_targets.covers(targets, gpus))


def load_cpu() -> None:
    """Load every family's CPU library. A family that failed before is tried again."""
    with state.lock:
        recipes = [recipe.for_cpu(f) for f in recipe.families() if (f, "cpu") not in state.loaded]
        found: dict[str, Any] = {each.family: cache.find(each) for each in recipes}
        if missing := [each for each in recipes if not found[each.family]]:
            built = _build(missing + _cuda_recipes_to_prebuild())
            found.update(zip((each.family for each in missing), built, strict=False))
        fault = vetting.objection([each for each in found.values() if isinstance(each, Path)])
        for family, library in found.items():
            state.failed.pop((family, "cpu"), None)
            is_refused = fault and isinstance(library, Path)
            _open(family, "cpu", NativeUnavailableError(fault) if is_refused else library)
        for family, device in state.loaded:
            if device == "cpu":
                state.trusted.setdefault((family, device), Kernels(device))


def _load_cuda(family: str, device: str, verify: Verifier) -> None:
    """One library serves every GPU, but each kind of GPU must pass the check by itself."""
    gpus = gpu_targets.visible_gpus()
    if (family, "cuda") not in state.loaded and (family, "cuda") not in state.failed:
        wanted = recipe.for_cuda(family, gpu_targets.wanted(gpus))
        _open(family, "cuda", find_for_gpus(wanted, gpus) or _build([wanted])[0])
    if (family, "cuda") not in state.loaded:
        raise NativeUnavailableError(state.failed[family, "cuda"])
    kernels, entry = Kernels("cuda"), state.loaded[family, "cuda"].parent
    passed = cache.note(entry, f"checked{gpu_targets.capability_of(device, gpus)}")
    if not passed.exists():
        verify(family, kernels)
        with contextlib.suppress(OSError):  # With a read-only cache, every process checks.
            passed.touch()
    kernels.entry = entry
    state.trusted[family, device] = kernels


def report_failures(device: str, families: Sequence[str], backend: str) -> None:
    """For those of `families` that failed: raise if `backend` is native, else warn once."""
    failed = [family for family in families if (family, device) in state.failed]
    if not failed:
        return
    reason = state.failed[failed[0], device]
    subject = f"mylib's native {device} kernels ({', '.join(failed)}) are unavailable"
    if backend == "native":
        raise NativeUnavailableError(f"{subject}: {reason}")
    if (kind := device.partition(":")[0]) + reason not in state.warned:
        state.warned.update(kind + state.failed[family, device] for family in failed)
        message = f"{subject}, so the slower PyTorch reference runs: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def kernels_for(family: str, device: str, backend: str | None, verify: Verifier) -> Kernels | None:
    """The kernels for "cpu" or "cuda:<index>", or None if the reference must serve.

    A failure is reported as `backend` asks, and not at all without one.
    """
    key = (family, device)
    with state.lock:
        if key not in state.trusted and key not in state.failed:
            try:
                if family not in recipe.families():
                    raise NativeUnavailableError("the sources are missing. Reinstall mylib.")
                load_cpu() if device == "cpu" else _load_cuda(family, device, verify)
            except NativeUnavailableError as error:
                state.failed[key] = str(error)
        if backend:
            report_failures(device, [family], backend)
    return state.trusted.get(key)


def load_at_import() -> None:
    backend = settings.default_backend()
    if backend != "reference":
        load_cpu()
        report_failures("cpu", recipe.families(), backend)
