// Threaded, cache-blocked matrix products, with fused reads and writes.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "cpu/product/microkernel.h"

namespace jaxops {

struct Operand {
  Source source;
  // Whether the stored rows run along the contraction: [depth, rows] or [depth, cols].
  bool depth_major = false;
  // If present, receives the operand's sums along the contraction. Needs depth_major, and only one
  // operand of a product may have it. The sums are taken even if the other operand is empty.
  Sink sums;
  const float* scales = nullptr;  // For int8: one for each of the result's rows, or columns.
};

// sink <- left[rows, depth] @ right[depth, cols]
struct Product {
  Index rows = 0, cols = 0, depth = 0;
  Operand left, right;
  Sink sink;
  DType compute = DType::kF32;  // Its microkernel may round both operands to this.
};

// Computes the products, from one queue of tasks. Throws std::bad_alloc.
void Multiply(const Context& context, const std::vector<Product>& products);

}  // namespace jaxops
