"""Every public module follows its constructor arguments and its tensors alone.

The tools here fill, average or replace a fresh module's tensors without `load_state_dict`.
"""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

import mylib
from tests.lstm.common import loud_feature
from tests.releases import outputs_of

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:None of the inputs")


class Case(NamedTuple):
    fresh: Callable
    # Gives the module a state that a fresh one lacks, or returns another that has it.
    train: Callable = lambda module: None
    shapes: tuple = ((6, 8),)


def observe(module):
    module(3 * torch.randn(6, 8) + 1)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)


def calibrated(kind, convert):
    def train(_):
        source, x = loud_feature(kind)
        observed = getattr(mylib, kind.__name__).from_float(source)
        observed(x if issubclass(kind, nn.RNNBase) else x[0])
        return convert(observed)

    return train


def aware(observed):
    module = type(observed).from_float(observed.train())
    assert 32 in next(module.buffers())
    return module


def masked(kind, *sizes):
    layer = kind(*sizes)
    mylib.mask_layer(layer)
    return layer


def zeroed():
    return register_parametrization(nn.Linear(8, 4), "weight", mylib.ZeroesParametrization(4))


def fused():
    model = nn.Sequential(nn.BatchNorm1d(8), nn.SiLU(), nn.Linear(8, 4))
    return mylib.fuse_norm_activations(model, torch.ones(2, 8))


def prune_two(layer):
    layer.parametrizations.weight[0].pruned_outputs.update({0, 2})


def quantizer(**options):
    return functools.partial(mylib.FakeQuantize, 4, **options)


MAPS, STEPS = ((1, 3, 4, 5),) * 2, ((5, 2, 8),)
CASES = {
    **{name: Case(getattr(mylib, name)) for name in mylib.__all__ if name.endswith("Me")},
    "saved output": Case(lambda: mylib.MishMe(save="output")),
    "fused norm": Case(fused, observe),
    "save_memory": Case(lambda: mylib.save_memory(fused()), observe, ((600, 8),)),
    "sampler": Case(lambda: mylib.SpatialCorrelationSampler(patch_size=3), shapes=MAPS),
    "CorrBlock": Case(lambda: mylib.CorrBlock(num_levels=2), shapes=(*MAPS, (1, 2, 4, 5))),
    "estimator": Case(lambda: mylib.StraightThroughEstimator(nn.Linear(8, 8))),
    "FakeQuantize": Case(quantizer(), observe),
    "frozen": Case(quantizer(symmetric=True), lambda m: observe(m) or m.freeze()),
    "per channel": Case(quantizer(axis=1, num_channels=8), observe),
    "learnable": Case(quantizer(axis=1, num_channels=8, learnable=True), observe),
    "minmax": Case(quantizer(observer="minmax"), observe),
    "mse": Case(quantizer(observer="mse"), observe),
    "percentile in groups": Case(
        quantizer(observer="percentile", group_size=4, num_channels=12), observe
    ),
    "dynamic": Case(quantizer(observer="dynamic", group_size=-1)),
    "LSTM": Case(lambda: mylib.LSTM(8, 4, 2, bidirectional=True, proj_size=2), shapes=STEPS),
    "LSTMCell": Case(lambda: mylib.LSTMCell(8, 4, split_gates=True)),
    "aware LSTM": Case(
        lambda: mylib.LSTM.from_float(nn.LSTM(8, 32)), calibrated(nn.LSTM, aware), STEPS
    ),
    "aware cell": Case(
        lambda: mylib.LSTMCell.from_float(nn.LSTMCell(8, 32)), calibrated(nn.LSTMCell, aware)
    ),
    "QuantizedLSTM": Case(
        lambda: mylib.QuantizedLSTM(8, 32, precisions={"weight_ih_l0": "float32"}),
        calibrated(nn.LSTM, mylib.QuantizedLSTM.from_observed),
        STEPS,
    ),
    "QuantizedLSTMCell": Case(
        lambda: mylib.QuantizedLSTMCell(8, 32, precisions={"weight_ih": "float32"}),
        calibrated(nn.LSTMCell, mylib.QuantizedLSTMCell.from_observed),
    ),
    "GRU": Case(lambda: mylib.GRU(8, 4, 2, bidirectional=True), shapes=STEPS),
    "GRUCell": Case(lambda: mylib.GRUCell(8, 4)),
    "aware GRU": Case(
        lambda: mylib.GRU.from_float(nn.GRU(8, 32)), calibrated(nn.GRU, aware), STEPS
    ),
    "QuantizedGRU": Case(
        lambda: mylib.QuantizedGRU(8, 32, precisions={"weight_ih_l0": "float16"}),
        calibrated(nn.GRU, mylib.quantize_rnn),
        STEPS,
    ),
    "QuantizedGRUCell": Case(
        lambda: mylib.QuantizedGRUCell(8, 32, precisions={"weight_ih": "float16"}),
        calibrated(nn.GRUCell, mylib.quantize_rnn),
    ),
    "masked Linear": Case(lambda: masked(nn.Linear, 8, 4), prune_two),
    "masked norm": Case(lambda: masked(nn.BatchNorm1d, 8), prune_two),
    "zeroed": Case(zeroed, prune_two),
}


