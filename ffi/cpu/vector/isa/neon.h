#pragma once

#include <arm_neon.h>

#include "cpu/vector/isa/common.h"

namespace jaxops::JAXOPS_ISA {

inline constexpr int kLanes = 4, kParts = 4, kTileRows = 6, kTileParts = 4;
inline constexpr bool kIsPortable = false;
using F32 = float32x4_t;
using U32 = uint32x4_t;

JAXOPS_INLINE F32 Splat(float x) { return vdupq_n_f32(x); }
JAXOPS_INLINE F32 Fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
JAXOPS_INLINE F32 Min(F32 a, F32 b) { return vminq_f32(a, b); }
JAXOPS_INLINE F32 Max(F32 a, F32 b) { return vmaxq_f32(a, b); }

JAXOPS_INLINE F32 LoadF16(const Half* p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
JAXOPS_INLINE void StoreF16(Half* p, F32 x) { vst1_u16(p, vreinterpret_u16_f16(vcvt_f16_f32(x))); }
JAXOPS_INLINE U32 LoadU16(const Half* p) { return vmovl_u16(vld1_u16(p)); }
JAXOPS_INLINE void StoreHighHalves(Half* p, U32 a, U32 b) {
  vst1q_u16(p, vcombine_u16(vshrn_n_u32(a, 16), vshrn_n_u32(b, 16)));
}

JAXOPS_INLINE F32 LoadQuads(const float* p, Index) { return vld1q_f32(p); }
JAXOPS_INLINE F32 ZipLow(F32 a, F32 b) { return vzip1q_f32(a, b); }
JAXOPS_INLINE F32 ZipHigh(F32 a, F32 b) { return vzip2q_f32(a, b); }

JAXOPS_INLINE F32 LookUp(const float* table, U32 places) {
  const uint8x16_t bytes = (uint8x16_t)(places * 0x04040404 + 0x03020100);
  return (F32)vqtbl4q_u8(vld1q_u8_x4(reinterpret_cast<const std::uint8_t*>(table)), bytes);
}

// Two products of levels fit an int16, since no level is -128.
struct Levels {
  static constexpr Index kPerWord = 4;
  static constexpr bool kUnsignedRight = false;
  static JAXOPS_INLINE U32 AddProducts(U32 word, U32 words, U32 sum) {
    const int8x16_t a = (int8x16_t)word, b = (int8x16_t)words;
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b));
    return (U32)vpadalq_s16((int32x4_t)sum, pairs);
  }
};

}  // namespace jaxops::JAXOPS_ISA

#include "cpu/vector/isa/generic.h"
