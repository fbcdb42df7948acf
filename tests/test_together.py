"""One model through all the families, and stored files that every later release must open."""

import argparse
import copy
import itertools
import os
import subprocess
import sys
from inspect import getsource
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from torch import nn

import mylib
from examples.distributed import batch
from tests.activations.steps import kept
from tests.helpers import in_int8
from tests.quantization.networks import Residual, distance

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
    model, (pairs, labels) = Network(), batch(64, "cpu")
    train(model, 60, 1e-2)
    plan = mylib.prune(model, pairs, 0.5, importance="l2")
    assert (model.features[0].out_channels, model.rows.hidden_size) == (8, 16)
    model.rows = mylib.LSTM.from_float(model.rows.train())
    train(model, 60, 1e-2)
    int8 = in_int8(model.eval())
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
    model = in_int8(mylib.Plan.load(Path(folder, "plan.json")).apply(Network()))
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


LOAD_WITH_ADAPTER = """
import sys, torch, peft, transformers, mylib
base = mylib.load_quantized(transformers.AutoModelForCausalLM, sys.argv[1] + "/base")
tokens, logits = torch.load(sys.argv[1] + "/result.pt")
model = peft.PeftModel.from_pretrained(base, sys.argv[1] + "/adapter")
assert torch.equal(model(tokens).logits, logits)
"""


def test_a_transformer_is_pruned_quantized_adapted_in_less_memory_and_loaded(tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")

    def windows(text):
        tokens = torch.tensor([*text.encode("ascii", "ignore")])
        rows = tokens[: len(tokens) // 64 * 64].view(-1, 64)
        return rows[64:], rows[:64]

    def learn(model, rows, steps):
        optimizer = torch.optim.Adam(
            [p for p in model.train().parameters() if p.requires_grad], 5e-3
        )
        for some in rows[torch.randint(len(rows), (steps, 16))]:
            optimizer.zero_grad(), model(some, labels=some).loss.backward(), optimizer.step()
        return model.eval()

    def loss(model, rows):
        return model(rows, labels=rows).loss.item()

    (prose, other_prose), (code, other_code) = map(windows, (topics["types"], getsource(argparse)))
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 128}
    config = transformers.LlamaConfig(num_attention_heads=8, use_cache=False, **sizes)
    model = learn(transformers.LlamaForCausalLM(config), prose, 120)
    dense, batches = loss(model, other_prose), prose[:64].split(16)
    mylib.prune(model, batches[0], 0.25, heads=True, calibration=batches)
    small = mylib.quantize(model, batches)
    assert small.model.layers[0].mlp.up_proj.out_features == 192
    assert loss(small, other_prose) < dense + 0.15 < 3
    small.save_pretrained(tmp_path / "base")

    before = loss(small, other_code)
    adapted = peft.get_peft_model(small, peft.LoraConfig(r=8, target_modules="all-linear"))
    plain = kept(adapted.train(), batches[0])
    assert kept(mylib.save_memory(adapted), batches[0]) < 0.8 * plain
    assert loss(learn(adapted, code, 40), other_code) < before - 0.2
    adapted.save_pretrained(tmp_path / "adapter")
    torch.save((code[:2], adapted(code[:2]).logits.detach()), tmp_path / "result.pt")
    command = [sys.executable, "-c", LOAD_WITH_ADAPTER, tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})


def test_files_of_every_release_still_load():
    releases = list(STORED.iterdir())
    assert releases
    for folder in releases:
        # Another CPU's convolutions may round a value onto the next level.
        restore_and_compare(folder, 0.1)


@pytest.fixture(scope="module")
def digits():
    """A trained network's weights, and handwriting to train on and to test on."""
    data = pytest.importorskip("sklearn.datasets").load_digits()
    x, y = torch.tensor(data.images[:, None] / 16).float(), torch.tensor(data.target)
    torch.manual_seed(0)
    return fit(Residual(1), x[:1400], y[:1400], 150, 1e-2).state_dict(), x, y


