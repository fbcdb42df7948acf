"""Declares an operator once: schema, fake kernel, autograd, autocast, transforms and routing.

A call takes one of three routes:

- Plain tensors in eager mode skip the dispatcher, whose Python round trips cost more than a small
  kernel does.
- What records a graph (compile, export, trace, modes, subclasses) sees `torch.ops.mylib.<name>`.
- What must look inside (`torch.func`, forward-mode AD, ONNX export, DTensors, jagged tensors) sees
  the reference.
"""

import contextlib
import re
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from .._build import loader
from .._build.errors import NativeUnavailableError
from .._build.loader import Kernels
from .._build.process import process_wide
from . import backend, compat, selfcheck
from .autotune import autotuner
from .compat import (
    any_autocast,
    any_requires_grad,
    has_storage,
    in_forward_mode,
    maybe_in_dispatch_mode,
    maybe_transformed,
)
from .tracing import is_exporting_to_onnx, is_tracing

OPERATORS: dict[str, "Operator"] = {}

_library = process_wide("library", lambda: torch.library.Library("mylib", "FRAGMENT"))
_registered: set[str] = process_wide("operators", set)
_trusted = loader.state.trusted
_chosen_backend = backend.current
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


def _in_pieces(value: Any) -> bool:
    """Whether `value` is a nested tensor or a DTensor."""
    return isinstance(value, Tensor) and (value.is_nested or hasattr(value, "device_mesh"))


def needs_reference(first: Any) -> bool:
    """Whether a call with this first argument goes where only torch's own operators are known."""
    if compat.BEFORE_TRANSFORMS is None and maybe_transformed():
        return True
    return _in_pieces(first) or torch.onnx.is_in_onnx_export()


def is_eager(first: Any, *others: Any) -> bool:
    """Whether these are plain tensors, and only autograd could be watching a call on them."""
    if (
        is_dynamo_compiling()
        or type(first) not in PLAIN_TYPES
        or maybe_in_dispatch_mode()
        or has_torch_function_unary(first)
        or maybe_transformed()
        or is_tracing()
        or first.is_nested
        or not has_storage(first)
    ):
        return False
    for tensor in others:
        if type(tensor) not in PLAIN_TYPES or tensor.is_nested or not has_storage(tensor):
            return False
    return not in_forward_mode((first,) + others)  # noqa: RUF005


def eager_kernels(family: str, first: Any, *others: Any) -> Kernels | None:
    """The kernels for an eager call, which skips the checks. Autocast is the caller's business."""
    return kernels_for(family, first) if is_eager(first, *others) else None


def kernels_for(family: str, tensor: Tensor, quietly: bool = False) -> Kernels | None:
    """Those of the tensor's device and the chosen backend. `quietly` never warns or raises."""
    device = "cpu" if tensor.is_cpu else f"cuda:{tensor.get_device()}" if tensor.is_cuda else None
    if device and _chosen_backend() != "reference":
        return _trusted.get((family, device)) or load(family, tensor.device, quietly)
    return None


def _picker(places: list[int], optional: set[int]) -> Callable[[tuple[Any, ...]], Sequence[Any]]:
    """Takes the tensors out of a call's arguments, in C where none is optional."""
    if optional:
        return lambda args: [args[i] for i in places if args[i] is not None or i not in optional]
    return itemgetter(*places) if places[1:] else itemgetter(slice(1))


