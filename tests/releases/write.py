"""Writes this release's files: `python -m tests.releases.write`.

Run it once for a release, on the oldest supported torch, since newer ones read its formats.
"""

import copy
import functools
import io
import json
import zipfile

import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import mylib
from tests.helpers import in_int8
from tests.quantization.networks import Flat, Residual, Unusual, tied, with_statistics
from tests.releases import FOLDER, outputs_of, public_interface
from tests.test_together import train_and_store

QUANTIZERS = {
    "per tensor": {},
    "symmetric": {"bits": 4, "symmetric": True},
    "per channel": {"bits": 4, "axis": 1},
    "learnable": {"bits": 3, "axis": 1, "learnable": True},
    "minmax": {"observer": "minmax", "axis": 1, "num_channels": 4},
    "percentile": {"observer": "percentile"},
    "mse": {"bits": 3, "observer": "mse"},
    "dynamic groups": {"bits": 4, "observer": "dynamic", "group_size": 2},
}


def trained(module, *inputs):
    module.train()(*inputs)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module.eval()


def masked(layer, prune_bias=True):
    mylib.mask_layer(layer, prune_bias).pruned_outputs.update({1, 2})
    return layer


def activations_and_quantizers():
    x = (torch.randn(3, 4),)
    for name in ("SwishMe", "MishMe", "HardSigmoidMe", "HardSwishMe", "HardMishMe"):
        yield name, getattr(mylib, name)(), x
    for name in ("GeluMe", "GeluTanhMe"):
        yield name, getattr(mylib, name)(), x
    network = nn.Sequential(nn.Linear(4, 4), nn.SiLU(inplace=True), nn.Linear(4, 4), nn.Mish())
    yield "swapped", mylib.swap_activations(network, "output"), x
    yield "estimator", mylib.StraightThroughEstimator(torch.round, torch.tanh), x
    targets = [mylib.binarize_ste, mylib.swish_me, mylib.mish_fwd, mylib.round_ste]
    targets.append(functools.partial(mylib.clamp_ste, min=-0.5, max=0.5))
    grid = {"scale": 0.3, "zero_point": 1, "quant_min": -4, "quant_max": 3}
    targets.append(functools.partial(mylib.fake_quantize, **grid))
    yield "functions", nn.Sequential(*map(mylib.StraightThroughEstimator, targets)), x
    yield "fresh_quantizer", mylib.FakeQuantize(4).eval(), x
    yield "quantizer", trained(mylib.FakeQuantize(**QUANTIZERS["learnable"]), 2 * x[0]), x
    yield "frozen_quantizer", trained(mylib.FakeQuantize(4), 2 * x[0]).freeze().train(), x
    for name in ("mse", "dynamic groups"):
        yield name.replace(" ", "_"), trained(mylib.FakeQuantize(**QUANTIZERS[name]), 2 * x[0]), x


def correlations():
    first, second = torch.randn(2, 1, 3, 4, 5)
    yield "sampler", mylib.SpatialCorrelationSampler(patch_size=(1, 3)), (first, second)
    lookup = first, second, 4 * torch.rand(1, 2, 4, 5)
    yield "CorrBlock", mylib.CorrBlock(num_levels=2, radius=1), lookup
    for kind in (mylib.CorrelationPyramid, mylib.CorrelationPyramid1d):
        yield kind.__name__, kind(first, second, 2, 1), lookup


