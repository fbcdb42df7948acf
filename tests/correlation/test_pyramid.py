"""The pyramid lookup, against the all-pairs volume that it avoids."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import mylib
from mylib.correlation.pyramid.ordering import PixelOrder
from tests.contract.calls import values_and_gradients
from tests.helpers import assert_agree, assert_same_bits, poisoned_allocations


def on_demand(first, second, coords, levels, radius, planar=True):
    kind = mylib.CorrelationPyramid if planar else mylib.CorrelationPyramid1d
    return kind(first, second, levels, radius)(coords)


def dense(first, second, coords, levels, radius, planar=True):
    """Builds every correlation, pools it, and samples it with grid_sample."""
    batch, channels, height, width = first.shape
    pairs = "bcyx,bcvu->byxvu" if planar else "bcyx,bcyu->byxu"
    volume = torch.einsum(pairs, first, second).reshape(batch * height * width, 1, -1, width)
    centres = coords.movedim(1, -1).reshape(-1, 1, 1, 2) * coords.new_tensor([1, planar])
    steps = torch.arange(-radius, radius + 1).to(coords)
    offsets = torch.stack(
        torch.meshgrid(steps, steps if planar else steps[:1] * 0, indexing="ij"), 2
    )
    outputs = []
    for level in range(levels):
        # A margin of zeros keeps levels with one row, or none, in grid_sample's terms.
        padded = functional.pad(volume, (1, 1, 1, 1))
        size = coords.new_tensor([padded.shape[3], padded.shape[2]])
        grid = (centres / 2**level + offsets + 1) * 2 / (size - 1) - 1
        outputs.append(functional.grid_sample(padded, grid, align_corners=True).flatten(1))
        rows, columns = volume.shape[2] // (1 + planar), volume.shape[3] // 2
        kept = volume[..., : rows * (1 + planar), : columns * 2]
        volume = kept.reshape(len(kept), 1, rows, 1 + planar, columns, 2).mean((3, 5))
    return torch.cat(outputs, 1).view(batch, height, width, -1).movedim(-1, 1) / math.sqrt(channels)


def inputs(shape, spread, dtype=torch.float64, device="cpu"):
    batch, _, height, width = shape
    grid = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy"))
    coords = grid + spread * torch.randn(batch, 2, height, width, dtype=torch.float64)
    return [tensor.to(device, dtype) for tensor in (*torch.randn(2, *shape), coords)]


@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 40), st.integers(1, 9), st.integers(1, 21)),
    st.sampled_from([0.3, 3, 30]),
    st.tuples(st.integers(1, 4), st.integers(0, 3), st.booleans()),
)
def test_values_and_all_gradients_equal_the_dense_version(device, shape, spread, sizes):
    args = (*inputs(shape, spread, device=device), *sizes)
    with poisoned_allocations():
        actual = values_and_gradients(on_demand, args)
    assert_agree(actual, values_and_gradients(dense, args), slack=10)


@pytest.mark.parametrize("spread", [0.5, 20])
@pytest.mark.parametrize("planar", [True, False])
@pytest.mark.slow
def test_rafts_sizes_in_fp32(real_device, either_backend, spread, planar):
    args = (*inputs((1, 256, 30, 37), spread, torch.float32, real_device), 4, 4, planar)
    actual = values_and_gradients(on_demand, args)
    expected = values_and_gradients(dense, (*(tensor.double() for tensor in args[:3]), *args[3:]))
    assert_agree(actual, [tensor.float() for tensor in expected])


@pytest.mark.parametrize(("shape", "radius"), [((1, 270, 2, 3), 1), ((1, 2, 2, 3), 32)])
def test_many_channels_and_the_largest_radius(device, shape, radius):
    args = (*inputs(shape, 1, device=device), 2, radius)
    assert_agree(values_and_gradients(on_demand, args), values_and_gradients(dense, args), slack=10)


def test_x_is_the_slow_index_and_integers_hit_pixel_centres(device):
    second = torch.arange(9.0, device=device).view(1, 1, 3, 3)
    output = on_demand(torch.ones_like(second), second, second.new_ones(1, 2, 3, 3), 1, 1)
    assert output[0, :, 0, 0].tolist() == [0, 3, 6, 1, 4, 7, 2, 5, 8]


@pytest.mark.parametrize("height", [15, 5])
def test_levels_of_one_row_or_none_are_finite(device, height):
    args = (*inputs((1, 4, height, 16), 1, torch.float32, device), 4, 1)
    assert all(tensor.isfinite().all() for tensor in values_and_gradients(on_demand, args))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_features_with_fp32_coords(device, dtype):
    first, second, coords = inputs((1, 33, 5, 6), 1, torch.float32, device)
    halves = first.to(dtype), second.to(dtype)
    output, grad_first, *_ = values_and_gradients(on_demand, (*halves, coords, 2, 1))
    assert_agree(output, dense(*(half.float() for half in halves), coords, 2, 1))
    assert grad_first.dtype == on_demand(*halves, coords.to(dtype), 2, 1).dtype == dtype


@pytest.mark.parametrize("planar", [True, False])
def test_wild_coordinates_touch_only_their_own_pixel(device, either_backend, planar):
    first, second, coords = inputs((1, 3, 5, 6), 1, torch.float32, device)
    expected = on_demand(first, second, coords, 2, 1, planar)
    coords[0, 0, 1, :5] = coords.new_tensor([1e30, -1e30, math.inf, -math.inf, math.nan])
    coords[0, 1, 2, 0] = -1e30 if planar else math.nan
    expected[..., 1, :4], expected[..., 1, 4] = 0, math.nan
    expected[..., 2, 0] *= not planar
    output, *grads = values_and_gradients(on_demand, (first, second, coords, 2, 1, planar))
    torch.testing.assert_close(output, expected, equal_nan=True)
    assert grads[0].isfinite().all() and grads[1].isfinite().all()
    assert grads[2][..., 1, :4].count_nonzero() == 0


def test_the_1d_form_takes_x_alone():
    first, second, coords = inputs((1, 3, 2, 9), 1)
    lookup = mylib.CorrelationPyramid1d(first, second, 2, 1)
    assert_same_bits(lookup(coords[:, :1]), lookup(coords))


def test_errors():
    first, second, coords = inputs((1, 3, 4, 5), 1)
    with pytest.raises(ValueError, match=r"\(1, 3, 4, 5\) and \(1, 2, 4, 5\)"):
        mylib.CorrelationPyramid(first, second[:, :2])
    with pytest.raises(
        ValueError, match=r"coords must have shape \(1, 2, 4, 5\), got \(1, 4, 5, 2\)"
    ):
        mylib.CorrelationPyramid(first, second)(coords.movedim(1, -1))
    for name, value in (("radius", -1), ("radius", 10**6), ("num_levels", 0), ("num_levels", -2)):
        with pytest.raises(ValueError, match=f"{name} must be from .* got {value}"):
            mylib.CorrBlock(**{name: value})
    with pytest.raises(RuntimeError, match="build_pyramid"):
        mylib.CorrBlock().index_pyramid(coords)


def test_the_block_copies_after_use():
    block = mylib.CorrBlock(num_levels=2, radius=3)
    block.build_pyramid(*(tensor.requires_grad_() for tensor in inputs((1, 3, 4, 5), 1)[:2]))
    for twin in (copy.deepcopy(block), pickle.loads(pickle.dumps(block))):
        assert (repr(twin), twin.out_channels) == ("CorrBlock(num_levels=2, radius=3)", 98)


class Refiner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = mylib.CorrBlock(num_levels=2, radius=1)

    def forward(self, first, second, coords):
        self.block.build_pyramid(first, second)
        return self.block.index_pyramid(coords + self.block.index_pyramid(coords)[:, :2])


@pytest.mark.parametrize("how", ["compile", "export"])
@pytest.mark.slow
def test_the_block_in_graphs(how):
    torch.compiler.reset()
    module, args = Refiner(), tuple(inputs((2, 5, 6, 7), 1, torch.float32))
    if how == "compile":
        graph = torch.compile(module, fullgraph=True, dynamic=True)
    else:
        graph = torch.export.export(module, args).module()
    assert_agree(values_and_gradients(graph, args), values_and_gradients(module, args))


@pytest.mark.slow
def test_torchvisions_raft_gives_the_same_flow_and_gradients():
    raft_small = pytest.importorskip("torchvision.models.optical_flow").raft_small
    stock = raft_small()
    ours = raft_small(corr_block=mylib.CorrBlock(num_levels=4, radius=3))
    ours.load_state_dict(stock.state_dict())
    images = torch.rand(2, 1, 3, 128, 136)
    results = []
    for model in (ours, stock):
        flow = model(*images, num_flow_updates=3)[-1]
        flow.square().mean().backward()
        results.append(
            (flow, torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
        )
    assert_agree(*results, slack=50)


@pytest.mark.parametrize("kind", [mylib.CorrelationPyramid, mylib.CorrelationPyramid1d])
def test_lookups_ignore_later_changes_of_the_maps(kind, dtype):
    maps, coords = torch.randn(2, 1, 16, 4, 4).to(dtype), 3 * torch.rand(1, 2, 4, 4)
    lookup = kind(*maps, num_levels=1, radius=1)
    before = lookup(coords)
    maps.normal_()
    assert torch.equal(lookup(coords), before)


@settings(max_examples=20)
@given(
    st.tuples(st.integers(1, 2), st.integers(1, 40), st.integers(1, 9), st.integers(2, 40)),
    st.tuples(st.integers(1, 4), st.integers(0, 4), st.booleans()),
    st.sampled_from([0, 1 << 30]),
)
def test_lookups_with_and_without_a_stored_volume(either_backend, shape, sizes, bound):
    first, second, coords = inputs(shape, 12)
    kind = mylib.CorrelationPyramid if sizes[2] else mylib.CorrelationPyramid1d
    lookup = type("Bounded", (kind,), {"most_stored_bytes": bound})(first, second, *sizes[:2])
    for moved in (coords, coords + 0.3):
        assert_agree(lookup(moved), dense(first, second, moved, *sizes), slack=10)


@pytest.mark.parametrize("sizes", [(3, 2, True), (3, 2, False), (7, 32, False)])
def test_wild_coordinates_among_scattered_ones(sizes):
    first, second, coords = inputs((2, 19, 9, 11), 12)
    expected = dense(first, second, coords, *sizes)
    coords[0, 0, 1, :3] = coords.new_tensor([1e30, -math.inf, math.nan])
    expected[0, :, 1, :2], expected[0, :, 1, 2] = 0, math.nan
    with poisoned_allocations():
        actual = on_demand(first, second, coords, *sizes)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert actual.is_contiguous()


def test_sorting_makes_scattered_windows_neighbours():
    coords = torch.rand(2, 2, 37, 50) * torch.tensor([50, 37]).view(2, 1, 1)
    order = PixelOrder(coords)
    assert torch.equal(order.restored(order.sorted(coords)), coords)
    tiles = order.sorted(coords)[..., :36, :48].unfold(2, 4, 4).unfold(3, 4, 4).flatten(4)
    assert (tiles.amax(4) - tiles.amin(4)).mean() < 4.5


def test_a_stored_volume_keeps_within_its_bound(either_backend):
    class Bounded(mylib.CorrelationPyramid1d):
        most_stored_bytes = 8_000

    def held(kind):
        first, second, coords = inputs((1, 4, 9, 11), 30)
        lookup = kind(first, second, 1, 1)
        lookup(coords), lookup(coords)
        return bool({"volume", "volumes"} & vars(lookup._strategy).keys())

    assert held(mylib.CorrelationPyramid1d) and not held(Bounded)


@pytest.mark.parametrize("planar", [True, False])
def test_the_fallback_has_second_derivatives(planar):
    args = [tensor.requires_grad_() for tensor in inputs((1, 2, 2, 3), 0.7)]
    with mylib.backend("reference"):
        assert torch.autograd.gradgradcheck(
            lambda *t: on_demand(*t, 2, 1, planar), args, fast_mode=True
        )


def test_the_fallbacks_volume_serves_many_backward_passes():
    first, second, coords = (tensor.requires_grad_() for tensor in inputs((1, 2, 3, 4), 0.7))
    with mylib.backend("reference"):
        lookup = mylib.CorrelationPyramid(first, second, 2, 1)
        for _ in range(2):
            actual = torch.autograd.grad(lookup(coords).sum(), first, retain_graph=True)
    assert_agree(actual, torch.autograd.grad(dense(first, second, coords, 2, 1).sum(), first))


def test_autocast_leaves_the_fallbacks_positions_alone():
    args = *inputs((1, 4, 3, 300), 1, torch.float32), 2, 1
    with mylib.backend("reference"), torch.autocast("cpu"):
        actual = on_demand(*args)
    torch.testing.assert_close(actual, dense(*args), rtol=1e-3, atol=1e-3)
