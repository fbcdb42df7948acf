// The ceiling for arithmetic: independent fused multiply-adds on registers, on every thread.
#ifdef __AVX512F__
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
typedef float Vector __attribute__((vector_size(kBytes)));

constexpr int kChains = 12;

// Returns the number of operations. `sink` keeps the compiler from dropping them.
extern "C" long multiply_adds(long steps, int threads, float* sink) {
#pragma omp parallel num_threads(threads)
  {
    const Vector factor = Vector{} + sink[0], term = Vector{} + sink[1];
    Vector chains[kChains];
    for (int n = 0; n < kChains; ++n) chains[n] = term * static_cast<float>(n);
    for (long step = 0; step < steps; ++step) {
#pragma GCC unroll 12
      for (int n = 0; n < kChains; ++n) chains[n] = chains[n] * factor + term;
    }
    Vector total = {};
    for (int n = 0; n < kChains; ++n) total += chains[n];
    for (unsigned lane = 0; lane < kBytes / sizeof(float); ++lane) {
      if (total[lane] < 0) sink[2] = total[lane];
    }
  }
  return 2 * steps * threads * kChains * (kBytes / sizeof(float));
}
