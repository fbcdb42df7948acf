"""load_quantized, and transformers' save_pretrained and from_pretrained."""

import copy
import json
import pickle
import subprocess
import sys
import zlib

import pytest
import safetensors.torch
import torch
from torch import nn

import mylib
from tests.helpers import poisoned_allocations
from tests.quantization.networks import Flat, Residual, Unusual, tied, with_statistics

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm")


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.lstm, self.gru = nn.Linear(12, 16), nn.LSTM(16, 16), nn.GRU(16, 8)

    def forward(self, x):
        return self.gru(self.lstm(self.front(x))[0])[0]


def encoder():
    layer = nn.TransformerEncoderLayer(12, 2, 24, batch_first=True)
    return nn.TransformerEncoder(layer, 2)


def images():
    return torch.randn(16, 3, 12, 12)


def sequences():
    return torch.randn(16, 9, 12)


MODELS = {
    "residual": (Residual, images),
    "flat": (Flat, images),
    "unusual": (Unusual, images),
    "tied": (tied, lambda: torch.randint(9, (16, 5))),
    "attention": (encoder, sequences),
    "recurrent": (Listener, sequences),
    "one layer": (lambda: nn.Linear(12, 5, bias=False), sequences),
}


def converted(name, **options):
    build, data = MODELS[name]
    model, x = with_statistics(build()), data()
    if name == "recurrent":
        return mylib.quantize(model, [x], **options), build, data()
    aware = mylib.calibrate(mylib.prepare_qat(model, x, **options), [x])
    return mylib.convert_qat(aware), build, data()


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("name", MODELS)
def test_a_fresh_model_becomes_the_saved_one(name, bits, place, tmp_path):
    small, build, x = converted(name, weight_bits=bits)
    safetensors.torch.save_file(small.state_dict(), tmp_path / "small.safetensors")
    for source in (small.state_dict(), tmp_path / "small.safetensors"):
        with torch.device(place):
            fresh = build()
        loaded = mylib.load_quantized(fresh, source)
        assert torch.equal(loaded(x), small(x)) and not loaded.training
        torch.testing.assert_close(loaded.state_dict(), small.state_dict(), rtol=0, atol=0)
    assert torch.equal(pickle.loads(pickle.dumps(loaded))(x), small(x))


def test_the_result_shares_nothing_with_the_checkpoint_and_may_be_part_of_a_model():
    small, build, x = converted("residual")
    whole = nn.Sequential(small, nn.Linear(10, 2))
    expected, state = whole(x), copy.deepcopy(whole.state_dict())
    loaded = mylib.load_quantized(nn.Sequential(build(), nn.Linear(10, 2)), state)
    for tensor in state.values():
        tensor.zero_()
    assert torch.equal(loaded(x), expected)
    loaded.load_state_dict(whole.state_dict())


def test_a_pruned_model_takes_its_plan_first():
    model, x = with_statistics(Residual()), images()
    plan = mylib.prune(model, x[:1], 0.5, importance="l2")
    small = mylib.quantize(model, [x])
    with pytest.raises(ValueError, match="plan applied first"):
        mylib.load_quantized(Residual(), small.state_dict())
    assert torch.equal(
        mylib.load_quantized(plan.apply(Residual()), small.state_dict())(x), small(x)
    )


def newer(layout):
    document = json.loads(zlib.decompress(bytes(layout.tolist()))) | {"version": 2}
    return torch.tensor([*zlib.compress(json.dumps(document).encode())], dtype=torch.uint8)


def changing(name, change):
    return lambda state: state | {name: change(state[name])}


