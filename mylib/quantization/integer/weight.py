"""What a converted layer gives for `weight`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import compat

_REFUSAL = (
    "the weight of a quantized layer cannot be changed, as by merging an adapter or initialising "
    "it. Change the float model, and quantize that."
)


class LazyWeight(Tensor):
    """It takes no memory until it is read. Models often ask for just its dtype or shape."""

    values_of: Callable[[], Tensor]
    layer: Any
    _is_hf_initialized = True  # transformers then leaves it alone.
    __torch_function__ = compat.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, layer: Any, shape: Any, values: Callable[[], Tensor]) -> "LazyWeight":
        weight: LazyWeight = compat.hollow(cls, layer.like, shape)
        weight.layer, weight.values_of = layer, values
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls.of(args[0].layer, args[0].shape, args[0].values_of)
        name = func.overloadpacket.__name__
        written = args[0] if name.endswith("_") else (kwargs or {}).get("out")
        if isinstance(written, cls):
            raise RuntimeError(_REFUSAL)
        args, kwargs = compat.map_tensors(_real, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":
            raise RuntimeError(_REFUSAL)
        super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.values_of())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.values_of().__reduce_ex__(protocol)

    def numpy(self, *, force: bool = False) -> Any:
        return self.values_of().numpy(force=force)

    def tolist(self) -> Any:
        return self.values_of().tolist()


def _real(tensor: Tensor) -> Tensor:
    return tensor.values_of() if isinstance(tensor, LazyWeight) else tensor
