// A linear layer on the CPU. One token waits for memory, so its loops read each weight once, where
// it lies, while the next rows are fetched. Many tokens wait for the multiplier, so each panel of
// weights is first transposed into the cache. No copy outlives the call.
#include "common/parallel.h"
#include "common/product/in_place.h"
#include "quantization/linear_tiles.h"

namespace mylib::quantization {
namespace {

constexpr int64_t kUnit = kLanes<float>, kColumns = kPanel * kUnit;
constexpr int64_t kMostRows = 256, kWidenedColumns = 256, kOrderedColumns = 1024;
// Up to so many rows do not repay packing.
constexpr int64_t kFewInt8Rows = 3, kFewRows = 1;
// Keeps the int32 sums exact.
constexpr int64_t kLongestByteRow = 1 << 16;

// What is multiplied: bytes by int8 rows, bytes by 4-bit groups, floats by int8 rows, and the rest.
enum class Form { kBytes, kNibbles, kFloatsByRows, kFloats };

Form form_of(const Linear& call) {
  const Weights& w = call.weights;
  const int64_t size = call.input_group_size;
  if (!w.is_packed) {
    if (w.groups() > 1) return Form::kFloats;
    return size == w.inputs && size <= kLongestByteRow ? Form::kBytes : Form::kFloatsByRows;
  }
  const bool in_blocks = size % kBlock == 0 && w.group_size % kBlock == 0;
  return size && in_blocks && w.inputs % (2 * kBlock) == 0 ? Form::kNibbles : Form::kFloats;
}

void to_floats(DType dtype, const void* from, int64_t first, int64_t count, float* to) {
  visit_narrow(dtype, [&](auto type) {
    const auto* values = static_cast<const decltype(type)*>(from) + first;
    for (int64_t n = 0; n < count; n += kUnit) store(to + n, load(values + n, count - n));
  });
}

// Hands out parts of one block of memory, or without a block only counts its bytes.
struct Room {
  char* block;
  int64_t used = 0;

  template <class T>
  T* take(int64_t count) {
    const int64_t start = std::exchange(used, used + round_up(count * sizeof(T), 64));
    return block ? reinterpret_cast<T*>(block + start) : nullptr;
  }
};

// One thread's rows, and its room for a panel.
class Worker {
 public:
  Worker(const Linear& call, int64_t most_rows, Room& room)
      : call_(call),
        w_(call.weights),
        form_(form_of(call)),
        in_place_(most_rows <= (form_ == Form::kBytes || form_ == Form::kFloatsByRows ? kFewInt8Rows
                                                                                      : kFewRows)),
        words_(round_up(ceil_div(w_.row_bytes(), 4), kUnit)),
        // An odd number of cache lines, so that a tile's rows fall in different sets.
        stride_((ceil_div(w_.inputs, form_ == Form::kBytes ? 64 : 16) | 1) * 16) {
    const bool copies = in_float() && !reads_x();
    floats_ = room.take<float>(copies ? most_rows * stride_ : round_up(w_.inputs, kUnit));
    sums_ = room.take<Floats>((most_rows + isa::kDotRows) * kPanel);
    // Also holds a longer copy of the last rows, for the loops that read past their ends.
    packed_ = room.take<Floats>(kHeader + words_ * kPanel);
    scales_ = room.take<Floats>(round_up(most(w_.groups(), w_.inputs / kBlock), kUnit) * kPanel);
    if (form_ == Form::kNibbles) {
      blocks_ = room.take<Block>(most_rows * w_.inputs / kBlock);
      widened_ = room.take<Floats>(in_place_ ? 0 : words_ * kPanel);
    } else if (in_float()) {
      widened_ = room.take<Floats>(in_place_ ? 0 : kOrderedColumns * kPanel);
    } else if (in_place_) {
      signed_rows_ = room.take<SignedRow>(most_rows);
      terms_ = room.take<Term>(most_rows * ceil_div(w_.inputs, kVectorBytes) * kTermsPerVector);
    } else {
      codes_ = room.take<float>(most_rows * stride_);
      coded_rows_ = room.take<CodedRow>(most_rows);
      extras_ = room.take<Extra>(kCutsPairs ? most_rows * words_ + 1 : 1);
    }
  }

