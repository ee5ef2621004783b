#pragma once

#include <immintrin.h>

#include "cpu/vector/isa/common.h"

namespace jaxops::JAXOPS_ISA {

inline constexpr int kLanes = 8, kParts = 4, kTileRows = 6, kTileParts = 2;
inline constexpr bool kIsPortable = false;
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

// The broadcast is part of the load, which leaves one shuffle to do.
JAXOPS_INLINE F32 LoadBF16(const Half* p) {
  const U32 order = {0x0100FFFF, 0x0302FFFF, 0x0504FFFF, 0x0706FFFF,
                     0x0908FFFF, 0x0B0AFFFF, 0x0D0CFFFF, 0x0F0EFFFF};
  return (F32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)p)),
                                  (__m256i)order);
}

// Rounds in 16-bit lanes, both registers at once.
JAXOPS_INLINE void StoreBF16(Half* p, F32 a, F32 b) {
  const U32 order = {0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A,
                     0x05040100, 0x0D0C0908, 0x07060302, 0x0F0E0B0A};
  const __m256i first = _mm256_shuffle_epi8((__m256i)a, (__m256i)order);
  const __m256i second = _mm256_shuffle_epi8((__m256i)b, (__m256i)order);
  const __m256i low = _mm256_unpacklo_epi64(first, second), high = _mm256_unpackhi_epi64(first, second);
  // The carry of low + 0x7FFF + (high & 1). The average adds the missing 1, and keeps the 17th bit.
  const __m256i bias = (high & _mm256_set1_epi16(1)) | _mm256_set1_epi16(0x7FFE);
  __m256i rounded = _mm256_add_epi16(high, _mm256_srli_epi16(_mm256_avg_epu16(low, bias), 15));
  if (__builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)), 0)) {
    rounded |= _mm256_packs_epi32((__m256i)(a != a), (__m256i)(b != b));
  }
  _mm256_storeu_si256((__m256i*)p, _mm256_permute4x64_epi64(rounded, 0xD8));
}

JAXOPS_INLINE U32 RotateLeft(U32 x, int bits) {
  if (bits % 8) return x << bits | x >> (32 - bits);
  const U32 identity = {0x03020100, 0x07060504, 0x0B0A0908, 0x0F0E0D0C,
                        0x03020100, 0x07060504, 0x0B0A0908, 0x0F0E0D0C};
  return (U32)_mm256_shuffle_epi8((__m256i)x, (__m256i)(identity << bits | identity >> (32 - bits)));
}

JAXOPS_INLINE F32 LoadQuads(const float* p, Index step) {
  return _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(p)), _mm_loadu_ps(p + step), 1);
}
JAXOPS_INLINE F32 ZipLow(F32 a, F32 b) { return _mm256_unpacklo_ps(a, b); }
JAXOPS_INLINE F32 ZipHigh(F32 a, F32 b) { return _mm256_unpackhi_ps(a, b); }

JAXOPS_INLINE F32 LookUp(const float* table, U32 places) {
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)places),
                          _mm256_permutevar8x32_ps(_mm256_loadu_ps(table + 8), (__m256i)places),
                          (F32)(places << 28));
}

// vpmaddubsw would take four levels, but it saturates.
struct Levels {
  static constexpr Index kPerWord = 2;
  static constexpr bool kUnsignedRight = false;
  static JAXOPS_INLINE U32 AddProducts(U32 word, U32 words, U32 sum) {
    return sum + (U32)_mm256_madd_epi16((__m256i)word, (__m256i)words);
  }
};

}  // namespace jaxops::JAXOPS_ISA
