#pragma once

// GCC 12 warns about the deliberately undefined registers inside its own intrinsics.
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "cpu/vector/isa/common.h"

namespace jaxops::JAXOPS_ISA {

inline constexpr int kLanes = 16, kParts = 2, kTileRows = 12, kTileParts = 2;
inline constexpr bool kIsPortable = false;
typedef float F32 __attribute__((vector_size(64)));
typedef std::uint32_t U32 __attribute__((vector_size(64)));

JAXOPS_INLINE F32 Splat(float x) { return _mm512_set1_ps(x); }
JAXOPS_INLINE F32 Fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
JAXOPS_INLINE F32 Min(F32 a, F32 b) { return _mm512_min_ps(a, b); }
JAXOPS_INLINE F32 Max(F32 a, F32 b) { return _mm512_max_ps(a, b); }

JAXOPS_INLINE F32 LoadF16(const Half* p) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)p)); }
JAXOPS_INLINE void StoreF16(Half* p, F32 x) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
JAXOPS_INLINE U32 LoadU16(const Half* p) {
  return (U32)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)p));
}
JAXOPS_INLINE void StoreHighHalves(Half* p, U32 a, U32 b) {
  _mm256_storeu_si256((__m256i*)p, _mm512_cvtepi32_epi16((__m512i)(a >> 16)));
  _mm256_storeu_si256((__m256i*)(p + kLanes), _mm512_cvtepi32_epi16((__m512i)(b >> 16)));
}

#define JAXOPS_HAS_MASKS
// The first bytes of a register's worth, and zeros after them. Nothing beyond them is touched.
JAXOPS_INLINE __mmask64 FirstBytes(Index count) {
  return count >= 64 ? ~0ull : count > 0 ? (1ull << count) - 1 : 0;
}
JAXOPS_INLINE F32 LoadBytes(const char* p, Index count) {
  return (F32)_mm512_maskz_loadu_epi8(FirstBytes(count), p);
}
JAXOPS_INLINE void StoreBytes(char* p, Index count, F32 x) {
  _mm512_mask_storeu_epi8(p, FirstBytes(count), (__m512i)x);
}

JAXOPS_INLINE F32 LoadQuads(const float* p, Index step) {
  __m512 x = _mm512_castps128_ps512(_mm_loadu_ps(p));
  x = _mm512_insertf32x4(x, _mm_loadu_ps(p + step), 1);
  x = _mm512_insertf32x4(x, _mm_loadu_ps(p + 2 * step), 2);
  return _mm512_insertf32x4(x, _mm_loadu_ps(p + 3 * step), 3);
}
JAXOPS_INLINE F32 ZipLow(F32 a, F32 b) { return _mm512_unpacklo_ps(a, b); }
JAXOPS_INLINE F32 ZipHigh(F32 a, F32 b) { return _mm512_unpackhi_ps(a, b); }

JAXOPS_INLINE F32 LookUp(const float* table, U32 places) {
  return _mm512_permutexvar_ps((__m512i)places, _mm512_loadu_ps(table));
}

struct Levels {
  static constexpr Index kPerWord = 2;
  static constexpr bool kUnsignedRight = false;
  static JAXOPS_INLINE U32 AddProducts(U32 word, U32 words, U32 sum) {
    return sum + (U32)_mm512_madd_epi16((__m512i)word, (__m512i)words);
  }
};

}  // namespace jaxops::JAXOPS_ISA

#include "cpu/vector/isa/generic.h"
