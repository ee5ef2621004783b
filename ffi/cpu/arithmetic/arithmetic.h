// The backward of broadcast arithmetic: both gradients, with their sums, in one pass over dout.
#pragma once

#include "cpu/arithmetic/kernels.h"
#include "cpu/arrays.h"
#include "cpu/parallel.h"

namespace jaxops {

struct BroadcastOperand {
  Shape shape;      // Of dout's rank, with dout's size or 1 along each axis.
  Input values;     // Absent if no wanted gradient depends on it.
  Output gradient;  // Absent if not wanted.
};

// `shape` has at least one axis. The last is the vectorised one.
void ArithmeticBackward(const Context& context, Arithmetic op, Input dout, const Shape& shape,
                        const BroadcastOperand& x, const BroadcastOperand& y);

}  // namespace jaxops
