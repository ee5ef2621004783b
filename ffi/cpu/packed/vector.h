// Turns codes and scales into float32.
#pragma once

#include "cpu/packed/kernels.h"
#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {
namespace packed {

inline constexpr Index kRowsAhead = 8;

// GCC widens a register well only if it doubles it.
JAXOPS_INLINE I32 LoadCodes(const std::uint8_t* from) {
  typedef std::int8_t Bytes __attribute__((vector_size(kLanes)));
  typedef std::int16_t Shorts __attribute__((vector_size(2 * kLanes)));
  Bytes bytes;
  __builtin_memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(__builtin_convertvector(bytes, Shorts), I32);
}

template <bool has_table>
void UnpackWith(const Codes from, const Block block, float* to, Index stride) {
  for (Index row = block.row; row < block.row + block.rows; ++row, to += stride) {
    const std::uint8_t* const bytes = from.bytes + (has_table ? row / 2 : row) * from.cols + block.col;
    const float* const scales = from.scales + row / from.block * from.cols + block.col;
    const int shift = row % 2 * 4;
    const auto unpack = [&](Index col, const std::uint8_t* codes, const Floats& factors) JAXOPS_LAMBDA {
      Floats units;
      JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
        const I32 wide = LoadCodes(codes + i * kLanes);
        units.part[i] =
            has_table ? LookUp(from.table, (U32)wide >> shift & 15) : __builtin_convertvector(wide, F32);
      }
      Store(to + col, Round(units * factors, from.round_to));
    };
    Index col = 0;
    for (; col + kWidth <= block.cols; col += kWidth) {
      PrefetchLine(bytes, 1, col + kRowsAhead * from.cols);
      unpack(col, bytes + col, Load(scales + col));
    }
    if (col < block.cols) {
      std::uint8_t padded[kWidth] = {};
      __builtin_memcpy(padded, bytes + col, block.cols - col);
      unpack(col, padded, Load(Input{scales}, col, Partial{block.cols - col}));
    }
  }
}

inline void Unpack(const Codes& from, Block block, float* to, Index stride) {
  (from.table ? UnpackWith<true> : UnpackWith<false>)(from, block, to, stride);
}

}  // namespace packed

inline constexpr PackedKernels kPacked = {packed::Unpack};

}  // namespace jaxops::JAXOPS_ISA