  void run(int64_t first_row, int64_t rows, int64_t first_panel, int64_t end_panel) {
    first_row_ = first_row, rows_ = rows;
    // The first weights arrive while the rows are rounded.
    column_ = first_panel * kColumns;
    uintptr_t start = after(0);
    for (int n = 0; in_place_ && n < 32; ++n) fetch_next<128, true>(start);
    take_rows();
    for (int64_t panel = first_panel; panel < end_panel; ++panel) {
      column_ = panel * kColumns, count_ = least(kColumns, w_.outputs - column_);
      memset(bias_, 0, sizeof(bias_));
      if (call_.bias) {
        to_floats(call_.bias_dtype, call_.bias, column_, count_, reinterpret_cast<float*>(bias_));
      }
      if (form_ == Form::kBytes) in_place_ ? bytes_in_place() : bytes_packed();
      if (form_ == Form::kNibbles) in_place_ ? nibbles_in_place() : nibbles_packed();
      if (form_ == Form::kFloatsByRows) floats_by_rows();
      if (form_ == Form::kFloats) floats();
      store_sums();
    }
  }

 private:
  bool in_float() const { return form_ >= Form::kFloatsByRows; }
  int64_t float_stride() const { return reads_x() ? w_.inputs : stride_; }
  const float* float_rows() const {
    return reads_x() ? static_cast<const float*>(call_.x) + first_row_ * w_.inputs : floats_;
  }
  bool reads_x() const { return call_.dtype == DType::kFloat32 && !call_.input_group_size; }

  void take_rows() {
    const int64_t inputs = w_.inputs, size = call_.input_group_size;
    Term* terms = terms_;
    Extra* extras = extras_;
    for (int64_t row = 0; row < rows_ && !reads_x(); ++row) {
      const int64_t first = (first_row_ + row) * inputs;
      float* const copy = floats_ + (in_float() ? row * stride_ : 0);
      const bool copies = call_.dtype != DType::kFloat32 || in_float();
      if (copies) to_floats(call_.dtype, call_.x, first, inputs, copy);
      const float* const x = copies ? copy : static_cast<const float*>(call_.x) + first;
      if (in_float()) {
        if (size) round_groups(copy, inputs, size);
      } else if (form_ == Form::kNibbles) {
        encode_blocks(x, inputs, size, blocks_ + row * inputs / kBlock);
      } else if (in_place_) {
        signed_rows_[row] = encode_signed(x, inputs, symmetric_qparams(x, inputs), terms);
        terms += signed_rows_[row].terms_end - signed_rows_[row].terms;
      } else {
        char* const codes = reinterpret_cast<char*>(codes_ + row * stride_);
        coded_rows_[row] = encode(x, inputs, symmetric_qparams(x, inputs), 128, codes, extras);
        extras += coded_rows_[row].extras_end - coded_rows_[row].extras;
      }
    }
  }

  const uint8_t* row_of(int64_t column) const { return w_.values + column * w_.row_bytes(); }
  uintptr_t after(int64_t columns) const {
    return reinterpret_cast<uintptr_t>(w_.values) + (column_ + columns) * w_.row_bytes();
  }
  // Whether a vector can be read from any byte of unit v's rows.
  bool may_overread(int v, int64_t row_bytes) const {
    return (w_.outputs - column_ - (v + 1) * kUnit) * row_bytes >= kVectorBytes;
  }

  const uint8_t* readable_unit(int v) {
    const uint8_t* const rows = row_of(column_ + v * kUnit);
    if (may_overread(v, w_.row_bytes())) return rows;
    memset(packed_, 0, (words_ + 1) * sizeof(Floats));
    const int64_t bytes = least(kUnit, count_ - v * kUnit) * w_.row_bytes();
    return static_cast<uint8_t*>(memcpy(packed_, rows, bytes));
  }

  void pack(const void* matrix, int64_t row_bytes, Floats* to) const {
    for (int v = 0; v < kPanel; ++v) {
      const int64_t count = bounded(count_ - v * kUnit, 0, kUnit);
      const int64_t first = count ? column_ + v * kUnit : 0;
      pack_rows<float>(static_cast<const char*>(matrix) + first * row_bytes, count, row_bytes,
                       row_bytes, false, to + v, may_overread(v, row_bytes));
    }
  }

  // Leaves the words behind the header, with `flips` inverted.
  void pack_weights(uint32_t flips) {
    pack(w_.values, w_.row_bytes(), packed_ + kHeader);
    for (int64_t n = kHeader; flips && n < kHeader + words_ * kPanel; ++n) {
      packed_[n] = (Floats)((Unsigned)packed_[n] ^ flips);
    }
  }

  // With scales for each group, or with `by_blocks` for each block.
  void pack_scales(Floats* to, bool by_blocks = false) const {
    if (w_.groups() > 1) pack(w_.scale, w_.groups() * sizeof(float), to);
    for (int v = 0; w_.groups() == 1 && v < kPanel; ++v) {
      const int64_t left = count_ - v * kUnit;
      to[v] = left > 0 ? load(w_.scale + column_ + v * kUnit, left) : Floats{};
    }
    const int64_t repeats = by_blocks ? w_.group_size / kBlock : 1;
    for (int64_t b = w_.inputs / kBlock - 1; repeats > 1 && b > 0; --b) {
      memcpy(to + b * kPanel, to + b / repeats * kPanel, kPanel * sizeof(Floats));
    }
  }

