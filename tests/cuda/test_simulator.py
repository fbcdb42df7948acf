"""The simulator catches the faults that it exists for."""

import re

import pytest
import torch

from mylib._build import recipe
from mylib.correlation.sampler import geometry, native
from tests import simulator

pytestmark = pytest.mark.slow

KERNELS = r"""
#include "common/tensor_cores.cuh"
using namespace mylib;

enum Fault { kNone, kNoBarrier, kReadPastEnd, kWritePastEnd, kWriteInput, kSharedPastEnd,
             kMisaligned, kUnwrittenShared, kMissedShuffle, kMisalignedTile, kDividedTile,
             kTilePastEnd };

// Reverses 64 numbers through shared memory, and adds each warp's sum.
__global__ void reverse(const float* in, float* out, int fault) {
  float* shared = shared_memory<float>();
  const int thread = threadIdx.x;
  if (fault != kUnwrittenShared) shared[thread] = in[thread + (fault == kReadPastEnd)];
  if (fault != kNoBarrier) __syncthreads();
  float value = shared[63 - thread + (fault == kSharedPastEnd)];
  if (fault == kWriteInput) const_cast<float*>(in)[thread] = 0;
  if (fault == kMisaligned) {
    float four[4];
    load_packets<4>(four, in + 1);
    value += four[0] + four[1] + four[2] + four[3];
  }
  if (fault == kMissedShuffle && thread == 5) __syncthreads();
  if (fault >= kMisalignedTile) {
    const int start = fault == kMisalignedTile ? 4 : fault == kDividedTile ? thread % 2 * 8 : 0;
    using Cores = TensorCores<float>;
    Cores::load<Cores::Rows>(shared + start, fault == kTilePastEnd ? 8 : 0);
  }
  out[thread + (fault == kWritePastEnd)] = value + warp_sum(value);
}

void run(const float* in, float* out, int fault, int threads, int shared, int rows) {
  cudaLaunchConfig_t config = {dim3(1, rows), dim3(threads), size_t(shared), nullptr};
  check_cuda(cudaLaunchKernelEx(&config, reverse, in, out, fault));
}
"""

BINDING = r"""
#include "common/bind.h"
void run(const float*, float*, int, int, int, int);
void bound(mylib::Tensor in, mylib::Tensor out, std::vector<int64_t> n) {
  run((float*)in.data_ptr(), (float*)out.data_ptr(), n[0], n[1], n[2], n[3]);
}
MYLIB_KERNELS(list) {
  list.add(TORCH_BOX(&bound), "reverse(Tensor x, Tensor(a!) y, int[] n) -> ()");
}
"""

FAULTS = re.search(r"enum Fault {(.*?)}", KERNELS, re.DOTALL)[1].replace(",", " ").split()


@pytest.fixture(scope="module")
def reverse():
    files = {
        name: text for name, text in simulator.sources("correlation").items() if "common" in name
    }
    files |= {"kernels.cu": KERNELS.encode(), "bind.cpp": BINDING.encode()}
    kernels = simulator.SimulatedKernels(files, "mylib_simulated_faults")

    def run(fault="kNone", threads=64, shared=256, rows=1):
        # Slices, so that memory past their ends exists and only the simulator can object.
        source, result = torch.arange(80.0)[:64], torch.zeros(80)[:64]
        kernels.reverse(source, result, [FAULTS.index(fault), threads, shared, rows])
        return result

    return run


def test_a_sound_kernel_runs(reverse):
    values = torch.arange(64.0).flip(0).view(2, 32)
    assert torch.equal(reverse(), (values + values.sum(1, keepdim=True)).flatten())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("kReadPastEnd", "out-of-bounds read in thread 63"),
        ("kWritePastEnd", "out-of-bounds write in thread 63"),
        ("kWriteInput", "out-of-bounds write"),
        ("kSharedPastEnd", "out-of-bounds shared memory access in thread 0"),
        ("kMisaligned", "misaligned"),
        ("kMissedShuffle", "deadlock"),
        ("kMisalignedTile", "misaligned tile"),
        ("kDividedTile", "lanes disagree"),
        ("kTilePastEnd", "out-of-bounds shared memory access"),
    ],
)
def test_a_faulty_kernel_is_stopped(reverse, fault, message):
    with pytest.raises(RuntimeError, match=message):
        reverse(fault)
    assert reverse().isfinite().all()


def test_unwritten_shared_memory_is_poison(reverse):
    assert reverse("kUnwrittenShared").isnan().all()


def test_a_missing_barrier_is_a_race(reverse):
    with pytest.raises(simulator.RaceError):
        reverse("kNoBarrier")


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ({"threads": 1025}, "invalid block size"),
        ({"rows": 65536}, "invalid grid size"),
        ({"rows": 0}, "invalid grid size"),
        ({"shared": (48 << 10) + 1}, "too much shared memory"),
    ],
)
def test_an_oversized_launch_is_refused(reverse, launch, message):
    with pytest.raises(RuntimeError, match=message):
        reverse(**launch)


def test_a_barrier_removed_from_a_shipped_kernel_is_caught():
    files, name = simulator.sources("correlation"), "correlation/sampler/products_forward.cu"
    files[name] = files[name].replace(b"__syncthreads();", b"", 1)
    kernels = simulator.SimulatedKernels(files, "mylib_simulated_no_barrier")
    with pytest.raises(simulator.RaceError):
        native.sample(kernels, *torch.randn(2, 1, 9, 8, 32), *geometry.as_pairs(1, 9, 1, 0, 1, 1))


def test_shipped_kernels_use_nothing_that_the_simulator_would_miss():
    sources = list(recipe.SOURCE_ROOT.rglob("*.cu*"))
    assert sources
    for path in sources:
        assert not re.search(r"(?<!extern )__shared__", path.read_text()), path
        # It lists kernels by this ending, to see that the self-check reaches them all.
        names = re.findall(
            r"__global__ void(?: __launch_bounds__\(.*?\))?\s+(\w+)", path.read_text()
        )
        assert all(name.endswith("kernel") for name in names), path
