// AArch64 NEON. isa/portable.h says what each primitive does.
#pragma once

#include <arm_neon.h>

#include "common/vector.h"

namespace mylib::isa {

MYLIB_INLINE Vec<float> fma(Vec<float> a, Vec<float> b, Vec<float> c) {
  return (Vec<float>)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
MYLIB_INLINE Vec<double> fma(Vec<double> a, Vec<double> b, Vec<double> c) {
  return (Vec<double>)vfmaq_f64((float64x2_t)c, (float64x2_t)a, (float64x2_t)b);
}

MYLIB_INLINE Vec<float> sqrt(Vec<float> a) { return (Vec<float>)vsqrtq_f32((float32x4_t)a); }
MYLIB_INLINE Vec<float> nearest(Vec<float> a) { return (Vec<float>)vrndnq_f32((float32x4_t)a); }
MYLIB_INLINE uint32_t bits_of(Vec<int32_t> mask) {
  return vaddvq_u32((uint32x4_t)(mask & Vec<int32_t>{1, 2, 4, 8}));
}

MYLIB_INLINE Vec<uint32_t> extend(Shorts shorts) {
  return (Vec<uint32_t>)vmovl_u16((uint16x4_t)shorts);
}
MYLIB_INLINE Vec<float> from_half(Shorts halves) {
  return (Vec<float>)vcvt_f32_f16((float16x4_t)halves);
}
MYLIB_INLINE Shorts to_half(Vec<float> x) { return (Shorts)vcvt_f16_f32((float32x4_t)x); }

}  // namespace mylib::isa
