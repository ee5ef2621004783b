// A stack of frozen matrices in 8 or 4 bits, read as one tall matrix.
#pragma once

#include "cpu/packed/kernels.h"
#include "cpu/parallel.h"
#include "cpu/product/maker.h"

namespace jaxops {

class PackedStack final : public Maker {
 public:
  // Each matrix has so many rows, and its own bytes and scales. A block that is made lies within one.
  PackedStack(const Codes& codes, Index rows) : codes_(codes), rows_(rows) {}

  void Make(const Kernels& kernels, Block block, float* to, Index stride) const override;

  // All of the first `count` matrices.
  void Unpack(const Context& context, Index count, Output to) const;

 private:
  Codes codes_;
  Index rows_;
};

}  // namespace jaxops
