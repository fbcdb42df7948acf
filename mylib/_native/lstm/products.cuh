// Matrix products on CUDA, in float, double or int8. Weights are read as they lie, since a row of
// int8 is already a row of dp4a words, and activations are quantized on their way to shared memory.
// Unless a job allows any order, that of every sum depends on the matrix alone, never on the number
// of rows.
#pragma once

#include "common/convert.h"
#include "common/launch.cuh"
#include "lstm/formulas.h"
#include "lstm/layer.h"

namespace mylib::lstm {

// The whole warp must call it.
__device__ __forceinline__ ByteQParams warp_qparams(const float* row, int depth) {
  float low = 0, high = 0, poison = 0;
  for (int k = threadIdx.x % kWarp; k < depth; k += kWarp) {
    const float x = row[k];
    low = at_most(low, x), high = at_least(high, x), poison += x - x;
  }
  MYLIB_UNROLL
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    low = at_most(low, __shfl_xor_sync(kWholeWarp, low, distance));
    high = at_least(high, __shfl_xor_sync(kWholeWarp, high, distance));
  }
  return ByteQParams::spanning(low, high, warp_sum(poison));
}

// Word `word` of a row's signed codes, which are its integers less 128. Past the row they are zero.
__device__ __forceinline__ int code_word(const float* row, int word, int depth,
                                         const ByteQParams& qparams) {
  uint32_t codes = 0;
  MYLIB_UNROLL
  for (int n = 0; n < 4; ++n) {
    if (4 * word + n < depth)
      codes |= ((qparams.quantize(row[4 * word + n]) & 0xff) ^ 0x80) << 8 * n;
  }
  return static_cast<int>(codes);
}

// How the terms of a product are read, multiplied and summed. A word is one A, or four int8.
template <class A, bool kInt8>
struct Terms {
  using Word = A;

  static MYLIB_INLINE int words(int depth) { return depth; }
  static __device__ __forceinline__ A weight(const Matrix& m, int64_t row, int word, int depth) {
    if (m.is_half) return widen(static_cast<const Half*>(m.weight)[row * depth + word]);
    return static_cast<const A*>(m.weight)[row * depth + word];
  }
  static __device__ __forceinline__ A add(A a, A b, A sum) { return mul_add(a, b, sum); }
};

template <>
struct Terms<float, true> {
  using Word = int;
  static constexpr int kOnes = 0x01010101;

  static MYLIB_INLINE int words(int depth) { return (depth + 3) / 4; }
  static __device__ __forceinline__ int weight(const Matrix& m, int64_t row, int word, int depth) {
    const uint8_t* bytes = static_cast<const uint8_t*>(m.weight) + row * depth + 4 * word;
    if ((reinterpret_cast<uintptr_t>(m.weight) | depth) % 4 == 0) {
      return *reinterpret_cast<const int*>(bytes);
    }
    uint32_t weights = 0;
    MYLIB_UNROLL
    for (int n = 0; n < 4; ++n) {
      if (4 * word + n < depth) weights |= uint32_t{bytes[n]} << 8 * n;
    }
    return static_cast<int>(weights);
  }
  static __device__ __forceinline__ int add(int a, int b, int sum) { return __dp4a(a, b, sum); }

  // `total` is the sum of the weights.
  static __device__ __forceinline__ int centred(int sum, int total, const ByteQParams& qparams) {
    return sum - (qparams.zero_point() - 128) * total;
  }
};

