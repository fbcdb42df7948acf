"""Quantizes a pretrained speaker encoder, and compares it with torch's own int8 on real speech.

    pip install --no-deps resemblyzer
    python examples/lstm_speaker_encoder.py speech/*.wav

Give it two or more 16-bit WAV files; Debian's pocketsphinx-testdata has some. Every second file
calibrates, and the others are measured.
"""

import argparse
import importlib.util
import io
import math
import statistics
import time
import warnings
import wave
from collections.abc import Sequence
from pathlib import Path

import numpy
import torch
from torch import Tensor, nn

import mylib

# What the encoder was trained on: 40 mel bands every 10 ms, in windows of 1.6 s.
RATE, FRAME, HOP, BANDS, FRAMES = 16000, 400, 160, 40, 160


class Encoder(nn.Module):
    """Maps (frames, batch, bands) to the LSTM's outputs and a (batch, 256) embedding."""

    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(BANDS, 256, 3)
        self.linear = nn.Linear(256, 256)

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.lstm(mels)[0]
        return outputs, self.linear(outputs[-1]).relu()


def pretrained() -> Encoder:
    # Found rather than imported, since its dependencies are not needed.
    package = importlib.util.find_spec("resemblyzer")
    if package is None:
        raise SystemExit("The weights come from Resemblyzer: pip install --no-deps resemblyzer")
    saved = torch.load(Path(package.origin).with_name("pretrained.pt"), "cpu")["model_state"]
    encoder = Encoder().eval()
    encoder.load_state_dict({name: saved[name] for name in encoder.state_dict()})
    return encoder


def read_speech(path: Path) -> Tensor:
    """Mono samples at RATE, raised to -30 dBFS if they are quieter."""
    try:
        with wave.open(str(path)) as file:
            form, data = file.getparams(), file.readframes(file.getnframes())
    except (OSError, EOFError, wave.Error) as error:
        raise SystemExit(f"{path} cannot be read as a WAV file: {error}") from None
    if form.sampwidth != 2 or not data:
        raise SystemExit(f"{path} must hold 16-bit samples")
    samples = torch.tensor(numpy.frombuffer(data, "<i2") / 32768).view(-1, form.nchannels).mean(1)
    length = max(1, round(len(samples) * RATE / form.framerate))
    samples = torch.fft.irfft(torch.fft.rfft(samples), length) * length / len(samples)
    level = samples.square().mean().sqrt().clamp(min=1e-9)
    return (samples * (10 ** (-30 / 20) / level).clamp(min=1)).float()


def mel_filters() -> Tensor:
    """(BANDS, bins) triangles of equal area on Slaney's scale, which is linear up to 1 kHz."""
    growth = math.log(6.4) / 27
    mels = torch.linspace(0, 15 + math.log(RATE / 2000) / growth, BANDS + 2)
    edges = torch.where(mels < 15, mels * 200 / 3, 1000 * ((mels - 15) * growth).exp())[:, None]
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = torch.fft.rfftfreq(FRAME, 1 / RATE)
    triangles = torch.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre))
    return triangles.clamp(min=0) * 2 / (high - low)


def windows(paths: Sequence[Path]) -> Tensor:
    """(FRAMES, windows, BANDS) of mel power, half overlapping."""
    found = []
    for samples in map(read_speech, paths):
        samples = nn.functional.pad(samples, (0, max(0, FRAMES * HOP - len(samples))))
        spectrum = torch.stft(
            samples, FRAME, HOP, window=torch.hann_window(FRAME), return_complex=True
        )
        found.append((mel_filters() @ spectrum.abs().square()).unfold(1, FRAMES, FRAMES // 2))
    return torch.cat(found, 1).permute(2, 1, 0).contiguous()


def megabytes(module: nn.Module) -> float:
    file = io.BytesIO()
    torch.save(module.state_dict(), file)
    return file.tell() / 1e6


def milliseconds(model: nn.Module, mels: Tensor) -> float:
    times = []
    for _ in range(7):
        started = time.perf_counter()
        model(mels)
        times.append(time.perf_counter() - started)
    return 1e3 * statistics.median(times)


def speech_files(description: str | None) -> list[Path]:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    files = parser.parse_args().files
    if len(files) < 2:
        parser.error("give at least two files: one to calibrate on and one to measure")
    return files


def main() -> None:
    files = speech_files(__doc__)
    encoder, calibration, mels = pretrained(), windows(files[::2]), windows(files[1::2])

    models = {"float": encoder, "mylib int8": mylib.quantize_rnn(encoder, [calibration])}
    models["mylib, all int8"] = mylib.quantize_rnn(encoder, qconfig=mylib.QConfig(0))
    if importlib.util.find_spec("torch.ao.quantization"):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # It is deprecated.
            per_channel = {nn.LSTM: torch.ao.quantization.per_channel_dynamic_qconfig}
            models["torch dynamic int8"] = torch.ao.quantization.quantize_dynamic(
                encoder, per_channel
            )

    report = models["mylib int8"].lstm.report()
    in_float = {name: kind for name, kind in report["precisions"].items() if kind != "int8"}
    print(f"Calibration on {calibration.shape[1]} windows keeps in float: {in_float}")
    print(f"Measured on {mels.shape[1]} other windows:\n")
    print(f"{'':26}{'SQNR, dB':>10}{'Cosine':>10}{'LSTM, MB':>10}{'One, ms':>10}{'All, ms':>10}")
    expected, voices = encoder(mels)
    for name, model in models.items():
        outputs, embeddings = model(mels)
        sqnr = 10 * torch.log10(expected.square().sum() / (outputs - expected).square().sum())
        cosine = torch.cosine_similarity(embeddings, voices).mean()
        speed = f"{milliseconds(model, mels[:, :1]):10.1f}{milliseconds(model, mels):10.1f}"
        print(f"{name:26}{sqnr:10.1f}{cosine:10.4f}{megabytes(model.lstm):10.2f}{speed}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
