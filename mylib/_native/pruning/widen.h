// Widening a pruned layer's output to its full channels with the bias added, and the reverse.
#pragma once

#include "common/base.h"

namespace mylib::pruning {

// The wide tensor is (outer, channels, inner) and the narrow one (outer, kept, inner). Channels
// come last, as in a Linear or channels_last, when inner is 1.
struct Widening {
  DType dtype;
  int64_t outer, channels, kept, inner;
  bool prune_bias;
  const uint8_t* mask;  // (channels), true for kept channels
  // (channels): each channel's place in the narrow tensor, or -1. The kernels fill it in, and on
  // the CPU also allocate it.
  int32_t* source;

  // The place of channel c, which has `rank` kept channels before it. A narrow tensor with all the
  // channels is not packed, only masked.
  MYLIB_INLINE int32_t place(int64_t c, int64_t rank) const {
    const int64_t at = kept == channels ? c : rank;
    return mask[c] && at < kept ? static_cast<int32_t>(at) : -1;
  }

  MYLIB_INLINE bool has_bias(int64_t c) const { return mask[c] || !prune_bias; }
};

// The bias gradient is summed in parts that depend on the shape alone, which keeps its bits the
// same for any number of threads. A part is `span` rows if inner is 1, or else a piece of that
// length from each plane of one outer index.
struct Parts {
  int64_t span;
  void* sums;  // (count, channels) in the accumulator type, workspace

  MYLIB_INLINE int64_t pieces(const Widening& w) const { return ceil_div(w.inner, span); }
  MYLIB_INLINE int64_t count(const Widening& w) const {
    return w.inner == 1 ? ceil_div(w.outer, span) : w.outer * pieces(w);
  }
};

// `bias` may be null. The wide tensor is not empty.
void widen_channels(const Widening& w, const void* input, const void* bias, void* output);
void narrow_channels(const Widening& w, const Parts& parts, const void* grad, void* grad_input,
                     void* grad_bias);

}  // namespace mylib::pruning
