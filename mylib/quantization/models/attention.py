"""`nn.MultiheadAttention` with its four products as Linears, which can then be quantized."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_INPUTS = ("q_proj", "k_proj", "v_proj")


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    if mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=like.dtype).masked_fill(mask, -math.inf)
    if not mask.is_floating_point():
        raise TypeError(f"an attention mask must be bool or floating point, got {mask.dtype}")
    return mask.to(like.dtype)


class SplitAttention(nn.MultiheadAttention):
    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint, and needs attn_mask too")
        batched = query.dim() == 3

        def heads(name: str, x: Tensor) -> Tensor:
            x = getattr(self, name)(x)
            x = x[None] if not batched else x if self.batch_first else x.transpose(0, 1)
            return x.reshape(*x.shape[:2], self.num_heads, self.head_dim).transpose(1, 2)

        q, k, v = map(heads, _INPUTS, (query, key, value))
        mask = None if attn_mask is None else _additive(attn_mask, q)
        if mask is not None and mask.dim() == 3:
            mask = mask.reshape(q.shape[0], self.num_heads, q.shape[2], k.shape[2])
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q).reshape(q.shape[0], 1, 1, k.shape[2])
            mask = padding if mask is None else mask + padding
        dropout, weights = self.dropout * self.training, None
        if need_weights:
            scores = q @ k.transpose(2, 3) / math.sqrt(self.head_dim)
            weights = (scores if mask is None else scores + mask).softmax(-1)
            weights = functional.dropout(weights, dropout) if dropout else weights
            y = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            y = functional.scaled_dot_product_attention(q, k, v, mask, dropout)
        y = y.transpose(1, 2).flatten(2)
        y = y[0] if not batched else y if self.batch_first else y.transpose(0, 1)
        return self.out_proj(y), weights


def split(module: Any) -> None:
    """In place, if `module` is torch's attention with no extra keys."""
    if type(module) is not nn.MultiheadAttention or "forward" in vars(module):
        return
    joined, bias = module.in_proj_weight, module.in_proj_bias
    own = [getattr(module, f"{name}_weight") for name in _INPUTS]
    weights = own if joined is None else joined.chunk(3)
    is_computed = not isinstance(own[0] if joined is None else joined, nn.Parameter)
    if module.bias_k is not None or module.add_zero_attn or is_computed:
        return
    for number, (name, weight) in enumerate(zip(_INPUTS, weights, strict=True)):
        layer = nn.Linear(weight.shape[1], len(weight), False, device="meta")
        layer.weight = nn.Parameter(weight.detach().clone(), weight.requires_grad)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().chunk(3)[number].clone(), bias.requires_grad)
        module.add_module(name, layer.train(module.training))
        setattr(module, f"{name}_weight", None)
    module.register_parameter("in_proj_weight", None)
    module.register_parameter("in_proj_bias", None)
    module.__class__ = SplitAttention


def keep_dense(module: nn.Module) -> None:
    if isinstance(module, nn.TransformerEncoder):
        module.use_nested_tensor = False


def _stay_on_the_slow_path(module: nn.Module, args: Any) -> None:
    """Without a hook, torch's encoder layer reads its Linears' weights and never calls them."""


def keep_calling_layers(module: nn.Module) -> None:
    if isinstance(module, nn.TransformerEncoderLayer):
        module.register_forward_pre_hook(_stay_on_the_slow_path)
