"""save_memory's rule for cross-entropy."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import mylib
from mylib._core import compat

ROWS, CLASSES = 200, 3001
LOGITS = 4 * ROWS * CLASSES


class Head(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.layer, self.options = nn.Linear(8, CLASSES), options

    def forward(self, x, target, widen=False):
        logits = self.layer(x)
        wide = logits.float() if widen else logits
        return functional.cross_entropy(wide, target, **self.options), logits


def inputs(ignore_index=-100):
    target = torch.randint(CLASSES, (ROWS,))
    return torch.randn(ROWS, 8), target.masked_fill(torch.rand(ROWS) < 0.3, ignore_index)


def both(**options):
    plain = Head(**options)
    return plain, mylib.save_memory(copy.deepcopy(plain))


def peak(step):
    return max(itertools.accumulate(compat.cpu_allocations(step)))


@given(
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([-100, 0, 7]),
    st.booleans(),
    st.sampled_from([0.0, 0.1]),
    st.sampled_from(["float32", "float64", "widened", "autocast"]),
)
def test_the_gradients_are_torch_s(reduction, ignore_index, weighted, smoothing, precision):
    dtype = {"float64": torch.float64, "widened": torch.bfloat16}.get(precision, torch.float32)
    weight = torch.rand(CLASSES).to(torch.promote_types(dtype, torch.float32)) if weighted else None
    options = {"reduction": reduction, "ignore_index": ignore_index, "label_smoothing": smoothing}
    (x, target), found, scale = inputs(ignore_index), [], torch.rand(ROWS)
    for model in both(weight=weight, **options):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            loss = model.to(dtype)(x.to(dtype), target, precision == "widened")[0]
        (loss * scale).sum().backward()
        found.append((loss, model.layer.weight.grad))
    assert "InChunks" in str(_nodes(loss.grad_fn))
    assert torch.equal(found[0][1], found[1][1])
    torch.testing.assert_close(found[1][0], found[0][0])


def _nodes(node):
    return [node, *(_nodes(each) for each, _ in node.next_functions if each)]


def test_the_logits_exist_once():
    (plain, saving), data = both(), inputs()
    assert peak(lambda: plain(*data)[0].backward()) > 2.9 * LOGITS
    assert peak(lambda: saving(*data)[0].backward()) < 1.35 * LOGITS
    layer, loss = plain.layer, mylib.save_memory(nn.CrossEntropyLoss())
    assert peak(lambda: loss(layer(data[0]), data[1]).backward()) < 1.35 * LOGITS


@pytest.mark.parametrize(
    "hold", [lambda t: t, torch.Tensor.detach, lambda t: t[3:], lambda t: t.detach().numpy()]
)
def test_logits_that_someone_holds_are_not_overwritten(hold):
    (plain, saving), data = both(), inputs()
    loss, logits = saving(*data)
    held = hold(logits)
    del logits
    loss.backward()
    assert (held == hold(plain(*data)[1])).all()


def test_another_reader_a_retained_graph_and_double_backward():
    data, found = inputs(), []
    for model in both():
        loss, logits = model(*data)
        first = logits.square().mean()
        del logits
        weight = model.layer.weight
        grads = [torch.autograd.grad(loss, weight, retain_graph=True)[0] for _ in range(2)]
        (again,) = torch.autograd.grad(loss, weight, create_graph=True)
        found.append(
            [*grads, *torch.autograd.grad(again.square().sum(), weight, retain_graph=True)]
        )
        found[-1] += [*torch.autograd.grad(loss + first, weight)]
    torch.testing.assert_close(found[1], found[0])


def test_a_change_of_the_logits_and_a_bad_label_raise():
    (_, saving), (x, target) = both(), inputs()
    loss, logits = saving(x, target)
    logits.mul_(2)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    with pytest.raises(IndexError, match="out of bounds"):
        saving(x, torch.full_like(target, CLASSES))


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_language_model_s_peak_halves(checkpointed):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    if checkpointed:
        plain.gradient_checkpointing_enable()
    saving, ids = mylib.save_memory(copy.deepcopy(plain)), torch.randint(999, (2, 128))
    before, after = (peak(lambda m=m: m(ids, labels=ids).loss.backward()) for m in (plain, saving))
    assert after < 0.5 * before
    for pair in zip(plain.parameters(), saving.parameters(), strict=True):
        assert torch.equal(pair[0].grad, pair[1].grad)
