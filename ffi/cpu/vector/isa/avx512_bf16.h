// AVX-512 with its instructions for pairs of bfloat16, as pairs.cc needs them.
#pragma once

#include "cpu/vector/isa/avx512.h"

namespace jaxops::JAXOPS_ISA {

JAXOPS_INLINE F32 PairNeighbours(F32 a, F32 b) { return (F32)_mm512_cvtne2ps_pbh(b, a); }

JAXOPS_INLINE F32 PairLanes(F32 a, F32 b) {
  constexpr U32 kLane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (F32)_mm512_permutexvar_epi16((__m512i)(kLane | (kLane + kLanes) << 16),
                                       (__m512i)PairNeighbours(a, b));
}

JAXOPS_INLINE F32 AddPairProducts(const float* pair, F32 pairs, F32 sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)Splat(*pair), (__m512bh)pairs);
}

}  // namespace jaxops::JAXOPS_ISA
