// Stands in for CUDA's wmma. A fragment's elements are private, and lie across the lanes in an
// order that no GPU uses, so a kernel can rely on nothing but what CUDA's programming guide
// promises.
#pragma once

#include <cmath>
#include <type_traits>

#include "cuda_runtime.h"

struct __half {
  uint16_t bits;

  float value() const {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                       : exponent     ? std::ldexp(1024.0f + fraction, exponent - 25)
                                      : std::ldexp(float(fraction), -24);
    return bits >> 15 ? -size : size;
  }
};

struct __nv_bfloat16 {
  uint16_t bits;

  float value() const { return __builtin_bit_cast(float, uint32_t{bits} << 16); }
};

namespace nvcuda::wmma {

struct row_major;
struct col_major;
struct matrix_a;
struct matrix_b;
struct accumulator;
namespace precision {
struct tf32;
}
enum layout_t { mem_row_major, mem_col_major };

// To nearest, with ties away from zero.
inline float __float_to_tf32(float x) {
  return x != x ? NAN
                : __builtin_bit_cast(float, (__builtin_bit_cast(uint32_t, x) + 0x1000) & ~0x1fffu);
}

template <class Use, int m, int n, int k, class T, class Order = void>
class fragment {
  static constexpr bool kTf32 = std::is_same_v<T, precision::tf32>;
  static constexpr bool kSums = std::is_same_v<Use, accumulator>;
  static_assert(m == 16 && n == 16 && (kSums ? k == 8 || k == 16 : k == (kTf32 ? 8 : 16)));
  static_assert(kSums == std::is_same_v<T, float> && kSums == std::is_void_v<Order>);
  using Stored = std::conditional_t<kTf32, float, T>;

  static constexpr int kRows = std::is_same_v<Use, matrix_b> ? k : m;
  static constexpr int kColumns = std::is_same_v<Use, matrix_a> ? k : n;
  static constexpr int kOwn = kRows * kColumns / 32;

  // Calls `visit` with each of this lane's elements and its place in memory.
  template <class Visit>
  static void each_element(const Stored* tile, unsigned pitch, bool by_rows, Visit visit) {
    const int lane = simulator::lane();
    for (int own = 0; own < kOwn; ++own) {
      const int at = simulator::tile_element(lane, own, kOwn);
      const int row = at / kColumns, column = at % kColumns;
      visit(own, by_rows ? row * pitch + column : column * pitch + row);
    }
    // Afterwards, so that it does not stand in for a missing barrier.
    simulator::check_tile(tile, pitch * sizeof(Stored));
  }

  friend struct Access;

  float own_[kOwn];
};

// What the functions below may do with a fragment, and kernels may not.
struct Access {
  template <class Fragment>
  static auto& elements(Fragment& fragment) {
    return fragment.own_;
  }

  template <class Fragment, class... Arguments>
  static void each_element(const Fragment&, Arguments... arguments) {
    Fragment::each_element(arguments...);
  }
};

template <int k>
void fill_fragment(fragment<accumulator, 16, 16, k, float>& sums, float value) {
  for (float& each : Access::elements(sums)) each = value;
}

template <class Use, int k, class T, class Order, class Stored>
__attribute__((noinline)) void load_matrix_sync(fragment<Use, 16, 16, k, T, Order>& to,
                                                const Stored* tile, unsigned pitch) {
  Access::each_element(to, tile, pitch, std::is_same_v<Order, row_major>, [&](int own, int at) {
    if constexpr (std::is_same_v<T, precision::tf32>) {
      // The product of operands that were not rounded is undefined.
      Access::elements(to)[own] = tile[at] == __float_to_tf32(tile[at]) ? tile[at] : NAN;
    } else {
      Access::elements(to)[own] = tile[at].value();
    }
  });
}

template <int k>
__attribute__((noinline)) void store_matrix_sync(
    float* tile, const fragment<accumulator, 16, 16, k, float>& sums, unsigned pitch,
    layout_t order) {
  Access::each_element(sums, tile, pitch, order == mem_row_major,
                       [&](int own, int at) { tile[at] = Access::elements(sums)[own]; });
}

template <int k, class T, class Left, class Right>
__attribute__((noinline)) void mma_sync(fragment<accumulator, 16, 16, k, float>& result,
                                        const fragment<matrix_a, 16, 16, k, T, Left>& a,
                                        const fragment<matrix_b, 16, 16, k, T, Right>& b,
                                        const fragment<accumulator, 16, 16, k, float>& start) {
  result = start;
  simulator::multiply_tiles(Access::elements(a), Access::elements(b), Access::elements(result), k);
}

}  // namespace nvcuda::wmma
