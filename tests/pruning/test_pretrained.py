"""save_pretrained, and then from_pretrained or load_pruned."""

import json

import pytest
import torch

import mylib
from tests.pruning.transformer_models import logits, text_inputs, text_model

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def saved(name, folder, amount=0.5, **options):
    model, x = text_model(name), text_inputs(name)
    plan = mylib.prune(model, x, amount, round_to=2, **{"importance": "l2"} | options)
    model.save_pretrained(folder)
    return model, x, plan


BOTH = {"heads": True, "embedding": True}


@pytest.mark.parametrize(
    ("name", "options", "fields"),
    [
        ("bert", {"ignore": ["bert.pooler"]}, {"intermediate_size": 24, "hidden_size": 32}),
        ("distilbert", BOTH, {"hidden_dim": 24, "dim": 16, "n_heads": 2}),
        ("gpt2", {}, {"n_inner": 64}),
        ("llama", {"heads": True}, {"num_attention_heads": 4, "num_key_value_heads": 2}),
        ("qwen2", {"heads": True}, {"num_attention_heads": 2, "head_dim": 8}),
        ("neox", BOTH, {"hidden_size": 16, "num_attention_heads": 2}),
        ("whisper", BOTH, {"d_model": 16, "decoder_attention_heads": 2, "encoder_ffn_dim": 24}),
    ],
)
def test_from_pretrained_loads_what_the_config_can_express(name, options, fields, tmp_path):
    model, x, _ = saved(name, tmp_path, **options)
    config = json.loads((tmp_path / "config.json").read_text())
    assert {field: config[field] for field in fields} == fields
    for loaded in (type(model).from_pretrained(tmp_path), mylib.load_pruned(type(model), tmp_path)):
        torch.testing.assert_close(logits(loaded, x), logits(model, x))


@pytest.mark.parametrize(
    ("name", "auto", "amount"),
    [
        ("bert", "SequenceClassification", 0.5),
        ("gpt2", "CausalLM", 0.5),
        ("llama", "CausalLM", {"model.layers.0": 0.25, "model.layers.1": 0.75}),
        ("llama", "CausalLM", 0.25),  # Its config refuses heads that do not divide the width.
        ("whisper", "SpeechSeq2Seq", 0.5),
    ],
)
def test_load_pruned_loads_the_rest(name, auto, amount, tmp_path):
    model, x, _ = saved(name, tmp_path, amount, heads=True)
    with pytest.raises(RuntimeError, match="mismatch"):
        type(model).from_pretrained(tmp_path)
    loaded = mylib.load_pruned(getattr(transformers, f"AutoModelFor{auto}"), tmp_path)
    assert type(loaded) is type(model) and repr(loaded) == repr(model) and not loaded.training
    assert loaded.num_parameters() == model.num_parameters()  # Tied weights are tied again.
    torch.testing.assert_close(logits(loaded, x), logits(model, x))


def test_a_loaded_model_is_pruned_and_saved_again(tmp_path):
    model, x, _ = saved("llama", tmp_path / "first", {"model.layers.0": 0.5}, heads=True)
    loaded = mylib.load_pruned(type(model), tmp_path / "first")
    mylib.prune(loaded, x, 0.5, heads=True, round_to=2, importance="l2").save(
        tmp_path / "plan.json"
    )
    loaded.save_pretrained(tmp_path / "second")
    planned = mylib.Plan.load(tmp_path / "plan.json").apply(text_model("llama"))
    planned.load_state_dict(loaded.state_dict())
    for again in (planned, mylib.load_pruned(type(model), tmp_path / "second")):
        assert [layer.mlp.up_proj.out_features for layer in again.model.layers] == [12, 24]
        torch.testing.assert_close(logits(again, x), logits(loaded, x))


def test_another_head_and_another_dtype(tmp_path):
    model, x, _ = saved("bert", tmp_path, {"bert.encoder": 0.5}, heads=True)
    base = mylib.load_pruned(transformers.AutoModel, tmp_path, dtype=torch.float64)
    assert type(base) is transformers.BertModel and base.dtype == torch.float64
    torch.testing.assert_close(logits(base, x), logits(model.bert.double(), x))


def test_a_config_that_another_model_shares_is_not_changed():
    model = text_model("bert")
    other = type(model)(model.config)
    before = other.config.to_dict()
    mylib.prune(model, text_inputs("bert"), {"bert.encoder": 0.5}, importance="l2")
    assert model.config.intermediate_size == 24 and other.config.to_dict() == before


def test_what_cannot_be_loaded_is_named(tmp_path):
    text_model("bert").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no pruning plan: use from_pretrained"):
        mylib.load_pruned(transformers.AutoModel, tmp_path)
    with pytest.raises(TypeError, match="model_class must be a model class"):
        mylib.load_pruned(torch.nn.Linear, tmp_path)
    saved("bert", tmp_path, heads=True)
    file = tmp_path / "config.json"
    config = json.loads(file.read_text())
    for change, words in (
        ({"hidden_size": 64}, "plan is for another model"),
        ({"mylib_pruning_plan": "abcd"}, "is damaged"),
        ({"mylib_pruning_plan": config["mylib_pruning_plan"][:80]}, "not a valid pruning plan"),
    ):
        file.write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=words):
            mylib.load_pruned(transformers.AutoModel, tmp_path)


def assert_loads(model, x, folder):
    model.save_pretrained(folder)
    loaded = mylib.load_pruned(type(model), folder)
    torch.testing.assert_close(logits(loaded, x), logits(model, x))


@pytest.mark.parametrize("part", ["model", "model.layers.1.mlp"])
def test_pruning_a_part_is_recorded_in_the_whole(part, tmp_path):
    model, x = text_model("llama"), text_inputs("llama")
    bystander = type(model)(model.config)
    example = x if part == "model" else torch.randn(2, 7, 32)
    for _ in range(2):
        mylib.prune(
            model.get_submodule(part), example, 0.5, heads=True, importance="l2", round_to=2
        )
        assert_loads(model, x, tmp_path)
    assert model.model.layers[1].mlp.up_proj.out_features == 12
    assert bystander.config.intermediate_size == 48


def test_edits_that_the_plan_does_not_concern(tmp_path):
    model, x, _ = saved("bert", tmp_path, **BOTH)
    model.resize_token_embeddings(60, mean_resizing=False)
    model.classifier, model.config.num_labels = torch.nn.Linear(model.classifier.in_features, 5), 5
    assert_loads(model, x, tmp_path)
    mylib.prune(model, x, 0.5, importance="l2", round_to=2)
    assert_loads(model, x, tmp_path)


@pytest.mark.parametrize("pruned_before", [False, True])
def test_a_pruned_lora_model_keeps_its_rank_and_loads_after_merging(pruned_before, tmp_path):
    peft, model, x = pytest.importorskip("peft"), text_model("llama"), text_inputs("llama")
    if pruned_before:
        mylib.prune(model, x, {"model.layers.0": 0.5}, importance="l2", round_to=2)
    targets = ["q_proj", "up_proj", "down_proj"]
    config = peft.LoraConfig(r=16, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    mylib.prune(model, x, 0.5, heads=True, importance="l2", round_to=2)
    assert {len(p) for name, p in model.named_parameters() if "lora_A" in name} == {16}
    assert_loads(model.merge_and_unload(), x, tmp_path)
