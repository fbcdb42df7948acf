"""Heads, MLPs and embedding widths of transformers' and timm's models."""

import copy

import pytest
import torch
from torch import nn

import mylib
from tests.pruning.models import Net, assert_same_outputs, image, outputs, prune_and_check
from tests.pruning.transformer_models import (
    IMAGE_MODELS,
    image_model,
    logits,
    roughen,
    text_inputs,
    text_model,
)

pytestmark = pytest.mark.slow


def cut_and_check(model, example, other, **options):
    """Halve the model, and hold it to the masked one on inputs of another size."""
    pruner = mylib.ChannelPruner(model, example, round_to=2, **options)
    pruner.step(0.5)
    masked = copy.deepcopy(model)
    plan = pruner.shrink()
    assert_same_outputs([logits(model, other)], [logits(masked, other)])
    assert plan.summary.parameters[1] == model.num_parameters()
    model.train()(**other).logits.sum().backward()
    model.eval()
    return masked


def generated(model, inputs, **options):
    """The logits of three steps, with padding on the left."""
    inputs = {k: v.flip(-1) for k, v in inputs.items() if k != "decoder_input_ids"}
    options |= {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0, "do_sample": False}
    return model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)


def matrices(model):
    """The shapes of the weights inside the blocks."""
    blocks = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    weights = {n: p for n, p in nn.ModuleList(blocks).named_parameters() if p.dim() == 2}
    return [weight.numel() for name, weight in weights.items() if "bias" not in name]


@pytest.mark.parametrize("embedding", [False, True])
@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "llama", "t5", "whisper"])
def test_half_of_a_text_model(name, embedding):
    model, other = text_model(name), text_inputs(name, 3, 9)
    dense = matrices(model)
    masked = cut_and_check(model, text_inputs(name), other, heads=True, embedding=embedding)
    assert matrices(model) == [size // (4 if embedding else 2) for size in dense]
    if model.can_generate():
        found, expected = generated(model, other), generated(masked, other, use_cache=False)
        assert_same_outputs(found.logits, expected.logits)


@pytest.mark.parametrize("embedding", [False, True])
@pytest.mark.parametrize("name", IMAGE_MODELS)
def test_half_of_an_image_model(name, embedding):
    model = image_model(name)
    width = model.num_features
    options = {"heads": True, "embedding": embedding}
    before, after = prune_and_check(model, lambda batch: image(batch, 16), **options).macs
    assert after < (0.33 if embedding else 0.7) * before
    assert model.num_features == (width // 2 if embedding else width)
    model.reset_classifier(3)
    assert model(image(2, 16)).shape == (2, 3)


def kept_rows(cut, dense):
    return [dense.tolist().index(row) for row in cut.tolist()]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_key_value_groups_go_whole_and_equal_zeroed_heads(attention):
    dense = text_model("llama", attn_implementation=attention)
    model, other = copy.deepcopy(dense), text_inputs("llama", 3, 9)
    amounts = {layer.self_attn: 0.5 for layer in model.model.layers}
    mylib.prune(model, text_inputs("llama"), amounts, heads=True, round_to=1, importance="l2")
    for cut, whole in zip(model.model.layers, dense.model.layers, strict=True):
        cut, whole = cut.self_attn, whole.self_attn
        keys = kept_rows(cut.k_proj.weight.view(2, -1), whole.k_proj.weight.view(4, -1))
        assert kept_rows(cut.q_proj.weight.view(2, -1), whole.q_proj.weight.view(4, -1)) == keys
        lost = [group for group in range(4) if group not in keys]
        whole.o_proj.weight.detach().view(32, 4, 8)[:, lost] = 0
    assert_same_outputs([logits(model, other)], [logits(dense, other)])
    for cache in ("dynamic", "static"):
        found = generated(model, other, cache_implementation=cache, disable_compile=True)
        assert_same_outputs(found.logits, generated(dense, other).logits)
        assert found.past_key_values.layers[0].keys.size(1) == 2


@pytest.mark.parametrize("groups", [1, 2])
def test_written_out_attention_with_few_key_value_heads(groups):
    model = text_model("llama", num_key_value_heads=groups, attn_implementation="eager")
    cut_and_check(model, text_inputs("llama"), text_inputs("llama", 3, 9), heads=True)
    attention = model.model.layers[0].self_attn
    assert (attention.q_proj.out_features, attention.k_proj.out_features) == (16, 4)
    assert attention.num_key_value_groups == 4


def test_heads_with_slopes_from_their_number_stay():
    kind = pytest.importorskip("transformers").BloomForCausalLM
    model = roughen(kind(kind.config_class(vocab_size=50, hidden_size=32, n_head=4, n_layer=1)))
    cut_and_check(model, text_inputs("bloom"), text_inputs("bloom", 3, 9), heads=True)
    block = model.transformer.h[0]
    assert (block.self_attention.num_heads, block.mlp.dense_h_to_4h.out_features) == (4, 64)


def test_fused_queries_keys_and_values_lose_the_same_heads():
    dense = image_model("vit")
    model, x = copy.deepcopy(dense), image(2, 16)
    mylib.prune(
        model, x, {"blocks.0.attn": 0.25, "blocks.1.attn": 0.75}, heads=True, importance="l2"
    )
    assert [block.attn.num_heads for block in model.blocks] == [3, 1]
    for cut, whole in zip(model.blocks, dense.blocks, strict=True):
        pairs = zip(
            cut.attn.qkv.bias.view(3, -1, 8), whole.attn.qkv.bias.view(3, 4, 8), strict=True
        )
        queries, keys, values = (kept_rows(*pair) for pair in pairs)
        assert queries == keys == values
        whole.attn.proj.weight.detach().view(32, 4, 8)[:, sorted({*range(4)} - {*keys})] = 0
    assert_same_outputs(outputs(model, x), outputs(dense, x))


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.RMSNorm])
def test_a_masked_norm_takes_its_statistics_over_the_kept_channels(kind):
    dense = roughen(nn.Sequential(nn.Linear(4, 16), kind(16, eps=1e-6), nn.Linear(16, 3)))
    model, x = copy.deepcopy(dense), torch.randn(5, 4)
    mylib.ChannelPruner(model, x, embedding=True).step(0.5)
    kept = dense[0].weight.norm(dim=1).topk(8).indices
    y = dense[0](x)[:, kept]
    y = y - y.mean(1, keepdim=True) if kind is nn.LayerNorm else y
    y = y * (y.square().mean(1, keepdim=True) + 1e-6).rsqrt() * dense[1].weight[kept]
    y = y + dense[1].bias[kept] if kind is nn.LayerNorm else y
    torch.testing.assert_close(model(x), y @ dense[2].weight[:, kept].T + dense[2].bias)


