"""Attention in one operator. Written out as products and a softmax, it needs no rule of its own."""

import numpy as np

from ..call import Call, Value, rule
from .elementwise import broadcast


@rule("scaled_dot_product_attention")
def attention(call: Call) -> Value:
    query, key, value = (call[name].axes for name in ("query", "key", "value"))
    call.count([*query, key[-2]])
    call.count([*query[:-1], key[-2], value[-1]])
    if not call.channels.reach.heads:
        reason = f"{call.where} needs all of them, unless heads=True"
        for labels in (labels for each in call.tensors() for labels in each.axes):
            call.channels.pin(labels, reason)
        return Value([call.channels.fixed(size, reason) for size in call.shape])
    batches = []
    for each in call.tensors():
        call.pin(each.axes[-2:])
        batches.append(list(each.axes[:-2]))
    if call.args.get("enable_gqa"):
        for batch in batches[1:3]:  # A key-value head goes together with its group of queries.
            call.attend(batch[-1])
            batch[-1] = np.repeat(batch[-1], query[-3].size // batch[-1].size)
    lead = broadcast(call.channels, batches, call.shape[:-2]).axes
    call.attend(*lead)
    return Value([*lead, *call.fixed(call.shape[-2:])])
