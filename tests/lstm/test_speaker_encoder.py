"""A trained model on real speech, through the example's own code."""

import importlib.util
import re
import runpy
import wave
from pathlib import Path

import pytest
import torch

import mylib
from tests.helpers import in_int8
from tests.lstm.common import raised, sqnr
from tests.test_examples import run

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "lstm_speaker_encoder.py"))
# Where Debian's pocketsphinx-testdata puts them.
SPEECH = sorted(Path("/usr/share/pocketsphinx/test/data").glob("*/*.wav"))


needs_speech = pytest.mark.skipif(
    not (SPEECH and importlib.util.find_spec("resemblyzer")),
    reason="needs pocketsphinx-testdata and `pip install --no-deps resemblyzer`",
)


@needs_speech
@pytest.mark.slow
def test_calibration_keeps_it_accurate_and_small():
    encoder, megabytes = EXAMPLE["pretrained"](), EXAMPLE["megabytes"]
    calibration, mels = (EXAMPLE["windows"](SPEECH[first::2]) for first in (0, 1))
    int8 = mylib.quantize_rnn(encoder, [calibration])
    with torch.no_grad():
        (outputs, embeddings), (expected, voices) = int8(mels), encoder(mels)
        assert sqnr(in_int8(encoder)(mels)[0], expected) < 20
    assert raised(int8.lstm) == {"weight_ih_l0"}
    assert sqnr(outputs, expected) >= 30
    assert torch.cosine_similarity(embeddings, voices).mean() >= 0.999
    assert megabytes(int8.lstm) <= megabytes(encoder.lstm) / 3


@needs_speech
@pytest.mark.slow
def test_the_streaming_example():
    pytest.importorskip("onnxruntime")
    rows = re.findall(r"^(\S.*?)  +(\S+) +(\S+) +\d+ +\d+$", run("streaming.py", *SPEECH[:6]), re.M)
    found = {name: (float(decibels), float(size)) for name, decibels, size in rows}
    ours, exported = found["mylib int8"], found["ONNX Runtime, mylib's export"]
    assert ours[0] > max(28, found["ONNX Runtime, its own int8"][0] + 10)
    assert exported[0] > ours[0] - 1.5 and exported[1] < found["ONNX Runtime, float"][1] / 3.3


def test_the_example_reads_any_rate_and_names_bad_files(tmp_path):
    path = tmp_path / "tone.wav"
    tone = (torch.arange(44100) * (2 * torch.pi * 1000 / 44100)).sin() * 8000
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes(tone.short().repeat_interleave(2).numpy().tobytes())
    mels = EXAMPLE["windows"]([path])
    assert mels.shape == (160, 1, 40)
    # 1 kHz is bin 25 of 400 samples at 16 kHz.
    assert mels[50, 0].argmax() == EXAMPLE["mel_filters"]()[:, 25].argmax()
    path.write_text("not audio")
    with pytest.raises(SystemExit, match=r"tone\.wav cannot be read"):
        EXAMPLE["windows"]([path])
