"""Finding a toolkit, choosing architectures, and building and trusting CUDA libraries."""

import importlib.util
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import mylib
from mylib._build import builder, cuda_toolkit, gpu_targets, loader, recipe
from mylib._build.errors import NativeUnavailableError
from mylib._core import selfcheck
from mylib._core.operator import OPERATORS, load
from tests import simulator
from tests.compiling import unavailable

ROOT = Path(__file__).parents[2]


@pytest.fixture
def toolkit():
    try:
        return cuda_toolkit.find()
    except NativeUnavailableError as error:
        unavailable(str(error))


def fake_nvcc(root, version):
    (root / "bin").mkdir(parents=True)
    script = f"#!/bin/sh\necho 'release {version}'; echo '#$ _HERE_={root}/bin'; echo compute_80\n"
    (root / "bin" / "nvcc").write_text(script)
    (root / "bin" / "nvcc").chmod(0o755)
    return root / "bin" / "nvcc"


@pytest.fixture
def cuda_99(monkeypatch):
    """A torch whose CUDA version no real toolkit on this machine has."""
    monkeypatch.setattr(torch.version, "cuda", "99.0")
    for name in ("CUDA_HOME", "CUDA_PATH", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("text", "label"),
    [("9.0;8.0", "sm80_sm90"), ("8.6 12.0+PTX", "sm86_sm120_ptx120"), ("Hopper", "sm90_ptx90")],
)
def test_architecture_lists(text, label):
    assert gpu_targets.label(gpu_targets.parse(text)) == label
    assert gpu_targets.from_label(label) == gpu_targets.parse(text)


@pytest.mark.parametrize("text", ["", "sm_90", "9"])
def test_a_malformed_list_is_refused(text):
    with pytest.raises(NativeUnavailableError, match="unknown CUDA architecture"):
        gpu_targets.parse(text)