// The product for all steps' inputs in a quantized layer, whose bits cuBLAS would not keep. A block
// takes 64 rows by 64 columns, a thread 4 by 4.
namespace all_steps {

constexpr int kSide = 16, kEach = 4, kTile = kSide * kEach, kThreads = kSide * kSide;

template <class Word>
struct Stage {
  // One more word a row, so that the threads of a warp read different banks.
  Word rows[kTile][kSide + 1], weights[kTile][kSide + 1];
  ByteQParams row_qparams[kTile];
};

template <class A>
struct Job {
  const A* x;  // (rows, depth)
  Matrix matrix;
  const A *bias, *other_bias;
  A* out;  // (rows, out_stride)
  int64_t rows, columns, out_stride;
  int depth;
};

template <class A, bool kInt8>
__global__ void __launch_bounds__(kThreads, 1) kernel(const Job<A> job) {
  using T = Terms<A, kInt8>;
  using Word = typename T::Word;
  Stage<Word>& stage = *shared_memory<Stage<Word>>();
  const int across = threadIdx.x % kSide, down = threadIdx.x / kSide, words = T::words(job.depth);
  const int64_t column_tiles = ceil_div(job.columns, kTile);
  MYLIB_FOR_EACH_TASK(task, column_tiles * ceil_div(job.rows, kTile)) {
    const int64_t first_row = task / column_tiles * kTile;
    const int64_t first_column = task % column_tiles * kTile;
    const int rows = static_cast<int>(least(kTile, job.rows - first_row));
    const int columns = static_cast<int>(least(kTile, job.columns - first_column));
    const A* const x = job.x + first_row * job.depth;
    if constexpr (kInt8) {
      __syncthreads();
      for (int row = threadIdx.x / kWarp; row < rows; row += kThreads / kWarp) {
        const ByteQParams qparams = warp_qparams(x + int64_t{row} * job.depth, job.depth);
        if (threadIdx.x % kWarp == 0) stage.row_qparams[row] = qparams;
      }
    }
    Word sums[kEach][kEach] = {};
    [[maybe_unused]] Word totals[kEach] = {};
    for (int done = 0; done < words; done += kSide) {
      __syncthreads();
      for (int n = down, word = done + across; n < kTile; n += kSide) {
        Word value = 0, weight = 0;
        if (word < words && n < rows) {
          if constexpr (kInt8) {
            value = code_word(x + int64_t{n} * job.depth, word, job.depth, stage.row_qparams[n]);
          } else {
            value = x[int64_t{n} * job.depth + word];
          }
        }
        if (word < words && n < columns) {
          weight = T::weight(job.matrix, first_column + n, word, job.depth);
        }
        stage.rows[n][across] = value, stage.weights[n][across] = weight;
      }
      __syncthreads();
      for (int k = 0; k < kSide; ++k) {
        MYLIB_UNROLL
        for (int j = 0; j < kEach; ++j) {
          const Word weight = stage.weights[across + j * kSide][k];
          if constexpr (kInt8) totals[j] = T::add(T::kOnes, weight, totals[j]);
          MYLIB_UNROLL
          for (int i = 0; i < kEach; ++i) {
            sums[i][j] = T::add(stage.rows[down + i * kSide][k], weight, sums[i][j]);
          }
        }
      }
    }
    MYLIB_UNROLL
    for (int n = 0; n < kEach * kEach; ++n) {
      const int i = n / kEach, j = n % kEach, row = down + i * kSide;
      const int64_t column = first_column + across + j * kSide;
      if (row >= rows || column >= job.columns) continue;
      const A bias =
          (job.bias ? job.bias[column] : 0) + (job.other_bias ? job.other_bias[column] : 0);
      A& out = job.out[(first_row + row) * job.out_stride + column];
      if constexpr (kInt8) {
        const ByteQParams qparams = stage.row_qparams[row];
        out = mul_add<A>(T::centred(sums[i][j], totals[j], qparams),
                         job.matrix.scale[column] * qparams.step, bias);
      } else {
        out = sums[i][j] + bias;
      }
    }
  }
}

inline void multiply(const Job<float>& job) {
  const int64_t tasks = ceil_div(job.rows, kTile) * ceil_div(job.columns, kTile);
  static_assert(sizeof(Stage<int>) == sizeof(Stage<float>));
  launch(job.matrix.scale ? kernel<float, true> : kernel<float, false>, tasks, kThreads,
         sizeof(Stage<float>), job);
}

}  // namespace all_steps

