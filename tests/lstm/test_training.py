"""Quantization-aware training, and training across processes."""

import copy

import pytest
import torch
from torch import distributed, nn

import mylib
from tests.helpers import assert_agree, assert_same_bits, in_int8
from tests.lstm.common import (
    EVERYTHING,
    Tagger,
    Unrolled,
    arguments,
    flat,
    loud_feature,
    raised,
    results_and_gradients,
    sqnr,
)
from tests.ranks import on_two_ranks

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def train(module, loss, steps, rate):
    optimizer = torch.optim.Adam(module.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(module).backward()
        optimizer.step()
        schedule.step()
    return module.eval()


@pytest.mark.parametrize("split_gates", [False, True])
@pytest.mark.parametrize("form", ["plain", "packed_unsorted"])
def test_trained_and_converted_give_the_same_bits(real_device, dtype, form, split_gates):
    kind = {"device": real_device, "dtype": dtype}
    aware = mylib.LSTM.from_float(
        nn.LSTM(4, 9, **EVERYTHING, dropout=0.1, **kind), None, split_gates
    )
    leaves, call = arguments(aware, form, **kind)
    before = flat(aware.eval()(*call(*leaves)))
    flat(aware.train()(*call(*leaves)))[0].sum().backward()
    torch.optim.SGD(aware.parameters(), 0.1).step()
    after = flat(aware.eval()(*call(*leaves)))
    assert not torch.equal(after[0], before[0])
    for module in (mylib.QuantizedLSTM.from_observed(aware), in_int8(aware)):
        assert_same_bits(flat(module(*call(*leaves))), after)


def test_a_trained_cell_converts_to_the_same_bits(device):
    x = torch.randn(3, 2, 4, device=device)
    model = Unrolled(mylib.LSTMCell.from_float(nn.LSTMCell(4, 9, device=device)))
    train(model, lambda m: m(x).sum(), 1, 0.01)
    assert_same_bits(in_int8(model)(x), model(x))


def test_gradients_pass_straight_through():
    source = nn.LSTM(4, 9, **EVERYTHING)
    leaves, call = arguments(source, "packed")
    results = [
        results_and_gradients(m, leaves, call) for m in (mylib.LSTM.from_float(source), source)
    ]
    assert all(28 < sqnr(actual, expected) < 80 for actual, expected in zip(*results, strict=True))


def test_calibrated_precisions_carry_into_training_and_its_checkpoints():
    source, x = loud_feature(num_layers=2)
    observed = mylib.LSTM.from_float(source)
    observed(x)
    aware = mylib.LSTM.from_float(observed.train())
    resumed = mylib.LSTM.from_float(nn.LSTM(8, 32, 2), split_gates=True)
    resumed.load_state_dict(aware.state_dict())
    assert_same_bits(resumed(x)[0], aware(x)[0])
    resumed.load_state_dict(source.state_dict())
    for module in (aware, resumed):
        converted = mylib.quantize_rnn(module, [x])
        assert raised(converted) == {"weight_ih_l0"}
        assert_same_bits(converted(x)[0], aware(x)[0])
    damaged = aware.state_dict() | {"layers.0.layer_fw.cell.weight_bits": torch.tensor([4, 8])}
    with pytest.raises(RuntimeError, match="weight_bits must be 8 or 32"):
        resumed.load_state_dict(damaged)


def test_a_hooked_cell_follows_precisions_that_were_filled_in_place():
    source, x = nn.LSTMCell(8, 6), torch.randn(3, 8)
    cell = mylib.LSTMCell.from_float(source.train())
    cell.igates.register_forward_hook(lambda *_: None)
    cell.weight_bits.fill_(32)
    torch.testing.assert_close(cell(x), source(x))


def test_trained_precisions_are_kept_with_a_warning_if_they_miss_the_target():
    source, x = loud_feature()
    with pytest.warns(UserWarning, match="trained for, below target_sqnr=30"):
        assert not raised(in_int8(mylib.LSTM.from_float(source.train()), [x]))


@pytest.mark.slow
def test_training_recovers_what_quantizing_lost(set_threads):
    """Two large weights that cancel make every row's steps too coarse for the others."""
    teacher = nn.LSTM(8, 16)
    teacher.weight_ih_l0.data[:, :2] = torch.tensor([8.0, -8.0])
    teacher.weight_ih_l0.data[:, 2:] *= 0.1

    def inputs(batch):
        x = torch.randn(8, batch, 8) + 2
        x[..., 1] = x[..., 0]
        return x

    def loss(student):
        x = inputs(32)
        with torch.no_grad():
            target = teacher(x)[0]
        return (student(x)[0] - target).square().mean()

    def accuracy(module):
        return sqnr(in_int8(module)(held_out)[0], teacher(held_out)[0])

    set_threads(1)
    held_out = inputs(200)
    in_float = train(copy.deepcopy(teacher), loss, 300, 0.003)
    aware = train(mylib.LSTM.from_float(teacher), loss, 300, 0.003)
    assert accuracy(aware) > max(accuracy(teacher), accuracy(in_float)) + 5


def _train_in_two_processes(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.set_num_threads(1)
    torch.manual_seed(0)
    x, mesh = torch.randn(4, 2, 5), init_device_mesh("cpu", (2,))

    def sharded(model):
        for module in (*model.lstm.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    for lstm in (mylib.LSTM(5, 7, **EVERYTHING), mylib.LSTM.from_float(nn.LSTM(5, 7, 2))):
        model = Tagger(lstm)
        copies = [
            wrap(copy.deepcopy(model)) for wrap in (nn.parallel.DistributedDataParallel, sharded)
        ]
        for each, data in ((model, x), *((each, x[:, rank : rank + 1]) for each in copies)):
            optimizer = torch.optim.SGD(each.parameters(), 0.1)
            for _ in range(2):
                optimizer.zero_grad()
                each(data)[0].square().mean().backward()
                optimizer.step()
        assert_agree(list(copies[0].parameters()), list(model.parameters()))
        assert_agree([p.full_tensor() for p in copies[1].parameters()], list(model.parameters()))


@pytest.mark.skipif(not distributed.is_available(), reason="torch has no distributed package")
@pytest.mark.slow
def test_data_parallel_and_fully_sharded_training(tmp_path):
    on_two_ranks(_train_in_two_processes, tmp_path)