class Holder(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module, self.spare = module, nn.Linear(1, 1)  # Some tools need a parameter.

    def forward(self, *inputs):
        return torch.cat([output.flatten() for output in outputs_of(self.module, inputs)])


def fill(fresh, trained):
    for name, tensor in fresh.state_dict().items():
        tensor.data.copy_(trained.state_dict()[name])
    return fresh


def filled_in_place(make, trained, inputs, folder):
    fresh = make().eval()
    fresh(*inputs)  # Whatever it derives from its tensors is now out of date.
    return fill(fresh, trained)


def averaged(make, trained, inputs, folder):
    average = AveragedModel(make(), multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    for _ in range(3):
        average.update_parameters(trained)
    return average.module


def timms_ema(make, trained, inputs, folder):
    average = pytest.importorskip("timm.utils").ModelEmaV3(make())
    for step in range(3):
        average.update(trained, step)
    return average.module


def functional_call(make, trained, inputs, folder):
    class Borrowing(nn.Module):
        def forward(self, *inputs):
            return torch.func.functional_call(fresh.train(self.training), state, inputs)

    fresh, state = make(), copy.deepcopy(trained.state_dict())
    return Borrowing()


def from_the_meta_device(make, trained, inputs, folder):
    with torch.device("meta"):
        fresh = make()
    fresh.to_empty(device="cpu")
    for module in fresh.modules():
        if type(module).__module__.startswith("mylib") and hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return fill(fresh, trained)


def safetensors(make, trained, inputs, folder):
    library, fresh = pytest.importorskip("safetensors.torch"), make()
    library.save_file(trained.state_dict(), folder / "state")
    fresh.load_state_dict(library.load_file(folder / "state"))
    return fresh


def distributed_checkpoint(make, trained, inputs, folder):
    fresh = make()
    dcp.save({"model": trained.state_dict(), "step": torch.ones(1)}, checkpoint_id=folder)
    dcp.load({"model": fresh.state_dict(), "step": torch.ones(1)}, checkpoint_id=folder)
    return fresh


def pretrained_class(make):
    transformers = pytest.importorskip("transformers")

    class Config(transformers.PretrainedConfig):
        model_type = "holder"

    class Pretrained(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config=None):
            super().__init__(config or Config())
            self.held, self.spare = make(), nn.Linear(1, 1)
            self.post_init()

        def _init_weights(self, module):
            pass

    return Pretrained


def from_pretrained(make, trained, inputs, folder):
    kind = pretrained_class(make)
    saved = kind()
    saved.held = trained
    saved.save_pretrained(folder)
    return kind.from_pretrained(folder).held


TOOLS = [filled_in_place, averaged, timms_ema, functional_call, from_the_meta_device]
TOOLS += [safetensors, distributed_checkpoint, from_pretrained]


@pytest.fixture(params=CASES)
def case(request):
    fresh, train, shapes = CASES[request.param]
    module = fresh()
    return lambda: Holder(fresh()), Holder(train(module) or module), [*map(torch.randn, shapes)]


def test_every_public_module_has_a_case():
    public = [getattr(mylib, name) for name in mylib.__all__]
    modules = {kind for kind in public if isinstance(kind, type) and issubclass(kind, nn.Module)}
    assert modules <= {type(part) for each in CASES.values() for part in each.fresh().modules()}


@pytest.mark.parametrize("tool", TOOLS)
def test_a_copy_equals_the_trained_module(case, tool, tmp_path):
    make, trained, inputs = case
    twin = tool(make, copy.deepcopy(trained), inputs, tmp_path)
    for training in (False, True, True):
        torch.testing.assert_close(twin.train(training)(*inputs), trained.train(training)(*inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient_or_state(case, reentrant):
    def step(module, call):
        leaves = [each.clone().requires_grad_() for each in inputs]
        output = call(module.train(), *leaves)
        output.backward(torch.arange(len(output)).cos())
        # Like all of torch's, this norm's statistics move twice.
        state = [
            t
            for name, t in module.state_dict().items()
            if "running" not in name and "num_" not in name
        ]
        return [output, state, [each.grad for each in (*leaves, *module.parameters())]]

    _, trained, inputs = case
    expected = step(copy.deepcopy(trained), nn.Module.__call__)
    actual = step(trained, functools.partial(checkpoint, use_reentrant=reentrant))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["QuantizedLSTM", "QuantizedLSTMCell"])
@pytest.mark.parametrize("tool", [filled_in_place, distributed_checkpoint, from_pretrained])
@pytest.mark.parametrize("to", ["int8", "float32"])
def test_a_loader_that_casts_int8_matrices_is_caught(name, tool, to, tmp_path):
    kind, (fresh, train, shapes) = getattr(mylib, name), CASES[name]
    precisions = dict.fromkeys(fresh().report()["precisions"], to)
    inputs = [*map(torch.randn, shapes)]
    with pytest.raises(RuntimeError, match=rf"cast to (torch.)?{to}.*precisions=saved.report"):
        make = lambda: Holder(kind(8, 32, precisions=precisions))  # noqa: E731
        tool(make, Holder(train(None)), inputs, tmp_path)(*inputs)


def test_a_quantizer_of_release_0_1_loads_without_load_state_dict(tmp_path):
    from tests.releases import FOLDER

    record = torch.load(FOLDER / "0.1.0" / "quantizers.pt")["per channel, trained"]
    make = functools.partial(mylib.FakeQuantize, **record["options"], num_channels=4)
    dcp.save(record["state"], checkpoint_id=tmp_path / "dcp")
    planner, sharded = dcp.DefaultLoadPlanner(allow_partial_load=True), make()
    dcp.load(sharded.state_dict(), checkpoint_id=tmp_path / "dcp", planner=planner)
    twins = [sharded]
    for junk in ([0.3, 1e-30], [torch.nan, 0], [1e-40, 1e-40]):  # What `torch.empty` may hold.
        twins.append(copy.deepcopy(sharded))
        twins[-1].observed = torch.tensor(junk)
    kind = pretrained_class(make)
    model = kind()
    state = model.state_dict() | {f"held.{name}": t for name, t in record["state"].items()}
    del state["held.observed"]
    model.save_pretrained(tmp_path, state_dict=state)
    for twin in (*twins, kind.from_pretrained(tmp_path).held):
        outputs = [twin.train(training)(record["input"]) for training in (False, True)]
        torch.testing.assert_close(outputs, record["outputs"])
