// Each channel is padded, and split into one plane for each phase of the stride. A tap is then a
// fixed offset, and a vector of neighbouring outputs one load. Those vectors fill a panel, and the
// weights are the rows of common/product's tiles, so images need no other layout. Rows of a plane
// are a little longer than the output's, and what is computed for the surplus is dropped.
#include "quantization/convolution.h"

#include "common/parallel.h"
#include "common/product/tiles.h"

namespace mylib::quantization {
namespace {

using Floats = Vec<float>;

constexpr int64_t kUnit = kLanes<float>, kPixels = kPanel * kUnit;
constexpr int64_t kMostRows = 192, kFloatDepth = 192;

class Planes {
 public:
  explicit Planes(const Convolution& c)
      : down_(c.down),
        across_(c.across),
        height_(down_.outputs() + down_.reach() / down_.stride),
        width_(across_.outputs() + across_.reach() / across_.stride),
        rows_(least(down_.stride, down_.reach() + 1)),
        columns_(least(across_.stride, across_.reach() + 1)),
        kept_(across_.outputs()),
        pixels_((down_.outputs() - 1) * width_ + kept_),
        outputs_(down_.outputs() * kept_) {}

  int64_t size() const { return rows_ * columns_ * height_ * width_; }  // Of one channel.
  int64_t pixels() const { return pixels_; }                            // With the surplus.
  int64_t outputs() const { return outputs_; }
  int64_t taps() const { return down_.kernel * across_.kernel; }
  bool are_the_image() const {
    return taps() * down_.stride * across_.stride == 1 && !down_.padding && !across_.padding;
  }

  void write_offsets(int64_t channels, int64_t* to) const {
    for (int64_t tap = 0; tap < taps(); ++tap) {
      const int64_t y = tap / across_.kernel * down_.dilation;
      const int64_t x = tap % across_.kernel * across_.dilation;
      const int64_t plane = y % down_.stride * columns_ + x % across_.stride;
      to[tap] = (plane * height_ + y / down_.stride) * width_ + x / across_.stride;
    }
    for (int64_t k = taps(); k < channels * taps(); ++k) to[k] = to[k - taps()] + size();
  }

  // Writes all but the padding, which must be zero already.
  void fill(const float* image, float* to) const {
    const int64_t stride = across_.stride;
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t column = 0; column < columns_; ++column) {
        const int64_t left = column - across_.padding;
        const int64_t begin = stride == 1 ? -left : ceil_div(-left, stride);
        const int64_t end = least(width_, ceil_div(across_.size - left, stride)),
                      count = end - begin;
        for (int64_t n = 0, y = row - down_.padding; n < height_;
             ++n, y += down_.stride, to += width_) {
          if (y < 0 || y >= down_.size || count <= 0) continue;
          copy(image + y * across_.size + left + begin * stride, stride, count, to + begin);
        }
      }
    }
  }

  struct Run {
    int64_t from, to, count;
  };

  // Where `count` pixels from `first` go in an output. `runs` has room for count + 1.
  const Run* write_runs(int64_t first, int64_t count, Run* runs) const {
    const int64_t end = least(first + count, pixels_);
    if (width_ == kept_) return *runs++ = {0, first, end - first}, runs;
    for (int64_t row = first / width_; row * width_ < end; ++row) {
      const int64_t begin = most(first, row * width_), stop = least(end, row * width_ + kept_);
      if (begin < stop) *runs++ = {begin - first, begin - row * (width_ - kept_), stop - begin};
    }
    return runs;
  }

 private:
  static constexpr int even_lane(int lane) { return 2 * lane; }

  static MYLIB_INLINE void copy(const float* from, int64_t stride, int64_t count, float* to) {
    int64_t n = 0;
    for (; stride == 1 && n < count; n += kUnit)
      store(to + n, load(from + n, count - n), count - n);
    for (; stride == 2 && n + kUnit < count; n += kUnit) {
      store(to + n, shuffle<even_lane>(load(from + 2 * n), load(from + 2 * n + kUnit)));
    }
    for (; n < count; ++n) to[n] = from[n * stride];
  }

  Axis down_, across_;
  int64_t height_, width_, rows_, columns_, kept_, pixels_, outputs_;
};

MYLIB_INLINE void store_runs(const float* sums, const Planes::Run* runs, const Planes::Run* end,
                             float bias, float* y) {
  for (const Planes::Run* run = runs; run != end; ++run) {
    for (int64_t n = 0; n < run->count; n += kUnit) {
      store(y + run->to + n, load(sums + run->from + n) + bias, run->count - n);
    }
  }
}

