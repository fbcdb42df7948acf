// Integer weights as floats, for a backward pass or a convolution.
#include "common/parallel.h"
#include "common/simd.h"
#include "quantization/linear.h"

namespace mylib::quantization {
namespace {

constexpr int kUnit = kLanes<float>;

// Columns [begin, end) of one row, of which column `origin` is the first byte.
template <class T, class Value>
void widen_run(const Weights& w, int64_t row, int64_t origin, int64_t end, T* to, Value value) {
  const uint8_t* const bytes = w.values + row * w.row_bytes();
  const float* scale = w.scale + row * w.groups() + origin / w.group_size;
  int64_t last = (origin / w.group_size + 1) * w.group_size;
  for (int64_t k = origin; k < end; k = last, last += w.group_size, ++scale) {
    const int64_t stop = least(last, end);
    for (; k + kUnit <= stop; k += kUnit) {
      Bytes stored;
      memcpy(&stored, bytes + k - origin, sizeof(stored));
      const Vec<int32_t> wide = value(isa::extend_signed(stored));
      store(to + k, __builtin_convertvector(wide, Vec<float>) * *scale);
    }
    for (; k < stop; ++k) to[k] = narrow<T>(value(int32_t{int8_t(bytes[k - origin])}) * *scale);
  }
}

}  // namespace

void dequantize(const Weights& w, DType dtype, void* result) {
  visit_narrow(dtype, [&](auto type) {
    parallel_for(w.outputs, ceil_div(1 << 15, w.inputs), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        auto* const to = static_cast<decltype(type)*>(result) + row * w.inputs;
        if (!w.is_packed) {
          widen_run(w, row, 0, w.inputs, to, [](auto byte) { return byte; });
          continue;
        }
        widen_run(w, row, 0, w.row_bytes(), to, [](auto byte) { return (byte & 15) - 8; });
        widen_run(w, row, w.row_bytes(), w.inputs, to,
                  [](auto byte) { return (byte >> 4 & 15) - 8; });
      }
    });
  });
}

}  // namespace mylib::quantization