class Operator:
    """An operator, callable with the positional arguments of its schema.

    Args:
        schema: Such as `"scale(Tensor x, float factor) -> Tensor"`. The first argument is a tensor,
            and its device picks the kernels. Lists of tensors are not supported.
        family: The folder under `_native` that holds the kernels.
        check: Raises `ValueError` or `TypeError` for bad arguments. Runs on every route.
        check_values: Likewise for what tensors hold. Runs only where they hold real data.
        allocate: Returns uninitialised outputs, and so fixes their shapes and strides.
        reference: The definition in differentiable PyTorch.
        portable: The same in few, large torch operators, if the definition is slow. It serves where
            there are no kernels, and in graphs that leave mylib.
        candidate: How to time the portable route, or another, against the kernel on a GPU. Under
            the "auto" backend the quicker one then runs there.
        native: Takes the device's `Kernels`, then the arguments, and returns the outputs.
        samples: Yields small argument tuples, to check native against reference.
        variants: Yields more for that check alone: real models' settings, and whatever else it
            takes to reach every variant of the kernels. Their reference may be slow to compile.
        save: `save(ctx, args, output)` keeps what `backward` needs.
        backward: `backward(ctx, *grads)` returns a tuple of gradients for the leading arguments.
            Without it the reference is differentiated, which suits an operator that is itself a
            backward pass, and gives double backward.
        autocast: The arguments that autocast casts to its region's dtype.
        pointwise: Whether the reference works element by element, and so can take DTensors and
            jagged tensors.
    """

    def __init__(
        self,
        schema: str,
        *,
        family: str,
        check: Callable[..., None],
        allocate: Callable[..., Any],
        reference: Callable[..., Any],
        native: Callable[..., Any],
        samples: selfcheck.Samples,
        variants: selfcheck.Samples = lambda normal: (),
        portable: Callable[..., Any] | None = None,
        candidate: autotuner.Candidate | None = None,
        check_values: Callable[..., None] | None = None,
        save: Callable[[Any, tuple[Any, ...], Any], None] | None = None,
        backward: Callable[..., tuple[Tensor | None, ...]] | None = None,
        autocast: Sequence[str] = (),
        pointwise: bool = False,
    ) -> None:
        self.name = schema.partition("(")[0]
        self.family = family
        self.check = check
        self.check_values = check_values
        self.allocate = allocate
        self.reference = reference
        self.portable = portable or reference
        self.tuner = candidate and autotuner.Autotuner(
            self.name, family, self, candidate._replace(run=candidate.run or self._portably)
        )
        self.native = native
        self.samples = samples
        self.variants = variants
        self.save = save
        self.backward = backward
        self.pointwise = pointwise
        arguments = re.findall(r"(\S+) (\w+)[,)]", schema.partition("(")[2].partition("->")[0])
        self._tensors = {i: name for i, (kind, name) in enumerate(arguments) if "Tensor" in kind}
        self._optional = {i for i, (kind, _) in enumerate(arguments) if kind.endswith("?")}
        self._tensors_in = _picker([*self._tensors], self._optional)
        self._lists = {i for i, (kind, _) in enumerate(arguments) if kind.endswith("[]")}
        self.autocast = {i for i, name in self._tensors.items() if name in autocast}
        self._record = recorder(self, self._compute) if backward else self.decompose
        # After a reload the first registration stays: torch allows no second one.
        if self.name not in _registered:
            self._register(schema)
            _registered.add(self.name)
        self.op = getattr(torch.ops.mylib, self.name).default
        OPERATORS[self.name] = selfcheck.CHECKED[self.name] = self

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling() or not is_eager(*self._tensors_in(args)):
            self._require_tensors(args)
            return self.decompose(*args) if needs_reference(args[0]) else self.op(*args)
        if any_autocast():
            return self._cast_and_run(self, *args)
        if torch.is_grad_enabled() and any_requires_grad(*args):
            return self._record(*args)
        return self._compute(*args)

    def _require_tensors(self, args: tuple[Any, ...]) -> None:
        for index, name in self._tensors.items():
            value = args[index]
            if _in_pieces(value) and (
                not self.pointwise or (value.is_nested and value.layout == torch.strided)
            ):
                found = f"nested tensor ({value.layout})" if value.is_nested else "DTensor"
                raise TypeError(f"{name} must be a dense local tensor, got a {found}")
            if isinstance(value, Tensor) or (value is None and index in self._optional):
                continue
            if not isinstance(value, torch.fx.Proxy):
                raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")

    def _with_lists(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """AOTInductor passes None for an empty list."""
        if not self._lists:
            return args
        return tuple([] if a is None and i in self._lists else a for i, a in enumerate(args))

    def _compute(self, *args: Any) -> Any:
        """Run the kernel, or else the reference, with no thought for gradients."""
        self.check(*args)
        if self.check_values:
            self.check_values(*args)
        kernels = kernels_for(self.family, args[0])
        if not kernels:
            return self._portably(*args)
        tuner = kernels.entry and self.tuner
        if tuner and tuner.torch_wins(kernels, args[0], tuner.candidate.size(*args)):
            with contextlib.suppress(torch.OutOfMemoryError):
                return tuner.in_torch(*args)
        return self.native(kernels, *args)

    def _portably(self, *args: Any) -> Any:
        # Copied, because compiled graphs rely on the strides that `allocate` promises.
        outputs, values = self.allocate(*args), self.portable(*args)
        if isinstance(outputs, Tensor):
            return outputs.copy_(values)
        return tuple(output.copy_(value) for output, value in zip(outputs, values, strict=True))

    def decompose(self, *args: Any, for_inference: bool = False) -> Any:
        """The call in torch's own operators. Only the definition takes every transform."""
        formula = self.portable if for_inference or is_exporting_to_onnx() else self.reference

        def run(*args: Any) -> Any:
            if not is_tracing():  # There, sizes are tensors, and comparing them warns.
                self.check(*args)
            return formula(*args)

        return self._cast_and_run(run, *args) if any_autocast() else run(*args)

    def _cast_and_run(self, run: Callable[..., Any], *args: Any) -> Any:
        cast = list(args)
        device = args[0].device.type
        if self.autocast and torch.amp.is_autocast_available(device):
            for index in self.autocast if torch.is_autocast_enabled(device) else ():
                tensor = args[index]
                if tensor is not None and tensor.is_floating_point() and tensor.element_size() < 8:
                    cast[index] = tensor.to(torch.get_autocast_dtype(device))
        with compat.without_autocast():
            return run(*cast)

    def _register(self, schema: str) -> None:
        def below_autograd(*args: Any) -> Any:
            *args, keys = args  # type: ignore[assignment]
            return self.op.redispatch(keys.remove(keys.highestPriorityTypeId()), *args)

        record = recorder(self, below_autograd, extra=1) if self.backward else None

        def autograd(keys: Any, *args: Any) -> Any:
            args = self._with_lists(args)
            # An exported program that holds the operator reaches the ONNX exporter this way.
            if torch.onnx.is_in_onnx_export() or in_forward_mode(args):
                return self.decompose(*args)
            if torch.is_grad_enabled() and any_requires_grad(*args):
                return record(*args, keys) if record else self.decompose(*args)
            return below_autograd(*args, keys)

        def compute(*args: Any) -> Any:
            for index, name in self._tensors.items():
                if args[index] is not None and args[index].layout != torch.strided:
                    raise TypeError(f"{name} must be a dense tensor, got {args[index].layout}")
            return self._compute(*self._with_lists(args))

        def fake(*args: Any) -> Any:
            self.check(*args)
            return self.allocate(*args)

        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(self.name, compute, "CompositeExplicitAutograd")
        _library.impl(self.name, fake, "Meta")
        _library.impl(self.name, autograd, "Autograd", with_keyset=True)
        if compat.BEFORE_TRANSFORMS:
            _library.impl(self.name, self.decompose, compat.BEFORE_TRANSFORMS)
        autocast = partial(self._cast_and_run, lambda *args: self.op(*args))
        for device in compat.AUTOCAST_DEVICES:
            _library.impl(self.name, autocast, f"Autocast{device.upper()}")


def recorder(operator: Operator, compute: Callable[..., Any], extra: int = 0) -> Any:
    """A function that runs `compute` and records `operator`'s backward in the autograd graph.

    It takes the operator's arguments, and then `extra` more for `compute` alone.
    """
    save, gradients = operator.save, operator.backward
    assert gradients

    def forward(ctx: Any, *args: Any) -> Any:
        output = compute(*args)
        ctx.mylib_backend = _chosen_backend()
        if save:
            save(ctx, args[:-extra] if extra else args, output)
        return output

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.mylib_backend == _chosen_backend():
            leading = gradients(ctx, *grads)
        else:
            with backend.overridden(ctx.mylib_backend):
                leading = gradients(ctx, *grads)
        return leading + (None,) * (len(ctx.needs_input_grad) - len(leading))

    name = operator.name.title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return compat.bare_apply(type(name, (torch.autograd.Function,), methods))


def load(family: str, device: torch.device, quietly: bool = False) -> Kernels | None:
    """A family's kernels, built and checked if need be, or None if the reference must serve."""
    chosen = None if quietly else _chosen_backend()
    name = "cpu" if device.type == "cpu" else f"cuda:{device.index or 0}"
    verify = partial(selfcheck.require_agreement, on=device)
    try:
        return loader.kernels_for(family, name, chosen, verify)
    except selfcheck.CapturingError as error:
        if chosen == "native":
            raise NativeUnavailableError(str(error)) from None
        if chosen:
            message = f"the graph is capturing mylib's slower PyTorch reference ({family}): {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return None