void depthwise(const Convolution& c, const Planes& planes, const float* weights) {
  const int workers = thread_count();
  const int64_t taps = planes.taps(), pixels = round_up(planes.pixels(), kPixels);
  const int64_t padded = planes.size() + kPixels, count = c.batch * c.channels;
  const Scratch<float> room(padded + pixels + kUnit, workers);
  const Scratch<int64_t> offsets(taps);
  const Scratch<Planes::Run> runs(c.down.outputs() + 1);
  planes.write_offsets(1, offsets.part());
  const Planes::Run* const end = planes.write_runs(0, pixels, runs.part());
  parallel_tasks(workers, workers, [&](int64_t task, int worker) {
    float *const image = room.part(worker), *const sums = image + padded;
    memset(image, 0, (padded + pixels + kUnit) * sizeof(float));
    for (int64_t n = count * task / workers; n < count * (task + 1) / workers; ++n) {
      const int64_t channel = n % c.channels;
      planes.fill(c.x + n * c.down.size * c.across.size, image);
      for (int64_t first = 0; first < pixels; first += kPixels) {
        Floats panel[kPanel] = {};
        for (int64_t tap = 0; tap < taps; ++tap) {
          const Floats weight = splat<Floats>(weights[channel * taps + tap]);
          const float* const from = image + offsets.part()[tap] + first;
          MYLIB_UNROLL
          for (int v = 0; v < kPanel; ++v)
            panel[v] = mul_add(load(from + v * kUnit), weight, panel[v]);
        }
        MYLIB_UNROLL
        for (int v = 0; v < kPanel; ++v) store(sums + first + v * kUnit, panel[v]);
      }
      store_runs(sums, runs.part(), end, c.bias[channel], c.y + n * planes.outputs());
    }
  });
}

// Turns values into their stored bytes, one in each word. False if they are not such values.
bool to_bytes(const Convolution& c, float* values, int64_t count) {
  Ints is_other{};
  for (int64_t n = 0; n < count; n += kUnit) {
    const Floats x = load(values + n, count - n);
    const Floats byte = clamp(nearest_integer(x * (1 / c.input_scale)) + c.zero_point, 0, 255);
    is_other |= (byte - c.zero_point) * c.input_scale != x;
    const Unsigned stored = (Unsigned)(byte + kWhole) - (128 - isa::kWeightOffset);
    store(values + n, (Floats)(stored & 0xff), count - n);
  }
  return !bits_of(is_other);
}

// Describes a row of weights to int8_tile. False if the instruction set's sums would saturate.
bool describe(const Convolution& c, int64_t row, CodedRow& coded) {
  using Octets = Vec<uint8_t>;
  const Weights& w = c.weights;
  Ints total{};
  Octets seen{};
  for (int64_t k = 0; k < w.inputs; k += kVectorBytes) {
    const auto* const from = reinterpret_cast<const float*>(w.values + row * w.inputs + k);
    const auto codes = (Ints)load(from, (w.inputs - k) / 4);
    total = isa::dot(total, isa::as_codes(codes), Ints{} + 0x01010101);
    seen |= (Octets)codes + 64;
  }
  const int32_t zero = int32_t(c.zero_point) - (128 - isa::kWeightOffset);
  coded = {w.scale[row], 0, uint32_t(zero * total_of(total)), nullptr, nullptr};
  return !kCutsPairs || !bits_of(((Unsigned)seen & 0x80808080u) != 0);
}

class Dense {
 public:
  Dense(const Convolution& c, const Planes& planes)
      : c_(c),
        w_(c.weights),
        planes_(planes),
        workers_(thread_count()),
        offsets_(w_.inputs),
        coded_(w_.outputs),
        images_(c.batch * c.channels * planes.size() + kPixels) {
    planes.write_offsets(c.channels, offsets_.part());
  }

  void run() {
    const bool suits = c_.input_scale > 0 && !w_.is_packed && w_.inputs % 8 == 0;
    in_bytes_ = suits && w_.inputs <= 1 << 15 && prepare(true);
    if (!in_bytes_ && !planes_.are_the_image()) prepare(false);
    const Scratch<float> floats(in_bytes_ ? 0 : w_.outputs * w_.inputs);
    if (!in_bytes_) dequantize(w_, DType::kFloat32, floats.part());
    const int64_t panels = ceil_div(planes_.pixels(), kPixels), count = c_.batch * panels;
    const int64_t parts = parts_to_balance(count, workers_, ceil_div(w_.outputs, 16));
    const int64_t size = in_bytes_ ? kHeader + w_.inputs : w_.inputs * kPanel;
    const Scratch<Floats> room(size + kMostRows * kPanel + 1, workers_);
    // Neighbouring panels share cache lines of the output, so a task takes several.
    const int64_t tasks = least(count, 4 * workers_);
    parallel_tasks(tasks * parts, workers_, [&](int64_t task, int worker) {
      const int64_t part = task % parts, own = task / parts;
      const int64_t begin = w_.outputs * part / parts, end = w_.outputs * (part + 1) / parts;
      for (int64_t n = count * own / tasks; n < count * (own + 1) / tasks; ++n) {
        Floats* const panel = room.part(worker);
        pack(n / panels, n % panels * kPixels, panel);
        multiply(n / panels, n % panels * kPixels, begin, end, floats.part(), panel, panel + size);
      }
    });
  }

