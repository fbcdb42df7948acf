"""Fuses a norm with the activation after it, without touching the code of either.

A hook hands the norm's `forward` a `NormInput`. When that reaches torch's norm function, the fused
kernel runs, with the activation that the example showed, and a `NormOutput` comes back. When that
reaches the activation, it gives the fused result. Any other call gets the norm's own output, which
is computed then. So a path that the example did not take costs time, and is still right.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..._core import compat
from ..._core.tracing import is_tracing
from ..ops import with_bits
from . import ops
from .calls import NORMS, QUESTIONS, Args, activation_of, returns_its_input
from .functions import Normed

# The attribute of a fused norm that names its activation.
ATTRIBUTE = "mylib_activation"
_ADVICE = "Give fuse_norm_activations example_inputs that take this path."


class _StandIn(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        result = answer(func, args, kwargs or {})
        if result is NotImplemented:
            return func(*unwrapped(args), **unwrapped(kwargs or {}))
        return result


class NormInput(_StandIn):
    plain: Tensor
    kind: str


class NormOutput(_StandIn):
    pair: "_Pair"

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For what skips `__torch_function__`, such as TorchScript. Autograd has had its turn."""

        def values(tensor: Tensor) -> Tensor:
            return tensor.pair.values() if isinstance(tensor, NormOutput) else tensor

        args, kwargs = compat.map_tensors(values, (args, kwargs or {}))
        return func(*args, **kwargs)


def _surroundings() -> tuple[bool, Any]:
    """What a norm and its activation must share: a checkpoint may not begin between them."""
    return torch.is_grad_enabled(), compat.unpack_hook()


class _Inputs:
    """A norm's inputs, for the gradient and the values of its own output."""

    def __init__(self, normed: Normed) -> None:
        self.tensors, self.options = normed.tensors, (normed.groups, normed.eps, "none")
        self.fixed, self.versions = normed.fixed, self._versions()

    def _versions(self) -> list[int | None]:
        return [compat.version(tensor) for tensor in self.tensors[:3] if tensor is not None]

    def unchanged(self) -> tuple[Any, ...]:
        if self._versions() != self.versions:
            raise RuntimeError(
                "the input of a fused norm has been modified by an inplace operation, and "
                f"something other than its activation needs the norm's output. {_ADVICE}"
            )
        return self.tensors


class _Unfused(torch.autograd.Function):
    """Gives what `make` returns the gradient of the norm alone.

    It saves nothing through autograd, so that a checkpoint sees the same whether it runs or not.
    """

    @staticmethod
    def forward(ctx: Any, make: Any, inputs: _Inputs, pair: "_Pair | None", *_: Any) -> Tensor:
        ctx.inputs, ctx.pair = inputs, pair
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.pair is not None and ctx.pair.is_overwritten():
            raise RuntimeError(
                "the output of a fused norm was both modified by an inplace operation and given "
                f"to an autograd.Function. {_ADVICE}"
            )
        options = ctx.inputs.fixed, *ctx.inputs.options
        return None, None, None, *ops.gradients(grad, ctx.inputs.unchanged(), options)


_unfused = compat.bare_apply(_Unfused)


