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
};

struct ArithmeticKernels {
  void (*backward_row)(Arithmetic op, Input dout, const RowOperand& x, const RowOperand& y, Index count);
};

}  // namespace jaxops
