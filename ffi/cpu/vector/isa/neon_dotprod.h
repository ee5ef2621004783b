// NEON with Armv8.2's dot products, as quads.cc needs it.
#pragma once

#include "cpu/vector/isa/neon.h"

namespace jaxops::JAXOPS_ISA {

struct Quads {
  static constexpr Index kPerWord = 4;
  static constexpr bool kUnsignedRight = false;
  static JAXOPS_INLINE U32 AddProducts(U32 word, U32 words, U32 sum) {
    return (U32)vdotq_s32((int32x4_t)sum, (int8x16_t)words, (int8x16_t)word);
  }
};

}  // namespace jaxops::JAXOPS_ISA
