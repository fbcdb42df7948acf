"""Settings and fixtures for all tests."""

import functools
import os
import sys

# Before mylib is imported: a fallback must never pass for a kernel.
os.environ["MYLIB_BACKEND"] = "native"

import hypothesis
import pytest
import torch

import mylib
from mylib._core import operator
from tests import simulator, standalone

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# These fork, or drive the tools of a Unix system.
collect_ignore = ["cuda", "loader", "test_notebook.py"] * (sys.platform == "win32")

SIMULATOR = pytest.param("simulator", marks=pytest.mark.slow)
GPU = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_addoption(parser):
    parser.addoption(
        "--kernels",
        nargs="+",
        choices=["all", *standalone.BUILDS],
        help="run only the kernel tests, on these builds of the CPU kernels",
    )
    parser.addoption("--quick", action="store_true", help="leave out whatever is slow")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("kernels") or ["cpu", SIMULATOR, GPU]
        chosen = standalone.distinct_builds() if "all" in chosen else chosen
        metafunc.parametrize("device", chosen, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("kernels"):
        items[:] = [item for item in items if "device" in item.fixturenames]
    if config.getoption("quick"):
        slow = [i.get_closest_marker("slow") or "install" in i.fixturenames for i in items]
        items[:] = [item for item, left_out in zip(items, slow, strict=True) if not left_out]
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device is visible"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class _KernelsByFamily:
    def __init__(self, find):
        self.get = lambda key: find(key[0])


@pytest.fixture
def device(request, monkeypatch):
    """Runs a test on the CPU kernels, on the CUDA kernels in the simulator, and on a GPU."""
    if request.param == "simulator":
        monkeypatch.setattr(operator, "_trusted", _KernelsByFamily(simulator.kernels))
    elif request.param in standalone.BUILDS:
        find = functools.partial(standalone.kernels, request.param)
        monkeypatch.setattr(operator, "_trusted", _KernelsByFamily(find))
    return torch.device("cuda" if request.param == "cuda" else "cpu")


@pytest.fixture(params=["cpu", GPU])
def real_device(request):
    """As `device`, for tests that are too large for the simulator or not about the kernels."""
    return torch.device(request.param)


@pytest.fixture(params=[torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture
def set_threads():
    """`torch.set_num_threads`, undone after the test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def set_precision():
    """Sets that of a GPU's float32 products, until the test ends."""
    yield functools.partial(setattr, torch.backends.cuda.matmul, "fp32_precision")
    torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.fixture
def install(tmp_path):
    from tests.loader.install import Install

    made = Install(tmp_path)
    yield made
    made.stop_processes()


@pytest.fixture(params=["native", "reference"])
def either_backend(request):
    with mylib.backend(request.param):
        yield