def test_without_the_options_only_the_mlp_goes_and_the_summary_names_them():
    model = text_model("gpt2")
    summary = mylib.prune(model, text_inputs("gpt2"), 0.5, importance="l2").summary
    block = model.transformer.h[0]
    assert (block.mlp.c_fc.nf, block.mlp.c_proj.nx, block.attn.c_attn.nf) == (64, 64, 96)
    assert "unless heads=True" in summary.left_whole["transformer.h.0.attn.c_attn"]
    assert "unless embedding=True" in summary.left_whole["transformer.wpe"]


def test_timms_num_features_follows_a_convolution():
    model, x = pytest.importorskip("timm").create_model("resnet10t").eval(), image(1, 32)
    mylib.prune(model, x, 0.5, importance="l2")
    assert model.num_features == model.forward_features(x).size(1) == 256
    model.reset_classifier(10)
    assert model(x).shape == (1, 10)


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 48, batch_first=True)
    parts = {"a": nn.Linear(6, 32), "layer": layer, "z": nn.Linear(32, 3)}
    return roughen(Net(lambda m, x: m.z(m.layer(m.a(x))), **parts))


def tokens(batch):
    return torch.randn(batch, 5, 6)


def test_multihead_attention_loses_heads_together_with_its_embedding():
    model = encoder()
    prune_and_check(model, tokens, heads=True, embedding=True)
    attention = model.layer.self_attn
    assert (attention.embed_dim, attention.num_heads, attention.head_dim) == (16, 2, 8)
    assert attention.in_proj_weight.shape == (48, 16)


def test_multihead_attention_says_why_it_keeps_its_heads():
    model = encoder()
    summary = prune_and_check(model, tokens, heads=True)
    assert (model.layer.self_attn.num_heads, model.layer.linear1.out_features) == (4, 24)
    assert "ties its heads to its embedding width" in str(summary)


def make_case(name):
    if name == "encoder":
        return encoder(), tokens
    if name in IMAGE_MODELS:
        return image_model(name), lambda batch: image(batch, 16)
    return text_model(name), lambda batch: text_inputs(name, batch)


@pytest.mark.parametrize(
    ("name", "embedding"),
    [("gpt2", False), ("llama", True), ("whisper", False), ("swin", False), ("encoder", True)],
)
def test_calibration_brings_a_transformer_closer_to_the_dense_one(name, embedding):
    dense, inputs = make_case(name)
    x, errors = inputs(32), []
    for choice in ({"importance": "l2"}, {"calibration": [inputs(64)]}):
        model = copy.deepcopy(dense)
        mylib.prune(model, inputs(2), 0.25, heads=True, embedding=embedding, **choice)
        errors.append((logits(model, x) - logits(dense, x)).norm())
    assert errors[1] < 0.9 * errors[0]