def fit(model, x, y, steps, rate):
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for picked in torch.randint(len(x), (steps, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[picked]), y[picked]).backward()
        optimizer.step(), schedule.step()
    return model.eval()


def pruned(model, x):
    summary = mylib.prune(model, x[:2], 0.25, calibration=x.split(350), round_to=4).summary
    assert summary.macs[1] < 0.8 * summary.macs[0]
    return model


STEPS = {
    "save": lambda model, x: mylib.save_memory(model),
    "fuse": lambda model, x: mylib.fuse_norm_activations(model, x[:2]),
    "prune": pruned,
    "prepare": lambda model, x: mylib.calibrate(mylib.prepare_qat(model, x[:2]), x.split(350)),
}
ORDERS = [
    order
    for order in itertools.permutations(STEPS)
    if order.index("prune") < order.index("prepare")
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("order", ORDERS, ids="-".join)
def test_every_order_trains_in_less_memory_and_ends_in_integers(digits, order, tmp_path):
    from tests.quantization.runtime import Exported

    (weights, x, y), model = digits, Residual(1).eval()
    model.load_state_dict(weights)
    for step in order:
        model = STEPS[step](model, x[:1400])
    plain = mylib.save_memory(copy.deepcopy(model), enabled=False)
    assert kept(model.train(), x[:64]) < 0.8 * kept(plain.train(), x[:64])
    small = mylib.convert_qat(fit(model, x[:1400], y[:1400], 20, 1e-3))
    exported = Exported(small, x[:2], tmp_path, dynamo=order is ORDERS[0], free=[0])
    assert exported.running["QLinearConv"] == 5
    assert distance(exported(x[1400:]), small(x[1400:])) < 0.01
    assert (exported(x[1400:]).argmax(1) == y[1400:]).float().mean() > 0.88


def test_an_order_that_cannot_work_is_refused():
    x = torch.randn(4, 3, 8, 8)
    aware = mylib.calibrate(mylib.prepare_qat(Residual(), x), [x])
    small, masked = mylib.convert_qat(aware), Residual()
    mylib.ChannelPruner(masked, x).step(0.5)
    for model in (aware, small):
        with pytest.raises(ValueError, match="prune first"):
            mylib.prune(model, x, 0.5, importance="l2")
        with pytest.raises(ValueError, match="prepared already"):
            mylib.prepare_qat(model, x)
    with pytest.raises(ValueError, match="converted"):
        mylib.calibrate(small, [x])
    with pytest.raises(ValueError, match="shrink"):
        mylib.prepare_qat(masked, x)


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.SiLU(), nn.Linear(64, 8))
        self.rows = nn.GRUCell(8, 8)

    def forward(self, x, shift):
        return self.rows(self.body(x + shift))


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: mylib.fuse_norm_activations(m, example_inputs=x),
        lambda m, x: mylib.swap_activations(m, example_inputs=x),
        lambda m, x: mylib.memory_report(m, example_inputs=x) and m,
        lambda m, x: (
            mylib.prune(m, example_inputs=x, amount=0.5, calibration=[x], ignore="rows") and m
        ),
        lambda m, x: mylib.calibrate(
            mylib.prepare_qat(m, example_inputs=x, ignore="rows"), calibration=[x]
        ),
        lambda m, x: mylib.quantize_rnn(m, calibration=[x]),
    ],
    ids=["fuse", "swap", "report", "prune", "prepare", "rnn"],
)
def test_inputs_take_the_same_forms_everywhere(call):
    model, (x, shift) = Keywords().eval(), torch.randn(2, 200, 8)
    forms = (x, shift), [x, shift], {"shift": shift, "x": x}
    results = []
    for form in forms:
        torch.manual_seed(0)
        results.append(call(copy.deepcopy(model), form)(x, shift))
    assert all(torch.equal(each, results[0]) for each in results)
    assert distance(results[0], model(x, shift)) < 0.3
