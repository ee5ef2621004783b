// A long sum is cut into slices by its shape alone. Threads take the slices in any order, and they
// are added up in a fixed one, so the result doesn't depend on the thread count.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"

namespace jaxops {

// Writes one row of `sink` from `count` slices of it, which are `stride` apart.
template <typename T>
void WriteSumOfSlices(const Kernels& kernels, const T* slices, Index count, Index stride, Index row,
                      Index cols, const Sink& sink) {
  for (Index col = 0; col < cols; col += kBlockCols) {
    const Index width = std::min(kBlockCols, cols - col);
    double total[kBlockCols] = {};
    for (Index slice = 0; slice < count; ++slice) {
      for (Index i = 0; i < width; ++i) total[i] += slices[slice * stride + col + i];
    }
    float narrowed[kBlockCols];
    std::copy_n(total, kBlockCols, narrowed);
    kernels.write_back(narrowed, 0, {row, col, 1, width}, sink);
  }
}

}  // namespace jaxops
