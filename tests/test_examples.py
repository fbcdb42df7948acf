"""The examples run as a user runs them, and show what they claim."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.end_to_end]

ROOT = Path(__file__).parents[1]


def run(name, *arguments, status=0):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


def percentages(text):
    return [float(number) for number in re.findall(r"([\d.]+)%", text)]


def test_the_demo_does_each_job_as_well_as_plain_pytorch(tmp_path):
    pytest.importorskip("skimage"), pytest.importorskip("sklearn")
    output = run("demo.py", "--output", tmp_path / "picture.png")
    rows = re.findall(r"\) +([\d.]+)% +(\S+) +\S+ +([\d.]+)% +(\S+) +\S+$", output, re.MULTILINE)
    *models, (torchs, _, ours, _) = rows
    assert float(ours) >= 85.2 and float(ours) == pytest.approx(float(torchs), abs=0.11)
    assert len(models) == 4
    for plain, plain_size, score, size in numpy.array(models, dtype=float):
        assert score > max(88, plain - 2.5) and size < 0.8 * plain_size
    assert (tmp_path / "picture.png").read_bytes()[1:4] == b"PNG"


def test_tracking_follows_a_known_camera(tmp_path):
    pytest.importorskip("skimage")
    picture = tmp_path / "tracks.png"
    assert percentages(run("tracking.py", "--output", picture))[0] >= 85
    assert "through 2 frames" in run(
        "tracking.py", picture, picture, "--output", tmp_path / "again"
    )
    assert "two or more frames" in run("tracking.py", picture, status=2)


def test_stereo_on_a_users_images(tmp_path):
    io = pytest.importorskip("skimage.io")
    pixels = numpy.random.default_rng(0).integers(0, 256, (30, 50, 4), dtype=numpy.uint8)
    grey, rgba, small = (tmp_path / f"{name}.png" for name in ("grey", "rgba", "small"))
    for path, image in ((grey, pixels[..., 0]), (rgba, pixels), (small, pixels[:9])):
        io.imsave(path, image)
    assert "disparities 0 to 49" in run("stereo.py", grey, rgba, "--output", tmp_path / "out.png")
    assert "(30, 50) and (9, 50)" in run("stereo.py", grey, small, status=2)
    assert "cannot read the image" in run("stereo.py", grey, __file__, status=1)
    for output, status, text in (
        ("a.xyz", 2, "must be a file"),
        (grey / "a.png", 1, "cannot save"),
    ):
        assert text in run("stereo.py", grey, rgba, "--output", output, status=status)


@pytest.mark.parametrize("name", ["turned.jpg", "deep.pgm", "deep.png", "lzw.tif", "palette.gif"])
def test_the_demo_reads_a_file_as_a_viewer_shows_it(tmp_path, name):
    pytest.importorskip("skimage")
    from PIL import Image

    from examples.stereo import read_image

    shown = numpy.zeros((32, 16), numpy.uint8)
    shown[:16, :8] = 204
    exif = Image.Exif()
    exif[274] = 6  # To be turned clockwise.
    stored, options = {
        "turned": (numpy.rot90(shown), {"exif": exif}),
        "deep": (shown.astype(numpy.uint16) * 257, {}),
        "lzw": (shown, {"compression": "tiff_lzw"}),
        "palette": (shown, {}),
    }[Path(name).stem]
    Image.fromarray(stored).save(tmp_path / name, **options)
    numpy.testing.assert_allclose(
        read_image(tmp_path / name), numpy.dstack([shown / 255] * 3), atol=0.01
    )


def test_training_quantized_beats_rounding_afterwards():
    pytest.importorskip("sklearn")
    full, rounded_2, aware_2, rounded_1, aware_1 = percentages(run("quantization.py"))
    assert aware_2 > max(rounded_2, full - 3)
    assert aware_1 > max(rounded_1, full - 6)


def test_two_calls_halve_a_training_steps_memory():
    pytest.importorskip("torchvision")
    output = run("memory.py", "--batch", 2, "--size", 96)
    assert "with save_memory are equal" in output and percentages(output)[-1] >= 60
    assert "Unknown model" in run("memory.py", "no_such_model", status=2)


def test_raft_runs_with_both_blocks():
    pytest.importorskip("torchvision")
    assert re.search(r"128x136( +[\d.]+ s +[\d.]+ GB){2}", run("raft.py", "128x136"))


def test_a_pretrained_model_goes_the_whole_way(tmp_path):
    pytest.importorskip("timm"), pytest.importorskip("onnxruntime")
    model = "--model", "timm/mobilenetv3_small_100.lamb_in1k", "--macs", 0.85
    output = run("shrink.py", *model, "--images", 30, "--output", tmp_path / "small.onnx")
    table = re.findall(r"^\S+ +([\d.]+) +[\d.]+ +([\d.]+)$", output, re.MULTILINE)
    (dense, pruned, quantized), agreements = numpy.array(table, dtype=float).T
    assert dense > pruned > 3.3 * quantized
    assert agreements[0] == 1 and min(agreements) > 0.7


def test_a_chat_model_is_quantized_saved_and_reloaded():
    pytest.importorskip("transformers")
    output = run("chat.py", "--windows", 4, "--tokens", 12)
    rows = re.findall(r"(\d+) MB, perplexity ([\d.]+)\n(.*)", output)
    (size, perplexity, _), (small_size, small_perplexity, said) = rows
    assert int(small_size) < 0.27 * int(size) and "sky" in said
    assert float(small_perplexity) < 1.03 * float(perplexity)
