// What every instruction set's header builds on. Each defines, in jaxops::JAXOPS_ISA:
//
//   kLanes, kParts                lanes in a register, and registers in a Floats
//   kTileRows, kTileParts         a register tile is kTileRows x kTileParts registers
//   F32, U32                      one register
//   Splat, Fma
//   Min(a, b), Max(a, b)          NaN if b is
//   LoadF16, StoreF16, LoadU16    conversions of one register
//   StoreHighHalves(p, a, b)      the upper 16 bits of each lane of two registers
//   LoadQuads(p, step)            four floats from each of p, p + step, ...
//   ZipLow, ZipHigh               interleave two registers, within each four lanes
//
// The vector code calls no inline function from outside that namespace (see types.h).
#pragma once

#include "cpu/kernels.h"

#define JAXOPS_INLINE inline __attribute__((always_inline))
#define JAXOPS_LAMBDA __attribute__((always_inline))
#define JAXOPS_UNROLL _Pragma("GCC unroll 16")

namespace jaxops::JAXOPS_ISA {

using Half = std::uint16_t;

}  // namespace jaxops::JAXOPS_ISA
