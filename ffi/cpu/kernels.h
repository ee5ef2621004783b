// What each instruction set provides. Like types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// A packed block of the right operand, kBlockDepth x kBlockCols floats, fills half of a 512 KiB L2.
inline constexpr Index kBlockDepth = 256;
inline constexpr Index kBlockCols = 256;
// The padding keeps the rows of the packed left operand in different L1 sets.
inline constexpr Index kLeftStride = kBlockDepth + 16;
// The tallest register tile of any instruction set, and the most elements that any handles at once.
// Float32 rows that kernels read or write must have room up to a multiple of kMaxWidth.
inline constexpr Index kMaxTileRows = 12;
inline constexpr Index kMaxWidth = 32;

// Where packing puts element (row, col): data[row * row_step + col / W * group_step + col % W],
// with W = tile_cols. The last group of a row is filled up with zeros.
struct Packed {
  float* data;
  Index row_step, group_step;
};

using PackFunction = void (*)(const Source& from, Block block, Packed to, float* column_sums);

struct Packers {
  // Widens a block into `to`. Adds each column's sum to `column_sums`, unless that is null.
  PackFunction plain;
  // The same, with `to` receiving the transposed block. Rows of `to` are filled up to a multiple of 4.
  PackFunction transposed;
};

// out = left @ right + carry, for at most tile_rows rows. `left` has stride kLeftStride, `right` is
// in groups of (depth, rounded up to 4) x tile_cols, and `cols`, a multiple of tile_cols, is the stride of
// the others. `carry` may be null, or `out`.
using MultiplyFunction = void (*)(const float* left, const float* right, Index rows, Index cols, Index depth,
                                  const float* carry, float* out);

// For a CPU that multiplies pairs of bfloat16 as fast as floats. Each packed float holds two neighbours along
// the depth, and the packed depth counts pairs. Only pairs of rows take sums, of the unrounded values.
struct PairKernels {
  Packers of_rows, of_columns;
  MultiplyFunction multiply;
};

struct Kernels {
  const char* name;
  Index tile_rows, tile_cols;

  Packers pack;
  MultiplyFunction multiply;
  const PairKernels* pairs;  // May be null.
  // Finishes a block from float32 sums.
  void (*write_back)(const float* sums, Index stride, Block block, const Sink& to);

  // Each op family's own, which its kernels.h defines.
  const struct ArithmeticKernels* arithmetic;
  const struct CrossEntropyKernels* cross_entropy;
  const struct DropoutKernels* dropout;
  const struct GatedKernels* gated;
  const struct NormKernels* norm;
};

}  // namespace jaxops
