"""Tiny transformers with random weights, and inputs for them."""

import pytest
import torch

_BERT = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
_BERT |= {"num_hidden_layers": 2, "initializer_range": 0.2}
_ONE_LAYER = _BERT | {"num_hidden_layers": 1}
_WHISPER = {"d_model": 32, "num_mel_bins": 6, "max_source_positions": 5, "init_std": 0.2}
_WHISPER |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0)
_WHISPER |= {"decoder_start_token_id": 1, "begin_suppress_tokens": None}
for _side in ("encoder", "decoder"):
    _WHISPER |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 48}
_GPT2 = {"n_embd": 32, "n_head": 4, "n_layer": 2, "initializer_range": 0.2}
_START = {"decoder_start_token_id": 0}

TEXT_MODELS = {
    "bert": ("BertForSequenceClassification", _BERT),
    "distilbert": (
        "DistilBertForSequenceClassification",
        {"dim": 32, "n_heads": 4, "hidden_dim": 48, "n_layers": 2, "initializer_range": 0.2},
    ),
    "gpt2": ("GPT2LMHeadModel", _GPT2 | {"bos_token_id": 0, "eos_token_id": 0}),
    "llama": ("LlamaForCausalLM", _BERT | {"num_attention_heads": 8, "num_key_value_heads": 4}),
    "qwen2": ("Qwen2ForCausalLM", _ONE_LAYER | {"num_key_value_heads": 2}),
    "neox": ("GPTNeoXForCausalLM", _ONE_LAYER),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_heads": 4, "num_layers": 1} | _START,
    ),
    "whisper": ("WhisperForConditionalGeneration", _WHISPER),
}


@torch.no_grad()
def roughen(model):
    """Move biases and scales off their defaults. Buffers stay, since checkpoints lack some."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
        elif parameter.std() < 0.1:
            parameter.normal_(std=0.15)
    return model.eval()


def text_model(name, **changes):
    kind, options = TEXT_MODELS[name]
    kind = getattr(pytest.importorskip("transformers"), kind)
    return roughen(kind(kind.config_class(vocab_size=50, **options | changes)))


def text_inputs(name, batch=2, length=7):
    """The first sequence ends in two tokens of padding."""
    ids, mask = torch.randint(2, 50, (batch, length)), torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    if name == "whisper":
        return {"input_features": torch.randn(batch, 6, 10), "decoder_input_ids": ids}
    targets = {"decoder_input_ids": ids[:, :3]} if name == "t5" else {}
    return {"input_ids": ids, "attention_mask": mask, **targets}


_SIZES = {"num_classes": 5, "img_size": 16}
IMAGE_MODELS = {
    "vit": ("vit_tiny_patch16_224", {"patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"patch_size": 2, "embed_dim": 16, "depths": (2, 1), "num_heads": (2, 4), "window_size": 4},
    ),
    "convnext": ("convnext_atto", {"dims": (16, 16, 32, 32), "depths": (1, 1, 1, 1)}),
}


def image_model(name):
    kind, options = IMAGE_MODELS[name]
    sizes = {"num_classes": 5, "patch_size": 1} if name == "convnext" else _SIZES
    return roughen(pytest.importorskip("timm").create_model(kind, **sizes | options))


@torch.no_grad()
def logits(model, inputs):
    return model(**inputs)[0] if isinstance(inputs, dict) else model(inputs)
