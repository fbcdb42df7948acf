// Shares a recurrence between threads. Each thread keeps the same hidden units for the whole
// sequence, so its weights stay in its own cache, and threads meet once a step. Threads that a
// small layer cannot feed that way take other samples instead, and never meet.
#pragma once

#include <sched.h>

#include <vector>

#include "common/isa_spin.h"
#include "common/parallel.h"

namespace mylib::lstm {

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
  Range below(int64_t limit) const { return {begin, bounded(limit, begin, end)}; }
};

// Hands out cache-line-aligned pieces of one block. With no block, it only adds up their sizes.
struct Arena {
  uintptr_t next;

  template <class T>
  T* take(int64_t count) {
    T* const piece = reinterpret_cast<T*>(next);
    next += round_up(count * sizeof(T), 64);
    return piece;
  }
};

// A share's place: one of `parts` of the columns, for one of `groups` of the samples.
struct Seat {
  int64_t part, parts, group, groups;

  Range columns(int64_t count) const { return {count * part / parts, count * (part + 1) / parts}; }
  Range samples(int64_t count) const {
    return {count * group / groups, count * (group + 1) / groups};
  }
};

// The first seat of a team for `steps` steps of about `cycles` each.
inline Seat plan_team(int64_t steps, int64_t batch, int64_t panels, double cycles) {
  // The least work that repays waking a thread, and meeting it at every step.
  constexpr double kCyclesPerThread = 20e3, kCyclesPerMeeting = 3e3;
  // Fewer samples than this leave a product waiting for its weights.
  constexpr int64_t kSamplesPerGroup = 4;
  const auto at_most = [](double wanted, int64_t limit) {
    return wanted < limit ? most(1, static_cast<int64_t>(wanted)) : limit;
  };
  const int64_t threads = at_most(steps * cycles / kCyclesPerThread, thread_count());
  Seat best{0, 1, 0, 1};
  for (int64_t parts = at_most(cycles / kCyclesPerMeeting, least(threads, panels)); parts > 0;
       --parts) {
    const int64_t groups = bounded(batch / kSamplesPerGroup, 1, threads / parts);
    const bool feeds = parts == 1 || cycles >= kCyclesPerMeeting * parts * groups;
    if (feeds && parts * groups > best.parts * best.groups) best = {0, parts, 0, groups};
  }
  return best;
}

// How many phases of one share have been started and finished, on cache lines of their own.
struct Progress {
  alignas(64) int64_t started = 0;
  alignas(64) int64_t finished = 0;
};

// Runs phase `phase` of a share unless another thread has started it.
template <class Share>
bool try_phase(Share& share, Progress& progress, int64_t phase) {
  int64_t expected = phase;
  if (__atomic_load_n(&progress.started, __ATOMIC_RELAXED) != phase ||
      !__atomic_compare_exchange_n(&progress.started, &expected, phase + 1, false, __ATOMIC_RELAXED,
                                   __ATOMIC_RELAXED)) {
    return false;
  }
  share.run(phase);
  __atomic_store_n(&progress.finished, phase + 1, __ATOMIC_RELEASE);
  return true;
}

// No phase starts before all shares have finished the one before. A thread pool does not promise
// that its threads run at once, so a share that is kept waiting is run by whoever waits for it.
template <class Share>
void run_in_lockstep(Share* shares, Progress* progress, int64_t parts, int64_t own,
                     int64_t phases) {
  constexpr int64_t kSpinsBeforeHelping = 256, kSpinsBeforeYielding = 4096;
  bool helped = false;
  for (int64_t phase = 0; phase < phases; ++phase) {
    try_phase(shares[own], progress[own], phase);
    const int64_t patience = helped ? 0 : kSpinsBeforeHelping;
    helped = false;
    for (int64_t offset = 0; offset < parts; ++offset) {
      const int64_t other = (own + offset) % parts;
      for (int64_t spins = 0; __atomic_load_n(&progress[other].finished, __ATOMIC_ACQUIRE) <= phase;
           ++spins) {
        if (spins == patience) helped |= try_phase(shares[other], progress[other], phase);
        spins < kSpinsBeforeYielding ? isa::spin() : static_cast<void>(sched_yield());
      }
    }
  }
}

// Makes a `Share(seat, arena, arguments...)` for each seat, and calls `run(phase)` on all of them.
template <class Share, class... Arguments>
void run_team(Seat plan, int64_t phases, const Arguments&... arguments) {
  const int64_t count = plan.parts * plan.groups;
  std::vector<Share> shares;
  shares.reserve(count);
  const auto seat_all = [&](Arena arena) {
    shares.clear();
    for (int64_t n = 0; n < count; ++n) {
      shares.emplace_back(Seat{n % plan.parts, plan.parts, n / plan.parts, plan.groups}, arena,
                          arguments...);
    }
    return arena.next;
  };
  // One block, because malloc keeps that for the next call but returns several to the system.
  const Scratch<char> block(seat_all({0}));
  seat_all({reinterpret_cast<uintptr_t>(block.part())});
  std::vector<Progress> progress(count);
  parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const int64_t own = n % plan.parts;
      run_in_lockstep(&shares[n - own], &progress[n - own], plan.parts, own, phases);
    }
  });
}

}  // namespace mylib::lstm
