"""Compares native kernels with the reference on each operator's samples."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .._build.errors import NativeUnavailableError
from .._build.loader import Kernels
from . import compat

# As a fraction of the largest expected magnitude and, in half types, of an element's own.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_TYPICAL = 2


class Normal:
    """Makes seeded N(0, 1) tensors of one dtype on one device, leaving the global seed alone."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str) -> None:
        self.dtype = dtype
        self.device = torch.device(device)
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self._generator, dtype=torch.float64, device="cpu")
        return values.to(self.dtype).to(self.device)


Samples = Callable[[Normal], Iterable[tuple[Any, ...]]]


class Checkable(Protocol):
    name: str
    family: str
    samples: Samples
    variants: Samples
    native: Callable[..., Any]
    reference: Callable[..., Any]


# Every operator and shortcut, by name.
CHECKED: dict[str, Checkable] = {}


class Shortcut:
    """A call of the kernels that no operator makes. The arguments are as `Operator`'s."""

    def __init__(
        self,
        name: str,
        family: str,
        samples: Samples,
        native: Callable[..., Any],
        reference: Callable[..., Any],
        only_on: str | None = None,
    ) -> None:
        self.name, self.family, self.native, self.reference = name, family, native, reference
        self.samples, self.only_on = samples, only_on
        self.variants: Samples = lambda normal: ()
        CHECKED[name] = self


class CapturingError(Exception):
    """The check reads results back, which a CUDA graph capture forbids."""


def as_tuple(outputs: Tensor | Sequence[Tensor]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


def difference(actual: Tensor, expected: Tensor, slack: float = 1) -> str | None:
    """How two results differ beyond rounding, or None. NaN never agrees."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"{actual.dtype}{list(actual.shape)} for {expected.dtype}{list(expected.shape)}"
    if actual.numel() == 0:
        return None
    tolerance, is_narrow = slack * TOLERANCES.get(expected.dtype, 0), expected.element_size() < 4
    actual, expected = actual.double().flatten(), expected.double().flatten()
    errors = torch.where(actual == expected, 0, actual - expected).abs().nan_to_num(math.inf)
    sizes = expected.nan_to_num(0, 0, 0).abs()
    allowed = tolerance * sizes.max().expand_as(sizes)
    if is_narrow and sizes.any():
        # These are summed in float32, so an element's error follows its own size or a typical one.
        allowed = allowed.minimum(tolerance * (sizes + _TYPICAL * sizes[sizes > 0].median()))
    worst = (errors - allowed).argmax()
    error, bound = errors[worst].item(), allowed[worst].item()
    return None if error <= bound else f"an error of {error:.3g} where {bound:.3g} is allowed"


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """A user's choice of TF32 or bfloat16 would make matrix products too rough to judge by."""
    backends: Any = torch.backends
    # Parents first. A setting reads as its parent's unless it has a value of its own, so only in
    # this order is each one put back as it was, and none left pinned.
    settings = backends, backends.cudnn, backends.cuda.matmul, backends.mkldnn.matmul
    with contextlib.ExitStack() as stack:
        for setting in settings:
            if setting.fp32_precision not in ("none", "ieee"):
                stack.callback(setattr, setting, "fp32_precision", setting.fp32_precision)
                setting.fp32_precision = "ieee"
        yield


def serves(operator: Checkable, device_type: str) -> bool:
    return getattr(operator, "only_on", None) in (None, device_type)


def mismatches(operator: Checkable, kernels: Kernels, device: torch.device | str) -> Iterator[str]:
    """The reference runs on the CPU, so that a GPU runs little but the kernels."""
    for dtype in TOLERANCES if serves(operator, kernels.device) else ():
        normal = Normal(dtype, "cpu")
        with torch.no_grad(), compat.without_autocast(), _full_precision():
            calls = [*operator.samples(normal), *operator.variants(normal)]
            moved = compat.map_tensors(lambda tensor: tensor.to(device), calls)
            actual = [as_tuple(operator.native(kernels, *args)) for args in moved]
            expected = [as_tuple(operator.reference(*args)) for args in calls]
        for number, results in enumerate(zip(actual, expected, strict=True)):
            for one, other in zip(*results, strict=True):
                if found := difference(one.cpu(), other):
                    yield f"{operator.name} gives {found} ({dtype}, sample {number})"


def require_agreement(family: str, kernels: Kernels, on: torch.device) -> None:
    if on.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise CapturingError(
            "new CUDA kernels are checked on first use, which cannot happen during graph capture. "
            "Run the model once before capturing it."
        )
    operators = [each for each in CHECKED.values() if each.family == family]
    try:
        problem = next((text for each in operators for text in mismatches(each, kernels, on)), None)
    except torch.OutOfMemoryError:
        raise  # Says nothing about the kernels, so it must not be remembered against them.
    except RuntimeError as error:
        problem = str(error)
    if problem:
        raise NativeUnavailableError(
            f"the kernels failed their check against the reference: {problem}. "
            "Run `python -m mylib doctor`, and report this with its output."
        )
