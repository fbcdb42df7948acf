// Exact dot products of bytes, four to a 32-bit lane. Each isa/dot_*.h defines, in mylib::isa:
//
//   kWeightOffset          A weight is an int8, stored with this added.
//   kLargestPair           The most that two neighbouring codes may add up to, in either sign.
//   kDotRows               How many rows of codes fit in registers beside four sums each.
//   Codes spread(word)     Four int8 codes, ready to meet every lane.
//   Codes as_codes(words)  Four int8 codes for each lane.
//   dot(sums, codes, w)    Adds to each lane its four stored weights times the four codes.
//   store_bytes(to, lanes) Stores the lowest byte of each lane.
//   pack_bytes(parts)      Four vectors of numbers from 0 to 255 as one of bytes.
//
// For weights from 0 to 15 there are `dot_nibbles`, as `dot` but for at most eight calls, and then
// `finish_nibbles`, which gives the sums. kNibbleRows is their kDotRows.
#pragma once

#include "common/simd.h"

#if defined(MYLIB_AVX512)
#include "common/isa/dot_avx512.h"
#elif defined(MYLIB_AVX2)
#include "common/isa/dot_avx2.h"
#elif defined(MYLIB_NEON)
#include "common/isa/dot_neon.h"
#else
#include "common/isa/dot_portable.h"
#endif

namespace mylib::isa {

template <class V>
MYLIB_INLINE Vec<uint8_t> pack_bytes(const V* parts) {
  Vec<uint8_t> bytes;
  MYLIB_UNROLL
  for (int n = 0; n < 4; ++n)
    store_bytes(reinterpret_cast<char*>(&bytes) + n * kLanes<float>, parts[n]);
  return bytes;
}

}  // namespace mylib::isa
