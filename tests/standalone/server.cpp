// Runs the kernel calls that arrive on standard input, and answers on standard output. Everything
// on the wire is a 64-bit number or a counted run of bytes; __init__.py is the other end.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <thread>

#include "torch/csrc/stable/c/shim.h"

namespace {

enum Kind { kNumber, kList, kTensor, kPresent, kTensors };

int64_t threads = 1;

std::map<std::string, BoxedKernel>& kernels() {
  static std::map<std::string, BoxedKernel> by_name;
  return by_name;
}

void read_bytes(void* to, size_t bytes) {
  if (bytes > 0 && fread(to, bytes, 1, stdin) != 1) exit(0);
}

int64_t read_number() {
  int64_t number;
  read_bytes(&number, sizeof(number));
  return number;
}

std::vector<int64_t> read_list() {
  std::vector<int64_t> list(read_number());
  read_bytes(list.data(), list.size() * sizeof(int64_t));
  return list;
}

void write_bytes(const void* from, int64_t bytes) {
  fwrite(&bytes, sizeof(bytes), 1, stdout);
  if (from && bytes > 0) fwrite(from, bytes, 1, stdout);
}

struct Memory {
  char *block, *data;
  int64_t bytes;
};

StableIValue read_argument(std::vector<Memory>& memories) {
  switch (read_number()) {
    case kNumber:
      return read_number();
    case kList:
      return reinterpret_cast<uintptr_t>(new std::vector<int64_t>(read_list()));
    case kPresent:
      return reinterpret_cast<uintptr_t>(new StableIValue(read_argument(memories)));
    case kTensors: {
      auto* list = new std::vector<int64_t>(read_number());
      for (int64_t& item : *list) item = read_argument(memories);
      return reinterpret_cast<uintptr_t>(list);
    }
  }
  auto* tensor = new StandaloneTensor{static_cast<int32_t>(read_number()), read_number() != 0,
                                      read_list(), read_list(), nullptr};
  // Aligned as the original was, and ending where its block ends, so that a sanitizer sees
  // overruns.
  const int64_t misalignment = read_number(), bytes = read_number();
  void* block = nullptr;
  if (posix_memalign(&block, 64, misalignment + bytes)) abort();
  memories.push_back({static_cast<char*>(block), static_cast<char*>(block) + misalignment, bytes});
  read_bytes(tensor->data = memories.back().data, bytes);
  return reinterpret_cast<uintptr_t>(tensor);
}

// The float32 tensors that a kernel has allocated and returns.
void write_tensors(StableListHandle list) {
  for (int64_t item : *list) {
    auto* tensor = reinterpret_cast<StandaloneTensor*>(item);
    int64_t count;
    aoti_torch_get_numel(tensor, &count);
    write_bytes(tensor->sizes.data(), tensor->sizes.size() * sizeof(int64_t));
    write_bytes(tensor->strides.data(), tensor->strides.size() * sizeof(int64_t));
    write_bytes(tensor->data, count * sizeof(float));
    delete tensor;
  }
  write_bytes(nullptr, 0);
  delete list;
}

std::vector<std::vector<float>> allocated;

}  // namespace

int aoti_torch_empty_strided(int64_t axes, const int64_t* sizes, const int64_t* strides,
                             int32_t dtype, int32_t, int32_t, AtenTensorHandle* to) {
  *to =
      new StandaloneTensor{dtype, true, {sizes, sizes + axes}, {strides, strides + axes}, nullptr};
  int64_t count;
  aoti_torch_get_numel(*to, &count);
  return answer(&(*to)->data, allocated.emplace_back(count, NAN).data());
}

int torch_library_impl(TorchLibraryHandle, const char* name, BoxedKernel kernel, uint64_t) {
  return answer(&kernels()[name], kernel);
}

int torch_get_num_threads(uint32_t* count) { return answer(count, threads); }

int torch_parallel_for(int64_t begin, int64_t end, int64_t grain,
                       void (*body)(int64_t, int64_t, void*), void* data) {
  const int64_t count = std::clamp<int64_t>((end - begin + grain - 1) / grain, 1, threads);
  const int64_t share = (end - begin + count - 1) / count;
  std::vector<std::thread> workers;
  for (int64_t at = begin; at < end; at += share) {
    workers.emplace_back(body, at, std::min(end, at + share), data);
  }
  for (std::thread& worker : workers) worker.join();
  return AOTI_TORCH_SUCCESS;
}

int main() {
  for (;;) {
    std::string name(read_number(), ' '), error;
    read_bytes(name.data(), name.size());
    threads = read_number();
    std::vector<Memory> memories;
    std::vector<StableIValue> stack(read_number() + 1);
    for (size_t n = 0; n + 1 < stack.size(); ++n) stack[n] = read_argument(memories);
    try {
      kernels().at(name)(stack.data(), 0, 0);
    } catch (const std::invalid_argument& refusal) {
      error = refusal.what();
    }
    write_bytes(error.data(), error.size());
    write_bytes(stack.data(), sizeof(StableIValue));
    for (const Memory& memory : memories) {
      write_bytes(memory.data, memory.bytes);
      free(memory.block);
    }
    if (error.empty() && !allocated.empty()) {
      write_tensors(reinterpret_cast<StableListHandle>(stack[0]));
    }
    allocated.clear();
    fflush(stdout);
  }
}