 private:
  bool prepare(bool in_bytes) {
    const int64_t count = c_.batch * c_.channels, size = planes_.size();
    bool fits = true;
    parallel_tasks(workers_, workers_, [&](int64_t task, int) {
      bool own = true;
      for (int64_t n = count * task / workers_; n < count * (task + 1) / workers_; ++n) {
        float* const image = images_.part() + n * size;
        memset(image, 0, size * sizeof(float));
        planes_.fill(c_.x + n * c_.down.size * c_.across.size, image);
        if (in_bytes) own &= to_bytes(c_, image, size);
      }
      const int64_t rows = in_bytes ? w_.outputs : 0;
      for (int64_t row = rows * task / workers_; row < rows * (task + 1) / workers_; ++row) {
        own &= describe(c_, row, coded_.part()[row]);
      }
      if (!own) __atomic_store_n(&fits, false, __ATOMIC_RELAXED);
    });
    memset(images_.part() + count * size, 0, kPixels * sizeof(float));
    return fits;
  }

  void pack(int64_t image, int64_t first, Floats* to) const {
    const bool reads_x = !in_bytes_ && planes_.are_the_image();
    const int64_t* const offsets = offsets_.part();
    const float* const from =
        (reads_x ? c_.x : images_.part()) + image * c_.channels * planes_.size() + first;
    if (!in_bytes_) {
      const int64_t count = reads_x ? planes_.pixels() - first : kPixels;
      for (int64_t k = 0; k < w_.inputs; ++k) {
        MYLIB_UNROLL
        for (int64_t n = 0; n < kPixels; n += kUnit) {
          *to++ = n < count ? load(from + offsets[k] + n, count - n) : Floats{};
        }
      }
      return;
    }
    for (int n = 0; n < kHeader; ++n) *to++ = splat<Floats>(n < kPanel ? 0 : c_.input_scale);
    for (int64_t k = 0; k < w_.inputs; k += 4) {
      MYLIB_UNROLL
      for (int64_t n = 0; n < kPixels; n += kUnit) {
        Unsigned word{};
        MYLIB_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
          word |= (Unsigned)load(from + offsets[k + byte] + n) << 8 * byte;
        }
        *to++ = (Floats)word;
      }
    }
  }

  void multiply(int64_t image, int64_t first, int64_t begin, int64_t end, const float* floats,
                const Floats* panel, Floats* room) const {
    Planes::Run runs[kPixels + 1];
    const Planes::Run* const last = planes_.write_runs(first, kPixels, runs);
    const Sums<float> sums{room, 0, kPanel}, zeros = Sums<float>::zeros();
    const int64_t depth = w_.inputs;
    const auto near = reinterpret_cast<uintptr_t>(panel);
    for (int64_t row = begin; row < end; row += kMostRows) {
      const int64_t rows = least(kMostRows, end - row);
      if (in_bytes_) {
        const auto* const words = reinterpret_cast<const float*>(w_.values + row * depth);
        run_tiles<float, Kind::kInt8>(
            rows, {panel, depth / 4, words, depth / 4, coded_.part() + row, zeros, sums, near, 0});
      }
      for (int64_t k = 0; !in_bytes_ && k < depth; k += kFloatDepth) {
        run_tiles<float, Kind::kFloat>(
            rows, {panel + k * kPanel, least(kFloatDepth, depth - k), floats + row * depth + k,
                   depth, nullptr, k ? sums : zeros, sums, near, 0});
      }
      for (int64_t n = 0; n < rows; ++n) {
        store_runs(reinterpret_cast<const float*>(sums.at(0, n)), runs, last, c_.bias[row + n],
                   c_.y + (image * w_.outputs + row + n) * planes_.outputs());
      }
    }
  }

  const Convolution& c_;
  const Weights& w_;
  const Planes& planes_;
  const int workers_;
  const Scratch<int64_t> offsets_;
  const Scratch<CodedRow> coded_;
  const Scratch<float> images_;
  bool in_bytes_ = false;
};

}  // namespace

void convolve(const Convolution& c) {
  const Planes planes(c);
  if (c.is_depthwise) {
    const Scratch<float> weights(c.channels * planes.taps());
    dequantize(c.weights, DType::kFloat32, weights.part());
    return depthwise(c, planes, weights.part());
  }
  if (planes.are_the_image() && planes.outputs() == 1) {
    return linear({c.weights, DType::kFloat32, DType::kFloat32, c.batch, c.x, c.bias, c.y, 0});
  }
  Dense(c, planes).run();
}

}  // namespace mylib::quantization
