"""Host time a call beside torch's: what a GPU waits for when tensors are small.

The tensors have so few elements that arithmetic takes no time. Recurrent layers take cuDNN's
route on any device. On the CPU, torch's own operator stands in for cuDNN's on both sides.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from unittest import mock

import timing
import torch
from torch import nn
from torch.nn import functional

import mylib
from mylib.lstm._interop import cudnn

Pair = tuple[str, timing.Work, timing.Work]


def pairs(device: torch.device) -> Iterator[Pair]:
    x = torch.randn(2, 1, 8, device=device, requires_grad=True)
    yield "`swish_me`", partial(mylib.swish_me, x), partial(functional.silu, x)
    scale, zero = torch.tensor([0.1], device=device), torch.zeros(1, device=device)
    for name, grid in (("numbers", (0.1, 0, -128, 127)), ("tensors", (scale, zero, -128, 127))):
        theirs = partial(torch.fake_quantize_per_tensor_affine, x, *grid)
        yield f"`fake_quantize`, with {name}", partial(mylib.fake_quantize, x, *grid), theirs
    for kind in ("LSTM", "GRU"):
        for layers in (1, 3):
            ours, torchs = (
                getattr(each, kind)(8, 8, layers, device=device) for each in (mylib, nn)
            )
            yield f"`{kind}`, {layers} deep", partial(ours, x), partial(torchs, x)


@contextlib.contextmanager
def on_cudnns_route() -> Iterator[None]:
    with (
        mock.patch.object(cudnn, "serves", lambda x: True),
        mock.patch.object(mylib.lstm._ops.stack, "eager_kernels", lambda *_: None),
    ):
        yield


def main() -> None:
    options = timing.command_line(__doc__).parse_args()
    timing.start(options)
    rows = []
    with on_cudnns_route():
        for name, ours, theirs in pairs(options.device):
            row = [name]
            for training in (False, True):
                with torch.set_grad_enabled(training):
                    times = timing.race({"ours": ours, "theirs": theirs}, options, "auto")
                row += [f"{each * 1e6:.1f}" for each in times.values()]
                row.append(f"{times['ours'] / times['theirs']:.1f}")
            rows.append(row)
    columns = ["mylib, µs", "torch, µs", "Ratio"]
    timing.print_table(["Call", *columns, *(f"Recording: {each}" for each in columns)], rows)


if __name__ == "__main__":
    main()
