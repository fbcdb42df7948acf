"""One model through all five families, and stored files that every later release must open."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import mylib
from examples.distributed import batch

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
STORED = Path(__file__).with_name("stored")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(1, 16, 3, padding=1), nn.SiLU(), nn.Conv2d(16, 16, 1), nn.Hardswish()]
        self.features = nn.Sequential(*layers)
        self.correlate = mylib.SpatialCorrelationSampler(patch_size=(1, 5))
        self.quantize = mylib.FakeQuantize(axis=2, learnable=True)
        self.rows = nn.LSTM(5, 32, batch_first=True)
        self.head = nn.Linear(32, 5)
        mylib.swap_activations(self, save="output")

    def forward(self, pairs):
        volume = self.correlate(self.features(pairs[:, 0]), self.features(pairs[:, 1]))
        return self.head(self.rows(self.quantize(volume[:, 0].mean(-1).mT))[0][:, -1])


def train(model, steps, rate):
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    for _ in range(steps):
        pairs, labels = batch(32, "cpu")
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(pairs), labels).backward()
        optimizer.step()


def train_and_store(folder):
    """Also how the files of a new format are made: `train_and_store(STORED / "0.2.0")`."""
    model, (pairs, labels) = Network(), batch(64, "cpu")
    train(model, 60, 1e-2)
    plan = mylib.prune(model, pairs, 0.5)
    assert (model.features[0].out_channels, model.rows.hidden_size) == (8, 16)
    model.rows = mylib.LSTM.from_float(model.rows.train())
    train(model, 60, 1e-2)
    int8 = mylib.quantize_lstm(model.eval())
    with torch.no_grad():
        output = int8(pairs)
        assert torch.equal(output, model(pairs))
    assert (output.argmax(1) == labels).float().mean() > 0.9
    folder.mkdir(parents=True, exist_ok=True)
    plan.save(folder / "plan.json")
    files = {"weights": int8.state_dict(), "input": pairs[:4].clone(), "output": output[:4].clone()}
    torch.save(files, folder / "model.pt")


def restore_and_compare(folder, tolerance):
    files = torch.load(Path(folder, "model.pt"), weights_only=True)
    model = mylib.quantize_lstm(mylib.Plan.load(Path(folder, "plan.json")).apply(Network()))
    model.load_state_dict(files["weights"])
    loaded = {name: model.state_dict()[name] for name in files["weights"]}
    torch.testing.assert_close(loaded, files["weights"], rtol=0, atol=0)
    torch.testing.assert_close(
        model.eval()(files["input"]), files["output"], rtol=0, atol=tolerance
    )


def test_train_prune_quantize_save_and_load_in_a_fresh_process(tmp_path):
    train_and_store(tmp_path)
    script = f"from tests.test_together import *; restore_and_compare({str(tmp_path)!r}, 1e-4)"
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )


def test_files_of_every_release_still_load():
    releases = list(STORED.iterdir())
    assert releases
    for folder in releases:
        # Another CPU's convolutions may round a value onto the next level.
        restore_and_compare(folder, 0.1)