def test_the_list_is_honoured_and_visible_gpus_are_added(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    assert gpu_targets.label(gpu_targets.ahead([86, 90])) == "sm80_sm90"


def test_native_names_the_visible_gpus(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "native")
    monkeypatch.setattr(gpu_targets, "visible_gpus", lambda: [75, 90])
    assert gpu_targets.label(gpu_targets.ahead([75, 90])) == "sm75_sm90"


@pytest.mark.parametrize(
    ("text", "label"),
    [("7.0 7.5 9.0+PTX", "sm75_sm90_ptx90"), ("Maxwell;7.0+PTX;9.0", "ptx75_sm90")],
)
def test_a_retired_architecture_is_skipped_with_a_note(text, label):
    notes = []
    targets = gpu_targets.within(gpu_targets.parse(text), [75, 90], notes.append)
    assert gpu_targets.label(targets) == label
    assert len(notes) == 1 and "sm70" in notes[0]


@pytest.mark.parametrize(
    ("text", "gpu", "runs"),
    [("8.0", 87, False), ("8.7", 89, False), ("8.7", 87, True), ("8.0+PTX", 87, True)],
)
def test_jetson_takes_only_its_own_machine_code(text, gpu, runs):
    assert gpu_targets.covers(gpu_targets.parse(text), [gpu]) == runs


def test_a_gpu_newer_than_nvcc_gets_ptx():
    targets = gpu_targets.within(gpu_targets.parse("8.0;13.0"), [75, 80, 120], pytest.fail)
    assert gpu_targets.label(targets) == "sm80_sm120_ptx120"
    assert gpu_targets.covers(targets, [86, 130]) and not gpu_targets.covers(targets, [90])
    with pytest.raises(NativeUnavailableError, match="not for sm70"):
        gpu_targets.within(gpu_targets.parse("7.0"), [75, 80], pytest.fail)


def test_a_wrapper_script_is_asked_for_its_root(cuda_99, monkeypatch, tmp_path):
    wrapper = fake_nvcc(tmp_path / "wrapper", "0.0")
    wrapper.write_text(f'#!/bin/sh\nexec {fake_nvcc(tmp_path / "real", "99.1")} "$@"\n')
    monkeypatch.setenv("PATH", str(wrapper.parent), prepend=os.pathsep)
    assert cuda_toolkit.find().root == (tmp_path / "real").resolve()


def test_a_matching_major_version_is_preferred(cuda_99, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(fake_nvcc(tmp_path / "old", "98.4").parents[1]))
    with pytest.raises(NativeUnavailableError, match=r"CUDA 99 .* version 98\.4.*pip install"):
        cuda_toolkit.find()
    fake_nvcc(tmp_path / "site" / "nvidia" / "cu99", "99.0")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert cuda_toolkit.find().version == "99.0"


@pytest.mark.parametrize("words", ["{}", "/usr/bin/env {} -g"])
def test_nvcc_is_found_without_a_plain_gcc(toolkit, monkeypatch, words):
    monkeypatch.setenv("CXX", words.format(shutil.which("g++")))
    monkeypatch.setenv("CUDA_HOME", str(toolkit.root))
    monkeypatch.setenv("PATH", "/nonexistent")
    assert cuda_toolkit.find() == toolkit


def test_a_host_compiler_that_nvcc_cannot_use_is_named(toolkit, monkeypatch):
    monkeypatch.setenv("NVCC_CCBIN", "/nonexistent/g++-99")
    with pytest.raises(NativeUnavailableError, match=r"host compiler .*g\+\+-99"):
        cuda_toolkit.find()


@pytest.fixture
def fresh_state(cuda_99, monkeypatch, tmp_path):
    """A process that has met no CUDA tensor yet, and sees one sm_90 GPU."""
    monkeypatch.setenv("MYLIB_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(gpu_targets, "visible_gpus", lambda: [90])
    for name in ("loaded", "trusted", "failed"):
        kept = {key: value for key, value in getattr(loader.state, name).items() if "cpu" in key}
        monkeypatch.setattr(loader.state, name, kept)
    monkeypatch.setattr(loader.state, "warned", set())


@pytest.mark.parametrize(
    "listed", ["native", "7.0 7.5 8.0 9.0+PTX", "7.5 8.0 10.0 12.0+PTX", "all"]
)
def test_a_first_use_builds_for_the_visible_gpus_alone(fresh_state, monkeypatch, listed):
    asked = []
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    refusal = NativeUnavailableError("reached the compiler")
    monkeypatch.setattr(builder, "build", lambda recipes: asked.extend(recipes) or [refusal])
    with pytest.raises(NativeUnavailableError, match="reached the compiler"):
        load("pruning", torch.device("cuda"))
    assert [gpu_targets.label(each.targets) for each in asked] == ["sm90"]


def test_rocm_is_not_told_to_install_cuda(fresh_state, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    with pytest.warns(RuntimeWarning, match="ROCm") as caught, mylib.backend("auto"):
        assert load("pruning", torch.device("cuda")) is None
    assert "CUDA" not in str(caught[0].message)
    assert "ROCm" in mylib.status().cuda.reason


def test_a_first_call_inside_a_capture_warns(fresh_state, monkeypatch, tmp_path):
    loader.state.loaded["correlation", "cuda"] = tmp_path / "entry" / "library.so"
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.warns(RuntimeWarning, match="capturing.*reference"), mylib.backend("auto"):
        assert load("correlation", torch.device("cuda")) is None
    with pytest.raises(NativeUnavailableError, match="Run the model once"):
        load("correlation", torch.device("cuda"))
    assert not [key for key in loader.state.failed if key[0] == "correlation"]


def test_each_kind_of_gpu_is_checked_by_itself(fresh_state, monkeypatch, tmp_path):
    kinds = {"cuda:0": (7, 5), "cuda:1": (12, 0), "cuda:2": (7, 5)}
    monkeypatch.setattr(gpu_targets, "visible_gpus", lambda: [75, 120])
    monkeypatch.setattr(torch.cuda, "get_device_capability", kinds.get)
    loader.state.loaded["pruning", "cuda"] = tmp_path / "entry" / "library.so"

    def refuse(*_):
        raise NativeUnavailableError("a wrong result")

    assert loader.kernels_for("pruning", "cuda:0", "auto", lambda *_: None)
    with pytest.warns(RuntimeWarning, match="cuda:1.*a wrong result"):
        assert loader.kernels_for("pruning", "cuda:1", "auto", refuse) is None
    assert loader.kernels_for("pruning", "cuda:2", "auto", refuse)
    assert [path.name for path in tmp_path.glob("entry.*")] == ["entry.checked75"]
    assert mylib.status().cuda.backend == "mixed"


def test_without_a_toolkit_there_is_one_warning(fresh_state):
    with warnings.catch_warnings(record=True) as caught, mylib.backend("auto"):
        warnings.simplefilter("always")
        for family in recipe.families() * 2:
            assert load(family, torch.device("cuda")) is None
    assert len(caught) == 1
    assert "pip install" in str(caught[0].message)
    assert (mylib.status().cpu.backend, mylib.status().cuda.backend) == ("native", "reference")
    with pytest.raises(NativeUnavailableError, match="pip install"):
        load("correlation", torch.device("cuda"))


@pytest.mark.parametrize("error", [0, 1])
def test_a_new_library_is_trusted_only_after_its_check(fresh_state, monkeypatch, tmp_path, error):
    loader.state.loaded["correlation", "cuda"] = tmp_path / "entry" / "library.so"
    operator = OPERATORS["spatial_correlation"]
    native, checks = operator.native, []
    monkeypatch.setattr(selfcheck, "CHECKED", {operator.name: operator})
    monkeypatch.setattr(operator, "native", lambda *args: native(*args) + error)

    def verify(family, kernels):
        checks.append(family)
        selfcheck.require_agreement(family, simulator.kernels(family), torch.device("cpu"))

    if error:
        with pytest.warns(RuntimeWarning, match="failed their check.*spatial_correlation"):
            assert loader.kernels_for("correlation", "cuda", "auto", verify) is None
        assert not list(tmp_path.glob("entry.*"))
        return
    for _ in range(2):
        assert loader.kernels_for("correlation", "cuda", "native", verify)
        del loader.state.trusted["correlation", "cuda"]
    assert checks == ["correlation"]


FAKE_DRIVER = """
#include <stdlib.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceComputeCapability(int* major, int* minor, int device) {
  *major = atoi(getenv("FAKE_GPU")) / 10, *minor = atoi(getenv("FAKE_GPU")) % 10;
  return 0;
}
"""


@pytest.fixture
def with_gpu(install, toolkit):
    """The tiny install with a CUDA kernel, and a driver that only tells FAKE_GPU's capability."""
    (install.source.parent / "kernel.cu").write_text("__global__ void kernel() {}\n")
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", install.tools / "libcuda.so.1"]
    subprocess.run(build, input=FAKE_DRIVER, text=True, check=True)
    install.environment |= {"LD_LIBRARY_PATH": install.tools, "CUDA_HOME": toolkit.root}
    return install


def cuda_entries(installed):
    return [entry.name.split("-")[-1] for entry in installed.entries() if "-cuda-" in entry.name]


def test_a_cold_import_builds_for_the_gpu_that_it_sees(with_gpu):
    no_cuda = "import mylib, torch; assert not torch.cuda.is_initialized()\n"
    report = with_gpu.probe(no_cuda, FAKE_GPU=86, TORCH_CUDA_ARCH_LIST="7.5 8.0 9.0 12.0")
    assert "built: tiny for cuda" in report.stderr
    assert (
        done := with_gpu.command("build", FAKE_GPU=90, TORCH_CUDA_ARCH_LIST="3.0 9.0")
    ).code == 0
    assert "not for sm30" in done.stderr
    assert cuda_entries(with_gpu) == ["sm86", "sm90"]


def test_a_build_for_several_gpus_serves_each(with_gpu):
    assert with_gpu.command("build", "--cuda-arch", "8.0;9.0", FAKE_GPU=0).code == 0
    first_use = """
from mylib._build import loader
assert loader.kernels_for("tiny", "cuda", "native", lambda *_: None)
"""
    assert with_gpu.probe(first_use, FAKE_GPU=86, MYLIB_NO_BUILD=1).stderr == ""


def test_nvcc_ccbin_is_honoured(with_gpu):
    log = with_gpu.tools / "calls"
    chosen = with_gpu.write_tool("g++-own", f'#!/bin/sh\necho "$@" >> {log}\nexec g++ "$@"\n')
    with_gpu.probe(FAKE_GPU=90, NVCC_CCBIN=chosen)
    assert cuda_entries(with_gpu) == ["sm90"]
    assert "kernel.cu" in log.read_text()


def test_a_compiler_without_cpp20_builds(with_gpu):
    script = '#!/bin/sh\ncase "$*" in *-std=c++2*) exit 1 ;; esac\nexec g++ "$@"\n'
    report = with_gpu.probe(FAKE_GPU=90, CXX=with_gpu.write_tool("g++-9", script))
    assert (report.answer, cuda_entries(with_gpu)) == (1, ["sm90"])


def test_a_cuda_failure_leaves_the_cpu_kernels(with_gpu):
    (with_gpu.source.parent / "kernel.cu").write_text("no such thing\n")
    report = with_gpu.probe(FAKE_GPU=90, MYLIB_BACKEND="native")
    assert (report.answer, cuda_entries(with_gpu)) == (1, [])


def test_the_toolkit_from_pip_builds(with_gpu):
    spec = importlib.util.find_spec("nvidia")
    folders = spec.submodule_search_locations if spec else []
    found = [nvcc for folder in folders for nvcc in Path(folder).glob("cu*/bin/nvcc")]
    if not found:
        unavailable("the `cuda` extra is not installed")
    # Hide every system toolkit, as on a machine that has only a driver.
    only_pip = f"""
import shutil, sys
which = shutil.which
shutil.which = lambda name, *a, **k: None if name == "nvcc" else which(name, *a, **k)
import mylib
from mylib._build import cuda_toolkit
assert cuda_toolkit.find().nvcc.samefile({str(found[0])!r})
"""
    with_gpu.probe(only_pip, FAKE_GPU=90, CUDA_HOME=None)
    assert cuda_entries(with_gpu) == ["sm90"]


@pytest.mark.slow
@pytest.mark.end_to_end
def test_the_real_libraries_build_and_link(toolkit):
    # Each architecture takes as long again, so only CI builds three. It compiles 8.0 elsewhere.
    targets = "7.5;9.0;12.0" if os.environ.get("MYLIB_TEST_REQUIRE_TOOLS") else "9.0"
    command = [sys.executable, "-m", "mylib", "build", "--cuda-arch", targets]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    built = [line.split(": ")[1] for line in done.stdout.splitlines() if "for cuda" in line]
    assert len(built) == len(recipe.families())
    assert all(
        Path(library).parent.name.endswith(gpu_targets.label(gpu_targets.parse(targets)))
        for library in built
    )
    load = f"""
import torch
for library in {built!r}:
    torch.ops.load_library(library)
assert torch._C._dispatch_has_kernel_for_dispatch_key("mylib_cuda::products", "CUDA")
"""
    subprocess.run([sys.executable, "-c", load], check=True)
