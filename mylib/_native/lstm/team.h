// Shares a recurrence between threads. Each thread keeps the same hidden units for the whole
// sequence, so its weights stay in its own cache, and threads meet once a step. Threads that a
// small layer cannot feed that way take other samples instead, and never meet.
#pragma once

#include <sched.h>

#include <optional>

#include "common/isa/spin.h"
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

// A shard's place: one of `parts` of the columns, for one of `groups` of the samples.
struct Seat {
  int64_t part, parts, group, groups;

  Range columns(int64_t count) const { return {count * part / parts, count * (part + 1) / parts}; }
  Range samples(int64_t count) const {
    return {count * group / groups, count * (group + 1) / groups};
  }
};

struct Workload {
  int64_t steps, batch, panels;
  double cycles;  // Of one step, roughly.
  int64_t weight_bytes;
};

// The first seat of the largest team that the work repays.
inline Seat plan_team(const Workload& work) {
  // The least work that repays waking a thread, and meeting it at every step.
  constexpr double kCyclesPerThread = 20e3, kCyclesPerMeeting = 2.5e3;
  // Fewer samples than this leave a product waiting for its weights, unless those are near.
  const int64_t samples_per_group = work.weight_bytes <= (256 << 10) ? 1 : 4;
  const auto capped = [](double wanted, int64_t limit) {
    return wanted < limit ? most(1, static_cast<int64_t>(wanted)) : limit;
  };
  const int64_t threads = capped(work.steps * work.cycles / kCyclesPerThread, thread_count());
  Seat best{0, 1, 0, 1};
  for (int64_t parts = least(threads, work.panels); parts > 0; --parts) {
    const int64_t groups = bounded(work.batch / samples_per_group, 1, threads / parts);
    if (parts > 1 && work.steps > 1 && work.cycles < kCyclesPerMeeting * parts * groups) continue;
    // Between equal teams, groups save meetings, but each packs and reads the same weights.
    const int64_t samples = work.batch / groups;
    const double idle = work.cycles / work.batch * (work.batch % groups != 0) / 2;
    const bool repaid = work.steps * samples >= 100 && (samples >= 4 || idle < kCyclesPerMeeting) &&
                        work.weight_bytes / parts <= bounded(samples, 12, 32) * (64 << 10);
    if (parts * groups + repaid > best.parts * best.groups) best = {0, parts, 0, groups};
  }
  return best;
}

// Processors fetch cache lines in pairs, so what different threads write lies this far apart.
inline constexpr int kApart = 128;

// How many phases of one shard have been started and finished.
struct Progress {
  alignas(kApart) int64_t started = 0;
  alignas(kApart) int64_t finished = 0;
};

// Runs phase `phase` of a shard unless another thread has started it.
template <class Shard>
bool try_phase(Shard& shard, Progress& progress, int64_t phase) {
  int64_t expected = phase;
  if (__atomic_load_n(&progress.started, __ATOMIC_RELAXED) != phase ||
      !__atomic_compare_exchange_n(&progress.started, &expected, phase + 1, false, __ATOMIC_RELAXED,
                                   __ATOMIC_RELAXED)) {
    return false;
  }
  shard.run(phase);
  __atomic_store_n(&progress.finished, phase + 1, __ATOMIC_RELEASE);
  return true;
}

// No phase starts before all shards have finished the one before. A thread pool does not promise
// that its threads run at once, so a shard that is kept waiting is run by whoever waits for it.
template <class Shard>
void run_in_lockstep(Shard* shards, Progress* progress, int64_t parts, int64_t own,
                     int64_t phases) {
  constexpr int64_t kSpinsBeforeHelping = 256, kSpinsBeforeYielding = 4096;
  bool helped = false;
  for (int64_t phase = 0; phase < phases; ++phase) {
    try_phase(shards[own], progress[own], phase);
    const int64_t patience = helped ? 0 : kSpinsBeforeHelping;
    helped = false;
    for (int64_t offset = 0; offset < parts; ++offset) {
      const int64_t other = (own + offset) % parts;
      for (int64_t spins = 0; __atomic_load_n(&progress[other].finished, __ATOMIC_ACQUIRE) <= phase;
           ++spins) {
        if (spins == patience) helped |= try_phase(shards[other], progress[other], phase);
        spins < kSpinsBeforeYielding ? isa::spin() : static_cast<void>(sched_yield());
      }
    }
  }
}

// Makes a `Shard(seat, arena, arguments...)` for each seat, and calls `run(phase)` on all of them.
template <class Shard, class... Arguments>
void run_team(Seat plan, int64_t phases, const Arguments&... arguments) {
  static_assert(std::is_trivially_destructible_v<Shard>);
  const int64_t count = plan.parts * plan.groups;
  const auto seat = [&](int64_t n) {
    return Seat{n % plan.parts, plan.parts, n / plan.parts, plan.groups};
  };
  Arena arena{0};
  arena.take<Shard>(count), arena.take<Progress>(count);
  for (int64_t n = 0; n < count; ++n) Shard(seat(n), arena, arguments...);
  // One block, because malloc keeps that for the next call but returns several to the system.
  // A small frame would still notice it.
  char small[32 << 10];
  std::optional<Scratch<char>> large;
  char* const block =
      arena.next + kApart <= sizeof(small) ? small : large.emplace(arena.next + kApart).part();
  arena.next = (reinterpret_cast<uintptr_t>(block) + kApart - 1) / kApart * kApart;
  Shard* const shards = arena.take<Shard>(count);
  Progress* const progress = arena.take<Progress>(count);
  for (int64_t n = 0; n < count; ++n) {
    new (shards + n) Shard(seat(n), arena, arguments...);
    new (progress + n) Progress;
  }
  parallel_for(count, 1, [&](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      const int64_t own = n % plan.parts;
      run_in_lockstep(shards + n - own, progress + n - own, plan.parts, own, phases);
    }
  });
}

}  // namespace mylib::lstm
