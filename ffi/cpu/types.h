// Plain data shared by the drivers and by the vector code of every instruction set.
//
// Nothing here may have a function body: the linker would keep one copy of it, perhaps one
// compiled for instructions that this CPU lacks.
#pragma once

#include <cstdint>

namespace jaxops {

using Index = std::int64_t;

enum class DType { kF16, kBF16, kF32 };

enum class Activation { kIdentity, kRelu, kSquaredRelu, kSigmoid, kSilu, kGelu, kGeluTanh };

// A contiguous array. `data` is null for one that is absent.
struct Input {
  const void* data = nullptr;
  DType dtype = DType::kF32;
};

struct Output {
  void* data = nullptr;
  DType dtype = DType::kF32;
};

// A rectangle of a row-major matrix.
struct Block {
  Index row, col, rows, cols;
};

// A row-major matrix, read as round(values) * activation'(preactivation).
struct Source {
  Input values;
  Index stride = 0;
  DType round_to = DType::kF32;
  Activation activation = Activation::kIdentity;
  Input preactivation;
};

// A row-major matrix, written as activation(sum + bias + addend). `addend` may be `result`.
struct Sink {
  Output result;
  Index stride = 0;
  Input bias;
  Input addend;
  Activation activation = Activation::kIdentity;
  Output preactivation;
};

// activation(gate) * up, forward if `out` is present and otherwise backward.
struct Gated {
  Activation activation = Activation::kIdentity;
  Input gate, up, dout;
  Output out, dgate, dup;
};

enum class Arithmetic { kAdd, kSubtract, kMultiply, kDivide };

// One operand of an arithmetic op, along one row of the result.
struct RowOperand {
  Input values;            // Absent if no wanted gradient depends on it.
  bool broadcast = false;  // One value serves the whole row.
  // At most one of these is present. `sums` is added to: one float if broadcast, or else a row.
  Output gradient;
  float* sums = nullptr;
};

// One row of dropout. An element is kept if its 16 random bits are at least `threshold`.
struct DropoutRow {
  std::uint32_t key[2], row, first_column, threshold;
  float scale;
  bool broadcast;  // The whole row shares the first column's fate.
};

}  // namespace jaxops
