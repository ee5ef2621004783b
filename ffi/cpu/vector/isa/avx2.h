#pragma once

#include <immintrin.h>

#include "cpu/vector/isa/common.h"

namespace jaxops::JAXOPS_ISA {

inline constexpr int kLanes = 8, kParts = 4, kTileRows = 6, kTileParts = 2;
typedef float F32 __attribute__((vector_size(32)));
typedef std::uint32_t U32 __attribute__((vector_size(32)));

JAXOPS_INLINE F32 Splat(float x) { return _mm256_set1_ps(x); }
JAXOPS_INLINE F32 Fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
JAXOPS_INLINE F32 Min(F32 a, F32 b) { return _mm256_min_ps(a, b); }
JAXOPS_INLINE F32 Max(F32 a, F32 b) { return _mm256_max_ps(a, b); }

JAXOPS_INLINE F32 LoadF16(const Half* p) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)p)); }
JAXOPS_INLINE void StoreF16(Half* p, F32 x) {
  _mm_storeu_si128((__m128i*)p, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
JAXOPS_INLINE U32 LoadU16(const Half* p) {
  return (U32)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)p));
}
JAXOPS_INLINE void StoreHighHalves(Half* p, U32 a, U32 b) {
  const __m256i packed = _mm256_packus_epi32((__m256i)(a >> 16), (__m256i)(b >> 16));
  _mm256_storeu_si256((__m256i*)p, _mm256_permute4x64_epi64(packed, 0xD8));
}

JAXOPS_INLINE F32 LoadQuads(const float* p, Index step) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(p)), _mm_loadu_ps(p + step), 1);
}
JAXOPS_INLINE F32 ZipLow(F32 a, F32 b) { return _mm256_unpacklo_ps(a, b); }
JAXOPS_INLINE F32 ZipHigh(F32 a, F32 b) { return _mm256_unpackhi_ps(a, b); }

}  // namespace jaxops::JAXOPS_ISA