// The product for one step. A panel is four columns, or the gates of one.
//
// An Ends type says where rows come from and where results go:
//   const A* row(sample)
//   A start(sample, column)             what the product is added to
//   void finish(sample, panel, A* sums)
namespace one_step {

constexpr int kRows = 4, kWarps = kRows, kThreads = kWarps * kWarp;

struct Job {
  Matrix matrix;
  int64_t rows, columns;
  int depth;
  int gates;  // Or 0.
  bool any_order;

  MYLIB_INLINE int64_t panels() const { return gates ? columns : ceil_div(columns, kGates); }
  MYLIB_INLINE int64_t column(int64_t panel, int n) const {
    return gates ? least(n, gates - 1) * columns + panel : least(panel * kGates + n, columns - 1);
  }
};

// Scales a panel's sums, and hands them on. Only int8 has qparams.
template <class A, bool kInt8, class Ends, class Word>
__device__ __forceinline__ void finish(const Job& job, const Ends& ends, int64_t sample,
                                       int64_t panel, const Word* sums,
                                       const ByteQParams* qparams) {
  A results[kGates];
  MYLIB_UNROLL
  for (int n = 0; n < kGates; ++n) {
    const int64_t column = job.column(panel, n);
    const A start = ends.start(sample, column);
    if constexpr (kInt8) {
      results[n] = mul_add<A>(sums[n], job.matrix.scale[column] * qparams->step, start);
    } else {
      results[n] = sums[n] + start;
    }
  }
  ends.finish(sample, panel, results);
}

// For a few rows, lanes share out the depth: a warp takes one panel, for up to four rows.
template <class A, bool kInt8, class Ends>
__global__ void __launch_bounds__(kThreads, 1) kernel(const Job job, int height, const Ends ends) {
  using T = Terms<A, kInt8>;
  using Word = typename T::Word;
  [[maybe_unused]] ByteQParams* const row_qparams = shared_memory<ByteQParams>();
  [[maybe_unused]] int* const codes = reinterpret_cast<int*>(row_qparams + kRows);
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, words = T::words(job.depth);
  const int64_t panel_groups = ceil_div(job.panels(), kWarps);
  MYLIB_FOR_EACH_TASK(task, panel_groups * ceil_div(job.rows, height)) {
    const int64_t first = task / panel_groups * height, panel = task % panel_groups * kWarps + warp;
    const int rows = static_cast<int>(least(height, job.rows - first));
    if constexpr (kInt8) {
      __syncthreads();
      if (warp < rows) {
        const float* const row = ends.row(first + warp);
        const ByteQParams qparams = warp_qparams(row, job.depth);
        if (lane == 0) row_qparams[warp] = qparams;
        for (int k = lane; k < words; k += kWarp) {
          codes[warp * words + k] = code_word(row, k, job.depth, qparams);
        }
      }
      __syncthreads();
    }
    if (panel >= job.panels()) continue;
    Word sums[kRows][kGates] = {}, own[kGates] = {};
    [[maybe_unused]] Word totals[kGates] = {};
    for (int k = lane; k < words; k += kWarp) {
      Word weights[kGates];
      MYLIB_UNROLL
      for (int n = 0; n < kGates; ++n) {
        weights[n] = T::weight(job.matrix, job.column(panel, n), k, job.depth);
        if constexpr (kInt8) totals[n] = T::add(T::kOnes, weights[n], totals[n]);
      }
      MYLIB_UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (row >= rows) continue;
        Word value;
        if constexpr (kInt8) {
          value = codes[row * words + k];
        } else {
          value = ends.row(first + row)[k];
        }
        MYLIB_UNROLL
        for (int n = 0; n < kGates; ++n) sums[row][n] = T::add(value, weights[n], sums[row][n]);
      }
    }
    MYLIB_UNROLL
    for (int row = 0; row < kRows; ++row) {
      if (row >= rows) continue;
      MYLIB_UNROLL
      for (int n = 0; n < kGates; ++n) {
        if constexpr (kInt8) sums[row][n] = T::centred(sums[row][n], totals[n], row_qparams[row]);
        const Word sum = warp_sum(sums[row][n]);
        if (lane == row) own[n] = sum;
      }
    }
    if (lane < rows) finish<A, kInt8>(job, ends, first + lane, panel, own, row_qparams + lane);
  }
}

