"""Watching the inputs and outputs of a model's layers as it runs."""

import collections
import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..._model.batches import Batch, run
from ..._model.moments import Window
from ..._model.state import stored_tensors
from ...quantization import FakeQuantize
from ..analysis.consumers import Consumer
from ..analysis.running import describe

_PRODUCTS = {"linear": 0, "matmul": 0, "__matmul__": 0, "mm": 0, "addmm": 1}
_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED = (*_CONVOLUTION[:5], "output_padding", "groups", "dilation")


class LayerCall(NamedTuple):
    """One call of a consumer."""

    consumer: Consumer
    # How many calls of it came before in this pass.
    turn: int
    input: Tensor
    output: Tensor
    # None unless it is a convolution.
    window: Window | None
    real: dict[str, Tensor]
    # A convolution's result for another weight, without a bias.
    again: Any = None


class _Finished(BaseException):
    """Ends a pass once the layers of interest have run."""


def _key(weight: Tensor) -> int:
    """The same for a tensor and its transpose."""
    return weight.data_ptr() if weight.layout == torch.strided else 0


class _Capture(TorchFunctionMode):
    def __init__(
        self,
        consumers: Sequence[Consumer],
        see: Callable[[LayerCall], None],
        real: dict[str, Tensor],
        traced: bool,
    ) -> None:
        super().__init__()
        self.names: dict[int, tuple[str, Tensor]] = {}
        self._consumers = {(each.weight, each.part): each for each in consumers}
        self._see, self._real, self._masked = see, dict(real), bool(real)
        self._counts: collections.Counter[Consumer] = collections.Counter()
        self._traced = traced
        self._stops = not traced and all(consumer.calls == 1 for consumer in consumers)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func is functional.multi_head_attention_forward:
            return self._attention(inspect.signature(func).bind(*args, **kwargs).arguments)
        result = func(*args, **kwargs)
        if name in _PRODUCTS:
            named = [kwargs[n] for n in ("input", "mat1", "mat2", "other", "weight") if n in kwargs]
            x, weight = [*args, *named][_PRODUCTS[name] :][:2]
            return self._report(weight, x, result)
        elif name[:-2] in ("conv", "conv_transpose"):
            names = _TRANSPOSED if "transpose" in name else _CONVOLUTION
            given = dict(zip(names, args, strict=False)) | kwargs
            window = Window.of(given, "transpose" in name)
            again = lambda weight: func(**given | {"weight": weight, "bias": None})  # noqa: E731
            return self._report(given["weight"], given["input"], result, (window, again))
        elif func is functional.embedding and not self._masked:
            index = kwargs.get("padding_idx")
            if index is not None and args[0].dim() == 2:
                self._real.setdefault(f"ids {tuple(args[0].shape)}", args[0] != index)
        return result

    def _attention(self, given: dict[str, Any]) -> Any:
        """Take apart `nn.MultiheadAttention`, whose inner calls a mode does not see."""
        packed, bias = given["in_proj_weight"], given["in_proj_bias"]
        for part, name in enumerate(("query", "key", "value")):
            whole = given[f"{name[0]}_proj_weight"] if packed is None else packed
            if self._consumer_of(whole, part):
                weight = whole if packed is None else packed.chunk(3)[part]
                shift = None if bias is None else bias.chunk(3)[part]
                output = functional.linear(given[name], weight, shift)
                self._report(whole, given[name], output, part=part, time_first=True)
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        if not self._consumer_of(weight, 0):
            return functional.multi_head_attention_forward(**given)
        identity = torch.eye(weight.size(1), dtype=weight.dtype, device=weight.device)
        given = given | {"out_proj_weight": identity, "out_proj_bias": None}
        heads, attention = functional.multi_head_attention_forward(**given)
        output = functional.linear(heads, weight, bias)
        return self._report(weight, heads, output, time_first=True), attention

    def _consumer_of(self, weight: Tensor, part: int) -> Consumer | None:
        return self._consumers.get((self.names.get(_key(weight), ("",))[0], part))

    def _report(
        self,
        weight: Tensor,
        x: Tensor,
        y: Tensor,
        convolution: tuple[Window | None, Any] = (None, None),
        part: int = 0,
        time_first: bool = False,
    ) -> Tensor:
        """Take note of a layer's call, and return the output to go on with."""
        if (consumer := self._consumer_of(weight, part)) is None:
            return y
        window, again = convolution
        if window is not None and x.dim() < weight.dim():
            return self._report(weight, x[None], y[None], (window, lambda w: again(w)[None]))[0]
        real = {name: mask.T for name, mask in self._real.items()} if time_first else self._real
        self._show(LayerCall(consumer, self._counts[consumer], x, y, window, real, again))
        # The model may change it in place.
        return y.requires_grad_().clone() if self._traced else y

    def _show(self, call: LayerCall) -> None:
        self._see(call)
        self._counts[call.consumer] += 1
        if self._stops and len(self._counts) == len(self._consumers):
            raise _Finished


@contextlib.contextmanager
def _weights_named(model: nn.Module, capture: _Capture, wanted: set[str]) -> Iterator[None]:
    """Tell the capture which tensor is which weight, including what a quantizer makes of one."""
    stored = stored_tensors(model)
    capture.names.update(
        {_key(stored[name].tensor): (name, stored[name].tensor) for name in wanted}
    )

    def note(module: nn.Module, inputs: tuple[Tensor, ...], rounded: Tensor) -> None:
        if inputs and (known := capture.names.get(_key(inputs[0]))):
            # Holding the tensor keeps its address from being used again.
            capture.names[_key(rounded)] = known[0], rounded

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, FakeQuantize):
                hooks.enter_context(module.register_forward_hook(note))
        yield


def watch(
    model: nn.Module,
    batch: Batch,
    consumers: Sequence[Consumer],
    see: Callable[[LayerCall], None],
    traced: bool,
) -> Any:
    """Run the model as far as needed, and show `see` each call of these consumers.

    With no consumers, it runs to the end and its result is returned.
    """
    faults: list[Exception] = []

    def guarded(call: LayerCall) -> None:
        try:
            see(call)
        except Exception as error:  # Not the model's, so it must not be reported as that.
            faults.append(error)
            raise _Finished from None

    capture = _Capture(consumers, guarded, batch.real, traced)
    try:
        with _weights_named(model, capture, {each.weight for each in consumers}), capture:
            return run(model, batch)
    except _Finished:
        pass
    except Exception as error:
        raise ValueError(f"the model fails in calibration: {describe(error)}") from error
    if faults:
        raise faults[0]
    return None
