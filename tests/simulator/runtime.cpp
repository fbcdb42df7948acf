// Runs a kernel one block at a time, with a fibre for each CUDA thread.
//
// A fibre runs until it waits, and a warp runs ahead until the block's next barrier, so a missing
// barrier shows in at least one order of threads. Kernels are compiled with -fsanitize=thread but
// linked with the hooks at the end of this file, which therefore see every load and store.
#undef _FORTIFY_SOURCE  // It forbids jumping between stacks.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

constexpr size_t kSharedLimit = 48 << 10, kSharedMargin = 1 << 20;

dim3 threadIdx, blockIdx, blockDim, gridDim;
alignas(32) unsigned char mylib_shared_memory[kSharedLimit + kSharedMargin];

// The linker's names for the two ends of this library, which holds the kernels' constants.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

namespace simulator {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 << 10;
// Bytes of 0xff are NaN in every floating-point type.
constexpr uint64_t kPoison = ~uint64_t{0};

// kNever only records launches, on a device as wide as an H100.
enum Order { kAscending, kDescending, kShuffled, kNever };
enum class State { kReady, kAtWarp, kAtBlock, kDone };

struct Fibre {
  jmp_buf context;
  char* stack = nullptr;
  bool started = false;
  State state;
  unsigned mask;
  uint64_t offer, received[kWarp];
  int products;  // Of tiles, in this block.
};

struct Region {
  const char* begin;
  size_t bytes;
  bool writable;

  bool holds(const void* at, size_t size) const {
    const size_t offset = static_cast<const char*>(at) - begin;
    return offset <= bytes && size <= bytes - offset;
  }
};

Fibre fibres[kMaxThreads];
Fibre* running = nullptr;
jmp_buf scheduler;
void (*thread_body)(void*);
void* thread_data;
Order order = kAscending;
std::mt19937 generator;
std::vector<Region> tensors;
size_t shared_bytes;
char fault[256];
// Since the last reset: the kernel's address in the library's file, and its blocks.
std::vector<std::array<int64_t, 2>> launches;

void yield(State state) {
  running->state = state;
  if (!_setjmp(running->context)) _longjmp(scheduler, 1);
}

[[noreturn]] void fail(const char* what) {
  snprintf(fault, sizeof(fault), "%s in thread %d of block %u", what, int(running - fibres),
           blockIdx.x);
  _longjmp(scheduler, 1);
}

void fibre_main() {
  for (;;) {
    thread_body(thread_data);
    yield(State::kDone);
  }
}

void resume(int thread) {
  running = &fibres[thread];
  threadIdx =
      dim3(thread % blockDim.x, thread / blockDim.x % blockDim.y, thread / blockDim.x / blockDim.y);
  if (!_setjmp(scheduler)) {
    if (running->started) _longjmp(running->context, 1);
    running->started = true;
    if (!running->stack) running->stack = new char[kStackBytes];
    ucontext_t start;
    getcontext(&start);
    start.uc_stack = {running->stack, 0, kStackBytes};
    makecontext(&start, fibre_main, 0);
    setcontext(&start);
  }
  running = nullptr;
}

std::vector<int> ordered(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == kDescending) std::reverse(numbers.begin(), numbers.end());
  if (order == kShuffled) std::shuffle(numbers.begin(), numbers.end(), generator);
  return numbers;
}

// Completes one exchange whose lanes have all arrived or exited.
bool release_lanes(Fibre* warp, int lanes) {
  for (Fibre* waiter = warp; waiter < warp + lanes; ++waiter) {
    if (waiter->state != State::kAtWarp) continue;
    const unsigned mask = waiter->mask;
    uint64_t offers[kWarp];
    bool complete = true;
    for (int lane = 0; lane < kWarp; ++lane) {
      const bool named = lane < lanes && mask >> lane & 1 && warp[lane].state != State::kDone;
      complete &= !named || (warp[lane].state == State::kAtWarp && warp[lane].mask == mask);
      offers[lane] = named ? warp[lane].offer : kPoison;
    }
    if (!complete) continue;
    for (int lane = 0; lane < lanes; ++lane) {
      if (!(mask >> lane & 1) || warp[lane].state == State::kDone) continue;
      memcpy(warp[lane].received, offers, sizeof(offers));
      warp[lane].state = State::kReady;
    }
    return true;
  }
  return false;
}

bool any_in(State state, int threads) {
  return std::any_of(fibres, fibres + threads, [=](const Fibre& f) { return f.state == state; });
}

void run_block(int threads) {
  memset(mylib_shared_memory, 0xff, shared_bytes);
  do {
    for (Fibre* fibre = fibres; fibre < fibres + threads; ++fibre) {
      if (fibre->state == State::kAtBlock) fibre->state = State::kReady;
    }
    for (int warp : ordered((threads + kWarp - 1) / kWarp)) {
      const int first = warp * kWarp, lanes = std::min(kWarp, threads - first);
      const std::vector<int> lane_order = ordered(lanes);
      do {
        for (int lane : lane_order) {
          if (fibres[first + lane].state == State::kReady) resume(first + lane);
          if (*fault) return;
        }
      } while (release_lanes(fibres + first, lanes));
    }
    if (any_in(State::kAtWarp, threads)) {
      snprintf(fault, sizeof(fault), "deadlock: some lanes never reach a warp operation");
    }
  } while (!*fault && any_in(State::kAtBlock, threads));
}

const char* broken_limit(const cudaLaunchConfig_t& config) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  const uint64_t threads = uint64_t{block.x} * block.y * block.z;
  if (threads == 0 || threads > kMaxThreads || block.z > 64) return "invalid block size";
  if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y > 65535 || grid.z > 65535) {
    return "invalid grid size";
  }
  return config.dynamicSmemBytes > kSharedLimit ? "too much shared memory" : nullptr;
}

