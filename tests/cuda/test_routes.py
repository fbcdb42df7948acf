"""Timed routes. The CPU's kernels stand in for a GPU's, and time passes only as routes say."""

import collections
import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mylib
from mylib import __main__ as command_line
from mylib import _doctor
from mylib._build import cache, loader
from mylib._core.autotune import autotuner, benchmark, timings
from mylib._core.operator import OPERATORS
from mylib._core.selfcheck import Normal
from mylib.correlation.pyramid import portable
from mylib.lstm._interop import cudnn
from mylib.lstm._ops import vendor
from tests.contract.calls import samples
from tests.helpers import assert_agree, assert_same_bits, poisoned_allocations

CPU = torch.device("cpu")


class Gpu:
    """Counts each route's calls, and charges them to its clock."""

    def __init__(self, monkeypatch, entry):
        self.patch, self.entry, self.model = monkeypatch.setattr, entry, "Tesla T4"
        self.now, self.calls = 0.0, collections.Counter()
        self.patch(benchmark, "clock", lambda: self.now)
        self.patch(timings, "model_of", lambda device: self.model)
        self.patch(loader.state.trusted["correlation", "cpu"], "entry", entry)
        self.patch(loader.state.trusted["lstm", "cpu"], "entry", entry)
        self.restart()

    def restart(self):
        for tuner in autotuner.AUTOTUNERS.values():
            self.patch(tuner, "_rows", {})
            self.patch(tuner, "_verdicts", {})

    def charge(self, owner, name, route, cost):
        run = getattr(owner, name)

        def charged(*args):
            self.now += cost(*args) if callable(cost) else cost
            self.calls[route] += 1
            return run(*args)

        self.patch(owner, name, charged)

    def trials(self, name, make):
        tuner = autotuner.AUTOTUNERS[name]
        self.patch(tuner, "candidate", tuner.candidate._replace(trials=make))
        return tuner

    def route_of(self, call):
        call()
        self.calls.clear()
        call()
        (route,) = self.calls
        return route


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    with mylib.backend("auto"):
        yield Gpu(monkeypatch, tmp_path / f"mylib-correlation-cuda-{'0' * 20}-sm75")


def maps(side, dtype=torch.float32):
    return torch.randn(2, 1, 4, side, side, dtype=dtype)


def correlate(side=4, dtype=torch.float32):
    return mylib.spatial_correlation_sample(*maps(side, dtype), patch_size=3)


@pytest.fixture
def sampler(gpu):
    """A GPU where the kernel wins on large maps, and torch on small ones."""
    pairs = [(1, 1), (3, 3), (1, 1), (0, 0), (1, 1), (1, 1)]
    tuner = gpu.trials(
        "spatial_correlation", lambda n: [(n(1, 4, s, s), n(1, 4, s, s), *pairs) for s in (4, 16)]
    )
    gpu.charge(OPERATORS["spatial_correlation"], "native", "kernel", 0.1)
    gpu.charge(tuner, "in_torch", "torch", lambda first, *_: first.numel() / 1000 * 0.5)
    return tuner


def test_the_nearest_timed_size_decides(gpu, sampler):
    found = [gpu.route_of(lambda side=side: correlate(side)) for side in (2, 7, 9, 40)]
    assert found == ["torch", "torch", "kernel", "kernel"]


def test_timings_are_kept_for_each_model_and_dtype(gpu, sampler):
    def calls_of_a_new_process(dtype=torch.float32):
        gpu.restart()
        gpu.calls.clear()
        correlate(4, dtype)
        return gpu.calls.total()

    assert calls_of_a_new_process() > 1
    assert calls_of_a_new_process() == 1
    assert calls_of_a_new_process(torch.float16) > 1
    assert calls_of_a_new_process() == 1
    gpu.model = "NVIDIA H100 80GB HBM3"
    assert calls_of_a_new_process() > 1
    assert len(cache.clear(gpu.entry.parent)) == 2
    assert not list(gpu.entry.parent.iterdir())


def test_tf32_is_timed_apart(gpu, sampler, set_precision):
    correlate()
    set_precision("tf32")
    correlate()
    names = set(timings.read(timings.note(gpu.entry, CPU)))
    assert names == {"spatial_correlation, float32", "spatial_correlation, tf32"}


@pytest.mark.parametrize(
    "text", ["", "[]", '{"spatial_correlation, float32": [[{"other": 1}, [1, 2, true]]]}']
)
def test_a_damaged_note_is_replaced(gpu, sampler, text):
    timings.note(gpu.entry, CPU).write_text(text)
    assert gpu.route_of(correlate) == "torch"
    assert len(timings.read(timings.note(gpu.entry, CPU))["spatial_correlation, float32"]) == 2


