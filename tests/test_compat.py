"""mylib on a torch that has lost one of the private names that it uses.

Run as a script, this file imports torch once, and then mylib in a fork for each name.
"""

import builtins
import contextlib
import copy
import functools
import json
import os
import subprocess
import sys
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def hidden(path):
    """Only while mylib is imported: the rest of a new torch would use the name's successor."""
    root, *owners, name = path.split(".")
    real = getattr

    def looking_away(owner, attribute, *default):
        if attribute == name and sys._getframe(1).f_globals["__name__"] == "mylib._core.compat":
            return default[0]
        return real(owner, attribute, *default)

    with contextlib.ExitStack() as stack:
        owner = functools.reduce(getattr, owners, torch) if root == "torch" else None
        if isinstance(owner, type(torch)) and hasattr(owner, name):
            stack.callback(setattr, owner, name, getattr(owner, name))
            delattr(owner, name)
        else:
            stack.enter_context(mock.patch.object(builtins, "getattr", looking_away))
        yield


def operators(mylib):
    x, ones = torch.randn(3, 4, requires_grad=True), torch.ones(3, 4)
    expected = torch.autograd.grad(functional.silu(x), x, ones)[0]
    for save in ("input", "output"):
        function = functools.partial(mylib.swish_me, save=save)
        for y in (function(x), checkpoint(function, x, use_reentrant=False)):
            assert_close(torch.autograd.grad(y, x, ones)[0], expected, atol=1e-3, rtol=0)
    assert_close(torch.vmap(mylib.swish_me)(x), functional.silu(x))
    assert_close(torch.func.grad(lambda x: mylib.swish_me(x).sum())(x), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = mylib.swish_me(torch.autograd.forward_ad.make_dual(x.detach(), ones))
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, expected)
    with torch.autocast("cpu"):
        volume = mylib.spatial_correlation_sample(*torch.ones(2, 1, 3, 1, 1))
    assert (volume.item(), volume.dtype) == (3, torch.bfloat16)
    assert "mylib" in torch.fx.experimental.proxy_tensor.make_fx(mylib.round_ste)(x).code or (
        mylib._core.compat.BEFORE_TRANSFORMS is None
    )


def swapping(mylib):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.SiLU(True), nn.Linear(4, 4)), torch.randn(3, 4)
    swapped = mylib.swap_activations(copy.deepcopy(model), "output", {"input": x})
    for each in (model, swapped):
        each(x).sum().backward()
    assert_close(swapped[0].weight.grad, model[0].weight.grad, atol=1e-3, rtol=0)


def normed_model():
    layers = nn.Linear(4, 64), nn.BatchNorm1d(64), nn.SiLU(True), nn.Dropout(), nn.Linear(64, 2)
    return nn.Sequential(*layers), torch.randn(64, 4)


def assert_same_step(changed, model, x):
    for each in (changed, model):
        torch.manual_seed(0)
        each(x).sum().backward()
    assert_close(changed[0].weight.grad, model[0].weight.grad, atol=1e-3, rtol=0)


def fusing(mylib):
    model, x = normed_model()
    assert_same_step(mylib.fuse_norm_activations(copy.deepcopy(model), x), model, x)


def saving(mylib):
    model, x = normed_model()
    assert_same_step(mylib.save_memory(copy.deepcopy(model)), model, x)


def quantizer(mylib):
    module = mylib.FakeQuantize(2, axis=0, learnable=True)
    assert module(torch.tensor([[-1.0, 0.4, 2]] * 2)).tolist() == [[-1, 0, 2]] * 2
    fresh = mylib.FakeQuantize(2, axis=0, learnable=True)
    fresh.load_state_dict(module.state_dict())
    assert fresh.eval()(torch.full((2, 1), 9.0)).tolist() == [[2], [2]]


def checkpointed_quantizer(mylib):
    module, x = mylib.FakeQuantize(), torch.ones(1, requires_grad=True)
    module(x)
    checkpoint(module, 101 * x, use_reentrant=False).backward()
    assert module.max_value.item() == pytest.approx(2)


def recurrent(mylib):
    theirs, ours, x, seen = nn.LSTM(3, 4), mylib.LSTM(3, 4), torch.randn(5, 2, 3), []
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), theirs(x))
    ours.layers[0].layer_fw.cell.cell_gate.register_forward_hook(lambda *_: seen.append(1))
    ours(x)
    assert len(seen) == 5


def int8(mylib):
    source, x = nn.LSTM(3, 4).eval(), torch.randn(5, 2, 3)
    module = mylib.quantize_rnn(source, [x])
    assert module.report()["sqnr"] > 30
    assert_close(module(x), source(x), atol=0.02, rtol=0)


def masking(mylib):
    layer, x = nn.Linear(3, 4), torch.randn(2, 3)
    expected = layer(x) * torch.tensor([1, 0, 1, 1])
    mylib.mask_layer(layer).pruned_outputs.add(1)
    assert_close(layer(x), expected)


def pruning(mylib):
    model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
    mylib.prune(model, torch.ones(2, 3), 0.5, importance="l2")
    assert model[2].in_features == 8


FEATURES = operators, swapping, quantizer, checkpointed_quantizer, recurrent, int8, masking, pruning
FEATURES += fusing, saving


def without(path):
    """The features that refuse to work."""
    with hidden(path):
        import mylib
    from mylib import _doctor

    assert path in mylib._core.compat.MISSING
    with mock.patch.object(torch.version, "cuda", None):
        assert f"torch lacks {path}" in _doctor.render(_doctor.examine())
    refused = []
    for feature in FEATURES:
        try:
            feature(mylib)
        except NotImplementedError as error:
            assert f"needs {path}, which torch" in str(error)
            refused.append(feature.__name__)
    return refused


def in_a_fork(path):
    if os.fork() == 0:
        try:
            result = without(path)
        except BaseException:
            result = traceback.format_exc()
        print(json.dumps([path, result]), flush=True)
        os._exit(0)
    os.wait()


@pytest.mark.slow
def test_each_private_name_may_be_missing():
    from mylib._core import compat

    command = [sys.executable, "-W", "ignore", __file__, *compat.COSTS]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    results = dict(map(json.loads, lines))
    assert results.keys() == compat.COSTS.keys()
    for path, refused in results.items():
        assert isinstance(refused, list), f"without {path}: {refused}"
        assert set(refused) <= {"checkpointed_quantizer", "int8", "pruning", "saving"}, path
        assert len(set(refused) - {"saving"}) <= 1 + path.endswith("pre_hooks"), path


@pytest.mark.parametrize(
    "line",
    [
        "import torch; torch._C._has_storage",
        "from torch.nn.modules.conv import _ConvNd",
        "import torch._dynamo",
        "def f(module): return module._modules",
        "def f(module): return vars(module)['_buffers']",
        "def f(node): return node._anything_new",
        "class A:\n  def _apply(self): pass",
    ],
)
def test_lint_refuses_private_names_elsewhere(tmp_path, line):
    from scripts.private_names import faults

    (tmp_path / "own.py").write_text("class A:\n  def f(self): self._x = 1; return self._x")
    assert not list(faults(tmp_path))
    (tmp_path / "foreign.py").write_text(line)
    assert list(faults(tmp_path))


if __name__ == "__main__":
    # What is slow the first time, once for all the forks. No backward pass: forks refuse that.
    torch.export.export(nn.Linear(1, 1), (torch.ones(1, 1),))
    for each in sys.argv[1:]:
        in_a_fork(each)
