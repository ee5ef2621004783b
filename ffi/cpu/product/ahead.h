// Memory that a product is about to pack. Packing alone would wait for each row, since rows are short and lie
// in different pages. So the multiplying, which needs no memory, fetches them a few lines at a time.
#pragma once

#include "cpu/arrays.h"
#include "cpu/kernels.h"

namespace jaxops {

class Ahead {
 public:
  // As many of the block's rows as there is room for. They may lie outside the source, which does no harm.
  void Add(const Source& source, Block block) {
    for (const Input& array : {source.values, source.preactivation}) {
      if (!array.data || block.cols == 0) continue;
      const Index size = Bytes(array.dtype, 1), lines = CeilDiv(block.cols * size, 64);
      for (Index row = 0; row < block.rows && count_ < kMostRuns; ++row) {
        const Index at = (block.row + row) * source.stride + block.col;
        runs_[count_++] = {reinterpret_cast<std::uintptr_t>(array.data) + at * size, lines};
        lines_ += lines;
      }
    }
  }

  void GiveTo(Strip& strip) const {
    strip.ahead = runs_;
    strip.lines_ahead = lines_;
  }

 private:
  static constexpr Index kMostRuns = 4 * kMaxTileRows;
  Lines runs_[kMostRuns];
  Index count_ = 0, lines_ = 0;
};

}  // namespace jaxops
