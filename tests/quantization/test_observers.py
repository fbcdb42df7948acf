"""FakeQuantize's observers, groups and switches."""

import copy
import math

import numpy
import pytest
import torch
from hypothesis import given, settings, strategies
from torch import nn

import mylib
from mylib import FakeQuantize
from tests.helpers import assert_agree, value_and_gradient

OBSERVERS = ("average", "minmax", "percentile", "mse", "dynamic")


def rounded(values, bits, symmetric):
    """On the narrowest grid that holds these values and zero, in Python's floats."""
    low, high = min(*values, 0), max(*values, 0)
    first = -(2 ** (bits - 1)) if symmetric else 0
    last = first + 2**bits - 1
    scale = (max(low / first, high / last) if symmetric else (high - low) / last) or 1
    zero = 0 if symmetric else round(-low / scale)
    return [(min(max(round(v / scale) + zero, first), last) - zero) * scale for v in values]


def rounded_in_groups(x, size, bits, symmetric):
    size = x.shape[-1] if size < 0 else size
    rows = [
        [v for part in row.split(size) for v in rounded(part.tolist(), bits, symmetric)]
        for row in x.reshape(-1, x.shape[-1])
    ]
    return torch.tensor(rows, dtype=x.dtype).view(x.shape)


@pytest.mark.parametrize("observer", ["dynamic", "average"])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("shape", "size"), [((9, 128), 32), ((3, 13, 37), -1), ((40, 21), 8)])
def test_groups_and_tokens(device, observer, symmetric, shape, size):
    x = torch.randn(shape, dtype=torch.float64) * torch.rand(*shape[:-1], 1)
    module = FakeQuantize(4, symmetric=symmetric, observer=observer, group_size=size).to(device)
    assert_agree(module(x.to(device)).cpu(), rounded_in_groups(x, size, 4, symmetric))


@settings(max_examples=40)
@given(
    strategies.integers(1, 70),
    strategies.integers(1, 70),
    strategies.sampled_from([-1, 1, 3, 8, 16, 32, 100]),
    strategies.integers(2, 8),
    strategies.booleans(),
)
def test_any_groups(rows, columns, size, bits, symmetric):
    x = torch.randn(columns, rows, dtype=torch.float64).t()
    module = FakeQuantize(bits, symmetric=symmetric, observer="dynamic", group_size=size)
    value, gradient = value_and_gradient(module, x, torch.ones_like(x))
    assert_agree(value, rounded_in_groups(x, size, bits, symmetric))
    assert gradient.eq(1).all()


def test_a_dynamic_range_holds_no_state_and_follows_each_call(device):
    module = FakeQuantize(2, observer="dynamic").to(device).eval()
    for factor in (1, 100, 0.25):
        x = torch.tensor([-1.0, 0.4, 2], device=device) * factor
        assert module(x).tolist() == pytest.approx([-factor, 0, 2 * factor])
    assert not module.state_dict()
    with pytest.raises(AttributeError, match="each call takes its own"):
        _ = module.scale


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("observer", OBSERVERS)
@pytest.mark.parametrize("group_size", [None, 2])
def test_it_traces(observer, group_size):
    module, (x, other) = (
        FakeQuantize(3, observer=observer, group_size=group_size),
        torch.randn(2, 3, 4),
    )
    module(x)
    assert torch.equal(torch.jit.trace(module.eval(), x)(3 * other), module(3 * other))


@pytest.mark.parametrize("observer", OBSERVERS)
def test_what_is_not_finite_is_not_observed(device, observer):
    x = torch.tensor([0, 1, 2, 3, math.inf, math.nan], device=device)
    y = FakeQuantize(2, observer=observer).to(device)(x).tolist()
    assert y[:5] == [0, 1, 2, 3, 3] and math.isnan(y[5])


def test_minmax_keeps_the_extremes(device):
    module = FakeQuantize(observer="minmax", axis=0, num_channels=2).to(device)
    batches = torch.randn(5, 2, 30, device=device)
    for batch in batches:
        module(batch)
    assert torch.equal(module.min_value, batches.amin((0, 2)))
    assert torch.equal(module.max_value, batches.amax((0, 2)))


def test_percentile_leaves_outliers_out():
    module, x = FakeQuantize(observer="percentile"), torch.randn(100_000)
    x[:5] = 1000
    module(x)
    expected = numpy.percentile(x.numpy(), [0.01, 99.99])
    assert [module.min_value.item(), module.max_value.item()] == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("size", [2000, 50_000])
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_mse_is_near_the_best_of_a_full_search(size, bits):
    x, top = torch.distributions.Laplace(0.0, 1.0).sample((size,)), 2 ** (bits - 1)
    scales = torch.linspace(0.05, 1.1, 200) * x.abs().max() / top
    tried = [torch.fake_quantize_per_tensor_affine(x, s.item(), 0, -top, top - 1) for s in scales]
    best = min((y - x).square().sum() for y in tried)
    assert (FakeQuantize(bits, symmetric=True, observer="mse")(x) - x).square().sum() < 1.1 * best


@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("observer", ["average", "minmax", "dynamic"])
def test_the_fused_call_equals_the_reference(device, dtype, observer, axis):
    channels = None if axis is None or observer == "dynamic" else 33
    ours = FakeQuantize(5, observer=observer, axis=axis, num_channels=channels).to(device)
    theirs = copy.deepcopy(ours)
    for factor in (0, 1, 3, 0.5):
        x = (torch.randn(33, 33) * factor).to(device, dtype)
        with mylib.backend("reference"):
            expected = value_and_gradient(theirs, x, x)
        torch.testing.assert_close(value_and_gradient(ours, x, x), expected)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("learnable", [False, True])
