// What each instruction set provides. Like types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

// A packed block of the right operand, kBlockDepth x kBlockCols floats, fills half of a 512 KiB L2.
inline constexpr Index kBlockDepth = 256;
inline constexpr Index kBlockCols = 256;
// The padding keeps the rows of the packed left operand in different L1 sets.
inline constexpr Index kLeftStride = kBlockDepth + 16;
// Rows of a block are too short and too far apart for the hardware to prefetch them, so packing does.
inline constexpr Index kPrefetchRows = 8;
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

// Cache lines that follow one another.
struct Lines {
  std::uintptr_t address;
  Index count;
};

// out = left @ right + carry, for at most tile_rows rows. `cols` is a multiple of tile_cols.
struct Strip {
  Index rows, cols, depth;
  const float* left;   // Its stride is kLeftStride.
  const float* right;  // In groups of depth x tile_cols.
  Index group_step;
  const float* carry;  // May be null, or `out`.
  float* out;
  Index stride;          // Of those two.
  bool prefetches_left;  // Whether the next call will use the rows that follow.
  // To be fetched into L2 on the way: runs of this many lines in all.
  const Lines* ahead = nullptr;
  Index lines_ahead = 0;
};

using MultiplyFunction = void (*)(const Strip& strip);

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
  const struct AttentionKernels* attention;
  const struct CrossEntropyKernels* cross_entropy;
  const struct DropoutKernels* dropout;
  const struct GatedKernels* gated;
  const struct NormKernels* norm;
};

}  // namespace jaxops
