// For narrow rows that run as one: an operand that they share is spelt out first, and the terms of its
// gradient are added up afterwards.
#pragma once

#include "cpu/arithmetic/kernels.h"
#include "cpu/runs.h"

namespace jaxops {

// One operand, over `rows` neighbouring rows of `cols`.
class NarrowRows {
 public:
  // `first` is the operand along the first of them.
  NarrowRows(const Kernels& kernels, const RowOperand& first, bool varies_by_row, Index rows, Index cols);

  RowOperand AsOneRow();
  // After the kernel has run.
  void AddUpTerms();

 private:
  bool shared() const { return first_.broadcast || !varies_by_row_; }

  const RowOperand first_;
  const bool varies_by_row_;
  const Index rows_, cols_;
  float values_[kMaxNarrowElements + kMaxWidth], terms_[kMaxNarrowElements + 4];
};

}  // namespace jaxops
