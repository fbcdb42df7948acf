"""Streams real speech through a pretrained speaker encoder, a frame at a time, beside ONNX Runtime.

    pip install onnx onnxruntime
    pip install --no-deps resemblyzer
    python examples/streaming.py speech/*.wav

Give it two or more 16-bit WAV files; Debian's pocketsphinx-testdata has some. Every second file
calibrates, and the others are streamed, on one thread, with the state carried from frame to frame.
"""

import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from lstm_speaker_encoder import BANDS, megabytes, pretrained, speech_files, windows
from onnxruntime.quantization import quantize_dynamic
from torch import Tensor, nn

import mylib

Step = Callable[[Any, Any], tuple[Any, Any]]
FIRST_STATE = torch.zeros(3, 1, 256), torch.zeros(3, 1, 256)


def in_onnx_runtime(lstm: nn.Module, its_own_int8: bool = False) -> tuple[Step, float]:
    """A step on arrays, and the megabytes of the exported file."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # The older exporter is deprecated, and needs no onnxscript.
        path, example = Path(folder, "lstm.onnx"), (torch.zeros(1, 1, BANDS), FIRST_STATE)
        torch.onnx.export(lstm, example, path, dynamo=False, input_names=["x", "h", "c"])
        if its_own_int8:
            quantize_dynamic(path, path, per_channel=True, reduce_range=True)
        session, size = onnxruntime.InferenceSession(path, settings), path.stat().st_size / 1e6

    def step(frame: Any, state: Any) -> tuple[Any, Any]:
        y, *state = session.run(None, {"x": frame, "h": state[0], "c": state[1]})
        return y, state

    return step, size


def stream(step: Step, frames: Tensor, times: list[float]) -> Tensor:
    """The outputs for (T, 1, BANDS) frames. Appends each frame's seconds to `times`."""
    native = (lambda tensor: tensor) if isinstance(step, nn.Module) else Tensor.numpy
    state, outputs = tuple(map(native, FIRST_STATE)), []
    for frame in list(map(native, frames.contiguous().split(1))):
        started = time.perf_counter()
        y, state = step(frame, state)
        times.append(time.perf_counter() - started)
        outputs.append(y)
    return torch.cat([torch.as_tensor(y) for y in outputs])


def main() -> None:
    files = speech_files(__doc__)
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    lstm, calibration, mels = pretrained().lstm, windows(files[::2]), windows(files[1::2])
    int8 = mylib.quantize_rnn(lstm, [calibration])
    runners = {
        "nn.LSTM": (lstm, megabytes(lstm)),
        "mylib int8": (int8, megabytes(int8)),
        "ONNX Runtime, float": in_onnx_runtime(lstm),
        "ONNX Runtime, its own int8": in_onnx_runtime(lstm, its_own_int8=True),
        "ONNX Runtime, mylib's export": in_onnx_runtime(int8),
    }
    times: dict[str, list[float]] = {name: [] for name in runners}
    outputs: dict[str, list[Tensor]] = {name: [] for name in runners}
    for window in mels.split(1, 1):  # They take turns, so that noise hits all alike.
        for name, (step, _) in runners.items():
            outputs[name].append(stream(step, window, times[name]))

    expected = lstm(mels)[0]
    print(f"{mels.shape[1]} streams of {mels.shape[0]} frames, 10 ms each:\n")
    print(f"{'':30}{'SQNR, dB':>10}{'MB':>8}{'Median, µs':>12}{'99%, µs':>10}")
    for name, (_, size) in runners.items():
        noise = (torch.cat(outputs[name], 1) - expected).square().sum()
        sqnr = 10 * torch.log10(expected.square().sum() / noise)
        spread = statistics.quantiles([1e6 * seconds for seconds in times[name]], n=100)
        print(f"{name:30}{sqnr:10.1f}{size:8.2f}{spread[49]:12.0f}{spread[98]:10.0f}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
