// A matrix that isn't stored as one. A product has each block made just before it packs it.
#pragma once

#include "cpu/arrays.h"
#include "cpu/kernels.h"

namespace jaxops {

class Maker {
 public:
  // Each row of `to` has room up to a multiple of kMaxWidth.
  virtual void Make(const Kernels& kernels, Block block, float* to, Index stride) const = 0;

 protected:
  ~Maker() = default;
};

// The same matrix, from this row and column on.
inline Source From(Source source, Index row, Index col) {
  source.values = From(source.values, row * source.stride + col);
  source.preactivation = From(source.preactivation, row * source.stride + col);
  source.origin_row += row, source.origin_col += col;
  return source;
}

}  // namespace jaxops