def recurrent_layers():
    x = torch.randn(6, 2, 3)
    options = {"num_layers": 2, "bidirectional": True, "proj_size": 2}
    yield "LSTM", mylib.LSTM(3, 4), (x,)
    yield "split_LSTM", mylib.LSTM(3, 4, split_gates=True, **options), (x,)
    yield "LSTMCell", mylib.LSTMCell(3, 4), (x[0],)
    source, x = nn.LSTM(3, 4).eval(), x * torch.tensor([300, 1, 1])
    source.weight_ih_l0.data[:, 0] /= 300
    observed = mylib.LSTM.from_float(source, mylib.QConfig(35))
    observed(x)
    yield "observed_LSTM", copy.deepcopy(observed), (x,)
    int8 = mylib.QuantizedLSTM.from_observed(observed)
    assert set(int8.report()["precisions"].values()) == {"int8", "float32"}
    yield "QuantizedLSTM", int8, (x,)
    yield "aware_LSTM", mylib.LSTM.from_float(observed.train()).eval(), (x,)
    yield "QuantizedLSTMCell", in_int8(nn.LSTMCell(3, 4)), (x[0],)
    scripted = nn.Sequential(mylib.LSTM(3, 4))
    torch.jit.script(scripted)
    yield "after_scripting", scripted, (x,)


def pruned_layers():
    x = (torch.randn(2, 4, 3, 3),)
    layers = [nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 4, 1)]
    yield "masked", nn.Sequential(*map(masked, layers, (True, True, False))).eval(), x
    zeroed = nn.BatchNorm2d(4).eval()
    register_parametrization(zeroed, "weight", mylib.ZeroesParametrization(4))
    zeroed.parametrizations.weight[0].pruned_outputs.add(3)
    yield "zeroed", zeroed, x
    network = nn.Sequential(nn.Conv2d(4, 4, 1), mylib.SwishMe(), nn.Conv2d(4, 2, 1))
    mylib.prune(network, x, 0.5, round_to=1, importance="l2")
    yield "pruned", network, x


def grus():
    x = torch.randn(6, 2, 3)
    source = nn.GRU(3, 4, num_layers=2).eval()
    yield "GRU", mylib.GRU(3, 4, bidirectional=True), (x,)
    yield "GRUCell", mylib.GRUCell(3, 4), (x[0],)
    yield "aware_GRU", mylib.GRU.from_float(copy.deepcopy(source).train()).eval(), (x,)
    yield (
        "QuantizedGRUCell",
        mylib.quantize_rnn(nn.GRUCell(3, 4), qconfig=mylib.QConfig(0)),
        (x[0],),
    )
    x = x * torch.tensor([300, 1, 1])
    source.weight_ih_l0.data[:, 0] /= 300
    mixed = mylib.quantize_rnn(source, [x], mylib.QConfig(35))
    assert set(mixed.report()["precisions"].values()) == {"int8", "float16"}
    yield "QuantizedGRU", mixed, (x,)


def whole_models():
    x = torch.randn(2, 3, 8, 8)
    lean = mylib.fuse_norm_activations(trained(Residual(), x), x)
    yield "lean", mylib.save_memory(lean), (x,)
    tokens = torch.randint(9, (2, 5))
    encoder = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8)).eval()
    for name, model, example, options in (
        ("convolutions", Residual().eval(), x, {}),
        ("encoder", encoder, tokens, {}),
        ("groups", encoder, tokens, {"weight_bits": 4, "activation_bits": None, "group_size": 4}),
    ):
        aware = mylib.calibrate(mylib.prepare_qat(model, example, **options), [example])
        yield f"aware_{name}", aware, (example,)
        yield f"integer_{name}", mylib.convert_qat(aware), (example,)


def quantized_models():
    """With quantizers in a model's own code, and with layers that not every release quantizes."""
    x, tokens = torch.randn(4, 3, 8, 8), torch.randint(9, (2, 5))
    for name, model, example, options in (
        ("flat", with_statistics(Flat()), x, {}),
        ("unusual", with_statistics(Unusual()), x, {}),
        ("four_bits", with_statistics(Residual()), x, {"weight_bits": 4}),
        ("tied", tied(), tokens, {}),
        ("tied_four_bits", tied(), tokens, {"weight_bits": 4}),
    ):
        aware = mylib.calibrate(mylib.prepare_qat(model, example, **options), [example])
        yield f"aware_{name}", aware, example
        yield f"integer_{name}", mylib.convert_qat(aware), example


