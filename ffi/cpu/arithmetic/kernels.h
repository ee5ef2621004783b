// What arithmetic's vector code provides. Like cpu/types.h, this header has no function bodies.
#pragma once

#include "cpu/types.h"

namespace jaxops {

enum class Arithmetic { kAdd, kSubtract, kMultiply, kDivide };

// One operand of an arithmetic op, along one row of the result.
struct RowOperand {
  Input values;            // Absent if no wanted gradient depends on it.
  bool broadcast = false;  // One value serves the whole row.
  // At most one of these is present. `sums` is added to: one float if broadcast, or else a row.
  Output gradient;
  float* sums = nullptr;
  Index step = 0, sums_step = 0;  // To the next row.
};

struct ArithmeticKernels {
  // The rows of dout are `step` apart, and the operands are given along the first.
  void (*backward_rows)(Arithmetic op, Input dout, Index step, const RowOperand& x, const RowOperand& y,
                        Index rows, Index cols);
};

}  // namespace jaxops