  void bytes_in_place() {
    pack_scales(scales_);
    for (int v = 0; v * kUnit < count_; ++v) {
      const auto* const weights = reinterpret_cast<const int8_t*>(readable_unit(v));
      for (int64_t row = 0; row < rows_; ++row) {
        const SignedRow& codes = signed_rows_[row];
        const Ints dots =
            int8_dots<true>(weights, w_.inputs, codes, after((v + units_ahead()) * kUnit));
        sums_[row * kPanel + v] =
            mul_add(__builtin_convertvector(dots, Floats), scales_[v] * codes.step, bias_[v]);
      }
    }
  }

  // Memory answers in about the time that this many bytes take.
  int64_t units_ahead() const { return kUnit * w_.row_bytes() < 4096 ? 2 : 1; }

  void bytes_packed() {
    pack_weights(0x01010101u * isa::kWeightOffset);
    memset(packed_, 0, kPanel * sizeof(Floats));  // Symmetric inputs need no sums of weights.
    pack_scales(packed_ + kPanel);
    run_tiles<float, Kind::kInt8>(rows_, {packed_,
                                          ceil_div(w_.inputs, 4),
                                          codes_,
                                          stride_,
                                          coded_rows_,
                                          {bias_, 0, 0},
                                          {sums_, 0, kPanel},
                                          after(kColumns),
                                          0});
  }

  void nibbles_in_place() {
    pack_scales(scales_, true);
    const int64_t bytes = kColumns * w_.groups() * sizeof(float);
    uintptr_t scales = reinterpret_cast<uintptr_t>(w_.scale + column_ * w_.groups()) + bytes;
    for (int v = 0; v * kUnit < count_; ++v) {
      for (int64_t n = 0; n < bytes / kPanel; n += 64) fetch_next<64, true>(scales);
      const uintptr_t upcoming = after((v + units_ahead()) * kUnit);
      sums_[v] =
          nibble_dots(readable_unit(v), w_.row_bytes(), blocks_, scales_ + v, upcoming) + bias_[v];
    }
  }

  template <int kRows = isa::kNibbleRows>
  void nibble_tiles(int64_t row, int half) {
    const int64_t blocks = w_.inputs / kBlock, first = half * blocks / 2;
    for (; row + kRows <= rows_; row += kRows) {
      Floats part[kRows * kPanel], *const sums = sums_ + row * kPanel;
      nibble_tile<kRows>(half ? widened_ : packed_ + kHeader, scales_ + first * kPanel,
                         blocks_ + row * blocks + first, blocks / 2, blocks, half ? part : sums);
      for (int n = 0; half && n < kRows * kPanel; ++n) {
        sums[n] = sums[n] + part[n] + bias_[n % kPanel];
      }
    }
    if constexpr (kRows > 1) nibble_tiles<1>(row, half);
  }

  void nibbles_packed() {
    pack_weights(0);
    pack_scales(scales_, true);
    uintptr_t upcoming = after(kColumns);
    for (int64_t n = 0; n < words_ * kPanel; ++n) {
      Floats& word = packed_[kHeader + n];
      widened_[n] = (Floats)high_nibbles(word), word = (Floats)low_nibbles(word);
      __builtin_prefetch(reinterpret_cast<const void*>(upcoming + n * kVectorBytes), 0, 2);
    }
    nibble_tiles(0, 0), nibble_tiles(0, 1);
  }

  // In runs of columns, whose packed form fits in the second cache.
  void floats_by_rows() {
    const int64_t inputs = w_.inputs, stride = float_stride();
    const Sums<float> sums{sums_, 0, kPanel};
    memset(sums_, 0, rows_ * kPanel * sizeof(Floats));
    for (int v = 0; in_place_ && v * kUnit < count_; ++v) {
      const auto* const weights = reinterpret_cast<const int8_t*>(readable_unit(v));
      for (int64_t k = 0; k < inputs; k += kOrderedColumns) {
        const int64_t count = least(kOrderedColumns, inputs - k);
        const uintptr_t upcoming = after((v + units_ahead()) * kUnit) + k * kUnit;
        for (int64_t row = 0; row < rows_; ++row) {
          const float* const x = float_rows() + row * stride + k;
          sums.vector(v, row) += float_dots<true>(weights + k, inputs, count, x, upcoming);
        }
      }
    }
    for (int64_t k = 0; !in_place_ && k < inputs; k += kOrderedColumns) {
      const int64_t count = least(kOrderedColumns, inputs - k);
      for (int v = 0; v < kPanel; ++v) {
        const int64_t present = bounded(count_ - v * kUnit, 0, kUnit);
        const auto* const rows = row_of(present ? column_ + v * kUnit : 0) + k;
        pack_rows<int8_t>(reinterpret_cast<const char*>(rows), present, inputs, count, true,
                          widened_ + v, false);
      }
      run_tiles<float, Kind::kOrdered>(
          rows_, {widened_, count, float_rows() + k, stride, nullptr, sums, sums, 0, 0});
    }
    pack_scales(scales_);
    for (int64_t n = 0; n < rows_ * kPanel; ++n) {
      sums_[n] = mul_add(sums_[n], scales_[n % kPanel], bias_[n % kPanel]);
    }
  }