def without(name):
    return lambda state: {key: value for key, value in state.items() if key != name}


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (without("head.levels"), "lacks tensors of 'head'"),
        (without("head.choice"), "lacks 'head.choice'"),
        (without("stem.1.running_var"), "lacks 'stem.1.running_var'"),
        (without("quantization_layout"), "has no quantization_layout"),
        (changing("quantization_layout", newer), "version 2.*Upgrade mylib"),
        (changing("quantization_layout", lambda t: t[:-9]), "damaged"),
        (changing("quantization_layout", torch.Tensor.half), "damaged"),
        (changing("head.levels", lambda t: t[:, 1:]), "damaged"),
        (changing("head.levels", torch.Tensor.half), "damaged"),
        (changing("head.scale", lambda t: t[1:]), "damaged"),
        (changing("stem.1.bias", lambda t: t[1:]), "stem.1.bias"),
        (lambda state: state | {"extra": torch.ones(1)}, "extra"),
        (lambda state: {"model": state}, "holds no tensors"),
        (lambda _: Residual().state_dict(), "no quantized layer"),
        (lambda _: converted("flat")[0].state_dict(), "for another model"),
    ],
)
def test_a_bad_checkpoint_is_named_and_changes_nothing(change, text):
    small, build, x = converted("residual")
    fresh = build().eval()
    expected, kinds = fresh(x), [type(each) for each in fresh.modules()]
    with pytest.raises(ValueError, match=text):
        mylib.load_quantized(fresh, change(small.state_dict()))
    assert torch.equal(fresh(x), expected) and kinds == [type(each) for each in fresh.modules()]
    assert all(parameter.requires_grad for parameter in fresh.parameters())


def test_a_cut_file_is_named(tmp_path):
    safetensors.torch.save_file(converted("flat")[0].state_dict(), path := tmp_path / "small")
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match="cut short"):
        mylib.load_quantized(Flat(), path)


def test_a_buffer_that_only_the_constructor_computes_is_not_left_empty():
    def build():
        layer = nn.Sequential(nn.Linear(12, 4))
        layer.register_buffer("table", torch.arange(3), persistent=False)
        return layer

    state = mylib.quantize(build(), [sequences()]).state_dict()
    with torch.device("meta"):
        fresh = build()
    with pytest.raises(ValueError, match=r"'table'.*real device"):
        mylib.load_quantized(fresh, state)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit", "swin_tiny_patch4_window7_224"])
def test_timm_s_models_load_on_the_meta_device(name):
    timm = pytest.importorskip("timm")
    options = {"depths": (1, 2), "embed_dim": 24, "num_heads": (2, 2)} if "swin" in name else {}
    model = timm.create_model(name, **options).eval()
    x = torch.randn(2, *model.default_cfg["input_size"])
    small = mylib.convert_qat(mylib.calibrate(mylib.prepare_qat(model, x), [x]))
    with torch.device("meta"):
        fresh = timm.create_model(name, **options)
    assert torch.equal(mylib.load_quantized(fresh, small.state_dict())(x), small(x))


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def words():
    return {"input_ids": torch.randint(1, 90, (8, 12))}


def pixels():
    return {"pixel_values": torch.randn(8, 3, 16, 16)}


SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4}
TEXT, VISION = SMALL | {"vocab_size": 100}, SMALL | {"image_size": 16, "patch_size": 8}
PRETRAINED = {
    "llama": ("AutoModelForCausalLM", TEXT | {"tie_word_embeddings": True}, words),
    "gpt2": ("AutoModelForCausalLM", {"n_embd": 32, "n_layer": 1, "n_head": 2}, words),
    "bert": ("AutoModelForMaskedLM", TEXT, words),
    "t5": (
        "AutoModelForSeq2SeqLM",
        {"d_model": 32, "d_ff": 32, "num_layers": 1, "vocab_size": 100},
        lambda: words() | {"decoder_input_ids": words()["input_ids"]},
    ),
    "vit": ("AutoModelForImageClassification", VISION, pixels),
    "siglip_vision_model": ("AutoModel", VISION, pixels),
    "resnet": ("AutoModel", {"hidden_sizes": [16, 32], "depths": [1, 1]}, pixels),
    "wav2vec2": (
        "AutoModel",
        SMALL | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)},
        lambda: {"input_values": torch.randn(8, 400)},
    ),
}


