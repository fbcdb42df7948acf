// Runs a formula over elements on the CPU: one vectorised, threaded pass, with the bits packed in.
#pragma once

#include "common/elements.h"
#include "common/parallel.h"
#include "common/simd.h"

namespace mylib {
namespace elementwise {

// Elements whose bits fill one word.
inline constexpr int64_t kChunk = 32;

template <class T>
struct Arrays {
  const T *x, *grad;
  int64_t grad_step;
  uint8_t* bits;
  T* result;
  bool stream;
};

template <class T, class F>
MYLIB_INTERLEAVED void run_chunks(F& position, const Arrays<T> arrays, int64_t count) {
  using V = Wide<T>;
  constexpr int64_t kAhead = 2048 / sizeof(T);
  const bool stream = kVectorBytes >= 32 && arrays.stream;
  // Vectors that are computed before any is stored, so that their chains can overlap.
  constexpr int kTogether = sizeof(T) == 8 ? 1 : least(4, kChunk / kWidth<T>);
  F formula = position;
  for (int64_t start = 0; start < count; start += kChunk) {
    const T* const grads = arrays.grad + start * arrays.grad_step;
    uint32_t bits = 0;
    if constexpr (F::kOperands & kReadsBit) memcpy(&bits, arrays.bits + start / 8, sizeof(bits));
    // The hardware stops fetching ahead at each 4 KB page.
    MYLIB_UNROLL
    for (int64_t line = kAhead; line < kAhead + kChunk; line += 64 / sizeof(T)) {
      if constexpr (F::kOperands & kX) __builtin_prefetch(arrays.x + start + line);
      if constexpr (F::kOperands & kGrad) __builtin_prefetch(grads + line);
      if (!stream) __builtin_prefetch(arrays.result + start + line, 1);
    }
    MYLIB_PRAGMA(GCC unroll 1)
    for (int first = 0; first < kChunk; first += kTogether * kWidth<T>) {
      Stored<T> results[kTogether];
      Mask<V> masks[kTogether];
      MYLIB_UNROLL
      for (int n = 0; n < kTogether; ++n) {
        const int lane = first + n * kWidth<T>;
        V x{}, grad{};
        masks[n] = Mask<V>{};
        if constexpr (F::kOperands & kX) x = load(arrays.x + start + lane);
        if constexpr (F::kOperands & kGrad) grad = load(grads + lane);
        if constexpr (F::kOperands & kReadsBit) masks[n] = mask_of<V>(bits >> lane);
        results[n] = narrow_lanes<T>(formula(x, grad, masks[n]));
      }
      MYLIB_UNROLL
      for (int n = 0; n < kTogether; ++n) {
        T* to = arrays.result + start + first + n * kWidth<T>;
        stream ? isa::stream(to, results[n]) : void(memcpy(to, results + n, sizeof(*results)));
      }
      if constexpr (F::kOperands & kWritesBit) {
        if (!arrays.bits) continue;
        MYLIB_UNROLL
        for (int n = 0; n < kTogether; ++n) bits |= bits_of(masks[n]) << (first + n * kWidth<T>);
      }
    }
    if constexpr (F::kOperands & kWritesBit) {
      if (arrays.bits) memcpy(arrays.bits + start / 8, &bits, sizeof(bits));
    }
  }
  position = formula;
}

// The part of a pass that is the same for every formula.
template <class T>
MYLIB_NOINLINE void run_range(const Elements& e, int operands, int64_t begin, int64_t end,
                              void (*run)(void*, Arrays<T>, int64_t), void* formula) {
  T x[kChunk] = {}, grad[kChunk] = {}, result[kChunk];
  Arrays<T> arrays{x,
                   grad,
                   !e.one_grad,
                   e.bits ? e.bits + begin / 8 : nullptr,
                   static_cast<T*>(e.result) + begin,
                   worth_streaming(e.result, e.count * sizeof(T))};
  if (operands & kX) arrays.x = static_cast<const T*>(e.x) + begin;
  if (operands & kGrad && !e.one_grad) arrays.grad = static_cast<const T*>(e.grad) + begin;
  for (int n = 0; n < kChunk && e.one_grad; ++n) grad[n] = *static_cast<const T*>(e.grad);
  const int64_t rest = (end - begin) % kChunk, whole = end - begin - rest;
  run(formula, arrays, whole);
  isa::finish_streams();
  if (rest == 0) return;

  // The tail runs through the same code, so that it cannot round differently.
  uint32_t bits = 0;
  if (operands & kX) memcpy(x, arrays.x + whole, rest * sizeof(T));
  if (operands & kGrad && !e.one_grad) memcpy(grad, arrays.grad + whole, rest * sizeof(T));
  if (operands & kReadsBit) memcpy(&bits, arrays.bits + whole / 8, ceil_div(rest, 8));
  run(formula, {x, grad, 1, reinterpret_cast<uint8_t*>(&bits), result, false}, kChunk);
  memcpy(arrays.result + whole, result, rest * sizeof(T));
  bits &= (1u << rest) - 1;
  if (operands & kWritesBit && e.bits) memcpy(arrays.bits + whole / 8, &bits, ceil_div(rest, 8));
}

}  // namespace elementwise

template <class T, class F>
void map_typed(const Elements& e, const F& formula) {
  using namespace elementwise;
  // Threads then share no cache line, even of bits.
  constexpr int64_t kBlock = 512, kGrain = 32;
  parallel_for(ceil_div(e.count, kBlock), kGrain, [&](int64_t begin, int64_t end) {
    F own = formula;
    own.seek(begin * kBlock);
    auto run = [](void* f, Arrays<T> arrays, int64_t count) {
      run_chunks<T>(*static_cast<F*>(f), arrays, count);
    };
    run_range<T>(e, F::kOperands, begin * kBlock, least(end * kBlock, e.count), run, &own);
  });
}

}  // namespace mylib
