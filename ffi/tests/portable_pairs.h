// What cpu/vector/pairs.cc needs, in portable code, so that any CPU can test it.
#pragma once

#include "cpu/vector/isa/portable.h"

namespace jaxops::JAXOPS_ISA {

JAXOPS_INLINE F32 PairNeighbours(F32 a, F32 b) {
  Half halves[2 * kLanes];
  StoreBF16(halves, a, b);
  __builtin_memcpy(&a, halves, sizeof a);
  return a;
}

JAXOPS_INLINE F32 PairLanes(F32 a, F32 b) {
  return (F32)(RoundToBF16<U32>(a) >> 16 | (RoundToBF16<U32>(b) & 0xFFFF0000));
}

JAXOPS_INLINE F32 AddPairProducts(const float* pair, F32 pairs, F32 sum) {
  std::uint32_t bits;
  __builtin_memcpy(&bits, pair, sizeof bits);
  const U32 a = U32{} + bits, b = (U32)pairs;
  return sum + (F32)(a & 0xFFFF0000) * (F32)(b & 0xFFFF0000) + (F32)(a << 16) * (F32)(b << 16);
}

}  // namespace jaxops::JAXOPS_ISA