def pretrained(transformers, name="llama", prune=False, **options):
    auto, fields, data = PRETRAINED[name]
    auto, x = getattr(transformers, auto), data()
    model = auto.from_config(transformers.AutoConfig.for_model(name, **fields)).eval()
    if prune:
        mylib.prune(model, x, 0.3, heads=True, importance="l2", scope="global")
    aware = mylib.calibrate(mylib.prepare_qat(model, x, **options), [x])
    return auto, mylib.convert_qat(aware), data()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in PRETRAINED),
        ("llama", {"weight_bits": 4}),
        ("llama", {"ignore": ["lm_head"]}),
        ("llama", {"ignore": [nn.Embedding]}),
        *((name, {"prune": True}) for name in ("llama", "bert", "resnet")),
    ],
    ids=str,
)
def test_what_save_pretrained_wrote_loads(transformers, name, options, tmp_path):
    auto, small, x = pretrained(transformers, name, **options)
    small.save_pretrained(tmp_path / "first")
    loaded, found = mylib.load_quantized(auto, tmp_path / "first", output_loading_info=True)
    assert not any(found.values()) and type(loaded) is type(small)
    assert torch.equal(loaded(**x)[0], small(**x)[0])
    loaded.tie_weights()
    pickle.loads(pickle.dumps(loaded)).save_pretrained(tmp_path / "second", max_shard_size="40KB")
    load = type(small).from_pretrained
    if "prune" in options:
        load = lambda folder: mylib.load_quantized(type(small), folder)  # noqa: E731
    assert torch.equal(load(tmp_path / "second")(**x)[0], small(**x)[0])


@pytest.mark.slow
def test_another_head_and_a_part_of_a_model(transformers, tmp_path):
    _, small, x = pretrained(transformers)
    small.save_pretrained(tmp_path / "whole")
    small.model.save_pretrained(tmp_path / "part")
    for folder in ("whole", "part"):
        base = mylib.load_quantized(transformers.AutoModel, tmp_path / folder)
        assert torch.equal(base(**x)[0], small.model(**x)[0])
        other = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / folder)
        assert torch.equal(other.model(**x)[0], small.model(**x)[0])
        assert [name for name, p in other.named_parameters() if p.requires_grad] == ["score.weight"]
    with pytest.raises(ValueError, match=r"ties 'lm_head.weight'"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "part")
    with torch.device("meta"):
        fresh = type(small)(copy.deepcopy(small.config))
    loaded = mylib.load_quantized(fresh, tmp_path / "whole" / "model.safetensors")
    assert torch.equal(loaded(**x)[0], small(**x)[0])


@pytest.mark.slow
def test_recurrent_layers_in_a_model_of_transformers(transformers, tmp_path):
    config = transformers.EncodecConfig(num_filters=4, hidden_size=16, codebook_size=16)
    small, x = mylib.quantize_rnn(transformers.EncodecModel(config).eval()), torch.randn(1, 1, 999)
    small.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(loaded.encoder(x), small.encoder(x))


@pytest.mark.slow
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.GRUCell])
def test_a_float_model_refuses_any_int8_recurrent_layer(transformers, kind, bias, tmp_path):
    class Recurrent(transformers.PreTrainedModel):
        config_class = transformers.PreTrainedConfig

        def __init__(self, config):
            super().__init__(config)
            self.layer, self.head = kind(4, 8, bias=bias), nn.Linear(8, 2)
            self.post_init()

    small = mylib.quantize_rnn(Recurrent(Recurrent.config_class()), qconfig=mylib.QConfig(0))
    small.save_pretrained(tmp_path)
    from_file = mylib.load_quantized(Recurrent(small.config), tmp_path / "model.safetensors")
    for loaded in (Recurrent.from_pretrained(tmp_path), from_file):
        torch.testing.assert_close(loaded.state_dict(), small.state_dict(), rtol=0, atol=0)
        x = torch.randn(3, 4)
        assert torch.equal(loaded.layer(x)[0], small.layer(x)[0])
    # Without mylib, transformers skips a method that it does not know.
    with pytest.raises(RuntimeError, match="mismatch"):
        Recurrent.from_pretrained(tmp_path, config=Recurrent.config_class())


