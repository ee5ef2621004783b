// What every instruction set's header builds on. Each defines, in jaxops::JAXOPS_ISA:
//
//   kLanes, kParts                lanes in a register, and registers in a Floats
//   kTileRows, kTileParts         a register tile is kTileRows x kTileParts registers
//   kIsPortable                   whether it is the fallback, whose speed matters little
//   F32, U32                      one register
//   Splat, Fma
//   Min(a, b), Max(a, b)          NaN if b is
//   LoadF16, StoreF16, LoadBF16   conversions of one register
//   StoreBF16(p, a, b)            two registers, rounded as by RoundToBF16
//   RotateLeft(x, bits)
//   LoadQuads(p, step)            four floats from each of p, p + step, ...
//   ZipLow, ZipHigh               interleave two registers, within each four lanes
//   LookUp(table, places)         from 16 floats
//   Levels                        how it multiplies int8, as levels.h describes
//
// The vector code calls no inline function from outside that namespace (see types.h).
#pragma once

#include "cpu/kernels.h"

// A sanitized or unoptimised build would take minutes over all the inlined copies.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || !defined(__OPTIMIZE__)
#define JAXOPS_LAMBDA
#else
#define JAXOPS_LAMBDA __attribute__((always_inline))
#endif
#define JAXOPS_INLINE inline JAXOPS_LAMBDA
#define JAXOPS_UNROLL _Pragma("GCC unroll 16")

namespace jaxops::JAXOPS_ISA {

using Half = std::uint16_t;

// Rounds to nearest even, leaving the bfloat16 in the upper half of each lane.
template <typename Bits, typename Register>
JAXOPS_INLINE Bits RoundToBF16(Register x) {
  const Bits bits = (Bits)x;
  // All ones is a NaN. Rounding a NaN's own bits could turn it into inf or zero.
  return (bits + 0x7FFF + (bits >> 16 & 1)) | (Bits)(x != x);
}

}  // namespace jaxops::JAXOPS_ISA