def test_a_cache_that_cannot_be_written_still_decides(gpu, sampler):
    gpu.entry.parent.rmdir()
    assert gpu.route_of(correlate) == "torch"


def test_native_and_deterministic_mode_time_nothing(gpu, sampler):
    with mylib.backend("native"):
        correlate()
    with poisoned_allocations():  # Which is deterministic mode.
        correlate()
    assert gpu.calls == {"kernel": 2}


def test_a_capture_times_nothing(gpu, sampler, monkeypatch):
    with monkeypatch.context() as capture:
        capture.setattr(autotuner, "is_capturing", lambda like: True)
        correlate()
    assert gpu.calls == {"kernel": 1}
    assert gpu.route_of(correlate) == "torch"


def no_memory(*args):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("timed_before", [False, True])
def test_a_route_that_does_not_fit_never_wins(gpu, sampler, timed_before):
    if timed_before:
        correlate()
    gpu.patch(sampler, "in_torch", no_memory)
    assert gpu.route_of(correlate) == "kernel"
    assert timings.note(gpu.entry, CPU).exists() == timed_before


@pytest.mark.parametrize("error", [100, math.nan])
def test_a_quick_kernel_with_other_results_never_wins(gpu, sampler, error):
    operator = OPERATORS["spatial_correlation"]
    native = operator.native
    gpu.patch(operator, "native", lambda *args: native(*args) + error)
    with pytest.warns(RuntimeWarning, match="different results"):
        assert gpu.route_of(lambda: correlate(16)) == "torch"


def test_timing_leaves_the_callers_state_alone(gpu, sampler):
    seed = torch.get_rng_state()
    first, second = torch.ones(2, 1, 4, 4, 4)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert mylib.spatial_correlation_sample(first, second).unique().tolist() == [4]
    assert gpu.calls.total() > 1 and torch.equal(torch.get_rng_state(), seed)


def test_tune_times_anew_and_doctor_shows_it(gpu, sampler, monkeypatch, capsys):
    assert gpu.route_of(correlate) == "torch"
    gpu.charge(sampler, "in_torch", "torch", 2.0)
    monkeypatch.setattr(autotuner, "AUTOTUNERS", {sampler.name: sampler})
    monkeypatch.setattr(sys, "argv", ["mylib", "tune"])
    monkeypatch.setattr(command_line, "_gpus", lambda: [])
    assert command_line.main() == 1 and "no GPU is visible" in capsys.readouterr().err
    monkeypatch.setattr(command_line, "_gpus", lambda: [CPU])
    assert command_line.main() == 0
    gpu.restart()
    assert gpu.route_of(correlate) == "kernel"

    monkeypatch.setattr(torch.version, "cuda", "99.0")
    monkeypatch.setattr(_doctor.gpu_targets, "visible_gpus", lambda: [75])
    monkeypatch.setattr(loader, "find_for_gpus", lambda *_: gpu.entry / "library.so")
    line = "spatial_correlation, float32 pixels 16, channels 4, shifts 9 100.000 2032.000 kernel"
    for text in (capsys.readouterr().out, _doctor.render(_doctor.examine())):
        assert "Tesla T4" in text and line in " ".join(text.split())


@pytest.fixture
def pyramid(gpu):
    """A GPU where the stored volume wins."""
    for name in ("pyramid", "pyramid_1d"):
        gpu.trials(name, lambda n: [(n(1, 4, 8, 8), n(1, 4, 8, 8), n(1, 2, 8, 8) + 4)])
    gpu.patch(mylib.CorrelationPyramid, "most_stored_bytes", 1 << 20)
    gpu.charge(OPERATORS["pyramid_lookup"], "native", "kernel", 2)
    gpu.charge(portable.Volumes, "__call__", "torch", 1)


def look_up(kind=mylib.CorrelationPyramid, side=8):
    leaves = [each.requires_grad_() for each in torch.randn(2, 1, 4, side, side).unbind()]
    coords = torch.rand(1, 2, side, side) * side
    # The first call then times both routes under a checkpoint's hooks.
    found = checkpoint(lambda *maps: kind(*maps)(coords), *leaves, use_reentrant=False)
    return found, *torch.autograd.grad(found.square().sum(), leaves)