@torch.no_grad()
def store_quantized_models(folder):
    records = {
        name: (model, copy.deepcopy(model.state_dict()), x, model(x))
        for name, model, x in quantized_models()
    }
    torch.save(records, folder / "quantized_models.pt")


class AfterFloat(nn.Module):
    """A sum in its own code, and an ignored convolution between two quantized ones."""

    def __init__(self):
        super().__init__()
        self.first, self.kept, self.last = (nn.Conv2d(3, 3, 1) for _ in range(3))

    def forward(self, x):
        return self.last(self.kept(self.first(x))) + x


def store_other_pickles(folder):
    x, model = torch.randn(4, 3, 8, 8), nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 2))
    plan = mylib.prune(model, x, 0.5, calibration=[x])
    aware = mylib.calibrate(mylib.prepare_qat(AfterFloat(), x, ignore=["kept"]), [x]).eval()
    int8 = nn.Sequential(mylib.quantize_rnn(nn.GRU(8, 4), [x[0]]))
    torch.jit.script(int8)
    models = {"pruned": model, "aware": aware, "integer": mylib.convert_qat(aware)}
    results = {name: (each, x, each(x).detach()) for name, each in models.items()}
    results["scripted"] = int8, x[0], int8(x[0])
    functions = mylib.calibrate, mylib.load_pruned, mylib.mask_layer, mylib.QConfig(20)
    torch.save((plan, plan.summary.error, results, functions), folder / "others.pt")


def dense_transformer():
    from transformers import DistilBertConfig, DistilBertForMaskedLM

    sizes = {"vocab_size": 9, "dim": 16, "hidden_dim": 16, "max_position_embeddings": 5}
    config = DistilBertConfig(n_layers=1, n_heads=4, initializer_range=0.5, **sizes)
    return DistilBertForMaskedLM(config).eval()


def store_pruned_transformer(folder):
    model, tokens = dense_transformer(), torch.randint(9, (2, 5))
    plan = mylib.prune(model, tokens, 0.5, heads=True, embedding=True, round_to=1, importance="l2")
    model.save_pretrained(folder)
    plan.save(folder / "plan.json")
    torch.save((tokens, model(tokens).logits.detach()), folder / "result.pt")


def store_quantized_transformers(folder):
    """A pruned one with 4-bit groups and a tied head, and one with int8 recurrent layers."""
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 20, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(num_attention_heads=4, tie_word_embeddings=True, **sizes)
    llama, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(20, (8, 6))
    mylib.prune(llama, tokens, 0.5, heads=True, importance="l2")
    sizes = {"num_filters": 2, "hidden_size": 4, "codebook_size": 2, "upsampling_ratios": [8, 8]}
    codec, sound = (
        transformers.EncodecModel(transformers.EncodecConfig(**sizes)),
        torch.randn(1, 1, 256),
    )
    for name, model, part, x in (
        ("llama", mylib.quantize(llama, [tokens], 4), "", tokens),
        ("recurrent", in_int8(codec.eval()), "encoder", sound),
    ):
        model.save_pretrained(folder / f"quantized_{name}")
        result = model.get_submodule(part)(x)[0].detach()
        torch.save(
            (type(model).__name__, part, x, result), folder / f"quantized_{name}" / "result.pt"
        )


def without_sources(saved):
    """The archive without the files that hold the writer's paths and source lines."""
    result = io.BytesIO()
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))
    return result.getvalue()


def exported(module, inputs):
    program, saved = torch.export.export(module, inputs), io.BytesIO()
    for node in program.graph.nodes:
        for key in ("stack_trace", "from_node"):
            node.meta.pop(key, None)
    torch.export.save(program, saved)
    return saved.getvalue()


def torchscript(module):
    saved = io.BytesIO()
    torch.jit.save(module, saved)
    return without_sources(saved)


