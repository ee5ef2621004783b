// Cuts a product into tasks. A task computes one tile of the result over one slice of the depth.
#pragma once

#include "cpu/product/product.h"

namespace jaxops {

// A tile's packed left operand and its running sums must fit in a thread's scratch.
inline constexpr Index kMaxRowsPerTask = 1152;
inline constexpr Index kMaxColsPerTask = 4096;
inline constexpr Index kMaxSumsPerTask = 1600 * 1024;

struct Tiling {
  // These fix the order of every sum, so they depend on the shape alone.
  Index block_depth, slice_depth, slices;
  // These change no bit of the result, and follow the thread count.
  Index rows, cols, row_tiles, col_tiles;

  Index tasks() const { return row_tiles * col_tiles * slices; }
};

// The estimated time of a rows x cols tile over `depth`, in multiply-adds.
double TileCost(const Product& product, Index rows, Index cols, Index depth);

Tiling PlanTiling(const Product& product, const Microkernel& micro, Index threads);

}  // namespace jaxops