@pytest.mark.parametrize("kind", [mylib.CorrelationPyramid, mylib.CorrelationPyramid1d])
def test_a_pyramid_stores_its_volume_where_that_wins(gpu, pyramid, kind):
    torch.manual_seed(0)
    actual = look_up(kind)
    assert gpu.route_of(lambda: look_up(kind)) == "torch"
    torch.manual_seed(0)
    with mylib.backend("native"):
        assert_agree(actual, look_up(kind))
        assert gpu.route_of(lambda: look_up(kind)) == "kernel"


@pytest.mark.parametrize("limit", ["bound", "free memory", "allocation"])
def test_a_volume_that_does_not_fit_is_not_stored(gpu, pyramid, limit):
    look_up()
    if limit == "free memory":
        gpu.patch(autotuner, "has_room", lambda like, size: False)
    elif limit == "allocation":
        gpu.patch(portable.Volumes, "__init__", no_memory)
    assert gpu.route_of(lambda: look_up(side=24 if limit == "bound" else 8)) == "kernel"


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_recurrent_layers_follow_their_timings_and_int8_never_leaves(gpu, kind):
    name = f"{kind.lower()}_layer"
    operator, trials = OPERATORS[name], autotuner.AUTOTUNERS[name].candidate.trials
    gpu.trials(name, lambda normal: [[*trials(normal)][3]])
    gpu.patch(cudnn, "serves", lambda x: True)
    gpu.patch(mylib.lstm._ops.stack, "eager_kernels", lambda *_: None)
    gpu.charge(operator, "native", "kernel", 2)
    gpu.charge(vendor, "run", "torch", lambda *_: 1 if torch.is_grad_enabled() else 3)
    module, x = getattr(mylib, kind)(3, 4), torch.randn(5, 2, 3)
    assert gpu.route_of(lambda: module(x)) == "torch"
    with torch.no_grad():
        assert gpu.route_of(lambda: module(x)) == "kernel"
        with poisoned_allocations():
            assert gpu.route_of(lambda: module(x)) == "torch"
    int8 = mylib.quantize_rnn(getattr(nn, kind)(3, 4), qconfig=mylib.QConfig(0))
    gpu.calls.clear()
    actual = int8(x)[0]
    with mylib.backend("native"):
        assert_same_bits(actual, int8(x)[0])
    assert not gpu.calls


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_compiled_graph_reaches_cudnn_for_inference(gpu, kind):
    name = f"{kind.lower()}_layer"
    trials = autotuner.AUTOTUNERS[name].candidate.trials
    gpu.trials(name, lambda normal: [[*trials(normal)][3]])
    gpu.charge(OPERATORS[name], "native", "kernel", 2)
    gpu.charge(vendor, "run", "torch", 1)
    module, x = getattr(mylib, kind)(3, 4), torch.randn(5, 2, 3)
    whole = torch.compile(lambda: module(x)[0], fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert gpu.route_of(whole) == "torch"
        assert_agree(whole(), module.to_float()(x)[0])


@pytest.mark.parametrize("name", [name for name, each in OPERATORS.items() if each.tuner])
def test_torchs_route_gives_the_operators_results_and_strides(name, real_device):
    operator, taken = OPERATORS[name], 0
    calls = samples(operator, torch.float64, real_device)
    if operator.family == "lstm":
        calls = [(*args[:-2], back, False) for args in calls for back in (False, True)]
    for args in calls:
        if operator.tuner.candidate.size(*args):
            taken += 1
            actual, expected = operator.tuner.in_torch(*args), operator.reference(*args)
            assert_agree(actual, expected)
            promised = operator.allocate(*args)
            assert [t.stride() for t in actual] == [t.stride() for t in promised]
    assert taken


@pytest.mark.slow
@pytest.mark.parametrize("name", autotuner.AUTOTUNERS)
def test_the_first_real_trial_runs_and_agrees(name, real_device, monkeypatch):
    monkeypatch.setattr(benchmark, "_ROUNDS", 0)
    tuner = autotuner.AUTOTUNERS[name]
    trials = [*tuner.candidate.trials(Normal(torch.float32, real_device))]
    assert len(trials) > 1
    timing = benchmark.compare(tuner.kernel, tuner.in_torch, trials[0], real_device)
    assert timing.agree and math.isfinite(timing.torch)


@pytest.mark.slow
def test_timing_works_after_the_main_thread_has_ended():
    program = (
        "import threading; from mylib._core.autotune import benchmark\n"
        "def serve(): threading.main_thread().join(); print(benchmark.apart(lambda: 'timed'))\n"
        "threading.Thread(target=serve).start()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "timed\n", done.stderr