class Volumes(nn.Module):
    def forward(self, first, second, coords):
        lookup = mylib.CorrelationPyramid(first, second, 2, 1)
        return mylib.stereo_cost_volume(first, second, 3), lookup(coords)


class Lookups(nn.Module):
    def forward(self, first, second, coords):
        scores = mylib.local_correlation(first, second, coords, radius=1, padding="border")
        normed = mylib.group_norm_act(scores.flatten(1, 2), 3, activation="gelu")
        return normed, mylib.volume_lookup(scores, coords[:, :1], 1)


def quantizer_checkpoints():
    x = torch.randn(5, 4)
    for name, options in QUANTIZERS.items():
        for stage in ("fresh", "trained", "frozen"):
            module = mylib.FakeQuantize(**options)
            if stage != "fresh":
                trained(module, 2 * x).freeze(stage == "frozen")
            state = copy.deepcopy(module.state_dict())
            outputs = [module.train(training)(3 * x).detach() for training in (False, True)]
            record = {"options": options, "state": state, "input": 3 * x, "outputs": outputs}
            yield f"{name}, {stage}", record


# torch refuses to pickle a layer with a parametrization, so those are kept as their parts.
UNPICKLABLE = ("masked", "zeroed")
EXPORTED = ("swapped", "functions", "quantizer", "sampler", "volumes", "LSTM", "QuantizedLSTM")
EXPORTED += ("aware_LSTM", "masked", "lookups", "GRU", "QuantizedGRU", "dynamic_groups")
EXPORTED += ("integer_convolutions", "integer_encoder", "integer_groups")
SCRIPTED = ("swapped", "LSTM", "LSTMCell", "GRU", "QuantizedGRU", "quantizer", "sampler")


def main():
    torch.manual_seed(0)
    folder = FOLDER / mylib.__version__
    folder.mkdir(exist_ok=True)
    families = activations_and_quantizers, correlations, recurrent_layers, pruned_layers
    families += grus, whole_models
    cases = {name: (module, inputs) for family in families for name, module, inputs in family()}
    pickles = {name: copy.deepcopy(case[0]) for name, case in cases.items()}
    cases["volumes"] = Volumes(), cases["CorrBlock"][1]
    cases["lookups"] = Lookups(), cases["CorrBlock"][1]
    checkpoints = {name: cases[name][0].state_dict() for name, *_ in (*grus(), *whole_models())}
    torch.save(checkpoints, folder / "checkpoints.pt")
    store_pruned_transformer(folder / "transformer")
    store_quantized_transformers(folder)
    train_and_store(folder)
    store_quantized_models(folder)
    store_other_pickles(folder)
    states = {name: pickles.pop(name) for name in UNPICKLABLE}
    parts = [each.parametrizations.weight[0] for each in states["masked"]]
    parts += [mylib.ActivationReconstruction(parts[0]), mylib.BiasHook(parts[0], True)]
    others = {"parts": parts, "report": cases["QuantizedLSTM"][0].report()}
    others |= {name: module.state_dict() for name, module in states.items()}
    torch.save({"modules": pickles, **others}, folder / "pickles.pt")
    with torch.no_grad():
        results = {name: (inputs, outputs_of(m, inputs)) for name, (m, inputs) in cases.items()}
    torch.save(results, folder / "results.pt")
    for name in EXPORTED:
        (folder / f"{name}.pt2").write_bytes(exported(*cases[name]))
        (folder / f"{name}.traced").write_bytes(torchscript(torch.jit.trace(*cases[name])))
    for name in SCRIPTED:
        (folder / f"{name}.scripted").write_bytes(torchscript(torch.jit.script(cases[name][0])))
    torch.save(dict(quantizer_checkpoints()), folder / "quantizers.pt")
    (folder / "interface.json").write_text(json.dumps(public_interface(), indent=1) + "\n")


if __name__ == "__main__":
    from tests.releases import write  # Pickles must name the classes by this module's real path.

    write.main()
