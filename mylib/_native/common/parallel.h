// Threads and scratch memory for CPU kernels. Nothing may throw inside a parallel body, so
// validate and allocate before it.
#pragma once

#include <cstdlib>
#include <new>

#include "common/base.h"

namespace mylib {

// bind.h defines these two on torch's thread pool.
int thread_count();
void run_in_threads(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                    void* data);

// Calls `body(begin, end)` on even shares of [0, count). Work of at most `grain` is not shared.
template <class Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
  if (count <= 0) return;
  if (count <= grain) return body(int64_t{0}, count);
  run_in_threads(
      count, grain,
      [](int64_t begin, int64_t end, void* data) { (*static_cast<Body*>(data))(begin, end); },
      &body);
}

// Calls `body(task, worker)` for each task, handing tasks out as workers fall free.
template <class Body>
void parallel_tasks(int64_t tasks, int workers, Body body) {
  int64_t next = 0;
  parallel_for(least(workers, tasks), 1, [&](int64_t worker, int64_t) {
    for (int64_t task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) {
      body(task, static_cast<int>(worker));
    }
  });
}

// Into how many parts, up to `limit`, to cut each of `tasks`, where every cut repeats some work:
// the fewest that keep all workers about equally busy.
inline int64_t parts_to_balance(int64_t tasks, int workers, int64_t limit) {
  int64_t parts = 1;
  while (parts < limit && tasks * parts * 10 < round_up(tasks * parts, workers) * 9) ++parts;
  return parts;
}

// Uninitialised memory in `parts` equal parts, each on cache lines of its own.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count, int64_t parts = 1)
      : part_bytes_(round_up(count * sizeof(T), kLine)),
        // Aligned by hand: glibc reuses plain blocks, but fragments its heap with aligned ones.
        block_(std::malloc(part_bytes_ * parts + kLine)) {
    if (block_ == nullptr) throw std::bad_alloc();
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { std::free(block_); }

  T* part(int64_t index = 0) const {
    const int64_t padding = -reinterpret_cast<uintptr_t>(block_) % kLine;
    return reinterpret_cast<T*>(static_cast<char*>(block_) + padding + index * part_bytes_);
  }

 private:
  static constexpr int64_t kLine = 64;
  int64_t part_bytes_;
  void* block_;
};

}  // namespace mylib