bool in_tensor(const void* at, size_t size, bool write) {
  return std::any_of(tensors.begin(), tensors.end(), [=](const Region& tensor) {
    return tensor.holds(at, size) && (tensor.writable || !write);
  });
}

void check_access(const void* at, size_t size, size_t alignment, bool write) {
  if (!running || Region{running->stack, kStackBytes}.holds(at, size)) return;
  const char* shared = reinterpret_cast<char*>(mylib_shared_memory);
  if (Region{shared, sizeof(mylib_shared_memory)}.holds(at, 1)) {
    if (!Region{shared, shared_bytes}.holds(at, size)) fail("out-of-bounds shared memory access");
  } else if (!in_tensor(at, size, write)) {
    if (!write && Region{__ehdr_start, size_t(_end - __ehdr_start)}.holds(at, size)) return;
    fail(write ? "out-of-bounds write" : "out-of-bounds read");
  }
  if (reinterpret_cast<uintptr_t>(at) % alignment) fail("misaligned access");
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, void* kernel, void (*thread)(void*),
                   void* data) {
  *fault = 0;
  if (const char* limit = broken_limit(config)) {
    snprintf(fault, sizeof(fault), "%s", limit);
    return cudaErrorInvalidConfiguration;
  }
  launches.push_back({static_cast<char*>(kernel) - __ehdr_start, config.gridDim.x});
  if (order == kNever) return cudaSuccess;
  gridDim = config.gridDim, blockDim = config.blockDim, shared_bytes = config.dynamicSmemBytes;
  thread_body = thread, thread_data = data;
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  for (int block : ordered(gridDim.x * gridDim.y * gridDim.z)) {
    blockIdx =
        dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
    for (int n = 0; n < threads; ++n) fibres[n].state = State::kReady, fibres[n].products = 0;
    run_block(threads);
    if (*fault) {
      for (Fibre& fibre : fibres) fibre.started = false;
      return cudaErrorLaunchFailure;
    }
  }
  return cudaSuccess;
}

void block_barrier() { yield(State::kAtBlock); }

int lane() { return (running - fibres) % kWarp; }

const uint64_t* warp_exchange(unsigned mask, uint64_t offer) {
  if (!(mask >> lane() & 1)) fail("a warp operation whose mask lacks its caller");
  running->mask = mask, running->offer = offer;
  yield(State::kAtWarp);
  return running->received;
}

int architecture = 90;

namespace {

void require_uniform(uint64_t value) {
  const uint64_t* offers = warp_exchange(~0u, value);
  if (std::count(offers, offers + kWarp, value) != kWarp) fail("lanes disagree about a tile");
}

}  // namespace

void check_tile(const void* tile, size_t pitch_bytes) {
  const uint64_t address = reinterpret_cast<uintptr_t>(tile);
  if (address % 32 || pitch_bytes % 16) fail("misaligned tile");
  require_uniform(address ^ pitch_bytes << 48);
}

void multiply_tiles(const float* a, const float* b, float* sums, int depth) {
  // Two sets in turn, since a lane may start the next product before the others end this one.
  static float operands[kMaxThreads / kWarp][2][2][16 * 16];
  auto& [left, right] = operands[(running - fibres) / kWarp][running->products++ % 2];
  for (int own = 0; own < depth / 2; ++own) {
    const int at = tile_element(lane(), own, depth / 2);
    left[at] = a[own], right[at] = b[own];
  }
  require_uniform(running->products);
  for (int own = 0; own < 8; ++own) {
    const int at = tile_element(lane(), own, 8);
    for (int k = 0; k < depth; ++k)
      sums[own] += left[at / 16 * depth + k] * right[k * 16 + at % 16];
  }
}

}  // namespace simulator

using namespace simulator;

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return fault; }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

// One multiprocessor keeps grids small, so that small tests exercise the loops over tasks.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = order == kNever ? 132 : 1;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  if (bytes > 0 && !in_tensor(to, bytes, true)) {
    snprintf(fault, sizeof(fault), "out-of-bounds memset");
    return cudaErrorLaunchFailure;
  }
  memset(to, value, bytes);
  return cudaSuccess;
}

#define EXPORT extern "C" __attribute__((visibility("default")))

// Python calls these before each kernel.
EXPORT void simulator_reset(int thread_order) {
  order = static_cast<Order>(thread_order);
  generator.seed(0);
  tensors.clear();
  launches.clear();
}

EXPORT void simulator_set_architecture(int number) { architecture = number; }

EXPORT void simulator_allow(const char* begin, size_t bytes, bool writable) {
  tensors.push_back({begin, bytes, writable});
}

EXPORT bool simulator_launch(size_t number, int64_t* record) {
  if (number < launches.size()) std::copy_n(launches[number].data(), 2, record);
  return number < launches.size();
}

#define HOOKS(size)                                                                \
  void __tsan_read##size(void* at) { check_access(at, size, size, false); }        \
  void __tsan_write##size(void* at) { check_access(at, size, size, true); }        \
  void __tsan_unaligned_read##size(void* at) { check_access(at, size, 1, false); } \
  void __tsan_unaligned_write##size(void* at) { check_access(at, size, 1, true); }

extern "C" {
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void* at, size_t size) { check_access(at, size, 1, false); }
void __tsan_write_range(void* at, size_t size) { check_access(at, size, 1, true); }
void __tsan_init() {}
void __tsan_vptr_update(void*, void*) {}
}
