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

// Words of a row of the left operand, `step` apart.
struct Run {
  Index offset, count;
};

// Like a Strip of any height, but its left operand lies where it is, as windows do in an image. Row r is the
// runs from lefts[r]. Both `lefts` and `out` go on to a multiple of kMaxTileRows rows.
struct Gathered {
  Index rows, cols;
  const float* const* lefts;
  const Run* runs;
  Index run_count, step;
  const float* right;
  Index right_step, group_step;  // As in Packed.
  float* out;
  Index stride;
  bool adds;
};

using GatherFunction = void (*)(const Gathered& product);

// One way to multiply. Each packed word holds `per_word` neighbours along the depth, and a Strip's depth
// counts words. SelectMicrokernel chooses among them.
struct Microkernel {
  Index tile_rows, tile_cols, per_word;
  DType operands;  // What the packers round to.
  // For a factor whose stored rows run along the contraction, and for one whose columns do. Only the first
  // take sums, which are of the unrounded values.
  Packers of_rows, of_columns;
  MultiplyFunction multiply;
  GatherFunction gather;  // Null for int8.
  // If its sums are int32: turns a block of them into floats, times the scales of their rows and columns.
  void (*scale)(float* sums, Index stride, Block block, const float* of_rows,
                const float* of_columns) = nullptr;
};

struct Kernels {
  const char* name;
  Index tile_rows, tile_cols;

  Packers pack;  // To float32.
  const Microkernel* floats;
  const Microkernel* pairs;   // Null, unless the CPU multiplies pairs of bfloat16 as fast as floats.
  const Microkernel* levels;  // For int8 from -127 to 127, stored with the depth last.
  // For depthwise layers, on floats: each column has its own left operand, which is that many words on.
  GatherFunction gather_by_column;
  // Finishes a block from float32 sums.
  void (*write_back)(const float* sums, Index stride, Block block, const Sink& to);

  // Each op family's own, which its kernels.h defines.
  const struct ArithmeticKernels* arithmetic;
  const struct AttentionKernels* attention;
  const struct CrossEntropyKernels* cross_entropy;
  const struct DropoutKernels* dropout;
  const struct GatedKernels* gated;
  const struct GroupNormKernels* group_norm;
  const struct NormKernels* norm;
  const struct PackedKernels* packed;
  const struct QuantizeKernels* quantize;
};

}  // namespace jaxops
