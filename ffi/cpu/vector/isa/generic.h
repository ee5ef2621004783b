// What an instruction set has no shortcut for, from its LoadU16(p) and StoreHighHalves(p, a, b).
#pragma once

namespace jaxops::JAXOPS_ISA {

JAXOPS_INLINE F32 LoadBF16(const Half* p) { return (F32)(LoadU16(p) << 16); }
JAXOPS_INLINE void StoreBF16(Half* p, F32 a, F32 b) {
  StoreHighHalves(p, RoundToBF16<U32>(a), RoundToBF16<U32>(b));
}
JAXOPS_INLINE U32 RotateLeft(U32 x, int bits) { return x << bits | x >> (32 - bits); }

}  // namespace jaxops::JAXOPS_ISA
