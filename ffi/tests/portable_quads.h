// VNNI in portable code, so that any CPU can test what cpu/vector/quads.cc does with it.
#pragma once

#include "cpu/vector/isa/portable.h"

namespace jaxops::JAXOPS_ISA {

struct Quads {
  static constexpr Index kPerWord = 4;
  static constexpr bool kUnsignedRight = true;
  static JAXOPS_INLINE U32 AddProducts(U32 word, U32 words, U32 sum) {
    for (int i = 0; i < 32; i += 8) sum += (U32)((I32)(word << (24 - i)) >> 24) * (words >> i & 0xFF);
    return sum;
  }
};

}  // namespace jaxops::JAXOPS_ISA
