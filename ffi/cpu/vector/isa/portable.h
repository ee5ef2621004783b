// The baseline: the compiler's generic vectors, with no fused multiply-add or float16 instructions.
#pragma once

#include "cpu/vector/isa/common.h"

#ifndef JAXOPS_LANES
#define JAXOPS_LANES 4
#define JAXOPS_TILE_ROWS 4
#endif

namespace jaxops::JAXOPS_ISA {

inline constexpr int kLanes = JAXOPS_LANES, kParts = 2, kTileRows = JAXOPS_TILE_ROWS, kTileParts = 2;
inline constexpr bool kIsPortable = true;
typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t U32 __attribute__((vector_size(4 * kLanes)));
using I32 = decltype(F32{} < F32{});
typedef Half U16 __attribute__((vector_size(2 * kLanes)));

JAXOPS_INLINE F32 Splat(float x) { return x - F32{}; }
JAXOPS_INLINE F32 Fma(F32 a, F32 b, F32 c) { return a * b + c; }
JAXOPS_INLINE F32 Min(F32 a, F32 b) { return a < b ? a : b; }
JAXOPS_INLINE F32 Max(F32 a, F32 b) { return a > b ? a : b; }

JAXOPS_INLINE U32 LoadU16(const Half* p) {
  U16 halves;
  __builtin_memcpy(&halves, p, sizeof halves);
  return __builtin_convertvector(halves, U32);
}

JAXOPS_INLINE void StoreU16(Half* p, U32 x) {
  const U16 halves = __builtin_convertvector(x, U16);
  __builtin_memcpy(p, &halves, sizeof halves);
}

JAXOPS_INLINE void StoreHighHalves(Half* p, U32 a, U32 b) {
  StoreU16(p, a >> 16);
  StoreU16(p + kLanes, b >> 16);
}

// Neither conversion goes through a float32 subnormal, which would be flushed.
inline constexpr std::uint32_t kRebias = (127 - 15) << 23;

JAXOPS_INLINE F32 LoadF16(const Half* p) {
  const U32 half = LoadU16(p), size = half & 0x7FFF;
  const U32 normal = (size << 13) + kRebias;
  const U32 subnormal = (U32)(__builtin_convertvector((I32)size, F32) * 0x1p-24f);
  const U32 finite = (I32)size < 0x400 ? subnormal : normal;
  return (F32)(((I32)size < 0x7C00 ? finite : normal + kRebias) | (half & 0x8000) << 16);
}

JAXOPS_INLINE void StoreF16(Half* p, F32 x) {
  const U32 size = (U32)x & 0x7FFFFFFF;
  const U32 normal = (size - kRebias + 0xFFF + (size >> 13 & 1)) >> 13;
  // Floats just above 0.5 are spaced like float16's subnormals, so the addition does the rounding.
  const U32 subnormal = (U32)((F32)size + 0.5f) & 0x7FF;
  U32 half = (F32)size < 0x1p-14f ? subnormal : normal;
  half = (F32)size >= 0x1p16f ? U32{} + 0x7C00 : half;
  half = x != x ? U32{} + 0x7E00 : half;
  StoreU16(p, half | ((U32)x >> 16 & 0x8000));
}

JAXOPS_INLINE F32 LoadQuads(const float* p, Index step) {
  F32 x{};
  JAXOPS_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = p[i / 4 * step + i % 4];
  return x;
}

JAXOPS_INLINE F32 Zip(F32 a, F32 b, int first) {
  F32 x{};
  JAXOPS_UNROLL for (int i = 0; i < kLanes; i += 2) {
    const int source = i / 4 * 4 + first + i % 4 / 2;
    x[i] = a[source];
    x[i + 1] = b[source];
  }
  return x;
}
JAXOPS_INLINE F32 ZipLow(F32 a, F32 b) { return Zip(a, b, 0); }
JAXOPS_INLINE F32 ZipHigh(F32 a, F32 b) { return Zip(a, b, 2); }

JAXOPS_INLINE F32 LookUp(const float* table, U32 places) {
  F32 x{};
  JAXOPS_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = table[places[i]];
  return x;
}

struct Levels {
  static constexpr Index kPerWord = 2;
  static constexpr bool kUnsignedRight = false;
  static JAXOPS_INLINE U32 AddProducts(U32 word, U32 words, U32 sum) {
    const I32 low = ((I32)(word << 16) >> 16) * ((I32)(words << 16) >> 16);
    return sum + (U32)(low + ((I32)word >> 16) * ((I32)words >> 16));
  }
};

}  // namespace jaxops::JAXOPS_ISA

#include "cpu/vector/isa/generic.h"