  void floats() {
    pack_weights(w_.is_packed ? 0x88888888u : 0);  // Which makes each nibble signed.
    pack_scales(scales_);
    const RawPanel panel{packed_ + kHeader, scales_, w_.group_size};
    const int64_t stride = float_stride();
    const float* const x = float_rows();
    if (in_place_) {
      memcpy(sums_, bias_, sizeof(bias_));
      return widening_tile(w_, panel, x, sums_, after(kColumns));
    }
    const Sums<float> sums{sums_, 0, kPanel}, bias{bias_, 0, 0};
    for (int64_t k = 0; k < w_.inputs; k += kWidenedColumns) {
      const int64_t count = least(kWidenedColumns, w_.inputs - k);
      widen_panel(w_, panel, k, k + count, widened_, after(kColumns));
      const auto near = reinterpret_cast<uintptr_t>(widened_);
      run_tiles<float, Kind::kFloat>(
          rows_, {widened_, count, x + k, stride, nullptr, k ? sums : bias, sums, near, 0});
    }
  }

  void store_sums() const {
    visit_narrow(call_.dtype, [&](auto type) {
      auto* y = static_cast<decltype(type)*>(call_.y) + first_row_ * w_.outputs + column_;
      for (int64_t row = 0; row < rows_; ++row, y += w_.outputs) {
        for (int v = 0; v * kUnit < count_; ++v) {
          store(y + v * kUnit, sums_[row * kPanel + v], count_ - v * kUnit);
        }
      }
    });
  }

  const Linear& call_;
  const Weights w_;
  const Form form_;
  const bool in_place_;
  const int64_t words_, stride_;
  int64_t first_row_ = 0, rows_ = 0, column_ = 0, count_ = 0;
  Floats bias_[kPanel], *sums_, *packed_, *scales_, *widened_ = nullptr;
  float *floats_, *codes_ = nullptr;
  Block* blocks_ = nullptr;
  SignedRow* signed_rows_ = nullptr;
  Term* terms_ = nullptr;
  CodedRow* coded_rows_ = nullptr;
  Extra* extras_ = nullptr;
};

// Each task rounds its own rows and packs its own weights, so a cut either way repeats some work.
struct Split {
  int64_t row_parts, column_parts;

  static Split best(int64_t rows, int64_t panels, int64_t workers) {
    constexpr int64_t kRounding = 48, kPacking = 4;  // In columns, and in rows.
    Split found{1, 1};
    int64_t least_cost = INT64_MAX;
    for (int64_t columns = 1; columns <= least(workers, panels); ++columns) {
      const int64_t across = workers / columns;
      const int64_t parts = least(rows, round_up(ceil_div(rows, kMostRows), across));
      const int64_t height = ceil_div(rows, parts), width = ceil_div(panels, columns) * kColumns;
      const int64_t cost =
          ceil_div(parts, across) * (height * (width + kRounding) + width * kPacking);
      if (cost < least_cost) least_cost = cost, found = {parts, columns};
    }
    return found;
  }
};

}  // namespace

void linear(const Linear& call) {
  constexpr int64_t kLeastWork = 1 << 15;
  const int64_t rows = call.rows, panels = ceil_div(call.weights.outputs, kColumns);
  const double work = double(call.weights.outputs) * call.weights.inputs * ceil_div(rows, 2);
  const int threads = thread_count();
  const int workers = work < threads * kLeastWork ? most(work / kLeastWork, 1) : threads;
  const Split split = Split::best(rows, panels, workers);
  const int64_t most_rows = ceil_div(rows, split.row_parts);
  Room measure{nullptr};
  Worker(call, most_rows, measure);
  const Scratch<char> scratch(measure.used, workers);
  parallel_tasks(split.row_parts * split.column_parts, workers, [&](int64_t task, int worker) {
    const int64_t down = task / split.column_parts, across = task % split.column_parts;
    const int64_t first = rows * down / split.row_parts, end = rows * (down + 1) / split.row_parts;
    Room room{scratch.part(worker)};
    Worker(call, most_rows, room)
        .run(first, end - first, panels * across / split.column_parts,
             panels * (across + 1) / split.column_parts);
  });
}

}  // namespace mylib::quantization
