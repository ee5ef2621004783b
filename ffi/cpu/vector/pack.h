// Reading operands into float32 blocks: widening, rounding, the activation's gradient, column sums.
#pragma once

#include "cpu/vector/activations.h"
#include "cpu/vector/rows.h"

namespace jaxops::JAXOPS_ISA {

template <Activation kind, typename Lanes>
JAXOPS_INLINE Floats Read(const Source& from, Index at, Lanes lanes, DType round_to) {
  const Index ahead = at + kPrefetchRows * from.stride;
  Prefetch(Typed(from.values, lanes), ahead);
  const Floats x = Load(from.values, at, lanes);
  if constexpr (kind == Activation::kIdentity) {
    return Round(x, round_to);
  } else {
    Prefetch(Typed(from.preactivation, lanes), ahead);
    return x * Activate<kind>(Load(from.preactivation, at, lanes)).slope;
  }
}

template <Activation kind>
void PackWith(const Source from, const Block block, const Packed to, float* column_sums) {
  const DType round_to = from.round_to == from.values.dtype ? DType::kF32 : from.round_to;
  for (Index row = 0; row < block.rows; ++row) {
    const Index start = (block.row + row) * from.stride + block.col;
    float* group = to.data + row * to.row_step;
    const auto pack = [&](Index col, auto lanes) JAXOPS_LAMBDA {
      const Floats x = Read<kind>(from, start + col, lanes, round_to);
      if (column_sums) Store(column_sums + col, Load(column_sums + col) + x);
      JAXOPS_UNROLL for (int i = 0; i < kParts; ++i) {
        StoreRegister(group + i / kTileParts * to.group_step + i % kTileParts * kLanes, x.part[i]);
      }
      group += kParts / kTileParts * to.group_step;
    };
    ForEachGroupOf<kind == Activation::kIdentity>(block.cols, pack, from.values, from.preactivation);
  }
}

inline void Pack(const Source& from, Block block, Packed to, float* column_sums) {
  WithActivation(from.activation,
                 [&](auto kind) { PackWith<decltype(kind)::value>(from, block, to, column_sums); });
}

inline constexpr Index kStageCols = 256;

// The first four columns of kLanes rows, each as a register.
JAXOPS_INLINE void TransposeQuads(const float* from, Index stride, F32* columns) {
  F32 rows[4];
  JAXOPS_UNROLL for (int r = 0; r < 4; ++r) rows[r] = LoadQuads(from + r * stride, 4 * stride);
  const F32 even_low = ZipLow(rows[0], rows[2]), even_high = ZipHigh(rows[0], rows[2]);
  const F32 odd_low = ZipLow(rows[1], rows[3]), odd_high = ZipHigh(rows[1], rows[3]);
  columns[0] = ZipLow(even_low, odd_low), columns[1] = ZipHigh(even_low, odd_low);
  columns[2] = ZipLow(even_high, odd_high), columns[3] = ZipHigh(even_high, odd_high);
}

// Moves four columns of the kTileCols staged rows to four rows of `to`.
JAXOPS_INLINE void TransposeFourColumns(const float* stage, float* to, Index row_step) {
  JAXOPS_UNROLL for (int i = 0; i < kTileParts; ++i) {
    F32 columns[4];
    TransposeQuads(stage + i * kLanes * kTileCols, kTileCols, columns);
    JAXOPS_UNROLL for (int c = 0; c < 4; ++c) StoreRegister(to + i * kLanes + c * row_step, columns[c]);
  }
}

// `pack` makes one float of each `down` x `across` elements.
template <PackFunction pack, Index down = 1, Index across = 1>
void PackTransposed(const Source& from, Block block, Packed to, float* column_sums) {
  // Squares of kTileCols x kTileCols. The padding keeps them in different L1 sets.
  constexpr Index kSquare = kTileCols * kTileCols + 16;
  alignas(64) float stage[kStageCols / kTileCols * kSquare];
  for (Index col = 0; col * across < block.cols; col += kStageCols) {
    for (Index row = 0; row * down < block.rows; row += kTileCols) {
      const Block part{block.row + row * down, block.col + col * across,
                       Least(kTileCols * down, block.rows - row * down),
                       Least(kStageCols * across, block.cols - col * across)};
      pack(from, part, {stage, kTileCols, kSquare}, column_sums ? column_sums + col : nullptr);
      const Index rows = (part.rows + down - 1) / down, cols = (part.cols + across - 1) / across;
      for (Index r = rows; r < kTileCols; ++r) {
        for (Index c = 0; c < cols; c += kTileCols) {
          __builtin_memset(stage + c / kTileCols * kSquare + r * kTileCols, 0, kTileCols * sizeof(float));
        }
      }
      float* group = to.data + col * to.row_step + row / kTileCols * to.group_step;
      for (Index c = 0; c < cols; c += 4) {
        TransposeFourColumns(stage + c / kTileCols * kSquare + c % kTileCols, group + c * to.row_step,
                             to.row_step);
      }
    }
  }
}

}  // namespace jaxops::JAXOPS_ISA
