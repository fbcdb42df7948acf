"""What torch.ao asks of a fake quantizer in a `QConfig`. It works without torch.ao too."""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def register(kind: type) -> None:
    """torch.ao finds quantizers by `isinstance`, as in `model.apply(disable_observer)`."""
    if loaded := sys.modules.get("torch.ao.quantization.fake_quantize"):
        loaded.FakeQuantizeBase.register(kind)


class InQConfig:
    __jit_unused_properties__: tuple[str, ...] = (
        "dtype",
        "qscheme",
        "ch_axis",
        "activation_post_process",
    )
    is_dynamic = False

    @classmethod
    def with_args(cls, **options: Any) -> Any:
        """A maker of such modules, for `torch.ao.quantization.QConfig`."""
        from torch.ao.quantization import FakeQuantizeBase

        register(cls)
        return FakeQuantizeBase.with_args.__func__(cls, **options)  # type: ignore[attr-defined]

    @property
    def dtype(self: Any) -> torch.dtype:
        return torch.qint32 if self.bits > 8 else torch.qint8 if self.symmetric else torch.quint8

    @property
    def qscheme(self: Any) -> torch.qscheme:
        if self.axis is None:
            return torch.per_tensor_symmetric if self.symmetric else torch.per_tensor_affine
        return torch.per_channel_symmetric if self.symmetric else torch.per_channel_affine

    @property
    def ch_axis(self: Any) -> int:
        return -1 if self.axis is None else self.axis

    @property
    def activation_post_process(self: Any) -> Any:
        """torch.ao reads these from an inner observer. It would try to delete a real one."""
        names = ("quant_min", "quant_max", "dtype", "qscheme", "ch_axis")
        return SimpleNamespace(**{name: getattr(self, name) for name in names})

    def calculate_qparams(self: Any) -> tuple[Tensor, Tensor]:
        """The scale and the zero point, as torch.ao's `convert` takes them."""
        if self.group_size is not None or self.bits > 8:
            raise ValueError("torch.ao's quantized layers take no groups, and at most 8 bits")
        return self.scale.detach().float(), self.zero_point.detach().int()