@pytest.mark.slow
def test_a_bad_folder_is_named(transformers, tmp_path):
    auto, small, _ = pretrained(transformers)

    def refused(text, weights=None, **fields):
        small.save_pretrained(tmp_path)
        config, path = json.loads((tmp_path / "config.json").read_text()), "model.safetensors"
        for name, value in fields.items():
            config[name] = config[name] | value if isinstance(value, dict) else value
        (tmp_path / "config.json").write_text(json.dumps(config))
        if weights:
            (tmp_path / path).write_bytes(weights((tmp_path / path).read_bytes()))
        with pytest.raises(ValueError, match=text):
            mylib.load_quantized(auto, tmp_path)

    def lacking(content):
        return safetensors.torch.save(without("lm_head.choice")(safetensors.torch.load(content)))

    refused("cut short", lambda content: content[:-100])
    with poisoned_allocations():
        refused("lacks 'lm_head.choice'", lacking)
    refused("Upgrade mylib", quantization_config={"version": 2})
    refused("damaged", quantization_config={"tensors": "AAAA"})
    refused("not that of a model that mylib quantized", quantization_config=None)
    refused("for another model", intermediate_size=96)
    refused("for another model", num_hidden_layers=1)
    refused("for another model", num_hidden_layers=3)


FRESH = """
import sys, torch
{before}
from transformers import AutoModelForCausalLM
{after}
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5, do_sample=False).tolist())
"""


@pytest.mark.slow
@pytest.mark.parametrize("place", ["before", "after", None])
def test_from_pretrained_in_a_fresh_process_works_or_raises(transformers, place, tmp_path):
    _, small, _ = pretrained(transformers, weight_bits=4)
    small.save_pretrained(tmp_path)
    lines = {"before": "", "after": "import transformers.modeling_utils"}
    if place:
        lines[place] += "\nimport mylib"
    command = [sys.executable, "-c", FRESH.format(**lines), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if place:
        expected = small.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=5, do_sample=False)
        assert done.stdout.strip() == str(expected.tolist()), done.stderr
    else:
        assert done.returncode and "mylib" in done.stderr


@pytest.mark.slow
def test_a_loaded_model_casts_compiles_exports_and_serves_a_pipeline(transformers, tmp_path):
    auto, small, x = pretrained(transformers)
    small.save_pretrained(tmp_path)
    loaded, expected = mylib.load_quantized(auto, tmp_path), small(**x).logits
    x |= {"use_cache": False}
    exported = torch.export.export(loaded, (), x).module()
    compiled = torch.compile(loaded, fullgraph=True, backend="aot_eager")
    for model in (exported, compiled):
        torch.testing.assert_close(model(**x).logits, expected, atol=0.02, rtol=0)
    for model in (
        auto.from_pretrained(tmp_path, dtype=torch.bfloat16),
        copy.deepcopy(loaded).half(),
    ):
        logits = model(**x).logits
        assert logits.dtype == model.dtype != torch.float32
        torch.testing.assert_close(logits.float(), expected, atol=0.05, rtol=0)
    tokenizers = pytest.importorskip("tokenizers")
    table = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(100)}, "0"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=table)
    answer = transformers.pipeline("text-generation", loaded, tokenizer=tokenizer)(
        "7", max_new_tokens=4, do_sample=False, return_tensors=True
    )
    tokens = small.generate(torch.tensor([[7]]), max_new_tokens=4, do_sample=False)
    assert answer[0]["generated_token_ids"] == tokens[0].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_lora_trains_on_a_converted_model_and_saves_its_adapter(transformers, name, tmp_path):
    peft = pytest.importorskip("peft")
    auto, small, x = pretrained(transformers, name, weight_bits=4)
    small.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(small, peft.LoraConfig(r=4, target_modules="all-linear"))
    optimizer, losses = (
        torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 0.02),
        [],
    )
    for _ in range(15):
        losses.append(model(**x, labels=x["input_ids"]).loss)
        optimizer.zero_grad(), losses[-1].backward(), optimizer.step()
    assert losses[-1] < losses[0] - 0.2
    model.eval().save_pretrained(tmp_path / "adapter")
    base = mylib.load_quantized(auto, tmp_path / "base")
    again = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(again(**x).logits, model(**x).logits)
    with pytest.raises(RuntimeError, match="merging an adapter"):
        again.merge_and_unload()
