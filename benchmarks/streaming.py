"""Times one frame with its carried state, at batch 1, beside ONNX Runtime. Times are in µs."""

import argparse
import logging
import warnings

import timing
import torch
from lstm import float_twin, onnx_runtime, print_times, sqnr
from torch import nn

import mylib


def frames(kind: str, widths: tuple[int, int], options: argparse.Namespace) -> None:
    """The input is as wide as the state."""
    floats, int8s = {}, {}
    for hidden, layers in timing.draw(options, widths, (1, 3)):
        model, x = getattr(nn, kind)(hidden, hidden, layers).eval(), torch.randn(1, 1, hidden)
        state = model(torch.randn(5, 1, hidden))[1]
        for rows, ours, int8 in (
            (floats, float_twin(model), False),
            (int8s, mylib.quantize_rnn(model, qconfig=mylib.QConfig(0)), True),
        ):
            if not sqnr(ours(x, state)[0], model(x, state)[0]) > (35 if int8 else 90):
                raise SystemExit("mylib gives wrong results")
            contenders = {
                "mylib": lambda ours=ours, x=x, state=state: ours(x, state),
                "ONNX Runtime": onnx_runtime(model, x, int8, options, state),
            }
            rows[f"{hidden} × {layers}"] = timing.race(contenders, options)
    print_times(f"Float {kind}", floats, unit=1000)
    # ONNX Runtime's quantizer leaves a GRU in float.
    print_times(f"Int8 {kind}", int8s, unit=1000)


def cells(options: argparse.Namespace) -> None:
    rows = {}
    for kind in ("LSTMCell", "GRUCell"):
        ours, theirs = (getattr(package, kind)(128, 128) for package in (mylib, nn))
        ours.load_state_dict(theirs.state_dict())
        x = torch.randn(1, 128)
        state = theirs(x)
        torch.testing.assert_close(ours(x, state), theirs(x, state))
        contenders = {
            name: lambda cell=cell, x=x, state=state: cell(x, state)
            for name, cell in (("mylib", ours), ("torch.nn", theirs))
        }
        rows[kind] = timing.race(contenders, options)
        with torch.enable_grad():
            rows[f"{kind}, recording gradients"] = timing.race(contenders, options)
    print_times("Cells of 128", rows, unit=1000)


def main() -> None:
    parser = timing.command_line(__doc__)
    parser.set_defaults(threads=1, rounds=15, draws=10)
    parser.add_argument("--hidden", nargs=2, type=int, default=(64, 640), help="its range")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    timing.start(options)
    with torch.no_grad():
        for kind in ("LSTM", "GRU"):
            frames(kind, options.hidden, options)
        cells(options)


if __name__ == "__main__":
    main()