class _Pair:
    def __init__(self, normed: Normed, kind: str) -> None:
        self.fused, self.kind, self.inputs = normed.result, kind, _Inputs(normed)
        self.surroundings, self.is_taken = _surroundings(), False
        # What the NormOutput stands for, once that exists.
        self.plain: Tensor | None = None

    def take(self, activation: tuple[str, bool] | None) -> Tensor | None:
        if activation is None or activation[0] != self.kind:
            return None
        if self.is_taken or self.plain is not None or self.surroundings != _surroundings():
            return None
        self.is_taken, self.plain = True, self.fused if activation[1] else None
        return self.fused

    def values(self) -> Tensor:
        if self.plain is not None:
            return self.plain
        return ops.norm_act(*self.inputs.unchanged(), *self.inputs.options)[0]

    def tensor(self) -> Tensor:
        if self.plain is None:
            with torch.set_grad_enabled(self.fused.requires_grad):
                self.plain = _unfused(self.values, self.inputs, None, *self.inputs.tensors[:3])
        return self.plain

    def is_overwritten(self) -> bool:
        return self.plain is not None and (
            self.plain is self.fused or compat.version(self.plain) != 0
        )

    def stand_in(self) -> Tensor:
        def make() -> Any:
            return compat.hollow(NormOutput, self.fused)

        # An autograd.Function takes the stand-in as it is, so that needs a gradient of its own.
        tracked = self.fused.requires_grad
        output = _unfused(make, self.inputs, self, *self.inputs.tensors[:3]) if tracked else make()
        output.pair = self
        return output


def unwrapped(value: Any) -> Any:
    """`value` with real tensors for any stand-ins."""
    kind = type(value)
    if kind is NormInput:
        return value.plain
    if kind is NormOutput:
        with compat.without_torch_functions():
            if compat.version(value):
                raise RuntimeError(f"the output of a fused norm was overwritten unseen. {_ADVICE}")
        return value.pair.tensor()
    if isinstance(value, tuple | list):
        items = [unwrapped(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return items if isinstance(value, list) else tuple(items)
    return {key: unwrapped(item) for key, item in value.items()} if kind is dict else value


def answer(
    func: Any,
    args: Args,
    kwargs: dict[str, Any],
    run: Callable[..., Normed] = lambda norm, *args, **kwargs: norm(*args, **kwargs),
) -> Any:
    """The result of a call on a stand-in, or NotImplemented if it needs the real tensors.

    `run(norm, kind, ...)` calls a fused norm.
    """
    first: Any = args[0] if args else None
    if not isinstance(first, _StandIn):
        return NotImplemented
    alike = first.plain if type(first) is NormInput else first.pair.fused  # type: ignore[attr-defined]
    if func in QUESTIONS:
        return func(alike, *args[1:], **kwargs)
    if type(first) is NormOutput:
        fused = first.pair.take(activation_of(func, args, kwargs))
        if fused is not None:
            return (fused, None) if func is with_bits.op else fused  # No one needs the bits.
    elif func in NORMS and type(first) is NormInput:
        normed = run(NORMS[func], first.kind, alike, *args[1:], **kwargs)
        return normed.result if first.kind == "none" else _Pair(normed, first.kind).stand_in()
    return first if returns_its_input(func, alike, args, kwargs) else NotImplemented


def _is_worth_fusing(module: torch.nn.Module, x: Any, kind: str) -> bool:
    if type(x) is not Tensor or compat.maybe_transformed() or compat.in_forward_mode((x,)):
        return False
    # Without an activation there is nothing to gain over cuDNN.
    if compat.output_is_hooked(module) or x.is_nested or (kind == "none" and not x.is_cpu):
        return False
    return compat.has_storage(x) and not ops.norm_act.falls_back((x, None, None, None, None))


def _offered(module: torch.nn.Module, args: Args) -> Args:
    # A compiler fuses for itself, and an exported graph should hold torch's own operators.
    if is_compiling() or is_tracing() or not (compat.CAN_FUSE and args):
        return args
    kind = vars(module).get(ATTRIBUTE)
    with compat.without_torch_functions():
        if kind is None or not _is_worth_fusing(module, args[0], kind):
            return args
        stand_in = args[0].as_subclass(NormInput)
    stand_in.plain, stand_in.kind = args[0], kind
    return stand_in, *args[1:]


def offer(module, args: tuple[Tensor]) -> tuple[Tensor]:  # type: ignore[no-untyped-def]  # noqa: ANN001
    """The forward pre-hook. Pickles name it, and TorchScript dictates its signature."""
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        return _offered(module, args)  # type: ignore[return-value]
    else:
        return args