// For more, a block takes 32 rows by 8 panels, which is small enough for a batch of 64 to fill a
// large GPU. So its warps share out the depth, and a thread holds 8 rows of one panel: 128
// multiply-adds from twelve 16-byte reads. The next stage is fetched during the present one.
namespace tiled {

constexpr int kFewestRows = 9;
constexpr int kRows = 32, kPanels = 8, kOwnRows = 8, kWarps = 8, kThreads = kWarps * kWarp;
constexpr int kDepth = 128, kOwnDepth = kDepth / kWarps, kPacket = 4;  // In words.
static_assert(kThreads == kRows * kPanels && kWarps == kPanels && kRows == kGates * kWarps);

template <class Word>
struct Stage {
  union {
    // The rows, then the weights. A packet more in each, so that neighbours use different banks.
    alignas(16) Word lines[2 * kRows][kDepth + kPacket];
    alignas(16) Word sums[kWarps][kThreads][kGates];
  };
  ByteQParams row_qparams[kRows];
};

template <bool kInt8, class Ends>
__global__ void __launch_bounds__(kThreads, 1) kernel(const Job job, const Ends ends) {
  using T = Terms<float, kInt8>;
  using Word = typename T::Word;
  Stage<Word>& stage = *shared_memory<Stage<Word>>();
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, words = T::words(job.depth);
  const int own_panel = lane % kPanels, own_row = lane / kPanels * kOwnRows;
  const int64_t across = ceil_div(job.panels(), kPanels);
  MYLIB_FOR_EACH_TASK(task, across * ceil_div(job.rows, kRows)) {
    const int64_t first = task / across * kRows, first_panel = task % across * kPanels;
    // A warp fetches four rows and one panel. Past an edge it repeats the last, to no effect.
    const float *rows[kGates], *floats[kGates];
    int64_t columns[kGates];
    __syncthreads();
    MYLIB_UNROLL
    for (int n = 0; n < kGates; ++n) {
      rows[n] = ends.row(least(first + n * kWarps + warp, job.rows - 1));
      columns[n] = job.column(least(first_panel + warp, job.panels() - 1), n);
      if constexpr (kInt8) {
        const ByteQParams qparams = warp_qparams(rows[n], job.depth);
        if (lane == 0) stage.row_qparams[n * kWarps + warp] = qparams;
      } else {
        floats[n] = static_cast<const float*>(job.matrix.weight) + columns[n] * job.depth;
      }
    }
    __syncwarp();
    Word values[kGates][kDepth / kWarp], weights[kGates][kDepth / kWarp];
    auto fetch = [&](int done) {
      MYLIB_UNROLL
      for (int at = 0; at < kGates * kDepth / kWarp; ++at) {
        const int n = at % kGates, k = at / kGates, word = done + k * kWarp + lane;
        if constexpr (kInt8) {
          values[n][k] = code_word(rows[n], word, job.depth, stage.row_qparams[n * kWarps + warp]);
          weights[n][k] = word < words ? T::weight(job.matrix, columns[n], word, job.depth) : 0;
        } else {
          values[n][k] = word < words ? rows[n][word] : 0;
          weights[n][k] = word < words ? floats[n][word] : 0;
        }
      }
    };

    Word sums[kOwnRows][kGates] = {};
    [[maybe_unused]] Word totals[kGates] = {};
    MYLIB_NO_UNROLL
    for (int done = 0;; done += kDepth) {
      if (done < words) fetch(done);
      MYLIB_NO_UNROLL
      for (int k = warp * kOwnDepth; k < (warp + 1) * kOwnDepth && done > 0; k += kPacket) {
        Word panel[kGates][kPacket], row[kPacket];
        MYLIB_UNROLL
        for (int n = 0; n < kGates; ++n) {
          load_packets<kPacket>(panel[n], &stage.lines[kRows + n * kPanels + own_panel][k]);
          if constexpr (kInt8) {
            MYLIB_UNROLL
            for (int w = 0; w < kPacket; ++w) totals[n] = T::add(T::kOnes, panel[n][w], totals[n]);
          }
        }
        MYLIB_UNROLL
        for (int r = 0; r < kOwnRows; ++r) {
          load_packets<kPacket>(row, &stage.lines[own_row + r][k]);
          MYLIB_UNROLL
          for (int at = 0; at < kGates * kPacket; ++at) {
            const int n = at % kGates, w = at / kGates;
            sums[r][n] = T::add(row[w], panel[n][w], sums[r][n]);
          }
        }
      }
      __syncthreads();
      if (done >= words) break;
      MYLIB_UNROLL
      for (int at = 0; at < kGates * kDepth / kWarp; ++at) {
        const int n = at % kGates, k = at / kGates;
        stage.lines[n * kWarps + warp][k * kWarp + lane] = values[n][k];
        stage.lines[kRows + n * kPanels + warp][k * kWarp + lane] = weights[n][k];
      }
      __syncthreads();
    }

    MYLIB_UNROLL
    for (int r = 0; r < kOwnRows; ++r) {
      if constexpr (kInt8) {
        MYLIB_UNROLL
        for (int n = 0; n < kGates; ++n) {
          sums[r][n] = T::centred(sums[r][n], totals[n], stage.row_qparams[own_row + r]);
        }
      }
      store_packets<kGates>(stage.sums[warp][(own_row + r) * kPanels + own_panel], sums[r]);
    }
    __syncthreads();
    const int64_t sample = first + threadIdx.x / kPanels, panel = first_panel + own_panel;
    if (sample >= job.rows || panel >= job.panels()) continue;
    Word own[kGates] = {}, part[kGates];
    MYLIB_UNROLL
    for (int other = 0; other < kWarps; ++other) {
      load_packets<kGates>(part, stage.sums[other][threadIdx.x]);
      MYLIB_UNROLL
      for (int n = 0; n < kGates; ++n) own[n] += part[n];
    }
    finish<float, kInt8>(job, ends, sample, panel, own, stage.row_qparams + threadIdx.x / kPanels);
  }
}

template <bool kInt8, class Ends>
void multiply(const Job& job, const Ends& ends) {
  static_assert(sizeof(Stage<float>) <= kSharedBytes);
  launch(kernel<kInt8, Ends>, ceil_div(job.panels(), kPanels) * ceil_div(job.rows, kRows), kThreads,
         sizeof(Stage<float>), job, ends);
}

}  // namespace tiled

template <class A, bool kMayBeInt8, class Ends>
void multiply(const Job& job, const Ends& ends) {
  const int64_t panel_groups = ceil_div(job.panels(), kWarps);
  if constexpr (std::is_same_v<A, float>) {
    if (job.any_order && job.rows >= tiled::kFewestRows) return tiled::multiply<false>(job, ends);
  }
  if constexpr (kMayBeInt8 && std::is_same_v<A, float>) {
    if (job.matrix.scale) {
      // Sums of integers are the same in any order.
      if (job.rows >= tiled::kFewestRows) return tiled::multiply<true>(job, ends);
      const int64_t row_bytes = round_up(job.depth, 4), qparams_bytes = kRows * sizeof(ByteQParams);
      const int height = static_cast<int>(least(kRows, (kSharedBytes - qparams_bytes) / row_bytes));
      return launch(kernel<A, true, Ends>, panel_groups * ceil_div(job.rows, height), kThreads,
                    qparams_bytes + height * row_bytes, job, height, ends);
    }
  }
  launch(kernel<A, false, Ends>, panel_groups * ceil_div(job.rows, kRows), kThreads, 0, job, kRows,
         ends);
}

}  // namespace one_step
}  // namespace mylib::lstm
