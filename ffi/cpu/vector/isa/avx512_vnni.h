// AVX-512 with VNNI, as quads.cc needs it.
#pragma once

#include "cpu/vector/isa/avx512.h"

namespace jaxops::JAXOPS_ISA {

struct Quads {
  static constexpr Index kPerWord = 4;
  static constexpr bool kUnsignedRight = true;
  static JAXOPS_INLINE U32 AddProducts(U32 word, U32 words, U32 sum) {
    return (U32)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)words, (__m512i)word);
  }
};

}  // namespace jaxops::JAXOPS_ISA
