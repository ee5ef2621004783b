// Products of row-major matrices, by cuBLASLt.
#pragma once

#include "cuda/context.h"

namespace jaxops::gpu {

struct Factor {
  Input values;
  bool transposed;  // It is stored as its transpose.
};

// result = left @ right + addend, summed in float32 and rounded once. left is [rows, depth].
// The factors share a dtype. The result has that one or float32, and the addend has the result's.
struct Matmul {
  Index rows, cols, depth;
  Factor left, right;
  Output result;
  Input addend;  // May be absent, or `result`.
  bool tf32;     // Whether float32 factors may be rounded to TensorFloat-32.
};

// The product whose result is this one's transpose: (A B)^T = B^T A^T.
Matmul Transposed(Matmul matmul);

void Enqueue(const Stream& stream, const Matmul& matmul);

}  // namespace jaxops::gpu
