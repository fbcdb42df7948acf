"""What the tests of recurrent layers share."""

import itertools

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

import mylib

FORMS = ("plain", "batch_first", "unbatched", "packed", "packed_unsorted")
EVERYTHING = {"num_layers": 2, "bidirectional": True, "proj_size": 3}


def is_gru(module):
    return "GRU" in type(module).__name__


def parts(state):
    return (state,) if torch.is_tensor(state) else tuple(state)


def in_precisions(source, *kinds):
    """`source` quantized, with its matrices in these precisions by turns."""
    module = mylib.quantize_rnn(source, qconfig=mylib.QConfig(0))
    checkpoint, floats = module.state_dict(), source.state_dict()
    for name, kind in zip(module.report()["precisions"], itertools.cycle(kinds)):
        if kind != "int8":
            checkpoint[name] = floats[name].to(getattr(torch, kind))
            checkpoint[name.replace("weight", "scale")].fill_(kind == "float32")
    module.load_state_dict(checkpoint)
    return module


def pair(*sizes, split_gates=False, **options):
    """An nn.LSTM and mylib's with the same weights, in eval mode."""
    theirs = nn.LSTM(*sizes, **options).eval()
    ours = mylib.LSTM(*sizes, **options, split_gates=split_gates).eval()
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


def arguments(module, form, with_state=True, **kind):
    """The leaves of a call of `module`, and a function from those to its arguments."""
    batch = () if form == "unbatched" else (3,)
    shape = (3, 4) if module.batch_first and batch else (4, *batch)
    leading = (module.num_layers * (1 + module.bidirectional), *batch)
    leaves = [torch.randn(*shape, module.input_size, **kind)]
    if with_state:
        widths = (module.proj_size or module.hidden_size, module.hidden_size)
        leaves += [torch.randn(*leading, width, **kind) for width in widths[is_gru(module) :]]

    def call(x, *state):
        if form.startswith("packed"):
            ordered = form == "packed"
            x = pack_padded_sequence(
                x, [4, 2, 1] if ordered else [2, 1, 4], module.batch_first, ordered
            )
        return x, state[0] if len(state) == 1 else state or None

    return [leaf.requires_grad_() for leaf in leaves], call


def flat(result):
    y, state = result
    return (y.data if isinstance(y, PackedSequence) else y, *parts(state))


def loss_of(outputs):
    """Weighs every element differently."""
    return sum(
        (y * torch.arange(y.numel(), device=y.device).view(y.shape).cos()).sum() for y in outputs
    )


def parameter_gradients(module):
    """In nn.LSTM's order, with split gates joined."""
    found = {}
    for name, parameter in module.named_parameters():
        if name.startswith("layers"):
            _, layer, direction, _, block, *_, leaf = name.split(".")
            kind = {"igates": "ih", "hgates": "hh", "projection": "hr"}[block]
            name = f"{leaf}_{kind}_l{layer}" + ("_reverse" if direction == "layer_bw" else "")
        found.setdefault(name, []).append(parameter.grad)
    return [torch.cat(found[name]) for name in sorted(found)]


def results_and_gradients(module, leaves, call):
    module.zero_grad()
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    outputs = flat(module(*call(*leaves)))
    loss_of(outputs).backward()
    return [*outputs, *(leaf.grad for leaf in leaves), *parameter_gradients(module)]


def watched(module):
    """Puts a hook on one block of every cell, so that all run step by step."""
    for cell in module.modules():
        if isinstance(cell, mylib.LSTMCell):
            cell.cell_gate.register_forward_hook(lambda *_: None)
    return module


def sqnr(actual, expected):
    actual, expected = actual.detach().double(), expected.detach().double()
    return float(10 * torch.log10(expected.square().sum() / (actual - expected).square().sum()))


def loud_feature(kind=nn.LSTM, *sizes, **options):
    """A module and inputs with one huge feature, beside which 8 bits cannot hold the rest."""
    module = kind(*(sizes or (8, 32)), **options).eval()
    x = torch.randn(20, 6, module.input_size)
    x[..., 0] *= 300
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if name in ("weight_ih", "weight_ih_l0", "weight_ih_l0_reverse"):
                weight[:, 0] /= 300
    return module, x


def raised(module):
    return {name for name, kind in module.report()["precisions"].items() if kind != "int8"}


class Tagger(nn.Module):
    def __init__(self, lstm):
        super().__init__()
        self.lstm = lstm
        self.head = nn.Linear((lstm.proj_size or lstm.hidden_size) * (1 + lstm.bidirectional), 2)

    def forward(self, x):
        y, (h, c) = self.lstm(x)
        return self.head(y), h, c


class GRUTagger(Tagger):
    def forward(self, x):
        y, h = self.lstm(x)
        return self.head(y), h


class Unrolled(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        state, outputs = None, []
        for step in x:
            state = self.cell(step, state)
            outputs.append(parts(state)[0])
        return torch.stack(outputs)
