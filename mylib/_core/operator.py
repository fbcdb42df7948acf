"""Declares an operator once: schema, fake kernel, autograd, autocast, transforms and routing.

A call takes one of three routes:

- Plain tensors in eager mode skip the dispatcher, whose Python round trips cost more than a small
  kernel does.
- What records a graph (compile, export, trace, modes, subclasses) sees `torch.ops.mylib.<name>`.
- What must look inside (`torch.func`, forward-mode AD, ONNX export, DTensors, jagged tensors) sees
  the reference.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._build import loader
from .._build.errors import NativeUnavailableError
from .._build.loader import Kernels
from .._build.process import process_wide
from . import backend, selfcheck

OPERATORS: dict[str, "Operator"] = {}

_library = process_wide("library", lambda: torch.library.Library("mylib", "FRAGMENT"))
_registered: set[str] = process_wide("operators", set)
_trusted = loader.state.trusted
_C = torch._C
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def _in_pieces(value: Any) -> bool:
    """Whether `value` is a nested tensor or a DTensor."""
    return isinstance(value, Tensor) and (value.is_nested or hasattr(value, "device_mesh"))


def needs_reference(first: Any) -> bool:
    """Whether a call with this first argument goes where only torch's own operators are known."""
    return _in_pieces(first) or torch.onnx.is_in_onnx_export()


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
        native: Takes the device's `Kernels`, then the arguments, and returns the outputs.
        samples: Yields small argument tuples, to check native against reference.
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
        self.native = native
        self.samples = samples
        self.save = save
        self.backward = backward
        self.pointwise = pointwise
        arguments = _C.parse_schema(schema).arguments
        types = [str(argument.type) for argument in arguments]
        self._tensors = {i: arguments[i].name for i, kind in enumerate(types) if "Tensor" in kind}
        self._optional = {i for i, kind in enumerate(types) if kind.startswith("Optional")}
        self.autocast = {i for i, name in self._tensors.items() if name in autocast}
        self._run_eagerly = self._with_autograd(self._compute)
        # After a reload the first registration stays: torch allows no second one.
        if self.name not in _registered:
            self._register(schema)
            _registered.add(self.name)
        self.op = getattr(torch.ops.mylib, self.name).default
        OPERATORS[self.name] = self

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling() or not self._is_plain_eager(args):
            self._require_tensors(args)
            return self._decompose(*args) if needs_reference(args[0]) else self.op(*args)
        if _C._is_any_autocast_enabled():
            return self._cast_and_run(self._run_eagerly, *args)
        return self._run_eagerly(*args)

    def direct_kernels(self, args: tuple[Any, ...]) -> Kernels | None:
        """The CPU kernels, if all that a call would do is check `args`, run them and record it.

        This serves callers for whom microseconds count, and whose kernel checks for itself.
        """
        if is_dynamo_compiling() or not self._is_plain_eager(args) or not args[0].is_cpu:
            return None
        if _C._is_any_autocast_enabled() or forward_ad._current_level >= 0:
            return None
        kernels = _trusted.get((self.family, "cpu"))
        direct = kernels and kernels.device == "cpu" and backend.current() != "reference"
        return kernels if direct else None

    def _is_plain_eager(self, args: tuple[Any, ...]) -> bool:
        for index in self._tensors:
            tensor = args[index]
            if type(tensor) in _PLAIN_TYPES:
                if not _C._has_storage(tensor) or tensor.is_nested:
                    return False
            elif tensor is not None or index not in self._optional:
                return False
        return not (
            _C._len_torch_dispatch_stack()
            or _C._is_torch_function_mode_enabled()
            or _C._are_functorch_transforms_active()
            or _C._is_tracing()
        )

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

    def _compute(self, *args: Any) -> Any:
        """Run the kernel, or else the reference, with no thought for gradients."""
        self.check(*args)
        if self.check_values:
            self.check_values(*args)
        first = args[0]
        device = "cpu" if first.is_cpu else "cuda" if first.is_cuda else None
        if device and backend.current() != "reference":
            kernels = _trusted.get((self.family, device)) or load(self.family, first.device)
            if kernels:
                return self.native(kernels, *args)
        # Copied, because compiled graphs rely on the strides that `allocate` promises.
        outputs, values = self.allocate(*args), self.reference(*args)
        if isinstance(outputs, Tensor):
            return outputs.copy_(values)
        return tuple(output.copy_(value) for output, value in zip(outputs, values, strict=True))

    def _decompose(self, *args: Any) -> Any:
        def run(*args: Any) -> Any:
            if not _C._is_tracing():  # There, sizes are tensors, and comparing them warns.
                self.check(*args)
            return self.reference(*args)

        return self._cast_and_run(run, *args) if _C._is_any_autocast_enabled() else run(*args)

    def _cast_and_run(self, run: Callable[..., Any], *args: Any) -> Any:
        cast = list(args)
        device = args[0].device.type
        if self.autocast and torch.amp.is_autocast_available(device):
            for index in self.autocast if torch.is_autocast_enabled(device) else ():
                tensor = args[index]
                if tensor is not None and tensor.is_floating_point() and tensor.element_size() < 8:
                    cast[index] = tensor.to(torch.get_autocast_dtype(device))
        with _C._DisableAutocast():
            return run(*cast)

    def _with_autograd(self, compute: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `compute` so that its outputs carry this operator's gradient."""
        record = _recorder(self, compute) if self.backward else self._decompose

        def run(*args: Any) -> Any:
            if forward_ad._current_level >= 0:
                return self._decompose(*args)
            if torch.is_grad_enabled() and _C._any_requires_grad(*args):
                return record(*args)
            return compute(*args)

        return run

    def _register(self, schema: str) -> None:
        def below_autograd(*args: Any) -> Any:
            with _C._AutoDispatchBelowAutograd():
                return self.op(*args)

        differentiable = self._with_autograd(below_autograd)

        def autograd(*args: Any) -> Any:
            # An exported program that holds the operator reaches the ONNX exporter this way.
            exporting = torch.onnx.is_in_onnx_export()
            return self._decompose(*args) if exporting else differentiable(*args)

        def compute(*args: Any) -> Any:
            for index, name in self._tensors.items():
                if args[index] is not None and args[index].layout != torch.strided:
                    raise TypeError(f"{name} must be a dense tensor, got {args[index].layout}")
            return self._compute(*args)

        def fake(*args: Any) -> Any:
            self.check(*args)
            return self.allocate(*args)

        _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(self.name, compute, "CompositeExplicitAutograd")
        _library.impl(self.name, fake, "Meta")
        _library.impl(self.name, autograd, "Autograd")
        # This key comes before every torch.func transform.
        _library.impl(self.name, self._decompose, "FuncTorchDynamicLayerFrontMode")
        autocast = partial(self._cast_and_run, lambda *args: self.op(*args))
        for device in ("CPU", "CUDA", "MPS", "XPU"):
            _library.impl(self.name, autocast, f"Autocast{device}")


def _recorder(operator: Operator, compute: Callable[..., Any]) -> Callable[..., Any]:
    """A function that runs `compute` and records `operator`'s backward in the autograd graph."""
    save, gradients = operator.save, operator.backward
    assert gradients

    def forward(ctx: Any, *args: Any) -> Any:
        output = compute(*args)
        ctx.mylib_backend = backend.current()
        if save:
            save(ctx, args, output)
        return output

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.mylib_backend == backend.current():
            leading = gradients(ctx, *grads)
        else:
            with backend.backend(ctx.mylib_backend):
                leading = gradients(ctx, *grads)
        return leading + (None,) * (len(ctx.needs_input_grad) - len(leading))

    name = operator.name.title().replace("_", "")
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function = type(name, (torch.autograd.Function,), methods)
    # Function.apply only adds torch.func handling, which never gets this far.
    return super(torch.autograd.Function, function).apply  # type: ignore[arg-type,misc]


def load(family: str, device: torch.device) -> Kernels | None:
    """A family's kernels, built and checked if need be, or None if the reference must serve."""
    chosen = backend.current()

    def verify(family: str, kernels: Kernels) -> None:
        operators = [each for each in OPERATORS.values() if each.family == family]
        selfcheck.require_agreement(operators, kernels, device)

    try:
        return loader.kernels_for(family, device.type, chosen, verify)
    except selfcheck.CapturingError as error:
        if chosen == "native":
            raise NativeUnavailableError(str(error)) from None
        return None