def test_a_module_calibrates_in_eval_mode(learnable):
    batches = [torch.randn(1000) * factor for factor in [1] + [4] * 31]
    module = FakeQuantize(observer="minmax", learnable=learnable).eval()
    module.enable_observer().disable_fake_quant()
    assert all(module(batch) is batch for batch in batches)
    module.disable_observer().enable_fake_quant()
    assert module(100 * batches[0]).max().item() == pytest.approx(
        torch.cat(batches).max().item(), 0.01
    )


def test_calibrate_covers_all_batches_and_restores_the_modes():
    batches = [torch.randn(1000) * factor for factor in [1] + [4] * 31]
    model = nn.Sequential(FakeQuantize(), FakeQuantize(learnable=True).freeze())
    model(torch.tensor([500.0]))
    mylib.calibrate(model, batches)
    for module in model:
        assert module.max_value.item() == torch.cat(batches).max().item()
        assert module.training and module.quantizing and module.momentum == 0.01
    assert [bool(module.frozen) for module in model] == [False, True]


@pytest.mark.parametrize(
    ("batches", "error", "text"),
    [
        ([], ValueError, "empty"),
        ([torch.ones(3), torch.tensor([math.nan])], ValueError, "batch 2 gives NaN"),
        ([torch.zeros(3)], ValueError, "all zeros"),
        ([torch.ones(0)], ValueError, "empty"),
        (["a sentence"], TypeError, "holds no tensor: it is a str"),
        (torch.ones(3), TypeError, "iterable of inputs"),
    ],
)
def test_a_failed_calibration_changes_nothing(batches, error, text):
    module = FakeQuantize()
    module(torch.tensor([-2.0, 7]))
    with pytest.raises(error, match=text):
        mylib.calibrate(module, batches)
    assert (module.min_value.item(), module.max_value.item(), module.training) == (-2, 7, True)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"observer": "histogram"}, "observer must be"),
        ({"observer": "dynamic", "learnable": True}, "cannot be learnable"),
        ({"group_size": 0}, "group_size"),
    ],
)
def test_bad_options_are_named(options, text):
    with pytest.raises(ValueError, match=text):
        FakeQuantize(**options)


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [None, 4])
@pytest.mark.parametrize("observer", OBSERVERS)
def test_scripted_and_compiled_modules_agree(observer, group_size):
    module, (x, other) = (
        FakeQuantize(4, observer=observer, group_size=group_size),
        torch.randn(2, 6, 8),
    )
    module(x)
    twin = copy.deepcopy(module)
    torch.compiler.reset()
    compiled = torch.compile(twin, fullgraph=True, backend="aot_eager")
    assert_agree(compiled(other), module(other))
    assert_agree(torch.jit.script(module.eval())(x), module(x))


class Stubbed(nn.Sequential):
    def __init__(self, ao):
        super().__init__(ao.QuantStub(), nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1), ao.DeQuantStub())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flow", ["eager", "fx"])
def test_it_stands_in_a_torch_ao_qconfig(flow):
    ao = pytest.importorskip("torch.ao.quantization")
    from torch.ao.quantization import quantize_fx

    weight = FakeQuantize.with_args(bits=7, symmetric=True, axis=0, observer="dynamic")
    qconfig = ao.QConfig(FakeQuantize.with_args(observer="minmax"), weight)
    model, x = Stubbed(ao), torch.randn(4, 3, 8, 8)
    expected = model(x)
    if flow == "eager":
        model.qconfig = qconfig
        aware, convert = ao.prepare_qat(model), ao.convert
    else:
        aware = quantize_fx.prepare_qat_fx(model, ao.QConfigMapping().set_global(qconfig), (x,))
        convert = quantize_fx.convert_fx
    aware(x).sum().backward()
    aware.apply(ao.disable_observer)
    assert any(
        isinstance(m, FakeQuantize) and m.observer == "minmax" and m.frozen for m in aware.modules()
    )
    integer = convert(aware.eval())
    assert sum(isinstance(m, torch.ao.nn.quantized.Conv2d) for m in integer.modules()) == 2
    assert 0 < (integer(x) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("axis", [None, 1])
@pytest.mark.parametrize("observer", ["average", "minmax", "percentile", "mse"])
def test_a_calibrated_range_does_not_depend_on_the_batches(observer, axis):
    x = torch.randn(64, 3, 200) * torch.logspace(-1, 1, 64)[:, None, None]
    one, many = (
        mylib.calibrate(FakeQuantize(observer=observer, axis=axis), x.split(n)) for n in (64, 1)
    )
    torch.testing.assert_close(one.state_dict(), many.state_dict())
    assert one.max_value.min() > 15


@pytest.mark.parametrize("options", [{}, {"axis": 0}, {"group_size": 32}], ids=str)
def test_the_default_observer_follows_a_parameter_until_it_is_frozen(options):
    layer, quantizer = nn.Linear(64, 8), FakeQuantize(symmetric=True, **options)
    nn.utils.parametrize.register_parametrization(layer, "weight", quantizer)
    weight = layer.eval().parametrizations.weight.original.data
    weight.normal_()
    assert (layer.weight - weight).norm() < 0.02 * weight.norm()
    largest = layer.weight.abs().max()
    quantizer.freeze(), weight.mul_(10)
    assert layer.weight.abs().max() < 1.1 * largest


def test_a_group_wider_than_the_row_is_the_row():
    x = torch.randn(4096, 8)
    wide, row = (FakeQuantize(observer="dynamic", group_size=size) for size in (2**40, -1))
    assert torch.equal(wide(x), row(x))
